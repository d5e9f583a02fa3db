"""A tower in GGUF. Its keys and its tensors' shapes are turned back into the configs that it was converted from."""

import math
import re
from functools import cached_property
from typing import Any

import numpy as np

from forerun.errors import ModelError
from forerun.loader.families.base import Fields
from forerun.loader.gguf.container import GgufFile, TensorInfo
from forerun.loader.gguf.metadata import Keys
from forerun.loader.tensors.open_file import OpenFile
from forerun.loader.vision.families import vision_spec
from forerun.loader.vision.spec import VisionCheckpoint, VisionSpec
from forerun.loader.vision.tensor_names import tower_tensors
from forerun.ops.arrays import HostArray, to_float32
from forerun.ops.formats import Weight

_Configs = tuple[str, Fields, Fields, Fields]  # the model type, the tower's, the rest of the model's, the processor's

# The projectors that go with each family of text model. Ollama's files hold the first.
PROJECTORS = {
    "llama": ("idefics3",),
    **dict.fromkeys(("qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_5_text", "qwen3_5_moe_text"), ("qwen3vl_merger",)),
    "gemma3_text": ("gemma3",),
    "gemma4_text": ("gemma4v", "gemma4uv"),
}
# Ollama's second copy of the clamps, and SigLIP's own head, which no text model reads.
_IDLE = re.compile(r"v\.(clamp_data|head\.)")


def projector_of(file: GgufFile) -> str:
    return str(file.metadata.get("clip.vision.projector_type", file.metadata.get("clip.projector_type", "")))


