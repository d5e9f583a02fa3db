"""From the states of a token's patches to its embedding in the text model."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from forerun.loader.vision.spec import ProjectorName
from forerun.models.vision.modules import Linear, Loader, Workspace, ones
from forerun.ops.arrays import HostArray


class Projector(Protocol):
    def run(self, work: Workspace, x: HostArray, out: HostArray) -> None:
        """`x` is [tokens * patches of a token, hidden], and `out` is [tokens, outputs]."""


class _PixelShuffle:
    """SmolVLM's: the patches side by side."""

    def __init__(self, loader: Loader) -> None:
        spec = loader.files.spec
        self._norm = loader.norm("v.post_ln", spec.hidden)
        self._linear = loader.linear("mm.model.fc", spec.outputs, spec.hidden * spec.merge**2)

    def run(self, work: Workspace, x: HostArray, out: HostArray) -> None:
        with work.running(len(x)):
            normed = work.norm(x, self._norm)
        with work.running(len(out)):
            work.linear(normed[: len(x)].reshape(len(out), -1), self._linear, out)


class Merger:
    """Qwen's: the patches side by side, through an MLP. After a `layer` of deepstack, its norm takes them together."""

    def __init__(self, loader: Loader, layer: int | None = None) -> None:
        spec = loader.files.spec
        names = ("v.post_ln", "mm.0", "mm.2")
        norm, first, second = (
            names if layer is None else (f"v.deepstack.{layer}.{one}" for one in ("norm", "fc1", "fc2"))
        )
        width = spec.hidden * spec.merge**2
        self._norm = loader.norm(norm, spec.hidden if layer is None else width)
        self._first = loader.linear(first, width, width, has_bias=True)
        self._second = loader.linear(second, spec.outputs, width, has_bias=True)

    def run(self, work: Workspace, x: HostArray, out: HostArray) -> None:
        x = x.reshape(-1, len(self._norm.weight))
        with work.running(len(x)):
            normed = work.norm(x, self._norm)
        with work.running(len(out)):
            inner = work.linear(normed[: len(x)].reshape(len(out), -1), self._first, "merged")
            work.program.activate(inner, "gelu", inner)
            work.linear(inner, self._second, out)


class _Gemma3Pooler:
    def __init__(self, loader: Loader) -> None:
        spec = loader.files.spec
        self._before, self._after = (
            loader.norm("v.post_ln", spec.hidden),
            loader.norm("mm.soft_emb_norm", spec.hidden, False),
        )
        weights = loader.files.floats("mm.input_projection.weight", spec.hidden, spec.outputs).T
        self._linear = Linear(loader.plan.as_stored.matrix([weights]), spec.outputs)

    def run(self, work: Workspace, x: HostArray, out: HostArray) -> None:
        with work.running(len(x)):
            normed = work.norm(x, self._before)
        with work.running(len(out)):
            work.linear(work.norm(_means(normed[: len(x)], len(out)), self._after), self._linear, out)


class _Gemma4Pooler:
    def __init__(self, loader: Loader) -> None:
        files, spec = loader.files, loader.files.spec
        self._scale = np.float32(spec.hidden**0.5 if spec.layers else 1)
        self._standard = [files.floats(f"v.std_{one}", spec.hidden) for one in ("bias", "scale") if spec.standardizes]
        self._norm, self._linear = ones(spec.hidden), loader.linear("mm.input_projection", spec.outputs, spec.hidden)

    def run(self, work: Workspace, x: HostArray, out: HostArray) -> None:
        x = _means(x, len(out)) * self._scale
        if self._standard:
            x = (x - self._standard[0]) * self._standard[1]
        with work.running(len(out)):
            work.linear(work.norm(x, self._norm), self._linear, out)


def _means(x: HostArray, tokens: int) -> HostArray:
    """Summed patch by patch, so the bits do not depend on how many tokens there are."""
    patches = x.reshape(tokens, -1, x.shape[1]).swapaxes(0, 1)
    return np.asarray(sum(patches) / np.float32(len(patches)))


PROJECTORS: dict[ProjectorName, Callable[[Loader], Projector]] = {
    "idefics3": _PixelShuffle,
    "qwen3vl_merger": Merger,
    "gemma3": _Gemma3Pooler,
    "gemma4v": _Gemma4Pooler,
    "gemma4uv": _Gemma4Pooler,
}
