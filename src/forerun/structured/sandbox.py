"""Tries a grammar in a child process, before this process compiles it.

llguidance recurses on chains of references, on an object's properties and on patterns, and some small schemas take it
exponential time or memory. No check of a schema's shape finds all of those, and each would end the whole process.
"""

import atexit
import contextlib
import hashlib
import json
import re
import time
from pathlib import Path
from typing import Any

from forerun import system
from forerun.errors import ForerunError, one_line
from forerun.structured.allowance import Allowance, shared_allowance
from forerun.system.children import ConfinedChild

PARSER_LIMITS = {"max_items_in_row": 20_000, "step_max_items": 1_000_000, "verbose_errors": False}
MAX_SECONDS = 5.0  # of processor time, for all the trials of one request. A server allows less
_MAX_MEMORY = 2**30
_MAX_FORCED_BYTES = 2**16  # llguidance tokenizes all that is forced again at each step
_OWN_COMPILING = 3  # times as long as the child's, since it is for a whole vocabulary
_IDLE_CHILDREN = 2
_REMEMBERED = 4096

# llguidance's words, and what they mean to someone who wrote only the schema.
_REASONS = {
    r"Unimplemented keys": "it is not supported",
    r"oneOf constraints": "a reply could fit two of its branches; use anyOf, or give each branch a constant tag",
    r"NoExtension": "it leads to a point where no text fits",
    r"[Tt]oo (many (?!digits)|large|big|expensive)|limit|fuel|Unable to determine|can't determine": "it is too complex",
    r"circular references": "a reference to what contains it cannot have other keywords beside it",
    r"decimal literal invalid": "a count is too large",
    r"panic": "the compiler fails on it",
}
_QUOTED = re.compile(r"[ \d]*\||\s*\^+$|\s+while processing|<non-verbose")

_idle: list[ConfinedChild] = []
_trials: dict[bytes, tuple[str, float]] = {}  # the fault and the seconds, by a digest of the salt and the grammar


class Sandbox:
    """One request's trials. They share an allowance of time with the calling thread's own work."""

    def __init__(self, salt: str | None = None) -> None:
        """Results are remembered within one salt, or timing would tell a tenant of another's schemas."""
        self._salt, self._allowance = salt, shared_allowance() or Allowance(MAX_SECONDS)
        self._allowance.resume()

    def seconds_left(self) -> float:
        return self._allowance.spend()

    def fault_of_rule(self, rule: str) -> str:
        """Why the right side of a Lark rule cannot be compiled, or fails on a few random replies. Empty if neither."""
        return self._fault(f"start: {rule}", samples_replies=True)

    def fault_of_grammar(self, lark: str) -> str:
        return self._fault(lark, samples_replies=False)

    def _fault(self, lark: str, samples_replies: bool) -> str:
        key = hashlib.sha256(json.dumps([self._salt, samples_replies, lark]).encode()).digest()
        seconds = self.seconds_left()
        if (trial := _trials.get(key)) is None:
            trial = _ask(lark, samples_replies, seconds)
            self._allowance.spend(trial[1])
            if len(_trials) >= _REMEMBERED:
                _trials.clear()
            _trials[key] = trial
        if not (samples_replies or trial[0]):  # the caller will compile it too, and cannot be stopped
            self._allowance.spend(_OWN_COMPILING * trial[1])
        return trial[0]


def reason_for(error: str) -> str:
    """Without llguidance's options, or the lines of a grammar that the user did not write."""
    lines = [line for line in error.splitlines() if not _QUOTED.match(line)]
    # An error in a pattern quotes the pattern first.
    text = next((line for line in reversed(lines) if line.startswith("error: ")), " ".join(lines))
    text = re.sub(r"^error: |at \d+\(\d+\): |failed to compile JSON schema: |Unsatisfiable schema: ", "", text)
    return next((reason for sign, reason in _REASONS.items() if re.search(sign, text)), one_line(ValueError(text)))


def llguidance() -> Any:
    """Imported when it is first needed, since that takes a while."""
    import llguidance

    return llguidance


def _ask(lark: str, samples_replies: bool, seconds: float) -> tuple[str, float]:
    """The fault, and the processor time that finding it took."""
    child, began, answer = _take_child(), time.monotonic(), b""
    try:
        if answer := child.ask(json.dumps([lark, samples_replies]).encode(), seconds):
            fault, seconds = json.loads(answer)
            return fault and reason_for(fault), seconds
        if child.exceeded == "time":
            return "", float("inf")
        if child.exceeded == "memory":
            return f"it needs more than {_MAX_MEMORY >> 30} GB to compile", time.monotonic() - began
        if child.exceeded == "stack":  # it has less than any thread here, so what it can compile, they can
            return "it is nested too deeply, or has too many properties or parts in a row", time.monotonic() - began
        raise ForerunError(f"the process that tries schemas and patterns ended with status {child.status}")
    finally:
        if answer and len(_idle) < _IDLE_CHILDREN:
            _idle.append(child)
        else:
            child.end()


def _take_child() -> ConfinedChild:
    with contextlib.suppress(IndexError):
        while (child := _idle.pop()).status is not None:
            child.end()
        return child
    settings = json.dumps({"limits": PARSER_LIMITS, "most_forced": _MAX_FORCED_BYTES})
    variables = {"PYTHONPATH": str(Path(llguidance().__file__).parent.parent), "RUST_BACKTRACE": "0"}
    try:
        return ConfinedChild(Path(__file__).with_name("sandbox_child.py"), settings, _MAX_MEMORY, variables)
    except OSError as error:
        raise ForerunError(f"structured output needs a child process, and {one_line(error)}") from error


def _disown() -> None:
    while _idle:
        _idle.pop().disown()


@atexit.register
def _end_all() -> None:
    while _idle:
        _idle.pop().end()


system.after_fork(_disown)
