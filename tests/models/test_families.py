"""Each family of the decoder, on a tiny random checkpoint that transformers saved."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Gemma3Config

from forerun import LLM, ForerunError, SamplingParams
from forerun.loader.families import FAMILIES, decoder_spec
from forerun.loader.spec import Unsupported

from support import tiny
from support.loaded import GREEDY, PROMPTS, TOKENS, Loaded, assert_matches_transformers, reference
from support.operators import same_bits
from support.scripted import Thicket, results

MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
GEMMA = MIXED | {"query_pre_attn_scalar": 11, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
PHI3 = {"family": "phi3", "head_dim": tiny.UNSET, "hidden_size": 120}
GPT2 = {"family": "gpt2", **dict.fromkeys(["head_dim", "intermediate_size", "num_key_value_heads"], tiny.UNSET)}
CASES = {
    "llama": {},
    "mistral": {"family": "mistral", "sliding_window": 8},
    "mistral, no window": {"family": "mistral", "sliding_window": None},
    "ministral": {"family": "ministral", **MIXED},
    "mixtral": {"family": "mixtral", "num_local_experts": 5, "sliding_window": 8},
    "qwen2": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen2, window unused": {"family": "qwen2", "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {"family": "qwen3", "attention_bias": True, "use_sliding_window": True, **MIXED},
    "qwen3_moe": {"family": "qwen3_moe", "norm_topk_prob": True, **EXPERTS},
    "qwen3_moe, dense layers": {"family": "qwen3_moe", "mlp_only_layers": [1], **EXPERTS},
    "qwen3_moe, every other": {"family": "qwen3_moe", "decoder_sparse_step": 2, **EXPERTS},
    "gemma2": {"family": "gemma2", **GEMMA},
    "gemma3_text": {"family": "gemma3_text", "rope_parameters": GEMMA3_ROPE, **GEMMA},
    "phi3": {**PHI3, "sliding_window": 8},
    "phi3, partial rope": {**PHI3, "partial_rotary_factor": 0.7},
    "smollm3": {"family": "smollm3", "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8},
    "gpt2": GPT2,
    "gpt2, options": {**GPT2, "n_inner": 101, "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
}


@pytest.fixture(scope="module", params=CASES)
def folder(request, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("family"), **CASES[request.param])


def test_every_family_has_a_case():
    assert set(FAMILIES) <= set(CASES)


@pytest.mark.parametrize("device", ["cpu", "torch"])
def test_logits_match_transformers(folder, device):
    assert_matches_transformers(folder, device=device)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_trees_batches_and_threads_change_no_bit(folder, quantize):
    """The trees are larger than the windows, and guesses are rejected long after those have filled."""
    alone = LLM(folder, "none", threads=1, quantize=quantize)
    expected = [alone.generate([prompt], GREEDY)[0] for prompt in PROMPTS]
    got = LLM(folder, Thicket(expected), "rows:24", threads=3, quantize=quantize).generate(PROMPTS, GREEDY)
    assert results(got) == results(expected)
    assert all(one.stats.exact and one.stats.drafted > one.stats.accepted > 5 for one in got)


@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe"])
def test_experts_may_be_saved_stacked(tmp_path, case):
    model = tiny.model(**CASES[case]).bfloat16()
    expected = Loaded(tiny.save(tmp_path, model)).logits()
    assert not any(name.endswith("gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert same_bits(Loaded(tmp_path).logits(), expected)


def test_gemma3_with_a_vision_tower_runs_its_text_model(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(text_config=tiny.SIZES | MIXED, vision_config=vision | {"image_size": 28, "patch_size": 14})
    assert_matches_transformers(tiny.save(tmp_path, AutoModelForCausalLM.from_config(config)))


def test_a_mistral_config_with_layer_types_is_ministral(tmp_path):
    expected = Loaded(tiny.save(tmp_path, **CASES["ministral"])).logits()
    tiny.edit_json(tmp_path / "config.json", model_type="mistral")
    assert same_bits(Loaded(tmp_path).logits(), expected)


LONGROPE = {"short_factor": [1.1] * 10, "long_factor": [3.0] * 10, "original_max_position_embeddings": 32}
VARYING = {
    "dynamic": {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    "longrope": {
        **PHI3,
        "original_max_position_embeddings": 32,
        "rope_parameters": {"rope_type": "longrope", **LONGROPE},
    },
}


@pytest.mark.parametrize("implementation", ["native", "transformers"])
@pytest.mark.parametrize("kind", VARYING)
def test_varying_rope_is_fixed_from_the_length_limit(tmp_path, notices, kind, implementation):
    """transformers gives the same when the text is as long as the limit."""
    folder = tiny.save(tmp_path, **VARYING[kind])
    for length in (32, len(TOKENS)):
        expected = reference(folder)(torch.tensor([TOKENS[:length]])).logits[0]
        got = Loaded(folder, implementation=implementation, max_model_len=length).logits()[:length]
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=3e-4)
        assert any("max_model_len=32 gives" in message for message in notices) == (length > 32)


def test_the_length_limit_may_go_as_far_as_the_scaling(tmp_path):
    folder = tiny.save(tmp_path, **VARYING["dynamic"])
    [reply] = LLM(folder, "none", max_model_len=128).generate([TOKENS], SamplingParams(ignore_eos=True))
    assert len(reply.token_ids) == 128 - len(TOKENS)
    with pytest.raises(ForerunError, match="has 128 positions"):
        LLM(folder, max_model_len=129)


@pytest.mark.parametrize(
    ("family", "option"),
    [
        ("llama", {"hidden_act": "relu"}),
        ("llama", {"is_causal": False}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gpt2", {"add_cross_attention": True}),
    ],
    ids=str,
)
def test_an_option_that_the_decoder_lacks_is_named(family, option):
    with pytest.raises(Unsupported, match=next(iter(option))):
        decoder_spec({"model_type": family, **option})
