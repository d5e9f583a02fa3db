"""A model's tensors, in one safetensors file or in several. Every file is checked before any is loaded."""

import math
from pathlib import Path

import torch
from torch import Tensor

from forerun.errors import ModelError
from forerun.loader.files import INDEX, open_safetensors, read_index
from forerun.loader.hub import ModelFiles

WEIGHTS = "model.safetensors"


def has_weights(files: ModelFiles) -> bool:
    """In any format, readable or not."""
    names = (name + ending for ending in (INDEX, "") for name in (WEIGHTS, "pytorch_model.bin"))
    return any((files.folder / name).is_file() for name in names) or (
        (files.folder / "config.json").is_file() and files.fetch(WEIGHTS) is not None
    )


def stamp_of(paths: list[Path]) -> str:
    """It changes whenever one of the files does."""
    stats = ((path.resolve(), path.stat()) for path in paths)
    return repr([(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats])


class Shards:
    def __init__(self, files: ModelFiles, named: object = None) -> None:
        """A config may have `named` another file, or another index, than the usual."""
        if named is not None and not (isinstance(named, str) and Path(named).name == named):
            raise ModelError(f"the config.json of {files.name} has transformers_weights={named!r}; it must name a file")
        filenames, index = [named or WEIGHTS], named or WEIGHTS + INDEX
        if named and named.endswith(INDEX):
            files.fetch(named)
        is_whole = not named and (files.folder / WEIGHTS).is_file()
        if index.endswith(INDEX) and not is_whole and (shards := read_index(files, index)):
            filenames = sorted(set(shards.values()))
        self.paths: list[Path] = []
        self.homes: dict[str, Path] = {}  # of each tensor
        for filename in filenames:
            if (path := files.fetch(filename)) is None:
                raise ModelError(f"{files.name} has no {filename}; Forerun needs all the weights, as safetensors")
            with open_safetensors(path) as file:
                self.homes.update(dict.fromkeys(file.keys(), path))
            self.paths.append(path)

    def read(self, name: str) -> Tensor | None:
        """The tensor is mapped from its file, and leaves memory again as soon as it is dropped."""
        if name not in self.homes:
            return None
        with open_safetensors(self.homes[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def stored_type(self) -> torch.dtype:
        """That of the largest tensor. The config may name another, and loading as that would round the weights."""
        sizes = []
        for path in self.paths:
            with open_safetensors(path) as file:
                sizes += [(math.prod(part.get_shape()), part.get_dtype()) for part in map(file.get_slice, file.keys())]
        return {"BF16": torch.bfloat16, "F16": torch.float16}.get(max(sizes)[1], torch.float32)
