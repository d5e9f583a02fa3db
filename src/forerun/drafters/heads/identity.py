"""Tells whether a head, or samples, were made for this target."""

import re
from typing import NamedTuple

import numpy as np

from forerun.errors import DrafterError
from forerun.models import Model
from forerun.ops.arrays import Array, take_rows, to_float32
from forerun.utils.log import notice

_ROWS, _COLUMNS = 8, 16
_LEAST_LIKENESS = 0.8  # fine-tuning and quantising leave embeddings nearer than this, and another model's are near 0


class Identity(NamedTuple):
    """What is known of a target. None is unknown."""

    name: str | None = None
    hidden: int | None = None
    vocabulary: int | None = None
    layers: int | None = None
    fingerprint: list[float] | None = None  # a few numbers of its embeddings


def fingerprint(embedding: Array, vocabulary: int) -> list[float]:
    tokens = np.arange(1, _ROWS + 1) * (vocabulary // (2 * _ROWS))  # the last ids are often untrained
    return [float(f"{x:.4g}") for x in to_float32(take_rows(embedding, tokens))[:, :_COLUMNS].flatten().tolist()]


def identity_of(target: Model) -> Identity:
    spec, numbers = target.spec, fingerprint(target.embeddings().embedding, target.spec.vocabulary)
    return Identity(target.checkpoint.name, spec.hidden, spec.vocabulary, spec.layers, numbers)


def check_made_for(what: str, made_for: Identity, target: Identity) -> None:
    """A name proves nothing, since models are copied and renamed, so another name gets only a notice."""
    refusal = f"{what} was made for {made_for.name or 'another model'}, and not for {target.name}"
    for field, words in (("hidden", "hidden size"), ("vocabulary", "vocabulary"), ("layers", "count of layers")):
        theirs, ours = getattr(made_for, field), getattr(target, field)
        if theirs is not None and theirs != ours:
            raise DrafterError(f"{refusal}: the {words} is {theirs!r} for one and {ours} for the other")
    if made_for.fingerprint is not None and not is_alike(made_for.fingerprint, target.fingerprint or []):
        raise DrafterError(f"{refusal}: their embeddings differ")
    if made_for.name and _short(made_for.name) != _short(target.name):
        notice(
            f"{what} names {made_for.name} as its target; fewer of its tokens will be accepted if {target.name} differs"
        )


def is_alike(a: list[float], b: list[float]) -> bool:
    return a == b or (len(a) == len(b) and bool(np.dot(a, b) > _LEAST_LIKENESS * np.linalg.norm(a) * np.linalg.norm(b)))


def _short(name: str | None) -> str:
    return re.split(r"[/\\]", (name or "").rstrip("/\\"))[-1].lower()
