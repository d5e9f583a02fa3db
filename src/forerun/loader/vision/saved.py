"""The tower of a Hugging Face checkpoint."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from forerun.errors import ModelError
from forerun.loader.checkpoint import Checkpoint
from forerun.loader.families.base import Fields
from forerun.loader.hub.files import ModelFiles
from forerun.loader.json_files import read_json
from forerun.loader.tensors.open_file import OpenFile
from forerun.loader.tensors.shards import Shards
from forerun.loader.vision.families import vision_spec
from forerun.loader.vision.spec import VisionCheckpoint, VisionSpec
from forerun.loader.vision.tensor_names import tower_tensors
from forerun.ops.arrays import HostArray, to_float32
from forerun.ops.formats import Weight

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


class SavedVision(VisionCheckpoint):
    def __init__(self, model: Checkpoint, sources: Sequence[ModelFiles], shards: Callable[[], Shards]) -> None:
        """The first of the `sources` that has a processor gives it."""
        self.name, self._model, self._sources, self._shards = model.name, model, sources, shards
        self.channels_first = not model.config["model_type"].startswith("gemma4")

    @property
    def files(self) -> list[OpenFile]:
        return self._model.stored_files

    def has(self, name: str) -> bool:
        return name in self._names

    def floats(self, name: str, *shape: int) -> HostArray:
        stored = self._shards().read(self._stored(name))
        if stored is None or stored.size != math.prod(shape):
            raise ModelError(f"in {self.name}, {self._stored(name)} does not have its config's shape {list(shape)}")
        values = to_float32(self._model.tensor(self._stored(name), *stored.shape))  # with any adapter
        if self._stored(name).endswith("pos_embedding"):
            values = values.swapaxes(0, 1)
        return values.reshape(shape) + np.float32(name == "mm.soft_emb_norm.weight")

    def weight(self, module: str, outputs: int, inputs: int) -> Weight:
        is_packed = f"{module}.qweight" in self._names  # by AWQ
        stored = self._stored(f"{module}.qweight" if is_packed else f"{module}.weight")
        return self._model.weight(stored.rpartition(".")[0], outputs, inputs)

    def _read_spec(self) -> VisionSpec:
        return vision_spec(self._model.config, self._settings(), self._model.spec.hidden)

    def _settings(self) -> Fields:
        for files in self._sources:
            whole, own = (read_json(files.folder / name) for name in PROCESSOR_FILES)
            if (found := (whole or {}).get("image_processor", own)) is not None:
                return dict(found)
        remedy = "save its processor beside it" if files.is_local else f"run `forerun pull {files.name}`"
        raise ModelError(f"{self.name} has no preprocessor_config.json, which says how to read a picture; {remedy}")

    def _stored(self, name: str) -> str:
        if name not in self._names:
            raise ModelError(f"{self.name} has no tensor for {name} of its vision tower; use the whole checkpoint")
        return self._names[name]

    @cached_property
    def _names(self) -> dict[str, str]:
        listed = self._model.config["vision_config"].get("deepstack_visual_indexes", self.spec.deepstack)
        return tower_tensors(self._shards().homes, listed)
