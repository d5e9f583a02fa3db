"""How byte-level BPE splits text. A GGUF file gives only the name of its rule, in tokenizer.ggml.pre."""

from typing import NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_BLOOM = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
# The letters that have a case, but for the ranges that DeepSeek's list of them leaves out.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
    r"\x{10570}-\x{105bc}\x{16e40}-\x{1df2a}]]"
)


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "", without: str = "", after_signs: str = r"\r\n/") -> str:
    upper, lower = (f"[{letters}&&[^{without}]]" if without else letters for letters in (_UPPER, _LOWER))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{_SPACES}"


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
    "qwen2 deepseek-r1-qwen megrez kormo f2llmv2 stablelm2 hunyuan solar-open grok-2": PreTokenizer((QWEN2_SPLIT,)),
    "qwen35": PreTokenizer((QWEN3_5_SPLIT,)),
    "minicpm5": PreTokenizer((r"\p{N}{1,3}", _by_letters(r"\p{N}+")), True),
    "seed-coder": PreTokenizer((rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}",)),
    "ufakzeka": PreTokenizer((QWEN2_SPLIT.removeprefix(f"{_CONTRACTION}|"),)),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, r"\p{N}")),
    "tekken pixtral nemotron-3.5-embed": PreTokenizer((_by_case(r"\p{N}"),), True, True),
    # Its groups of three digits count from a number's end.
    "tekken-num3": PreTokenizer((_by_case(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"),), True, True),
    "kimi-k2": PreTokenizer((r"\p{Han}+|" + _by_case(r"\p{N}{1,3}", f"{_CONTRACTION}?", r"\p{Han}", r"\r\n"),), True),
    "youtu": PreTokenizer(
        (
            r"[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f"
            rf"\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_HAN_AND_KANA}",
            _by_case(r"\p{N}", f"{_CONTRACTION}?"),
        ),
        True,
    ),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_by_case(r"\p{N}{1,3}", f"{_CONTRACTION}?"),)),
    "deepseek-v3 joyai-llm hunyuan-dense": PreTokenizer(
        (
            *(r"\p{N}{1,3}", _HAN_AND_KANA),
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
# These are SentencePiece's vocabularies with a list of merges. Their text is split only at line ends.
BY_LINES = ("gemma4", "granite-embed-multi-311m", "sarvam-moe", "domyn-small")

# For a file that names no rule: that of its architecture, as Ollama has it, or of a vocabulary with this token.
_OF_ARCHITECTURES = {
    **dict.fromkeys(("gpt-oss", "gptoss"), "gpt-4o"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    **dict.fromkeys(("lfm2", "lfm2moe"), "lfm2"),
    "mistral3": "tekken",
    "glm4moelite": "glm4",
    "gpt2": "gpt-2",
}
_OF_VOCABULARIES = {
    (128000, "<|begin_of_text|>"): "llama-bpe",
    (151643, "<|endoftext|>"): "qwen2",
    (199999, "<|endoftext|>"): "gpt-4o",
    (100257, "<|endoftext|>"): "dbrx",
    (50256, "<|endoftext|>"): "gpt-2",
    (3, "[INST]"): "tekken",
    (3, "<repo_name>"): "gpt-2",  # SmolLM2, as both transformers and Ollama split for it
}


def implied_rule(architecture: str, tokens: list[str]) -> str | None:
    known = (name for (id_, text), name in _OF_VOCABULARIES.items() if tokens[id_ : id_ + 1] == [text])
    return _OF_ARCHITECTURES.get(architecture) or next(known, None)
