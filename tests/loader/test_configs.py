"""transformers is the oracle for what a config.json means."""

import json
from decimal import Decimal

import numpy as np
import pytest
from transformers import AutoConfig

from forerun.loader.families import FAMILIES, MULTIMODAL, decoder_spec

from support.oracles import IS_OLDEST, assert_config_agrees

TRAINED = {"original_max_position_embeddings": 512}
ROPES = [
    {"rope_type": "linear", "factor": 3.0},
    {"type": "dynamic", "factor": 2},
    {"rope_type": "yarn", "factor": 4.0, **TRAINED},
    {
        "rope_type": "yarn",
        "factor": 40,
        "mscale": 0.7,
        "mscale_all_dim": 1.0,
        "beta_fast": 16,
        "truncate": False,
        **TRAINED,
    },
    {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED},
    {"rope_type": "longrope", "short_factor": [1.1] * 64, "long_factor": [1 + n / 3 for n in range(64)], **TRAINED},
]
WITHOUT_DEFAULTS = ("lfm2_moe", "mistral3")  # transformers has no layer types for one, and its own sizes for the other
SLIDING = {"use_sliding_window": True, "sliding_window": 9}


@pytest.mark.parametrize("family", [*FAMILIES, *MULTIMODAL])
def test_the_defaults_are_transformers(family):
    if family not in WITHOUT_DEFAULTS:
        assert_config_agrees({"model_type": family})
    given = {"layer_types": ["conv", "full_attention"] * 16} if family == "lfm2_moe" else {}
    assert_config_agrees(json.loads(AutoConfig.for_model(family, **given).to_json_string(use_diff=False)))


def test_a_text_config_that_leaves_an_option_out_gets_transformers_default():
    assert_config_agrees({"model_type": "idefics3", "text_config": {"model_type": "llama", "vocab_size": 99}})


@pytest.mark.parametrize("head_dim", [18, 64, 80, 96, 128, 256])
@pytest.mark.parametrize("theta", [10000, 100000.0, 130000, 500000.0, 1e6, 5e6])
def test_rope_has_transformers_frequencies(theta, head_dim):
    assert_config_agrees({"model_type": "llama", "num_hidden_layers": 1, "rope_theta": theta, "head_dim": head_dim})


def test_each_period_is_the_nearest_float():
    """PyTorch's own powers are off by one in the last place for some of these."""
    exponents = np.arange(0, 128, 2, dtype=np.float32) / np.float32(128)
    for theta in (10**6, 5 * 10**6):
        periods = np.float32([float(Decimal(theta) ** Decimal(float(exponent))) for exponent in exponents])
        spec = decoder_spec({"model_type": "llama", "num_hidden_layers": 1, "rope_theta": theta, "head_dim": 128})
        assert spec.each_layer[0].rope.frequencies == tuple((1 / periods).tolist())


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: next(iter(rope.values())))
def test_so_has_scaled_rope(rope, key):
    assert_config_agrees({"model_type": "llama", "num_hidden_layers": 1, "rope_theta": 500000.0, key: rope})


def test_scaling_that_hides_the_saved_theta_is_reported(notices):
    fields = {"model_type": "llama", "rope_parameters": {"rope_theta": 1e6}}
    decoder_spec(fields | {"rope_scaling": ROPES[0] | {"rope_theta": 1e6}})
    assert not notices
    decoder_spec(fields | {"rope_scaling": ROPES[0]})
    assert "rope_theta is 10000 and not 1e+06" in notices[0]


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen2", SLIDING | {"max_window_layers": 3}),
        ("qwen3", {"sliding_window": 9, "num_key_value_heads": None}),
        ("qwen3_moe", SLIDING | {"num_local_experts": 9, "head_dim": 128, "mlp_only_layers": [1]}),
        ("mixtral", {"num_experts": 3}),
        ("ministral", {"sliding_window": None}),
        ("smollm3", SLIDING | {"no_rope_layer_interval": 3}),
        ("gemma3_text", {"sliding_window_pattern": 2, "rope_local_base_freq": 20000, "rope_scaling": ROPES[0]}),
        ("gemma3", {"text_config": {"hidden_size": 2560, "rope_scaling": ROPES[0]}}),
        ("phi3", {"partial_rotary_factor": 0.75}),
        (
            "phi3",
            {
                "num_attention_heads": 24,
                "max_position_embeddings": 9000,
                "rope_scaling": {"type": "su", "short_factor": [1.1] * 64, "long_factor": [2.0] * 64},
            },
        ),
        ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "global_head_dim": 384}),
        ("qwen3_5_text", {"full_attention_interval": 2, "partial_rotary_factor": 0.5}),
        ("lfm2", {"full_attn_idxs": [2, 5], "block_ff_dim": 999, "tie_embedding": False}),
        ("gpt_oss", {"rope_theta": 150000, "rope_scaling": ROPES[3]}),
        ("gpt2", {"hidden_size": 24, "num_hidden_layers": 2, "n_ctx": 7}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_older_spellings_and_options_that_follow_from_others(family, fields):
    if IS_OLDEST and fields.get("rope_scaling", {}).get("type") == "su":
        pytest.skip("this transformers cannot read it")
    assert_config_agrees({"model_type": family, **fields})


def test_a_whole_number_may_be_written_as_a_float():
    assert decoder_spec({"model_type": "llama", "num_hidden_layers": 2.0}).layers == 2
