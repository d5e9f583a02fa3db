"""Tells a misspelt field from one that is only unknown."""

from collections.abc import Iterable

# Fields of other servers that happen to be close to one of ours.
_REAL = {"speed", "mode", "models", "typ_p", "typical", "tfs", "top_n", "context", "function_calls", "functions"}


def meant_by(name: str, known: Iterable[str]) -> str | None:
    """The nearest known field, if they differ only in case and separators, and by a slip or two."""
    if name in _REAL or len(name) > 64:
        return None
    given, plain = _plain(name), {_plain(one): one for one in known}
    for slips, shortest in ((0, 0), (1, 4), (2, 9)):
        for spelling, field in plain.items():
            if len(spelling) >= shortest and _is_within(given, spelling, slips):
                return field
    return None


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _is_within(a: str, b: str, slips: int) -> bool:
    """A slip adds, drops or changes a letter, or swaps two."""
    if not slips or abs(len(a) - len(b)) > slips:
        return a == b
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:]), *([(a[2:], b[2:])] if a[:2] == b[1::-1] else [])]
    return any(_is_within(*pair, slips - 1) for pair in rests)
