"""Long texts for the benchmarks: the articles of Spec-Bench's summarization prompts, joined."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from forerun.bench.prompts import read_prompts


def document(
    file: Path | None, tokenizer: Any, tokens: int, without: Collection[object] = (), start: float = 0.0
) -> list[int]:
    """`without` has the ids of prompts to leave out. It begins after this share of the articles, and wraps round."""
    articles = [one for one in read_prompts(file) if one.category == "summarization" and one.id not in without]
    first = int(start * len(articles))
    articles = articles[first:] + articles[:first]
    encoded = tokenizer.encode("\n\n".join(one.turns[0].removeprefix("Summarize: ") for one in articles))
    if len(encoded) < tokens:
        raise SystemExit(f"the text needs {tokens} tokens of summarization prompts, and the file has {len(encoded)}")
    return list(encoded[:tokens])