class GgufVision(VisionCheckpoint):
    def __init__(self, name: str, file: GgufFile, text: Fields) -> None:
        """`text` is the config of the model that it goes with."""
        self.name, self._file, self._text = name, file, text
        self._read: set[str] = set()
        prefix = f"{file.metadata.get('general.architecture')}.vision."
        self._keys, self._projector = Keys(name, file.metadata, prefix), projector_of(file)
        self._projector = self._projector or PROJECTORS[text["model_type"]][0]

    @property
    def files(self) -> list[OpenFile]:
        return self._file.parts

    def has(self, name: str) -> bool:
        return name in self._tensors

    def floats(self, name: str, *shape: int) -> HostArray:
        if name == "v.patch_embd.weight" and self.has(f"{name}.1"):  # llama.cpp keeps two frames apart
            frames = [self._values(one, math.prod(shape) // 2) for one in (name, f"{name}.1")]
            return np.stack([frame.reshape(3 * shape[0], -1) for frame in frames], 1).reshape(shape)
        return self._values(name, math.prod(shape)).reshape(shape)

    def weight(self, module: str, outputs: int, inputs: int) -> Weight:
        if (info := self._info(f"{module}.weight")).shape != (outputs, inputs):
            raise self._misfit(f"{module}.weight", f"the shape {[outputs, inputs]}")
        return info.rows(0, outputs)

    def check_read(self) -> None:
        super().check_read()
        if unread := [name for name in self._tensors if name not in self._read and not _IDLE.match(name)]:
            raise ModelError(
                f"{self.name} has the tensor {unread[0]!r:.80}, which Forerun's encoder does not implement"
            )

    def _values(self, name: str, count: int) -> HostArray:
        if math.prod((info := self._info(name)).shape) != count:
            raise self._misfit(name, f"{count} numbers")
        return to_float32(info.rows(0, math.prod(info.shape[:-1]))[:])

    def _misfit(self, name: str, needed: str) -> ModelError:
        return ModelError(f"in {self.name}, {name} has the shape {list(self._info(name).shape)}, and needs {needed}")

    def _info(self, name: str) -> TensorInfo:
        if name not in self._tensors:
            raise ModelError(f"{self.name} lacks the tensor {name}; convert the model again")
        self._read.add(name)
        return self._tensors[name]

    @cached_property
    def _tensors(self) -> dict[str, TensorInfo]:
        deepstack = self._keys.get("deepstack_visual_indexes", (np.ndarray, list), [])
        tensors = {name: self._file.tensors[own] for name, own in tower_tensors(self._file.tensors, deepstack).items()}
        up, norm = tensors.get("v.blk.0.ffn_up.weight"), tensors.get("v.blk.0.ln1.weight")
        if up and norm and up.shape[-1] != norm.shape[-1]:  # in older files, up and down have each other's names
            other = {"up": "down", "down": "up"}
            return {
                re.sub("(?<=ffn_)(up|down)", lambda part: other[part[0]], name): one for name, one in tensors.items()
            }
        return tensors

    def _read_spec(self) -> VisionSpec:
        readers = {
            "idefics3": self._idefics3,
            "qwen3vl_merger": self._qwen,
            "gemma3": self._gemma3,
            "gemma4v": self._gemma4,
            "gemma4uv": self._gemma4_unified,
        }
        family, vision, fields, settings = readers[self._projector]()
        for key in ("image_mean", "image_std"):
            if len(values := self._keys.get(key, (np.ndarray, list), [])):
                settings[key] = [float(str(value)) for value in values]
        fields = {"model_type": family, "vision_config": vision, **fields}
        return vision_spec(fields, {"image_mean": 0.5, "image_std": 0.5} | settings, self._text["hidden_size"])

    def _count(self, key: str, usual: int) -> int:
        """Ollama writes 0 for what the original's config left out."""
        return self._keys.peek(key) or usual

    def _encoder(self) -> Fields:
        return {
            "hidden_size": self._info("v.blk.0.ln1.weight").shape[-1],
            "intermediate_size": self._info("v.blk.0.ffn_up.weight").shape[0],
            "num_hidden_layers": self._keys.count("block_count"),
            "num_attention_heads": self._keys.count("attention.head_count"),
            "patch_size": self._keys.count("patch_size"),
            **dict.fromkeys(("layer_norm_eps", "rms_norm_eps"), self._eps),
        }

    @property
    def _eps(self) -> Any:
        return self._keys.get("attention.layer_norm_epsilon", float, 0) or 1e-6

    def _idefics3(self) -> _Configs:
        size = self._keys.count("image_size")
        settings = {"max_image_size": {"longest_edge": size}}
        settings["size"] = {"longest_edge": self._count("preproc_image_size", size)}
        fields = {"scale_factor": self._keys.count("projector.scale_factor")}
        return "idefics3", self._encoder() | {"image_size": size}, fields, settings

    def _gemma3(self) -> _Configs:
        size, vision = self._keys.count("image_size"), self._encoder()
        usual = (size // vision["patch_size"] // self._count("projector.scale_factor", 4)) ** 2
        fields = {"mm_tokens_per_image": self._file.metadata.get("gemma3.mm.tokens_per_image") or usual}
        return "gemma3", vision | {"image_size": size}, fields, {"size": {"height": size, "width": size}}

    def _qwen(self) -> _Configs:
        vision = self._encoder()
        layers = (re.fullmatch(r"v\.deepstack\.(\d{1,4})\.norm\.weight", name) for name in self._tensors)
        vision |= {
            "depth": vision["num_hidden_layers"],
            "num_heads": vision["num_attention_heads"],
            "spatial_merge_size": self._count("spatial_merge_size", 2),
            "num_position_embeddings": self._info("v.position_embd.weight").shape[0],
            "deepstack_visual_indexes": [int(found[1]) for found in layers if found],
        }
        settings = {  # llama.cpp's converter does not record these, so they are the published ones
            "min_pixels": self._count("image_min_pixels", self._count("shortest_edge", 256**2)),
            "max_pixels": self._count("image_max_pixels", self._count("longest_edge", 4096**2)),
        }
        return "qwen3_vl", vision, {}, settings

    def _gemma4(self) -> _Configs:
        vision, dim = self._encoder(), self._info("v.blk.0.attn_q_norm.weight").shape[-1]
        vision |= {
            "head_dim": dim,
            "num_key_value_heads": self._info("v.blk.0.attn_k.weight").shape[0] // dim,
            "pooling_kernel_size": self._count("projector.scale_factor", 3),
            "position_embedding_size": self._info("v.position_embd.weight").shape[-2],
            "use_clipped_linears": self.has("v.blk.0.attn_q.input_min"),
            "standardize": self.has("v.std_bias"),
        }
        is_small = self._text["hidden_size_per_layer_input"]  # no key says it, and only E2B and E4B are causal
        return "gemma4", vision, {"text_config": {"use_bidirectional_attention": None if is_small else "vision"}}, {}

    def _gemma4_unified(self) -> _Configs:
        *_, positions, width = self._info("v.position_embd.weight").shape
        vision = {
            "patch_size": math.isqrt(self._info("v.patch_norm.1.weight").shape[-1] // 3),
            "pooling_kernel_size": 1,
        }
        return "gemma4_unified", vision | {"mm_embed_dim": width, "mm_posemb_size": positions}, {}, {}
