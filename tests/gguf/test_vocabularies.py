"""The ids that a GGUF file's vocabulary gives. The check_ files do the same with real vocabularies."""

import json

import numpy as np
import pytest
from tokenizers import Regex, pre_tokenizers

from forerun import LLM, SamplingParams
from forerun.loader.gguf.pre_tokenizers import PRE_TOKENIZERS
from forerun.loader.gguf.vocabulary import GgufVocabulary

from support import gguf_files

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
MERGED = ["us", "er", "user", "▁user", "▁▁", "▁▁▁", "▁▁▁▁"]
PIECES = ["<unk>", "<s>", "</s>", "<turn>", "<table>", *BYTES, *MERGED, *"▁usertabl<>\n"]
SENTENCEPIECE = {
    "model": "llama",
    "tokens": PIECES,
    "token_type": [2, 3, 3, 3, 4] + [6] * 256 + [1] * (len(PIECES) - 261),
    "scores": [0.0] * 261 + [-0.0, -1.0, -2.0, -3.0] + [-9.0] * (len(PIECES) - 265),
    "bos_token_id": 1,
}
MERGES = ["u s", "e r", "us er", "▁ user"]
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
BYTE_LEVEL = {"model": "gpt2", "pre": "default", "tokens": [*ALPHABET, "12", "Ġ1"], "merges": ["Ġ 1", "1 2"]}
OLLAMAS = {"add_padding_token": False, "add_bos_token": False}


def tokenizer_of(architecture, keys):
    metadata = {
        f"tokenizer.ggml.{key}": np.array(one) if key in ("token_type", "scores") else one for key, one in keys.items()
    }
    return GgufVocabulary("it", metadata | {"general.architecture": architecture}).tokenizer()


def pieces(architecture, keys, text):
    tokenizer = tokenizer_of(architecture, keys)
    return " ".join(map(tokenizer.convert_ids_to_tokens, tokenizer.encode(text)))


@pytest.mark.parametrize(
    ("architecture", "keys", "expected"),
    [
        ("llama", {}, "<s> ▁user <turn> ▁user"),
        ("llama", {"add_space_prefix": False}, "<s> user <turn> user"),
        ("llama", {"metaspace.prepend_scheme": "first"}, "<s> ▁user <turn> user"),
        ("llama", {"metaspace.prepend_scheme": "always"}, "<s> ▁user <turn> ▁user"),
        ("llama", {"metaspace.prepend_scheme": "never"}, "<s> user <turn> user"),
        ("llama", OLLAMAS, "▁user <turn> user"),
        ("llama", OLLAMAS | {"model": "gpt2", "merges": MERGES}, "<s> ▁user <turn> user"),
        ("phi3", OLLAMAS, "▁user <turn> ▁user"),
        ("gemma2", {}, "<s> user <turn> user"),
        ("gemma3", OLLAMAS, "<s> user <turn> user"),
        ("gemma3", OLLAMAS | {"model": "gpt2", "merges": MERGES}, "<s> user <turn> user"),
        ("gemma4", OLLAMAS | {"pre": "gemma4", "merges": MERGES}, "<s> user <turn> user"),
    ],
)
def test_where_sentencepiece_adds_a_space_and_a_start_token(architecture, keys, expected):
    assert pieces(architecture, SENTENCEPIECE | keys, "user<turn>user") == expected


def test_ollamas_gemma_4_follows_its_merges_and_not_its_scores():
    keys = SENTENCEPIECE | {"pre": "gemma4", "merges": ["e r"], "scores": list(map(float, range(len(PIECES))))}
    assert pieces("gemma4", keys, "user") == "<s> u s er"


def test_gemma_4s_markers_match_whole_whatever_their_type():
    keys = SENTENCEPIECE | {"model": "gemma4", "merges": MERGES, "tokens": [*PIECES[:-1], "<|turn>"]}
    assert pieces("gemma4", keys, "<|turn>user") == "<s> <|turn> user"


def test_ollamas_gemma_3_matches_its_user_defined_pieces_whole():
    keys = SENTENCEPIECE | OLLAMAS | {"token_type": [kind if kind != 4 else 1 for kind in SENTENCEPIECE["token_type"]]}
    assert pieces("gemma3", keys, "<table>user") == "<s> <table> user"


