"""`forerun corpus`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from forerun.cli.options import DEFAULT_MODEL, AsJson, Lora, Revision, TrustsCode
from forerun.errors import CorpusError


def corpus(
    path: Annotated[Path, Argument(help="The corpus. It is made if it does not exist.")],
    files: Annotated[list[Path] | None, Argument(help="Text files, or logs named .json, .jsonl, .csv or .tsv.")] = None,
    model: Annotated[str, Option(help="The model whose tokenizer to use. Its weights are not loaded.")] = DEFAULT_MODEL,
    revision: Revision = None,
    lora: Lora = None,
    trust_remote_code: TrustsCode = False,
    as_json: AsJson = False,
) -> None:
    """Add text or logged replies to a corpus for --corpus, and print its size."""
    from forerun.suffix.logs import read_replies

    if not files and not path.exists():
        raise CorpusError(f"there is no corpus {path}; name the files to make it from")
    replies = [reply for file in files or () for reply in read_replies(file)]
    if files and not replies:
        raise CorpusError("a batch's requests hold no replies; give its file of results")

    from forerun.loader import open_checkpoint
    from forerun.suffix.corpus import Corpus

    tokenizer = open_checkpoint(model, trust_remote_code, revision, lora).tokenizer
    store = Corpus(path, tokenizer.get_vocab())
    encoded = (tokenizer.encode(reply, add_special_tokens=False, verbose=False) for reply in replies)
    texts = store.add(encoded) if replies else store.read()
    size = {"texts": len(texts), "tokens": sum(map(len, texts))}
    print(json.dumps(size) if as_json else f"{path} holds {size['texts']} texts of {size['tokens']} tokens in all")
