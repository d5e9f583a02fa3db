"""Against llama.cpp's own converter and vocabulary tests. `make test-llama-cpp` fetches its source."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Regex, models, pre_tokenizers

from forerun import LLM, ForerunError
from forerun.loader import open_checkpoint
from forerun.loader.families import FAMILIES
from forerun.loader.gguf.pre_tokenizers import BY_LINES, PRE_TOKENIZERS
from forerun.loader.gguf.vocabulary import GgufVocabulary
from forerun.ops.formats import BlockTensor, WeightFormat

from support import families, gguf_files, heads, originals, own_drafters, tiny, vocabularies
from support.loaded import TOKENS, Loaded, reference
from support.operators import same_bits
from support.vocabularies import LLAMA_CPP

EXPERTS = {
    "family": "qwen3_moe",
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 37,
    "norm_topk_prob": True,
}
GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 18, "final_logit_softcapping": 3.0}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
OF_27B = {"query_pre_attn_scalar": 13, "intermediate_size": 8}
PHI3 = {"family": "phi3", "head_dim": tiny.UNSET, "hidden_size": 120, "original_max_position_embeddings": 64}
LONG = {"rope_type": "longrope", "long_factor": [1.5 + n for n in range(10)], "short_factor": [1.25] * 10}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"original_max_position_embeddings": 64, "rope_theta": 1e4}
CASES = {
    "llama": {},
    "llama, tied, with biases": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama, scaled as Llama 3": {"rope_parameters": LLAMA3 | TRAINED},
    "mistral": {"family": "mistral", "sliding_window": None},
    "ministral": {"family": "ministral", "sliding_window": None},
    "mixtral": {"family": "mixtral", "num_local_experts": 5},
    "qwen2": {"family": "qwen2"},
    "qwen2, with YaRN": {"family": "qwen2", "rope_parameters": {"rope_type": "yarn", "factor": 8.0} | TRAINED},
    "qwen3": {"family": "qwen3"},
    "qwen3, with an attn_factor that does nothing": {  # as DeepSeek-R1-0528-Qwen3-8B
        "family": "qwen3",
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.8782488562869419} | TRAINED,
    },
    "qwen3_moe": EXPERTS,
    "gemma2": {"family": "gemma2", "attn_logit_softcapping": 2.0, **GEMMA},
    "gemma2, as the 27B": {"family": "gemma2", **GEMMA, **OF_27B, "num_hidden_layers": 46},
    "gemma3_text": {"family": "gemma3_text", "rope_parameters": GEMMA3_ROPE, "num_hidden_layers": 7, **GEMMA},
    "phi3": {**PHI3, "sliding_window": 8},
    "phi3, partial rope": {**PHI3, "partial_rotary_factor": 0.7},
    "phi3, with LongRoPE": {**PHI3, "rope_parameters": LONG | TRAINED},
    "smollm3": {"family": "smollm3", "num_hidden_layers": 5},
    "gpt2": {
        "family": "gpt2",
        "n_ctx": 512,
        **dict.fromkeys(["head_dim", "intermediate_size", "num_key_value_heads"], tiny.UNSET),
    },
    **{name: families.CASES[name] for name in ("granite", "granitemoe", "ministral3", "gpt_oss", "lfm2", "lfm2_moe")},
    **{name: case for name, case in families.CASES.items() if name.startswith(("gemma4", "lfm3"))},
    "deepseek_v3": families.CASES["deepseek_v3"],
    "glm4_moe_lite": families.CASES["glm4_moe_lite"] | {"first_k_dense_replace": 1},  # as it is published
    "ministral3, unscaled": {
        "family": "ministral3",
        "rope_parameters": families.CASES["ministral3"]["rope_parameters"] | {"llama_4_scaling_beta": 0.0},
    },
}
WITH_MTP = ["qwen3_5_text", "qwen3_5_moe_text"]
QWEN_VL = {"qwen3_vl_text": "qwen3_vl", "qwen3_vl_moe_text": "qwen3_vl_moe"}
# The converter rounds a scalar to float32 before it is used, or reorders a sum.
UP_TO_ROUNDING = ("Llama 3", "granite", "qwen3_5", "deepseek")


def convert(*folders):
    script = Path(__file__).with_name("convert.py")
    done = subprocess.run([sys.executable, script, LLAMA_CPP, "F32", *folders], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root, words = tmp_path_factory.mktemp("converted"), tiny.tokenizer()
    words.unk_token = words.pad_token = words.eos_token  # or Qwen's tokenizer would add its own
    words.backend_tokenizer.model = models.BPE(words.get_vocab(), [("a", "b")])
    folders = [tiny.save(root / name, words=words, **config) for name, config in CASES.items()]
    for name in WITH_MTP:
        model = tiny.model(**families.CASES[name])
        folders.append(own_drafters.save_qwen(root / name, model, own_drafters.mtp_module(model)))
    for name, family in QWEN_VL.items():
        folders.append(tiny.save(root / name, families.multimodal(family)))
    config, tensors = heads.load(root / "qwen3_vl_moe_text")
    published = {name: one.mT.contiguous() for name, one in tensors.items() if ".experts." in name}
    heads.save(root / "qwen3_vl_moe_text", config, tensors | published)
    assistant = own_drafters.assistant_for(tiny.model(**CASES["gemma4_text"]))
    folders.append(own_drafters.save_assistant(root / "assistant", assistant))
    heads.add_numbered_modules(tiny.save(root / "glm with a module", **CASES["glm4_moe_lite"], num_hidden_layers=4), 1)
    folders.append(root / "glm with a module")
    for folder in folders:
        words.save_pretrained(folder)
    tiny.edit_json(root / "ministral/config.json", architectures=["MistralForCausalLM"])  # as it is published
    tiny.edit_json(root / "gemma4_unified_text/config.json", architectures=["Gemma4UnifiedForConditionalGeneration"])
    convert(*folders)
    return root


@pytest.mark.parametrize("kind", ["Q1_0", "Q2_0"])
def test_the_types_that_ggufs_release_lacks_have_the_values_of_llama_cpps_copy(tmp_path, kind):
    np.save(file := tmp_path / "blocks.npy", blocks := gguf_files.random_blocks(kind, 9, 512))
    values = f"gguf.dequantize(np.load('{file.name}'), gguf.GGMLQuantizationType.{kind})"
    script = f"import gguf, numpy as np; np.save('values', {values})"
    subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=tmp_path, env={"PYTHONPATH": str(LLAMA_CPP / "gguf-py")}
    )
    assert same_bits(BlockTensor(WeightFormat(kind), blocks)[:], np.load(tmp_path / "values.npy"))


def test_every_family_has_a_case():
    assert set(FAMILIES) <= {*CASES, *WITH_MTP, *QWEN_VL}


@pytest.mark.parametrize("case", [*CASES, *WITH_MTP, *QWEN_VL])
def test_a_converted_model_has_the_logits_of_its_original(converted, case):
    folder = converted / case
    got, expected = Loaded(folder / "F32.gguf").logits(), Loaded(folder).logits()
    if any(name in case for name in UP_TO_ROUNDING):
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=3e-4)
    else:
        assert same_bits(got, expected)
    ours, theirs = open_checkpoint(folder / "F32.gguf"), open_checkpoint(folder)
    assert (ours.tokenizer.get_vocab(), set(ours.end_tokens)) == (theirs.tokenizer.get_vocab(), set(theirs.end_tokens))
    assert ours.tokenizer.chat_template == tiny.TEMPLATE


@pytest.mark.parametrize("case", [*WITH_MTP, "glm with a module"])
def test_a_converted_module_drafts_as_its_original(converted, case):
    expected = heads.drafts(converted / case, "mtp")
    heads.assert_same(heads.drafts(converted / case / "F32.gguf", "mtp"), expected)
    heads.assert_same(heads.drafts(converted / case, f"mtp:{converted / case / 'mtp.gguf'}"), expected)
    assert LLM(converted / case / "F32.gguf").session.drafter_name == "suffix+mtp"


def test_a_converted_assistant_drafts_as_its_original(converted):
    expected = heads.drafts(converted / "gemma4_text", f"mtp:{converted / 'assistant'}")
    heads.assert_same(
        heads.drafts(converted / "gemma4_text/F32.gguf", f"mtp:{converted / 'assistant/F32.gguf'}"), expected
    )
    with pytest.raises(ForerunError, match="no earlier layer"):
        LLM(converted / "assistant/F32.gguf")


REAL = [name for name, one in originals.ORIGINALS.items() if one.by_llama_cpp]


@pytest.fixture(scope="module")
def with_real_words(tmp_path_factory):
    root = tmp_path_factory.mktemp("real")
    for case in REAL:
        originals.save(case, root / case)
    convert(*(root / case for case in REAL))
    return root


@pytest.mark.parametrize("case", REAL)
def test_a_real_vocabulary_gives_the_ids_and_the_chat_of_its_original(with_real_words, case):
    folder = with_real_words / case
    # The converter names a rule that splits off digits, which transformers does not do for these two.
    without = ["½"] if case in ("smollm2", "granite") else ["<unused"]  # and it makes Gemma's unused tokens special
    originals.assert_same_words(case, open_checkpoint(folder / "F32.gguf"), open_checkpoint(folder), without)
    torch.testing.assert_close(Loaded(folder / "F32.gguf").logits(), Loaded(folder).logits(), rtol=1e-4, atol=3e-4)


def test_a_dense_granite_4_has_the_logits_that_transformers_gives(tmp_path):
    """It is published as a hybrid with no recurrent layer and no expert."""
    hybrid = {"family": "granitemoehybrid", "layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
    sizes = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 53, "mamba_n_heads": 3}
    sizes |= {"head_dim": tiny.UNSET, "hidden_size": 96}
    words = tiny.tokenizer()
    words.backend_tokenizer.model = models.BPE(words.get_vocab(), [("a", "b")])
    folder = tiny.save(tmp_path, words=words, **hybrid, **sizes, **families.SCALARS)
    tiny.edit_json(tmp_path / "config.json", layer_types=hybrid["layer_types"])
    convert(folder)
    expected = reference(folder)(torch.tensor([TOKENS]), use_cache=False).logits[0]
    torch.testing.assert_close(Loaded(tmp_path / "F32.gguf").logits(), expected, rtol=1e-4, atol=3e-4)


VOCABULARIES = [
    *("command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "mpt"),
    *("phi-3", "qwen2", "qwen35", "refact", "starcoder"),
]


def tokenizer_of(name):
    return GgufVocabulary(name, vocabularies.metadata_of(name)).tokenizer()


@pytest.mark.parametrize("name", VOCABULARIES)
def test_a_vocabulary_gives_the_expected_ids(name):
    tokenizer, (texts, expected) = tokenizer_of(name), vocabularies.expected_ids(name)
    assert len(texts) >= 45
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts
    assert tokenizer.decode(tokenizer.encode("für schön", add_special_tokens=False)) == "für schön"


def test_the_only_other_vocabulary_with_expected_ids_is_an_encoders():
    names = {path.name.removeprefix("ggml-vocab-").removesuffix(".gguf.out") for path in LLAMA_CPP.glob("models/*.out")}
    assert names - set(VOCABULARIES) == {"bert-bge"}
    with pytest.raises(ForerunError, match=r"tokenizer\.ggml\.model' is 'bert'"):
        tokenizer_of("bert-bge")


def test_gemma_4s_qat_files_split_text_as_the_original_does():
    """Their strings have lost a leading byte order mark, which makes three tokens appear twice."""
    keys = dict(vocabularies.metadata_of("gemma-4"))
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.merges"):
        keys[key] = [text.removeprefix("\ufeff") for text in keys[key]]
    assert len(set(keys["tokenizer.ggml.tokens"])) == 262144 - 3
    ours, theirs = GgufVocabulary("qat", keys).tokenizer(), tokenizer_of("gemma-4")
    for text in [*vocabularies.expected_ids("gemma-4")[0], "#x\n//\n<?"]:
        assert ours.encode(text) == theirs.encode(text)
    assert ours.decode([208867, 135260, 140291]) == "#//<?"


# Only architectures that Forerun lacks use these, or models for speech.
OF_OTHERS = {
    *("afmoe", "bailingmoe", "bailingmoe2", "llada-moe", "chameleon", "exaone-moe", "flint", "hy_v4", "inkling2"),
    *("jais-2", "k2-horizon", "laguna", "spark2_5", "superbpe", "tiny_aya", "cohere2moe", "domyn-edge", "soprano"),
    *("zonos3", "whitespace", "mmbert", "modern-bert", "roberta-bpe", "granite-embed-multi-97m"),
}


def kinds_of_pre_tokenizers():
    source = (LLAMA_CPP / "src/llama-vocab.cpp").read_text().partition("only BPE models have pre-tokenizers")[2]
    found = re.findall(r'if \(((?:\s*tokenizer_pre == "[^"]+"\s*(?:\|\|)?)+)\) \{\s*pre_type = \w+?TYPE_(\w+)', source)
    return {name: kind for names, kind in found for name in re.findall('"(.+?)"', names)}


def test_every_pre_tokenizer_of_a_native_architecture_is_known():
    names = {name for name in kinds_of_pre_tokenizers() if not name.startswith("jina-")}
    assert names - {*PRE_TOKENIZERS, *BY_LINES} == OF_OTHERS


def test_each_pre_tokenizer_splits_as_llama_cpps_patterns_do():
    """Kimi's is code there, and the default has no case of its own."""

    def pieces(patterns, text):
        splits = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(one), "isolated") for one in patterns])
        return [piece for piece, _ in splits.pre_tokenize_str(text)]

    kinds, texts = kinds_of_pre_tokenizers(), vocabularies.hard_texts()
    for name in PRE_TOKENIZERS.keys() - {"kimi-k2", "default"}:
        patterns = vocabularies.splits_of(kinds[name])
        patterns = [f"{one}|\\s+" if one.endswith(r"\s+(?!\S)") else one for one in patterns]  # as its code for GPT-2's
        for text in [text for text in texts if name != "tekken-num3" or text.isascii()]:  # it knows only ASCII's cases
            assert pieces(PRE_TOKENIZERS[name].splits, text) == pieces(patterns, text), name
