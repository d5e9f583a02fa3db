"""Reads a PEFT LoRA adapter, and merges it into the base model's tensors so that the logits are peft's."""

import filecmp
import math
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from forerun.errors import ForerunError, ModelError, OptionError
from forerun.loader.hub.files import ModelFiles
from forerun.loader.json_files import read_json
from forerun.loader.tensors.files import TensorFile, open_tensors
from forerun.loader.tensors.shards import has_weights
from forerun.ops import PAGE_SLOTS, Span, open_backend
from forerun.ops.arrays import HostArray, round_to, to_float32
from forerun.utils.files import user_path

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TABLES = ("embed_tokens.weight", "wte.weight", "lm_head.weight")

_REMEDY = "merge it with peft's merge_and_unload, and save the result"
_READ = {"peft_type", "base_model_name_or_path", "revision", "init_lora_weights"}
_SCALING = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"}
# Options of training, and those whose whole effect shows in the saved tensors.
_HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config", "eva_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("lora_bias", "fan_in_fan_out", "ensure_weight_tying", "megatron_core", "qalora_group_size", "merge_weights"),
}
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # the others also change the base's weights
_VARIANTS = {"use_dora": "DoRA", "alora_invocation_tokens": "an activated LoRA", "use_qalora": "QA-LoRA"}

# What follows a module's name in the adapter: which of the module's tensors it is for, and its part in that.
_PARTS = {
    "lora_A.weight": ("weight", "down"),
    "lora_B.weight": ("weight", "up"),
    "lora_embedding_A": ("weight", "table down"),
    "lora_embedding_B": ("weight", "table up"),
    "lora_B.bias": ("bias", "added"),
    **{
        f"{wrapper}{name}": (name, "whole")
        for wrapper in ("base_layer.", "modules_to_save.", "")
        for name in ("weight", "bias")
    },
}
# A file and a loaded model may put different wrappers before the same module's name.
_ROOTS = re.compile(r"^((model|transformer|language_model)\.)+")
_TOWERS = ("vision_tower.", "visual.", "multi_modal_projector.")


def plain_name(name: str) -> str:
    return _ROOTS.sub("", name).replace("vision_tower.vision_model.", "vision_tower.")