def test_a_run_of_spaces_grows_from_its_start():
    assert pieces("gemma2", SENTENCEPIECE, " " * 6) == "<s> ▁▁▁▁ ▁▁"
    shorter = {"tokens": [text.replace("▁▁▁▁", "tt") for text in PIECES]}
    assert pieces("gemma2", SENTENCEPIECE | shorter, " " * 4) == "<s> ▁▁▁ ▁"


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [("qwen3vl", "Ġ 1 2"), ("mistral3", "Ġ 1 2"), ("gptoss", "Ġ 12"), ("lfm2", "Ġ 12"), ("glm4moelite", "Ġ 12")],
)
def test_the_default_pre_tokenizer_is_the_architectures(architecture, expected, notices):
    assert pieces(architecture, BYTE_LEVEL | OLLAMAS, " 12") == expected
    assert not notices


def test_an_unknown_vocabulary_with_no_pre_tokenizer_gets_a_notice(notices):
    assert pieces("llama", BYTE_LEVEL | OLLAMAS, " 12") == "Ġ1 2"
    assert "Ollama's general rule" in notices[0]


@pytest.mark.parametrize(("architecture", "count"), [("qwen3vl", 2), ("mistral3", 3)])
def test_qwen_composes_accents(architecture, count):
    assert len(tokenizer_of(architecture, BYTE_LEVEL | OLLAMAS).encode("e\u0301")) == count


@pytest.mark.parametrize(
    ("pre", "start", "adds"), [("llama-bpe", 128000, True), ("llama-bpe", 9, False), ("lfm2", 9, True)]
)
def test_ollamas_false_hides_the_start_token_of_tokenizer_json(pre, start, adds):
    tokens = [*BYTE_LEVEL["tokens"], *(f"~{id_}" for id_ in range(258, start + 1))]
    keys = BYTE_LEVEL | OLLAMAS | {"pre": pre, "tokens": tokens, "bos_token_id": start}
    assert tokenizer_of("llama", keys).encode("") == [start] * adds


def test_padding_is_no_token():
    keys = BYTE_LEVEL | {"tokens": [*BYTE_LEVEL["tokens"], "[PAD0]"], "token_type": [1] * 258 + [4]}
    assert pieces("qwen2", keys, "[PAD0]") == "[ P A D 0 ]"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("minicpm5", "a 12345!\n", ["a", " ", "123", "45", "!\n"]),
        ("seed-coder", "a 12!\n", ["a", " ", "1", "2", "!", "\n"]),
        ("tekken-num3", "HiThere 12345", ["Hi", "There", " ", "12", "345"]),
        ("kimi-k2", "It's中文ab1234./\n", ["It's", "中文", "ab", "123", "4", "./\n"]),
    ],
)
def test_a_pre_tokenizer_splits_as_its_original(name, text, expected):
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PRE_TOKENIZERS[name].splits]
    assert [piece for piece, _ in pre_tokenizers.Sequence(splits).pre_tokenize_str(text)] == expected


def test_a_token_that_is_listed_twice_has_one_id_in_a_text():
    tokens = [{"▁▁▁": "user", "▁▁▁▁": "t"}.get(text, text) for text in PIECES]
    tokenizer = tokenizer_of(
        "gemma4", SENTENCEPIECE | {"model": "gemma4", "tokens": tokens, "merges": [*MERGES, "x y"]}
    )
    assert tokenizer.encode("usert") == [1, PIECES.index("user"), PIECES.index("t")]
    assert tokenizer.decode([PIECES.index("▁▁▁"), PIECES.index("▁▁▁▁")]) == "usert"
    assert len(tokenizer) == len(PIECES)


def test_a_model_may_write_either_id_of_a_token(target, tmp_path):
    tokens = gguf_files.llama(target)[0]["tokenizer.ggml.tokens"]
    llm = LLM(gguf_files.save(tmp_path / "model.gguf", target, keys={"tokenizer.ggml.tokens": [*tokens[:260], '"']}))
    assert llm.generate("Hi", SamplingParams(max_tokens=2, logit_bias={260: 100}))[0].text == '""'
    text = llm.generate("Hi", SamplingParams(json_schema={"type": "string", "maxLength": 9}, logit_bias={260: 100}))
    assert isinstance(json.loads(text[0].text), str)
