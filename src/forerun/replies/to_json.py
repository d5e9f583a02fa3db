"""Reads a call's arguments in any notation, and gives them out as JSON text while they are being written."""

import codecs
import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from forerun.replies.notation import GEMMA_QUOTE, PYTHON_CONSTANTS, PYTHON_STRING, Notation
from forerun.replies.notation_grammar import type_of
from forerun.replies.scanner import Reading, Scanner

_PYTHON_STRING = re.compile(rf"(?>{PYTHON_STRING})(?=[,)\]}}:])")
_ESCAPE = re.compile(r"""\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5})""")
_WORD = re.compile(r"[^:=,)\]}]*(?=[:=,)\]}])")
_PUNCTUATION = {"(": "{", ")": "}", ",": ", ", ":": ": ", "=": ": ", " ": ""} | {one: one for one in "{}[]"}


class ArgumentsReader:
    """Each method returns whether it reached the end of what it reads."""

    def __init__(self, scanner: Scanner, emit: Callable[[str], object]) -> None:
        self._text, self._emit = scanner, emit

    def read(self, notation: Notation, types: Mapping[str, set[str]], ends: Collection[str]) -> Reading[bool]:
        """`ends` are what may follow the arguments."""
        if notation.strings == "bare":
            return self._tagged(notation, types, ends)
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
            elif (word := (yield from text.match(_PYTHON_STRING if character in "'\"" else _WORD))) is None:
                return False
            elif character in "'\"":
                self._emit(_quoted(_ESCAPE.sub(lambda escape: codecs.decode(escape[0], "unicode_escape"), word[1:-1])))
            else:
                self._emit(_quoted(word) if text.held[0] in ":=" else PYTHON_CONSTANTS.get(word, word))
        return False

    def _tagged(self, notation: Notation, types: Mapping[str, set[str]], ends: Collection[str]) -> Reading[bool]:
        text, separator = self._text, ""
        self._emit("{")
        while (found := (yield from text.peek([notation.before, *ends]))) == notation.before:
            text.take(len(found))
            pieces: list[str] = []
            if not (yield from text.until([notation.between], pieces.append)):
                return False
            self._emit(f"{separator}{_quoted(key := ''.join(pieces))}: ")
            separator = ", "
            yield from self._bare_value(notation, types.get(key))
        if found:
            self._emit("}")
        return bool(found)

    def _bare_value(self, notation: Notation, types: set[str] | None) -> Reading[None]:
        if types == {"string"}:
            yield from self._string(notation.after)
            return
        pieces: list[str] = []
        if types and "string" not in types and (yield from self._text.peek("{[")):
            yield from self._json()  # a string within it may spell the closing tag
            yield from self._text.skip(notation.after)
        elif (yield from self._text.until(notation.after, pieces.append)):
            self._emit(_typed("".join(pieces), types))

    def _string(self, ends: Collection[str]) -> Reading[None]:
        self._emit('"')
        if (yield from self._text.until(ends, lambda piece: self._emit(_quoted(piece)[1:-1]))):
            self._emit('"')


def _typed(text: str, types: set[str] | None) -> str:
    """Text that could be a string or some other value is the other value, if the schema allows that."""
    spelt = PYTHON_CONSTANTS.get(text, text)
    with suppress(ValueError, RecursionError):
        value = json.loads(spelt)
        json.dumps(value, allow_nan=False)
        if not isinstance(value, str) and (types is None or type_of(value) in types):
            return spelt
    return _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