def _multiplied(up: HostArray, down: HostArray) -> HostArray:
    """On our own kernels, since the bits of NumPy's product depend on the system's BLAS."""
    backend, rows = open_backend("cpu", 1), len(up)
    program, out = backend.program(), np.empty((rows, down.shape[1]), np.float32)
    program.linear(np.ascontiguousarray(up), backend.matrix([np.ascontiguousarray(down.T)]), out)
    program.run([Span([0] * rows, 0, [0] * (rows // PAGE_SLOTS + 1))])
    return out


def base_and_adapters(named: ModelFiles, lora: object) -> tuple[ModelFiles, list["Lora"]]:
    """An adapter among the named files comes first, and then `lora`. With lora="none" there is neither."""
    if lora is not None and not (isinstance(lora, str | os.PathLike) and os.fspath(lora)):
        raise OptionError(f"lora is a Hugging Face id or a folder, not {lora!r}")
    if lora == "none":
        if (named.folder / CONFIG).is_file() and not has_weights(named):
            raise OptionError(f"{named.name} is an adapter alone, so lora='none' leaves no model; name its base")
        return named, []
    if lora is not None and user_path(lora).is_file():
        raise ModelError(f"{os.fspath(lora)} is a file; give the folder that holds {CONFIG} and {WEIGHTS[0]}")
    base, adapters = named, []
    if any((named.folder / name).is_file() for name in (CONFIG, *WEIGHTS)):
        adapters.append(Lora(named))
        if not has_weights(named):
            base = adapters[0].base()
    if lora is not None:
        given = Lora(named if os.fspath(lora) == named.name else ModelFiles(os.fspath(lora), named.with_code))
        if not any(map(given.is_copy_of, adapters)):
            adapters.append(given)
    return base, adapters


class Lora:
    def __init__(self, files: ModelFiles) -> None:
        self.name, self.files = files.name, files
        config = read_json(files.folder / CONFIG)
        if config is None:
            raise ModelError(f"{self.name} has no {CONFIG}; give an adapter as peft saves it, or set lora='none'")
        self._config = config
        self._check_kind()

    def base(self) -> ModelFiles:
        """The model that it was trained on."""
        name, revision = self._config.get("base_model_name_or_path"), self._config.get("revision")
        remedy = f"give the base as the model, and lora={self.name}"
        if not name or not isinstance(name, str):
            raise ModelError(f"{self.name} is an adapter that names no base; {remedy}")
        try:
            files = ModelFiles(name, self.files.with_code, None if user_path(name).is_dir() else revision or None)
        except ForerunError as error:
            raise ModelError(f"{self.name} is an adapter for {name}, and {error}; or {remedy}") from error
        if (files.folder / CONFIG).is_file():
            raise ModelError(f"{self.name} is an adapter for {name}, which has an adapter too; {remedy}")
        return files

    @cached_property
    def path(self) -> Path:
        at_hand = [name for name in WEIGHTS if (self.files.folder / name).is_file()]
        if (path := next(filter(None, map(self.files.fetch, at_hand or WEIGHTS)), None)) is None:
            raise ModelError(f"{self.name} has {CONFIG}, and no {WEIGHTS[0]}; add it, or set lora='none'")
        return path

    @cached_property
    def tensors(self) -> TensorFile:
        return open_tensors(self.path)

    def stamp(self) -> str:
        """Of the settings that the merged weights depend on."""
        return repr([self._config.get(name) for name in sorted(_SCALING)])

    def is_copy_of(self, other: "Lora") -> bool:
        return self.stamp() == other.stamp() and filecmp.cmp(self.path, other.path, shallow=False)

    def changes(self, name: str) -> bool:
        return plain_name(name) in self._changes

    def replaces(self, name: str) -> bool:
        return "whole" in self._changes.get(plain_name(name), ())

    def vocabulary(self) -> int | None:
        """An adapter that adds tokens brings whole tables."""
        tables = (self._changes[name]["whole"][1] for name in filter(self.replaces, TABLES))
        return next((len(table) for table in tables if table.ndim == 2), None)

    def check_fits(self, model: str, names: Iterable[str], sees: bool = False) -> None:
        """It may change parts that are never run."""
        unused = ("audio_tower.", *(() if sees else _TOWERS))
        strays = self._changes.keys() - set(map(plain_name, names))
        if strays := {name for name in strays if not name.startswith(unused)}:
            raise ModelError(
                f"the adapter {self.name} changes {min(strays)}, which {model} lacks; give the model that it was "
                f"trained on, or {_REMEDY}"
            )

    def merged(self, name: str, base: HostArray, is_transposed: bool) -> HostArray:
        """Summed in float32, and rounded once to the base's type. A transposed matrix is [inputs, outputs]."""
        if not (changes := self._changes.get(plain_name(name))):
            return base
        module, parts = next(iter(changes.values()))[0], {part: tensor for part, (_, tensor) in changes.items()}
        result = self._rounded(name, to_float32(parts.pop("whole")), base.dtype) if "whole" in parts else base
        if parts:
            rank, scale = self._scaling(module)
            if "added" in parts:
                delta = to_float32(parts["added"])
            elif {"table down", "table up"} & parts.keys():
                delta = self._product(module, parts.get("table up"), parts.get("table down"), rank).T
            else:
                delta = self._product(module, parts.get("up"), parts.get("down"), rank)
                delta = delta.T if is_transposed else delta
            if delta.shape != result.shape:
                raise ModelError(
                    f"the adapter {self.name} makes {name} {list(delta.shape)}, and in the model it is "
                    f"{list(result.shape)}; give the model that it was trained on"
                )
            result = self._rounded(name, delta * np.float32(scale) + to_float32(result), base.dtype)
        return result

    def _rounded(self, name: str, values: HostArray, dtype: np.dtype[Any]) -> HostArray:
        rounded = round_to(np.ascontiguousarray(values), dtype)
        if not (np.isfinite(values).all() and np.isfinite(to_float32(rounded)).all()):
            raise ModelError(f"with the adapter {self.name}, {name} is not finite; its training may have diverged")
        return rounded

    @cached_property
    def _changes(self) -> dict[str, dict[str, tuple[str, HostArray]]]:
        """For each tensor of the model, its parts in the adapter, each with the module's name as peft had it."""
        changes: dict[str, dict[str, tuple[str, HostArray]]] = {}
        for stored in self.tensors.names:
            key = re.sub(r"^base_model\.model\.|(?<=lora_[AB])\.default|(?<=to_save)\.default", "", stored)
            if ".original_module." in key:  # what a saved module was before training
                continue
            ending = next((ending for ending in _PARTS if key.endswith(f".{ending}")), None)
            if ending is None or "lora_" in (module := key.removesuffix(f".{ending}")):
                raise ModelError(f"the adapter {self.name} has the tensor {key}, which plain LoRA has not; {_REMEDY}")
            name, part = _PARTS[ending]
            changes.setdefault(plain_name(f"{module}.{name}"), {})[part] = module, self.tensors.read(stored)
        if not changes:
            raise ModelError(f"{self.path} holds no tensors; save the adapter again")
        return changes

    def _check_kind(self) -> None:
        config = self._config
        unknown = [name for name in config.keys() - _READ - _SCALING - _HARMLESS if config[name]]
        if (kind := config.get("peft_type")) != "LORA":
            what = f"is of the type {kind!r}"
        elif config.get("task_type") not in (None, "CAUSAL_LM"):
            what = f"is for the task {config['task_type']!r}"
        elif (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
            what = f"was started with {start!r}, which changes the base's weights too"
        elif config.get("use_rslora") not in (True, False, None):
            what = f"sets use_rslora to {config['use_rslora']!r}, which is neither true nor false"
        elif option := min(unknown, default=None):
            what = f"is {_VARIANTS[option]} ({option})" if option in _VARIANTS else f"sets {option}"
        else:
            return
        raise ModelError(f"the adapter {self.name} {what}, and Forerun merges only plain LoRA; {_REMEDY}")

    def _scaling(self, module: str) -> tuple[int, float]:
        """The module's rank, and the factor of its product."""

        def setting(name: str, patterns: str) -> Any:
            given = self._config.get(patterns) or {}
            matches = (given[pattern] for pattern in given if re.fullmatch(rf"(.*\.)?({pattern})", module))
            return next(matches, self._config.get(name, 8))

        try:
            rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
            return rank, alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        except (re.error, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"the {CONFIG} of {self.name} gives {module} no rank and alpha: {error}") from None

    def _product(self, module: str, up: HostArray | None, down: HostArray | None, rank: int) -> HostArray:
        if up is None or down is None or up.shape[1:] != (rank,) or down.shape[:-1] != (rank,):
            raise ModelError(f"the adapter {self.name} lacks the two matrices of rank {rank} that {module} needs")
        return _multiplied(to_float32(up), to_float32(down))
