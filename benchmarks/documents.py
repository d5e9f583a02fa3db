"""Long texts for the benchmarks: the articles of Spec-Bench's summarization prompts, and then its RAG passages."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from forerun.bench.prompts import read_prompts


def document(
    file: Path | None, tokenizer: Any, tokens: int, without: Collection[object] = (), start: float = 0.0
) -> list[int]:
    """`without` has the ids of prompts to leave out. It begins after this share of the articles, and wraps round."""
    prompts = [one for one in read_prompts(file) if one.id not in without]
    articles, passages = ([one for one in prompts if one.category == kind] for kind in ("summarization", "rag"))
    first = int(start * len(articles))
    texts = (one.turns[0].removeprefix("Summarize: ") for one in (*articles[first:], *articles[:first], *passages))
    encoded = tokenizer.encode("\n\n".join(texts))
    if len(encoded) < tokens:
        raise SystemExit(f"the text needs {tokens} tokens of articles and passages, and the file has {len(encoded)}")
    return list(encoded[:tokens])
