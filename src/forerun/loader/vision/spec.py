"""What the one vision encoder needs to know about a tower."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from forerun.errors import ModelError, one_line
from forerun.loader.spec import Unsupported
from forerun.loader.tensors.open_file import OpenFile
from forerun.ops import Activation, ImageAttention
from forerun.ops.arrays import HostArray
from forerun.ops.formats import Weight
from forerun.vision.processors import Processor

ProjectorName = Literal["idefics3", "qwen3vl_merger", "gemma3", "gemma4v", "gemma4uv"]  # as in llama.cpp

MOST_WHOLE_ROWS = 1120  # of a picture whose rows see each other, and so are all in one pass


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    processor: Processor
    projector: ProjectorName
    patch: int  # pixels along a side
    merge: int  # patches along a side of a token
    hidden: int
    outputs: int  # the text model's width
    norm_eps: float
    # A learnt table with a row for each patch, one that is stretched to the picture, or one for x and one for y.
    positions: Literal["fixed", "interpolated", "axes"]
    table_side: int
    frames: int = 1  # that the patches' kernel has. A picture stands for each
    patch_norms: bool = False  # before that kernel, after it, and after the positions
    layers: int = 0
    intermediate: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    activation: Activation = "gelu_tanh"
    rope_theta: float = 0.0  # 0 is no RoPE
    # Gemma 4's: four RMS norms, norms on Q, K and V, a gated MLP, no biases, and RoPE within each half of a head.
    has_gemma_layers: bool = False
    clamps: bool = False  # around each product in a layer
    standardizes: bool = False
    deepstack: tuple[int, ...] = ()  # the layers whose outputs are added after the text model's first layers
    # In the text model.
    has_mrope: bool = False
    attention: ImageAttention = ImageAttention.CAUSAL
    pad_token: int = 0  # whose per-layer embeddings a picture's rows take

    @property
    def parameters(self) -> int:
        """Roughly."""
        layer = self.hidden * (4 * self.hidden + (2 + self.has_gemma_layers) * self.intermediate)
        return self.layers * layer + self.hidden * (self.outputs + self.frames * 3 * self.patch**2)


class VisionCheckpoint(ABC):
    """Nothing is read until the first picture. Tensors go by llama.cpp's names, whatever the files call them."""

    name: str
    channels_first = True  # in the patches' kernel; otherwise each pixel's three stand together

    @cached_property
    def spec(self) -> VisionSpec:
        try:
            return self._read_spec()
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, Unsupported) as error:
            raise ModelError(f"the vision tower of {self.name} cannot be run: {one_line(error)}") from error

    @cached_property
    def problem(self) -> str | None:
        """Why it cannot run, as when a fine-tune for text has kept the tower's config and dropped its tensors."""
        try:
            if not (self.spec and self.has("v.patch_embd.weight")):
                return f"{self.name} lacks the tensors of its vision tower; use the whole checkpoint"
        except ModelError as error:
            return str(error)
        return None

    @cached_property
    def stamp(self) -> bytes:
        """It tells this tower's output from any other's, in the prompt cache too."""
        import PIL

        return hashlib.sha256(repr((self.spec, [file.stamp for file in self.files], PIL.__version__)).encode()).digest()

    def check_read(self) -> None:
        """After the weights are loaded, and before they are used."""
        for file in self.files:
            file.check()

    @property
    @abstractmethod
    def files(self) -> list[OpenFile]: ...

    @abstractmethod
    def _read_spec(self) -> VisionSpec: ...

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def floats(self, name: str, *shape: int) -> HostArray:
        """In float32. It may be stored in another shape, with the same order."""

    @abstractmethod
    def weight(self, module: str, outputs: int, inputs: int) -> Weight: ...
