"""Refuses a model that writes no text, from its small files, so before its weights are downloaded."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from forerun.errors import ModelError
from forerun.loader.families.config import check_sizes
from forerun.loader.json_files import read_json

# By the class that the config names. An encoder that is saved bare gives embeddings.
_KINDS = {
    r".*For(Sequence|Token|Image|Audio)Classification|.*ForRewardModel.*": "a classifier or a reranker",
    r".*ForMaskedLM": "an encoder that fills in masked words",
    r".*([Bb]ert|BERT|Electra|MPNet|Encoder|Embedding)\w*?(?<!LMHead)Model|(CLIP|Siglip2?)Model": "an embedding model",
}


def check_writes_text(name: str, folder: Path) -> None:
    config = read_json(folder / "config.json") or {}
    with suppress(OSError):  # sentence-transformers lists its steps, whatever the architecture beneath
        if (modules := folder / "modules.json").is_file() and b'.Pooling"' in modules.read_bytes():
            refuse(name, "an embedding model")
    classes = config.get("architectures")
    for pattern, kind in _KINDS.items():
        if classes and isinstance(classes, list) and all(re.fullmatch(pattern, f"{one!s:.100}") for one in classes):
            refuse(name, kind)
    try:
        check_sizes(config)
    except ValueError as error:
        raise ModelError(f"the config.json of {name} cannot be run: {error}") from None


def refuse(name: str, kind: str) -> NoReturn:
    raise ModelError(f"{name} is {kind}, and Forerun runs only models that write text; choose a chat or base model")
