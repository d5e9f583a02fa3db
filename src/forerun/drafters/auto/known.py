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
from forerun.loader.local_models import local_models
from forerun.loader.tensors.shards import INDEX

_CHAT_WORDS, _BASE_WORDS = "instruct|it|chat", "base|text|pt"
# What may follow a model's name in that of a copy. Any other word is a fine-tune's.
_OF_A_COPY = rf"([-_.]({_CHAT_WORDS}|{_BASE_WORDS}|qat|gguf|ud|i?q\d|[01k]|x*[sml]|nl|b?fp?16|f32))*"


class Known(NamedTuple):
    id: str
    parameters: float
    download_gb: float
    method: str = "model"
    chat_id: str = ""
    name: str = ""
    shapes: Sequence[Sequence[Any]] = ()
    is_stored_only: bool = False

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


def stored_copy(one: Known) -> str | None:
    """The name of the same model from another publisher, or in another program's store."""
    words = re.findall(
        r"[a-z]+|[\d.]+[bm]?", re.sub(rf"-({_CHAT_WORDS}|{_BASE_WORDS})$", "", one.id.rpartition("/")[2].lower())
    )
    pattern = re.compile(rf"([a-z-]+_|meta-)?{'[-_:]?'.join(map(re.escape, words))}{_OF_A_COPY}")
    found = []
    for model in local_models():
        is_ollamas, name = model.store == "Ollama", model.name.lower()
        # Ollama's library has the size in the tag, and a repository has it before any colon.
        own = Path(name.removeprefix("ollama:").split(":")[0]).name if "/" in name else name.removeprefix("ollama:")
        if model.paths and model.name != one.id and pattern.fullmatch(own):
            is_base = re.search(rf"-({_BASE_WORDS})\b", own) or not (is_ollamas or re.search(_CHAT_WORDS, own))
            is_other_kind = bool(one.chat_id) and bool(is_base) == (one.id == one.chat_id)
            # A type of one or two bits drafts poorly. Of the rest, the smallest is the quickest.
            found.append((is_other_kind, bool(re.search(r"q[12]_", name)), model.bytes, model.name))
    return min(found)[-1] if found else None


def _is_called(target: Checkpoint, name: str) -> bool:
    """A fine-tune's name often ends with its base's, and the base's head does not fit it."""
    return bool(re.fullmatch(rf"(Meta-)?{re.escape(name)}(-AWQ|-qat.*)?", target.original_name, re.IGNORECASE))
