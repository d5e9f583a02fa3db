"""Fits a user's own drafter to the engine. It sees torch tensors on every backend, and may leave out any hook."""

from dataclasses import replace
from typing import Any

from forerun.draft import BaseDrafter, Budget, Draft, Drafter, DrafterContext, Sequence, Step, Tap, propose_checked
from forerun.errors import DrafterError, OptionError
from forerun.ops.arrays import to_torch
from forerun.utils.imports import require

_FLAGS = ("wants_prompt_logits", "runs_model", "overrides", "caches_prefixes")
_LOGITS = ("logits", "prompt_logits", "probe_logits")


def check_custom(drafter: object) -> Drafter:
    if not isinstance(drafter, Drafter) or isinstance(drafter, type):
        raise OptionError(
            "drafter must be a name, an object with taps, attach, propose, observe and release, "
            f"or a list of those, not {drafter!r}"
        )
    if not (isinstance(drafter.taps, tuple | list) and all(isinstance(tap, Tap) for tap in drafter.taps)):
        raise DrafterError(f"{type(drafter).__name__}.taps must be a tuple of Tap, not {drafter.taps!r}")
    require("a drafter of your own", "torch")
    return drafter


class CustomDrafter(BaseDrafter):
    """One without `BaseDrafter` may have `backlog_seconds(seqs)`, and be told `spare_seconds` and `is_resting`."""

    def __init__(self, drafter: Drafter, context: DrafterContext) -> None:
        self._drafter: Any = drafter
        self._backend, self._vocabulary = context.target.backend, context.target.spec.vocabulary
        self.taps = tuple(drafter.taps)
        self._read_flags()

    def attach(self, seq: Sequence, cached: int) -> None:
        self._drafter.attach(seq, cached)

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        drafts = propose_checked(self._drafter, seqs, budgets, self._vocabulary)
        return [_with_states(draft, self._backend.asarray) for draft in drafts]

    def observe(self, step: Step) -> None:
        advances = []
        for one in step.advances:
            logits: dict[str, Any] = {name: to_torch(getattr(one, name)) for name in _LOGITS}
            advances.append(one._replace(draft=_with_states(one.draft, to_torch), **logits))
        self._drafter.observe(step._replace(advances=advances, taps={tap: to_torch(x) for tap, x in step.taps.items()}))
        self._read_flags()

    def release(self, seq: Sequence) -> None:
        self._drafter.release(seq)

    def most_cached(self, seq: Sequence, cached: int) -> int:
        return int(self._hook("most_cached")(seq, cached))

    def has_match(self, seq: Sequence, tokens: int) -> bool:
        return bool(self._hook("has_match")(seq, tokens))

    def catch_up_seconds(self, seqs: list[Sequence], spare_seconds: float) -> float:
        if not hasattr(self._drafter, "backlog_seconds"):
            return float(self._hook("catch_up_seconds")(seqs, spare_seconds))
        if hasattr(self._drafter, "spare_seconds"):
            self._drafter.spare_seconds = spare_seconds
        return float(self._drafter.backlog_seconds(seqs))

    def read_prompts(self, seqs: list[Sequence]) -> bool:
        return bool(self._hook("read_prompts")(seqs))

    def back_off(self, is_backed_off: bool) -> None:
        if hasattr(self._drafter, "is_resting"):
            self._drafter.is_resting = is_backed_off
        self._hook("back_off")(is_backed_off)

    def forget(self) -> None:
        self._hook("forget")()

    def _hook(self, name: str) -> Any:
        return getattr(self._drafter, name, None) or getattr(super(), name)

    def _read_flags(self) -> None:
        for flag in _FLAGS:
            setattr(self, flag, bool(getattr(self._drafter, flag, False)))


def _with_states(draft: Draft, convert: Any) -> Draft:
    return replace(draft, resume=draft.resume._replace(states=convert(draft.resume.states))) if draft.resume else draft
