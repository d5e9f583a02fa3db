"""Loads the tokenizer that was saved beside a model."""

from tokenizers import decoders
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from forerun.errors import ModelError, one_line
from forerun.loader.files import read_json
from forerun.loader.hub import ModelFiles
from forerun.utils.files import read_text

Tokenizer = PreTrainedTokenizerBase

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def has_tokenizer(files: ModelFiles) -> bool:
    return any((files.folder / name).is_file() for name in _FILES)


def read_tokenizer(files: ModelFiles, config: PreTrainedConfig, trusts_code: bool) -> Tokenizer:
    if not has_tokenizer(files) and not (trusts_code and (files.folder / "tokenizer_config.json").is_file()):
        raise ModelError(f"{files.name} has no tokenizer; save one beside the weights with `save_pretrained`")
    try:
        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(
            files.plain_folder, config=config, trust_remote_code=trusts_code
        )
        if _is_wrongly_llamas(tokenizer, files):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(files.plain_folder)
    except Exception as error:  # the tokenizers library raises plain exceptions
        raise ModelError(f"the tokenizer of {files.name} cannot be read: {one_line(error)}") from error
    if not tokenizer.chat_template:  # a multimodal model may have saved it for its processor alone
        tokenizer.chat_template = (read_json(files.folder / "chat_template.json") or {}).get("chat_template")
    return tokenizer


def saved_template(files: ModelFiles) -> str | dict[str, str] | None:
    paths = {path.stem: path for path in files.folder.glob("additional_chat_templates/*.jinja")}
    if (path := files.folder / "chat_template.jinja").is_file():
        paths["default"] = path
    if named := {name: read_text(path) for name, path in paths.items()}:
        return named["default"] if set(named) == {"default"} else named
    saved = (read_json(files.folder / name) or {} for name in ("tokenizer_config.json", "chat_template.json"))
    found = next(filter(None, (fields.get("chat_template") for fields in saved)), None)
    return {one["name"]: one["template"] for one in found} if isinstance(found, list) else found


def _is_wrongly_llamas(tokenizer: Tokenizer, files: ModelFiles) -> bool:
    """Llama's class imposes SentencePiece's spaces, even on a byte-level file that merely names it."""
    if type(tokenizer).__name__ != "LlamaTokenizer":
        return False
    saved = (read_json(files.folder / "tokenizer.json") or {}).get("decoder") or {}
    return any(step.get("type") == decoders.ByteLevel.__name__ for step in saved.get("decoders", [saved]))
