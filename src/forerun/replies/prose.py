"""The grammar of free text in which markers may be shown or spoken of. It follows the automaton of `utils.markdown`.

No terminal can hold a special token, and one for the whole automaton is more than llguidance will compile. So a text is
a chain of runs, cut at each special token, backtick and tilde. There is a rule for each place that it reaches.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from forerun.replies.lark import ANY, Lark
from forerun.structured.grammar import text_rule
from forerun.utils.markdown import CLASSES, GAP, LINE, MENTION, TEXT, Place, step

Where = Place | Literal["prose", "anywhere"]

_CUTS = "`~"
_WITHIN_RUNS = [*(group[0] for group in CLASSES if group not in _CUTS), "x"]


class Prose:
    """One stretch of it. Each method that gives a rule gives one for the whole reply up to there."""

    def __init__(self, lark: Lark, start: str, shown: Iterable[str], unsaid: Iterable[str], first: str = "") -> None:
        """`shown` are the special tokens that code may hold, and prose may not spell the `unsaid`.

        `first` is a terminal that the first run must match too.
        """
        self._lark, self._unsaid = lark, " | ".join(map(text_rule, unsaid))
        self._at = {place: lark.name() for place in _reached(LINE, _CUTS)}  # after a run, which may be empty
        self._before_runs: dict[tuple[Place, str], list[str]] = defaultdict(list)
        self._spelt: list[tuple[str, Where, str]] = []
        self.resume(start, LINE, first)
        tokens = lark.one_of(filter(lark.is_special, shown))
        tokens = tokens and lark.rule(tokens)
        for place, rule in self._at.items():
            for cut in _CUTS:
                self.resume(f"{rule} {text_rule(cut)}", step(place, cut))
            if tokens and place.is_code:
                self.resume(f"{rule} {tokens}", step(place, "<"))

    def resume(self, rule: str, place: Place = TEXT, first: str = "") -> None:
        """More text may follow that rule."""
        self._before_runs[place, first].append(rule)

    def until(self, where: Where) -> str:
        return self._lark.rule(" | ".join(rule for place, rule in self._at.items() if _is_at(place, where)))

    def until_marker(self, where: Where, marker: str) -> str:
        """As a special token if it is one, or spelt out, since the reader cannot tell the two apart.

        A spelling ends a lazy lexeme, so no run goes past it.
        """
        lark = self._lark
        first, *rest = lark.pieces(marker)
        self._spelt.append((spelt := lark.name(), where, first))
        ways = [spelt, *([f"{self.until(where)} {lark.marker(first)}"] if lark.is_special(first) else [])]
        return f"({' | '.join(ways)}) {lark.marker(''.join(rest))}"

    def allow_mentions(self, openers: Iterable[str], closer: str, others: Iterable[str]) -> None:
        """`others` are the special tokens that may stand between words, whatever follows."""
        lark = self._lark
        mention = lark.rule(" | ".join(self.until_marker(GAP, opener) for opener in openers))
        self.resume(mention, first=f"(/{MENTION}/{f' | {text_rule(closer)}' if closer else ''}) {ANY}")
        if lark.is_special(closer):
            self.resume(f"{mention} {lark.marker(closer)}")
        if tokens := lark.one_of(filter(lark.is_special, others)):
            self.resume(f"{self._at[GAP]} {tokens}")

    def finish(self) -> None:
        """Writes the rules, now that every place from which the text may go on is known."""
        lark, ways = self._lark, defaultdict(list)
        for (place, first), rules in self._before_runs.items():
            before = lark.rule(" | ".join(rules))
            for end in _reached(place):
                ways[self._at[end]].append(f"{before} {self._run(place, end, first)}")
            for name, where, marker in self._spelt:
                if run := self._run(place, where, first):
                    ways[name].append(f"{before} {lark.rule(f'{run} {text_rule(marker)}', '[lazy]')}")
        lark.lines += (f"{name}: {' | '.join(own)}" for name, own in ways.items())

    def _run(self, place: Place, where: Where, first: str) -> str:
        """Empty if none leads there."""
        if not (body := _pattern(place, where)):
            return ""
        body = self._lark.terminal(body)
        if self._unsaid and (prose := _pattern(place, "prose")):
            body += f" & ~({self._lark.terminal(prose)} ({self._unsaid}) {ANY})"
        return self._lark.terminal(body + (f" & ({first})" if first else ""))


def _is_at(place: Place, where: Where) -> bool:
    return where in ("anywhere", place) or (where == "prose" and not place.is_code)


@functools.cache
def _pattern(place: Place, where: Where) -> str:
    ends = frozenset(end for end in _reached(place) if _is_at(end, where))
    if len(ends) == len(_reached(place)):
        return f"/[^{_CUTS}]*/"
    return f"/(?:{_runs(place, ends)})/" if ends else ""


@functools.cache
def _reached(start: Place, cuts: str = "") -> list[Place]:
    """By a run, or by a text that may have those cuts."""
    places = [start]
    for place in places:  # it grows as it is read
        places += dict.fromkeys(one for each in (*cuts, *_WITHIN_RUNS) if (one := step(place, each)) not in places)
    return places


def _runs(start: Place, ends: frozenset[Place]) -> str:
    """A regular expression for those that lead to one of the ends, found by eliminating one place at a time.

    The commonest place goes last. Each word then brings llguidance's lexer to the same state, whose mask it has kept.
    """
    rows: dict[Place | None, dict[Place | None, str]] = {None: {start: ""}}  # None is before and after the run
    for place in _reached(start):
        leads = defaultdict(list)
        for character in _WITHIN_RUNS:
            leads[step(place, character)].append(character)
        rows[place] = {end: _any_of(characters) for end, characters in leads.items()}
        rows[place] |= {None: ""} if place in ends else {}
    latest_first = _reached(start)[::-1]
    for middle in sorted(latest_first, key=lambda place: (place == TEXT, not place.run)):
        onward = rows.pop(middle)
        loop = f"(?:{onward.pop(middle)})*" if middle in onward else ""
        for row in rows.values():
            if (lead := row.pop(middle, None)) is not None:
                for end, way in onward.items():
                    row[end] = f"(?:{row[end]}|{lead}{loop}{way})" if end in row else lead + loop + way
    return rows[None][None]


def _any_of(characters: list[str]) -> str:
    is_negated = "x" in characters
    members = "".join(group for group in CLASSES if (group[0] in characters) != is_negated)
    escaped = "".join(f"\\x{ord(one):02x}" for one in members).replace("".join(f"\\x3{n}" for n in range(10)), "0-9")
    return f"[{'^' if is_negated else ''}{escaped}]"
