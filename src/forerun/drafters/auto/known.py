"""Finds the entries of `known.toml` that suit a target."""

import contextlib
import functools
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import try_to_load_from_cache

from forerun.errors import ModelError
from forerun.loader import Checkpoint
from forerun.loader.shards import INDEX


class Known(NamedTuple):
    id: str
    parameters: float
    download_gb: float
    method: str = "model"
    chat_id: str = ""
    name: str = ""
    shapes: Sequence[Sequence[Any]] = ()

    @property
    def is_downloaded(self) -> bool:
        found = (try_to_load_from_cache(self.id, f"model.safetensors{ending}") for ending in ("", INDEX))
        return any(isinstance(path, str) for path in found)


@functools.cache
def table() -> dict[str, list[Known]]:
    kinds = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {kind: [Known(**entry) for entry in entries] for kind, entries in kinds.items()}


def known_for(target: Checkpoint, kind: str) -> Iterator[Known]:
    spec, is_chat = target.spec, False
    with contextlib.suppress(ModelError):  # a missing tokenizer is reported when a draft model is compared with it
        is_chat = target.has_chat_template
    for one in table()[kind]:
        fits = (
            not one.shapes
            or [spec.family.removesuffix("_text"), spec.vocabulary, spec.layers, spec.hidden] in one.shapes
        )
        if fits and (not one.name or _is_called(target, one.name)):
            yield one._replace(id=one.chat_id) if is_chat and one.chat_id else one


def _is_called(target: Checkpoint, name: str) -> bool:
    """A fine-tune's name often ends with its base's, and the base's head does not fit it."""
    return bool(re.fullmatch(rf"(Meta-)?{re.escape(name)}(-AWQ|-qat.*)?", target.original_name, re.IGNORECASE))
