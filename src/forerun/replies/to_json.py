"""Reads a call's arguments in any notation, and gives them out as JSON text while they are being written."""

import codecs
import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from forerun.replies.notation import AFTER_PYTHON_STRING, GEMMA_QUOTE, PYTHON_CONSTANTS, Notation
from forerun.replies.scanner import Reading, Scanner
from forerun.structured.json_schema import Node

Alternatives = Mapping[str | None, list[Node]]

_HEX = "[0-9a-fA-F]"
_ESCAPE = re.compile(rf"""\\(?:[\\'"abfnrtv]|x{_HEX}{{2}}|u{_HEX}{{4}}|U000{_HEX}{{5}})""")
# The next piece of a string in Python. A backslash that starts no escape stands for itself.
_PIECE = re.compile(rf"""[^'"\\]+|"|'+(?=[^'])|{_ESCAPE.pattern}|\\(?=[^xuU]|.{_HEX}*+.)""", re.DOTALL)
_WORD = re.compile(r"[^:=,)\]}]*(?=[:=,)\]}])")
_PUNCTUATION = {"(": "{", ")": "}", ",": ", ", ":": ": ", "=": ": ", " ": ""} | {one: one for one in "{}[]"}


class ArgumentsReader:
    """Each method returns whether it reached the end of what it reads."""

    def __init__(self, scanner: Scanner, emit: Callable[[str], object]) -> None:
        self._text, self._emit = scanner, emit

    def read(self, notation: Notation, alternatives: Alternatives, ends: Collection[str]) -> Reading[bool]:
        """`ends` are what may follow the arguments."""
        if notation.strings == "bare":
            return self._tagged(notation, alternatives, ends)
        return self._json() if notation.strings == "json" else self._literal(notation)

    def _json(self) -> Reading[bool]:
        depth, in_string, is_escaped = 0, False, False
        while (yield from self._text.next_character()):
            for at, character in enumerate(self._text.held):
                if in_string:
                    in_string = is_escaped or character != '"'
                    is_escaped = not is_escaped and character == "\\"
                else:
                    in_string = character == '"'
                    depth += (character in "{[") - (character in "}]")
                    if depth == 0:
                        self._emit(self._text.take(at + 1))
                        return True
            self._emit(self._text.take(len(self._text.held)))
        return False

    def _literal(self, notation: Notation) -> Reading[bool]:
        text, depth = self._text, 0
        while character := (yield from text.next_character()):
            if character in _PUNCTUATION:
                self._emit(_PUNCTUATION[text.take(1)])
                depth += (character in "({[") - (character in ")}]")
                if depth == 0:
                    return True
            elif notation.strings == "gemma" and (yield from text.skip([GEMMA_QUOTE])):
                yield from self._string([GEMMA_QUOTE])
            elif character in "'\"":
                yield from self._python_string()
            elif (word := (yield from text.match(_WORD))) is None:
                return False
            else:
                self._emit(_quoted(word) if text.held[0] in ":=" else PYTHON_CONSTANTS.get(word, word))
        return False

    def _python_string(self) -> Reading[None]:
        text = self._text
        quote = text.take(1)
        self._emit('"')
        while piece := (yield from text.match(_PIECE)):
            if piece[0] == quote and (quote == '"' or text.held[0] in AFTER_PYTHON_STRING):
                self._emit(f'{piece[1:]}"')
                return
            self._emit(_quoted(codecs.decode(piece, "unicode_escape") if _ESCAPE.match(piece) else piece)[1:-1])
        text.take(len(text.held))

    def _tagged(self, notation: Notation, alternatives: Alternatives, ends: Collection[str]) -> Reading[bool]:
        text, separator = self._text, ""
        self._emit("{")
        while (found := (yield from text.peek([notation.before, *ends]))) == notation.before:
            text.take(len(found))
            pieces: list[str] = []
            if not (yield from text.until([notation.between], pieces.append)):
                return False
            self._emit(f"{separator}{_quoted(key := ''.join(pieces))}: ")
            separator = ", "
            yield from self._bare_value(notation, alternatives.get(key) or alternatives.get(None) or [Node()])
        if found:
            self._emit("}")
        return bool(found)

    def _bare_value(self, notation: Notation, nodes: list[Node]) -> Reading[None]:
        types = {kind for node in nodes for kind in node.possible_types}
        if types == {"string"}:
            yield from self._string(notation.after)
            return
        pieces: list[str] = []
        if "string" not in types and (yield from self._text.peek("{[")):
            yield from self._json()  # a string within it may spell the closing tag
            yield from self._text.skip(notation.after)
        elif (yield from self._text.until(notation.after, pieces.append)):
            self._emit(_typed("".join(pieces), nodes))

    def _string(self, ends: Collection[str]) -> Reading[None]:
        self._emit('"')
        if (yield from self._text.until(ends, lambda piece: self._emit(_quoted(piece)[1:-1]))):
            self._emit('"')


def _typed(text: str, nodes: list[Node]) -> str:
    """Text that could be a string or some other value is the other value, if the schema allows that."""
    spelt = PYTHON_CONSTANTS.get(text, text)
    with suppress(ValueError, RecursionError):
        value = json.loads(spelt)
        json.dumps(value, allow_nan=False)
        if not isinstance(value, str) and any(node.admits(value) for node in nodes):
            return spelt
    return _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
