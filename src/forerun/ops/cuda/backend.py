from collections.abc import Sequence

from torch import Tensor

from forerun.ops.base import Pick, Program, Ranking, Walk
from forerun.ops.cpu import CpuBackend
from forerun.ops.cuda.kernels.batch import TILE_INPUTS
from forerun.ops.cuda.program import CudaProgram
from forerun.ops.cuda.sampler import DeviceSampler
from forerun.ops.gpu import Gpu
from forerun.ops.reference import TorchGpuBackend
from forerun.sampling import SamplingRule
from forerun.sampling.rng import Distribution


class CudaBackend(TorchGpuBackend):
    """It keeps weights and cached keys as the PyTorch backend does. `noise` is for drafters, and stays on the host."""

    gpu: Gpu
    verifies_on_device = True
    _input_multiple = TILE_INPUTS.value

    def __init__(self, host: CpuBackend, gpu: Gpu, uses_cublas: bool) -> None:
        super().__init__(host, gpu)
        self.name, self.exact = "cuda:cublas" if uses_cublas else "cuda", not uses_cublas
        self._sampler = DeviceSampler(gpu)

    def program(self) -> Program:
        return CudaProgram(self.gpu, uses_cublas=not self.exact)

    def rank(self, logits: Tensor, rule: SamplingRule, count: int) -> Ranking:
        return self._sampler.rank(logits[None], [rule], count)[0]

    def rank_rows(self, logits: Tensor, rules: Sequence[SamplingRule], count: int) -> list[Ranking]:
        return self._sampler.rank(logits, rules, count)

    def distribution(self, logits: Tensor, rule: SamplingRule) -> Distribution | None:
        return self._sampler.distribution(logits[None], rule)

    def log_probabilities(self, logits: Tensor, token: int, count: int) -> tuple[float, Ranking]:
        return self._sampler.score(logits[None], token, count)[0]

    def likeliest(self, logits: Tensor, count: int) -> list[Ranking]:
        return [best for _, best in self._sampler.score(logits, 0, count)]

    def walk(self, logits: Tensor, trees: Sequence[Walk]) -> list[list[Pick]]:
        return self._sampler.walk(logits, trees)
