"""Turns a grammar in llama.cpp's GBNF into a Lark rule, with llguidance's converter.

GBNF has no lexer, and llguidance's takes the longest match and never goes back. So that both admit the same texts, a
grammar without recursion becomes one lexeme, and in any other each character is a lexeme.
"""

import re

from forerun.errors import OptionError, one_line

MAX_RULES = 1000  # the converter takes quadratic time
_PIECE = re.compile(r'"(?:\\.|[^"\\])*+"|\[(?:\\.|[^\]\\])*+\]|\{[\d\s,]*+\}|#[^\r\n]*+|[\w-]++|.', re.DOTALL)
_CHARACTER = re.compile(r"\\x[\da-fA-F]{2}|\\u[\da-fA-F]{4}|\\U[\da-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{mark: mark for mark in '\\"[]-'}}
_ANY = "[\\x00-\U0010ffff]"  # in Lark a dot matches no line end
_STRING_OR_TERMINAL = re.compile(r'/\[[^/]*\]/|"([^"]*)"|\bR\d+\b')


def gbnf_rule(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if grammar.count("::=") > MAX_RULES:
        raise OptionError(f"the grammar has more than {MAX_RULES} rules")
    names = {"root": "r0"}  # in Lark, names that differ only in their case would clash

    def respelt(piece: re.Match[str]) -> str:
        text = piece[0]
        if text[0] in '"[' and len(text) > 1:
            return text[0] + _CHARACTER.sub(_plain, text[1:-1]) + text[-1]
        if text[0].isalnum() or text[0] in "_-":
            return names.setdefault(text, f"r{len(names)}")
        return "" if text[0] == "#" else _ANY if text == "." else text

    try:
        lark = gbnf_to_lark(_PIECE.sub(respelt, grammar) + "\nroot ::= r0")
    except Exception as error:  # the converter raises plain exceptions
        given = {new: old for old, new in names.items()}
        cause = re.sub(r"\br\d+\b", lambda name: given.get(name[0], name[0]), one_line(error))
        cause = re.sub(r"(at line \d+),.*", r"\1", cause)  # it quotes the respelt text
        raise OptionError(f"the grammar is not valid GBNF: {cause}") from None
    is_one_lexeme = "start: R0" in lark
    return f"%lark {{\n{lark if is_one_lexeme else _STRING_OR_TERMINAL.sub(_by_character, lark)}\n}}"


def _plain(found: re.Match[str]) -> str:
    """The converter spoils some escapes, and Rust's character classes give a meaning to && and ~~."""
    text = found[0]
    if text in ("^", "-"):  # which a character class needs as they are
        return text
    if len(text) == 2 and text[1] not in _ESCAPES:
        raise ValueError(f"it has the unknown escape {text}")
    code = int(text[2:], 16) if len(text) > 2 else ord(_ESCAPES[text[1]] if len(text) == 2 else text)
    if 0xD800 <= code <= 0xDFFF or code > 0x10FFFF:
        raise ValueError(f"{text} is not a character")
    return chr(code) if code >= 0x80 or chr(code).isalnum() else f"\\x{code:02x}"


def _by_character(found: re.Match[str]) -> str:
    if found[1]:
        return "(" + " ".join(f'"{one}"' for one in _CHARACTER.findall(found[1])) + ")"
    return found[0].lower() if found[0][0] == "R" else found[0]
