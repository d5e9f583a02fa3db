"""Against llama.cpp's own converter and vocabulary tests. `make test-llama-cpp` fetches its source."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import models

from forerun import LLM, ForerunError
from forerun.loader import open_checkpoint
from forerun.loader.families import FAMILIES
from forerun.loader.gguf.container import read_gguf
from forerun.loader.gguf.vocabulary import GgufVocabulary

from support import families, heads, own_drafters, tiny
from support.loaded import Loaded
from support.operators import same_bits

LLAMA_CPP = Path(__file__).parents[2] / "build/peers/llama.cpp"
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
    **{name: case for name, case in families.CASES.items() if name.startswith("gemma4")},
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
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("convert.py"), LLAMA_CPP, "F32", *folders],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return root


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
    assert LLM(converted / case / "F32.gguf")._session.drafter_name == "suffix+mtp"


def test_a_converted_assistant_drafts_as_its_original(converted):
    expected = heads.drafts(converted / "gemma4_text", f"mtp:{converted / 'assistant'}")
    heads.assert_same(
        heads.drafts(converted / "gemma4_text/F32.gguf", f"mtp:{converted / 'assistant/F32.gguf'}"), expected
    )
    with pytest.raises(ForerunError, match="no earlier layer"):
        LLM(converted / "assistant/F32.gguf")


VOCABULARIES = [
    *("command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "mpt"),
    *("phi-3", "qwen2", "qwen35", "refact", "starcoder"),
]
SEPARATOR = "\n__ggml_vocab_test__\n"


def tokenizer_of(name):
    path = LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"
    return GgufVocabulary(name, read_gguf([path]).metadata).tokenizer()


@pytest.mark.parametrize("name", VOCABULARIES)
def test_a_vocabulary_gives_the_expected_ids(name):
    tokenizer, start = tokenizer_of(name), LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"
    texts = Path(f"{start}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{start}.out").read_text().splitlines()]
    assert len(texts) >= 45
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts
    assert tokenizer.decode(tokenizer.encode("für schön", add_special_tokens=False)) == "für schön"


def test_the_only_other_vocabulary_with_expected_ids_is_an_encoders():
    names = {path.name.removeprefix("ggml-vocab-").removesuffix(".gguf.out") for path in LLAMA_CPP.glob("models/*.out")}
    assert names - set(VOCABULARIES) == {"bert-bge"}
    with pytest.raises(ForerunError, match=r"tokenizer\.ggml\.model' is 'bert'"):
        tokenizer_of("bert-bge")
