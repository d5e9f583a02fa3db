"""Tensors in one file, or in several that an index lists."""

import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from forerun.errors import ModelError
from forerun.loader.hub.files import ModelFiles
from forerun.loader.json_files import read_json
from forerun.loader.tensors.files import SafetensorsFile, TensorFile, open_tensors
from forerun.ops.arrays import HostArray
from forerun.ops.formats import WeightFormat

WEIGHTS = "model.safetensors"
INDEX = ".index.json"  # after the name that the file would have if it were not cut into shards


def has_weights(files: ModelFiles) -> bool:
    """In any format, readable or not."""
    names = (name + ending for ending in (INDEX, "") for name in (WEIGHTS, "pytorch_model.bin"))
    return any((files.folder / name).is_file() for name in names) or (
        (files.folder / "config.json").is_file() and files.fetch(WEIGHTS) is not None
    )


class Shards:
    """A shard is downloaded when it is first read."""

    def __init__(self, files: ModelFiles, filename: str, opener: Callable[[Path], TensorFile] = open_tensors) -> None:
        """`filename` is the one file, or the index."""
        self._files, self._opener = files, opener
        self._opened: dict[str, TensorFile] = {}
        index = self._read_index(filename) if filename.endswith(INDEX) else None
        self.homes = index or dict.fromkeys(self._open(filename).names, filename)  # the shard of each tensor

    def read(self, name: str) -> HostArray | None:
        """The tensor is mapped from its file, and leaves memory again as soon as it is dropped."""
        shard = self._open(self.homes[name]) if name in self.homes else None
        return shard.read(name) if shard and name in shard.names else None

    def _open(self, filename: str) -> TensorFile:
        if filename not in self._opened:
            if (path := self._files.fetch(filename)) is None:
                raise ModelError(f"{self._files.name} has no {filename}; Forerun needs all the weights, as safetensors")
            self._opened[filename] = self._opener(path)
        return self._opened[filename]

    def _read_index(self, filename: str) -> dict[str, str] | None:
        if (path := self._files.fetch(filename)) is None:
            return None
        shards = (read_json(path) or {}).get("weight_map")
        if not (
            shards
            and isinstance(shards, dict)
            and all(isinstance(x, str) and Path(x).name == x for x in shards.values())
        ):
            raise ModelError(
                f"{filename} of {self._files.name} has no weight_map of plain file names; download it again"
            )
        return shards


class ModelShards(Shards):
    """A whole model's, as safetensors. Every file is downloaded and checked before any is loaded."""

    def __init__(self, files: ModelFiles, named: object = None) -> None:
        """A config may have `named` another file, or another index, than the usual."""
        if named is not None and not (isinstance(named, str) and Path(named).name == named):
            raise ModelError(f"the config.json of {files.name} has transformers_weights={named!r}; it must name a file")
        at_hand = (name for name in (WEIGHTS, WEIGHTS + INDEX) if (files.folder / name).is_file())
        super().__init__(files, named or next(at_hand, WEIGHTS), SafetensorsFile)
        # As in transformers, the files themselves say what they hold.
        self.homes = {name: shard for shard in sorted(set(self.homes.values())) for name in self._open(shard).names}
        self.files = [shard.file for shard in self._opened.values()]

    @cached_property
    def stored_format(self) -> WeightFormat:
        """That of the largest float tensor. The config may name another, which would round the weights."""
        shards = (shard for shard in self._opened.values() if isinstance(shard, SafetensorsFile))
        tensors = ((math.prod(one["shape"]), one["dtype"]) for shard in shards for one in shard.entries.values())
        _, dtype = max((one for one in tensors if one[1] != "U8"), default=(0, ""))
        return {"BF16": WeightFormat.BFLOAT16, "F16": WeightFormat.FLOAT16}.get(dtype, WeightFormat.FLOAT32)
