"""Reads a saved tokenizer so that it gives the ids that transformers would.

transformers does not always run tokenizer.json as it stands: several of its classes keep the file's vocabulary and
impose their own way of splitting text. Those of the native families are described here.
"""

import filecmp
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from forerun.errors import ModelError, one_line
from forerun.loader.gguf.pre_tokenizers import QWEN2_SPLIT, QWEN3_5_SPLIT
from forerun.loader.hub.files import ModelFiles
from forerun.loader.json_files import read_json
from forerun.loader.tokenizer.native import NativeTokenizer
from forerun.utils.files import read_text

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_ID_FILES = (*_FILES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NAMED_ORDER = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TOKEN_GROUPS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")
_AS_SAVED = "TokenizersBackend"

Steps = tuple[Any, Any, Any]  # the normalizer, the pre-tokenizer and the decoder


def _gpt2(settings: dict[str, Any]) -> Steps:
    return None, pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space"))), decoders.ByteLevel()


def _qwen(split: str, settings: dict[str, Any]) -> Steps:
    as_bytes = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")), use_regex=False)
    splits = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(split), "isolated"), as_bytes])
    return normalizers.NFC(), splits, decoders.ByteLevel()


def _llama(settings: dict[str, Any]) -> Steps:
    has_space = settings.get("add_prefix_space") is not False
    scheme = "never" if not has_space else "always" if settings.get("legacy") else "first"
    stripping = [decoders.Strip(" ", left=1)] if has_space else []
    return None, pre_tokenizers.Metaspace("▁", scheme, split=False), sentencepiece_decoder(*stripping)


def _gemma(settings: dict[str, Any]) -> Steps:
    return normalizers.Replace(" ", "▁"), pre_tokenizers.Split(" ", "merged_with_previous"), sentencepiece_decoder()


def sentencepiece_decoder(*more: Any) -> Any:
    return decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *more])


class _Class(NamedTuple):
    special_tokens: dict[str, str]  # unless the files name others
    steps: Callable[[dict[str, Any]], Steps] | None = None
    has_byte_fallback: bool = False


_QWEN_TOKENS = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>")
_CLASSES = {
    _AS_SAVED: _Class({}),
    "PreTrainedTokenizer": _Class({}),
    "GPT2Tokenizer": _Class(dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>"), _gpt2),
    "Qwen2Tokenizer": _Class(_QWEN_TOKENS, functools.partial(_qwen, QWEN2_SPLIT)),
    "Qwen3_5Tokenizer": _Class(_QWEN_TOKENS, functools.partial(_qwen, QWEN3_5_SPLIT)),
    "LlamaTokenizer": _Class({"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}, _llama, True),
    "GemmaTokenizer": _Class(
        {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")}, _gemma, True
    ),
}
# By model type: the class whatever the files say, and the class if they name none.
_IMPOSED = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("mistral", "ministral", "ministral3", "mistral3", "mixtral"), _AS_SAVED),
    **dict.fromkeys(("phi3", "granite", "granitemoe", "glm4_moe_lite"), _AS_SAVED),
}
_USUAL = {
    "gpt2": "GPT2Tokenizer",
    "qwen3_5_text": "Qwen3_5Tokenizer",
    **dict.fromkeys(("llama", "idefics3", "smollm3", "gpt_oss", "lfm2", "lfm2_moe", "lfm3", "deepseek_v3"), _AS_SAVED),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), _AS_SAVED),
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
}


def has_tokenizer(files: ModelFiles) -> bool:
    return any((files.folder / name).is_file() for name in _FILES)


def are_identical(one: ModelFiles, other: ModelFiles) -> bool:
    """In every file that says which token an id is."""
    names = {name for name in _ID_FILES for files in (one, other) if (files.folder / name).is_file()}
    return bool(names) and set(filecmp.cmpfiles(one.folder, other.folder, names, shallow=False)[0]) == names


def saved_template(files: ModelFiles) -> Any:
    """Jinja's text, several of those by name, or None. A multimodal model may have one for its processor alone."""
    paths = {path.stem: path for path in files.folder.glob("additional_chat_templates/*.jinja")}
    if (path := files.folder / "chat_template.jinja").is_file():
        paths["default"] = path
    if named := {name: read_text(path) for name, path in paths.items()}:
        return named["default"] if set(named) == {"default"} else named
    saved = (read_json(files.folder / name) or {} for name in ("tokenizer_config.json", "chat_template.json"))
    found = next(filter(None, (fields.get("chat_template") for fields in saved)), None)
    return {one["name"]: one["template"] for one in found} if isinstance(found, list) else found


