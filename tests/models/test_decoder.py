import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from forerun import ForerunError
from forerun.loader import SavedCheckpoint
from forerun.models import Tap
from forerun.ops import devices

from support import tiny
from support.loaded import Loaded, assert_matches_transformers
from support.operators import same_bits
from support.systems import load_file

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "bfloat16": {},
    "float16": {"dtype": torch.float16},
    "float32": {"dtype": torch.float32},
    "sharded": {"shard_size": "50KB"},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "no groups": {"num_key_value_heads": 6},
    "gelu": {"hidden_act": "gelu_pytorch_tanh"},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}},
    "llama3 rope": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    "proportional rope": {
        "rope_parameters": {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
    },
    "yarn rope": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        }
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    assert_matches_transformers(tiny.save(tmp_path, **VARIANTS[variant]))
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (variant == "sharded")


@pytest.mark.parametrize("device", devices())
def test_on_every_backend(target, device):
    assert_matches_transformers(target, device=device)


def test_a_config_in_the_old_style_with_a_byte_order_mark(tmp_path):
    config = tmp_path / "config.json"
    expected = Loaded(tiny.save(tmp_path, **VARIANTS["linear rope"])).logits()
    tiny.edit_json(config, rope_parameters=None, rope_theta=500, rope_scaling={"type": "linear", "factor": 2.0})
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b'"rope_parameters": null,', b""))
    assert same_bits(Loaded(tmp_path).logits(), expected)
    assert SavedCheckpoint(tmp_path).tokenizer.eos_token_id == tiny.END


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]])
def test_a_tied_table_is_kept_once_under_either_name(tmp_path, names):
    expected = Loaded(tiny.save(tmp_path, tie_word_embeddings=True)).logits()
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    table = tensors.pop("model.embed_tokens.weight")
    save_file(tensors | {name: table.clone() for name in names}, tmp_path / "model.safetensors")
    loaded = Loaded(tmp_path)
    assert loaded.model.weights.head is loaded.model.weights.embedding
    assert same_bits(loaded.logits(), expected)


def test_two_layer_ranges_make_the_whole_pass(target):
    loaded = Loaded(target)
    expected = loaded.logits()
    lower = loaded.bind(taps=[Tap(1)], layers=range(1))
    early_exit = torch.from_numpy(lower.run(loaded.spans))
    assert same_bits(loaded.bind(layers=range(1, 3)).run(loaded.spans, lower.taps[Tap(1)]), expected)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
        torch.testing.assert_close(
            early_exit, model.lm_head(model.model.norm(torch.from_numpy(lower.taps[Tap(1)]))), rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize(
    "options", [{"taps": [Tap(4)]}, {"taps": [Tap(-1)]}, {"layers": range(4)}, {"layers": range(1, 3)}]
)
def test_layers_that_do_not_exist_or_get_no_input_are_refused(target, options):
    loaded = Loaded(target)
    with pytest.raises(ForerunError, match="layer"):
        loaded.bind(**options).run(loaded.spans)
