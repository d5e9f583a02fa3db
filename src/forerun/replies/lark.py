"""Writes a grammar in llguidance's Lark, in which a special token can be named only by its id."""

import re
from collections.abc import Iterable

from forerun.replies.forms import ID
from forerun.structured.grammar import Vocabulary, text_rule

ANY = "/(?s:.*)/"
MARKUP = re.compile(rf"(<[^<>]+>|\[/?[A-Z_]+\]|{ID})")  # what may be one token


class Lark:
    """Gathers definitions. Each method gives what refers to its own."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.lines: list[str] = []
        self._names = 0
        self._terminals: dict[str, str] = {}

    def name(self) -> str:
        """For a rule that is defined later."""
        self._names += 1
        return f"later{self._names}"

    def is_special(self, text: str) -> bool:
        return self._vocabulary.special_id(text) is not None

    def rule(self, body: str, attributes: str = "") -> str:
        self.lines.append(f"{(name := f'rule{len(self.lines)}')}{attributes}: {body}")
        return name

    def terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._terminals[body] = f"TEXT{len(self.lines)}"
            self.lines.append(f"{self._terminals[body]}: {body}")
        return self._terminals[body]

    def marker(self, text: str) -> str:
        return " ".join(map(self._piece, self.pieces(text)))

    def one_of(self, markers: Iterable[str]) -> str:
        spellings = dict.fromkeys(markers)
        choices = " | ".join(map(self.marker, filter(None, spellings)))
        return choices and f"({choices}){'?' if '' in spellings else ''}"

    def without(self, markers: Iterable[str], text: str = ANY) -> str:
        """Free text never spells a marker, so the reader finds just those that the grammar saw."""
        return self.terminal(" & ".join([text, *(f"~({ANY} {text_rule(one)} {ANY})" for one in markers if one)]))

    def until(self, text: str, marker: str) -> str:
        """The terminal `text`, up to and with the first marker."""
        first, *rest = self.pieces(marker)
        is_special = self.is_special(first)
        start = f"{text} {self._piece(first)}" if is_special else self.rule(f"{text} {text_rule(first)}", "[lazy]")
        return " ".join([start, *map(self._piece, rest)])

    def pieces(self, text: str) -> list[str]:
        """Special tokens, ids, and the whole runs of text between them."""
        pieces = [""]
        for part in MARKUP.split(text):
            if part == ID or self.is_special(part):
                pieces += [part, ""]
            else:
                pieces[-1] += part
        return list(filter(None, pieces))

    def _piece(self, piece: str) -> str:
        if piece == ID:
            return f"/[a-zA-Z0-9]{{{len(ID)}}}/"
        token = self._vocabulary.special_id(piece)
        return text_rule(piece) if token is None else f"<[{token}]>"