def read_tokenizer(files: ModelFiles, config: dict[str, Any]) -> NativeTokenizer | None:
    """None for one that only transformers can read."""
    settings, family = read_json(files.folder / "tokenizer_config.json") or {}, config.get("model_type", "")
    declared = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast")
    name = _IMPOSED.get(family) or (family in _USUAL and (declared or _USUAL[family]))
    is_unusual = settings.get("auto_map") or settings.get("fix_mistral_regex")
    if name not in _CLASSES or is_unusual or not (path := files.folder / "tokenizer.json").is_file():
        return None
    try:
        backend, kind = tokenizers.Tokenizer.from_str(read_text(path)), _CLASSES[name]
        if name == "LlamaTokenizer" and "ByteLevel" in repr(backend.decoder):  # as DeepSeek's distilled Llamas are
            kind = _CLASSES[_AS_SAVED]
        mentioned = _special_tokens(settings)
        if "added_tokens_decoder" not in settings:  # an older layout
            settings |= read_json(files.folder / "special_tokens_map.json") or {}
            mentioned += [*_special_tokens(settings), *(read_json(files.folder / "added_tokens.json") or ())]
        if set(mentioned) - _added_tokens(backend, settings).keys():
            return None  # their ids and flags depend on which files name them, and in what order
        padding = {"pad_token": backend.padding["pad_token"]} if backend.padding else {}
        named = _named_tokens(padding | kind.special_tokens | settings)
        if kind.steps:
            if not isinstance(backend.model, tokenizers.models.BPE) or _lists_fewer_tokens(settings, backend):
                return None
            _impose(backend, kind, settings, named.get("unk_token") if name == "GemmaTokenizer" else None)
        _add_tokens(backend, settings, named)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
        return NativeTokenizer(backend, named, saved_template(files))
    except Exception as error:  # the tokenizers library raises plain exceptions
        raise ModelError(f"the tokenizer of {files.name} cannot be read: {one_line(error)}") from error


def _lists_fewer_tokens(settings: dict[str, Any], backend: Any) -> bool:
    """A class that imposes its own steps then forgets the others, which the file's tokenizer cannot be made to do."""
    if (listed := settings.get("added_tokens_decoder")) is None:
        return False
    return bool(_added_tokens(backend, {}).keys() - {entry["content"] for entry in listed.values()})


def _impose(backend: Any, kind: _Class, settings: dict[str, Any], unknown: str | None) -> None:
    assert kind.steps
    backend.normalizer, backend.pre_tokenizer, backend.decoder = kind.steps(settings)
    model = backend.model
    model.byte_fallback = model.fuse_unk = kind.has_byte_fallback
    model.unk_token, model.dropout, model.ignore_merges = unknown, None, False


def _text(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The special tokens that a template can use, in the order in which transformers numbers new ones."""
    named = dict.fromkeys(_NAMED_ORDER) | {name: token for name, token in settings.items() if name.endswith("_token")}
    for group in map(settings.get, _TOKEN_GROUPS):
        named |= group if isinstance(group, dict) else {}
    return {name: _text(token) for name, token in named.items() if isinstance(token, str | dict)}


def _special_tokens(settings: dict[str, Any]) -> list[str]:
    lists = (group for group in map(settings.get, _TOKEN_GROUPS) if isinstance(group, list))
    return [*_named_tokens(settings).values(), *(_text(token) for group in lists for token in group)]


def _added_tokens(backend: Any, settings: dict[str, Any]) -> dict[str, AddedToken]:
    """The config may list tokens that tokenizer.json lacks, or give them other flags."""
    tokens = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    for _, entry in sorted((settings.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0])):
        tokens[entry["content"]] = AddedToken(
            entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry}
        )
    return tokens


def _add_tokens(backend: Any, settings: dict[str, Any], named: dict[str, str]) -> None:
    """A token with a name is special, whatever its flags say."""
    saved, wanted = _added_tokens(backend, {}), _added_tokens(backend, settings)
    for text in named.values():
        token = wanted.get(text, AddedToken(text, special=True))
        wanted[text] = AddedToken(text, **{flag: getattr(token, flag) for flag in _FLAGS} | {"special": True})
    backend.add_tokens([token for text, token in wanted.items() if repr(token) != repr(saved.get(text))])
