"""How byte-level BPE splits text. A GGUF file gives only the name of its rule, in tokenizer.ggml.pre."""

from typing import NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
# The letters that have a case, but for the ranges that DeepSeek's list of them leaves out.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
    r"\x{10570}-\x{105bc}\x{16e40}-\x{1df2a}]]"
)


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class PreTokenizer(NamedTuple):
    splits: tuple[str, ...]  # applied one after another
    ignore_merges: bool = False  # a piece that is a token is taken whole
    adds_bos: bool = False  # unless the file says


QWEN2_SPLIT, _LLAMA3_SPLIT = _by_letters(r"\p{N}"), _by_letters(r"\p{N}{1,3}")
QWEN3_5_SPLIT = _by_letters(r"\p{N}", r"\p{L}\p{M}")

_RULES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((r"\p{N}", _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer((_LLAMA3_SPLIT,), True, True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA3_SPLIT,)),
    "glm4 glm5": PreTokenizer((_LLAMA3_SPLIT,), True),
    "qwen2 deepseek-r1-qwen megrez kormo stablelm2 hunyuan solar-open": PreTokenizer((QWEN2_SPLIT,)),
    "qwen35": PreTokenizer((QWEN3_5_SPLIT,)),
    "tekken pixtral": PreTokenizer((_by_case(r"\p{N}"),), True, True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer((_by_case(r"\p{N}{1,3}", f"{_CONTRACTION}?"),)),
    "deepseek-v3": PreTokenizer(
        (
            *(r"\p{N}{1,3}", r"[\u4e00-\u9fa5\u3040-\u30ff]+"),
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        )
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")),
    "deepseek-llm": PreTokenizer(
        (
            *(r"[\r\n]", rf"\s?{_CASED}+", r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"),
            *(r"\s+$", _ASIAN, r"\p{N}+"),
        )
    ),
}
PRE_TOKENIZERS = {name: rule for names, rule in _RULES.items() for name in names.split()}
