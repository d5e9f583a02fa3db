"""Records the README's animation: one reply, with and without speculation, at the pace that it really had."""

import argparse
import re
import time
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import NamedTuple

from contenders import TARGET

from forerun import LLM, SamplingParams

PROMPT = "Write a Python function that tests whether a number is prime, and explain how it works."
COLUMNS, LETTER, LINE, MARGIN = 56, 7.3, 16, 16  # all but the first in pixels
PAUSE = 3  # seconds, before it starts again
STYLE = "text{font:12px monospace;white-space:pre;fill:#1f2328}.guessed{fill:#1f6feb}.title{font-weight:bold}"


class Token(NamedTuple):
    seconds: float  # since the request
    text: str
    was_guessed: bool


def record(llm: LLM, prompt: str, max_tokens: int) -> list[Token]:
    """After another prompt has paged the weights in. Nothing is kept of that."""
    params = SamplingParams(max_tokens=max_tokens, temperature=0)
    llm.chat([{"role": "user", "content": "Say hello."}], params)
    llm.reset()
    began = time.perf_counter()
    return [
        Token(time.perf_counter() - began, text, source is not None)
        for chunk in llm.stream([{"role": "user", "content": prompt}], params)
        for text, source in chunk.pieces
    ]


def wrapped(tokens: list[Token]) -> list[list[Token]]:
    lines: list[list[Token]] = [[]]
    for token in tokens:
        for part in filter(None, re.split("(\n)", token.text)):
            width = sum(len(one.text) for one in lines[-1])
            if (
                part == "\n"
                or (part.startswith(" ") and width + len(part) > COLUMNS - 6)
                or width + len(part) > COLUMNS
            ):
                lines.append([])
                part = part.removeprefix(" ").removeprefix("\n")
            lines[-1].append(token._replace(text=part))
    return lines


def column(title: str, tokens: list[Token], left: float, period: float) -> Iterator[str]:
    def appearing(token: Token) -> str:
        timing = f'keyTimes="0;{token.seconds / period:.4f}" dur="{period:.1f}s" repeatCount="indefinite"'
        animation = f'<animate attributeName="fill-opacity" values="0;1" calcMode="discrete" {timing}/>'
        kind = ' class="guessed"' * token.was_guessed
        return f"<tspan{kind}>{escape(token.text)}{animation}</tspan>"

    total = Token(tokens[-1].seconds, f": {tokens[-1].seconds:.1f} seconds", False)
    yield f'<text class="title" x="{left:.0f}" y="{MARGIN + LINE}">{title}{appearing(total)}</text>'
    for number, line in enumerate(wrapped(tokens), 3):
        yield f'<text x="{left:.0f}" y="{MARGIN + number * LINE}">{"".join(map(appearing, line))}</text>'


def animation(plain: list[Token], drafted: list[Token]) -> str:
    period, half = max(plain[-1].seconds, drafted[-1].seconds) + PAUSE, COLUMNS * LETTER + 2 * MARGIN
    size = f'width="{2 * half:.0f}" height="{2 * MARGIN + (len(wrapped(plain)) + 2) * LINE}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" xml:space="preserve" {size}>',
        f'<style>{STYLE}</style><rect {size} fill="#f6f8fa"/>',
        *column("Without speculation", plain, MARGIN, period),
        *column("With it", drafted, MARGIN + half, period),
    ]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent.parent / "docs/reply.svg")
    options = parser.parse_args()
    with LLM(options.model) as llm:
        plain, drafted = (record(one, options.prompt, options.max_tokens) for one in (llm.with_drafter("none"), llm))
    if [token.text for token in plain] != [token.text for token in drafted]:
        raise SystemExit("speculation changed the text")
    options.out.write_text(animation(plain, drafted), "utf-8")
    print(f"{len(plain)} tokens took {plain[-1].seconds:.1f} s, and {drafted[-1].seconds:.1f} s with speculation")


if __name__ == "__main__":
    main()
