"""Turns a grammar in llama.cpp's GBNF into a Lark rule, with llguidance's converter."""

import re

from forerun.errors import OptionError, one_line

MAX_RULES = 1000  # the converter takes quadratic time
_PIECE = re.compile(r'"(?:\\.|[^"\\])*+"|\[(?:\\.|[^\]\\])*+\]|\{[\d\s,]*+\}|#[^\r\n]*+|[\w-]++|.', re.DOTALL)
_CHARACTER = re.compile(r"\\x[\da-fA-F]{2}|\\u[\da-fA-F]{4}|\\U[\da-fA-F]{8}|\\.|[\x00-\x1f\x7f&~]", re.DOTALL)
_ANY = "[\\x00-\U0010ffff]"  # in Lark a dot matches no line end


def gbnf_rule(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if grammar.count("::=") > MAX_RULES:
        raise OptionError(f"the grammar has more than {MAX_RULES} rules")
    names = {"root": "r0"}  # in Lark, names that differ only in their case would clash

    def respelt(piece: re.Match[str]) -> str:
        text = piece[0]
        if text[0] in '"[':
            return _CHARACTER.sub(_plain, text)
        if text[0].isalnum() or text[0] in "_-":
            return names.setdefault(text, f"r{len(names)}")
        return "" if text[0] == "#" else _ANY if text == "." else text

    try:
        # Under a root of its own, a grammar without recursion becomes one lexeme, so none of it is matched greedily.
        lark = gbnf_to_lark(_PIECE.sub(respelt, grammar) + "\nroot ::= r0")
    except Exception as error:  # the converter raises plain exceptions
        given = {new: old for old, new in names.items()}
        cause = re.sub(r"\br\d+\b", lambda name: given.get(name[0], name[0]), one_line(error))
        cause = re.sub(r"(at line \d+),.*", r"\1", cause)  # it quotes the respelt text
        raise OptionError(f"the grammar is not valid GBNF: {cause}") from None
    return f"%lark {{\n{lark}\n}}"


def _plain(found: re.Match[str]) -> str:
    """The converter spoils \\u, and Rust's character classes give a meaning to && and ~~."""
    text = found[0]
    if len(text) == 2:
        return r"\x2d" if text == r"\-" else text
    code = int(text[2:], 16) if len(text) > 2 else ord(text)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
