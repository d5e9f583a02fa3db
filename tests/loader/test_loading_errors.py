"""Each way in which loading fails gives one line that names the cause."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from forerun import LLM, ForerunError, SamplingParams, system

from support import tiny
from support.systems import load_file


def refusal(*args, **kwargs):
    with pytest.raises(ForerunError) as caught:
        LLM(*args, **kwargs).generate("a", SamplingParams(max_tokens=2))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def copy(target, tmp_path):
    return shutil.copytree(target, tmp_path / "model")


@pytest.mark.parametrize("keep", [0, 5, 200, -1])
def test_cut_off_weights(copy, keep):
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:keep])
    assert "model.safetensors is cut off or damaged" in refusal(copy)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("config.json", "no config.json"),
        ("model.safetensors", "no model.safetensors"),
        ("tokenizer.json", "no tokenizer"),
    ],
)
def test_a_missing_file(copy, name, cause):
    (copy / name).unlink()
    assert cause in refusal(copy)


@pytest.mark.parametrize("content", ["", '{"a": ', "[]"])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
def test_a_damaged_file(copy, name, content):
    (copy / name).write_text(content)
    assert name.removesuffix(".json") in refusal(copy)


def test_a_missing_shard(tmp_path):
    tiny.save(tmp_path, shard_size="50KB")
    (shard := sorted(tmp_path.glob("*.safetensors"))[2]).unlink()
    assert shard.name in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "psychic"}, "model_type 'psychic'"),
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantised"),
        ({"hidden_act": "psychic"}, "psychic"),
        ({"rope_parameters": {"rope_type": "psychic", "rope_theta": 1e4}}, "rope_type 'psychic'"),
        ({"hidden_act": "relu", "num_hidden_layers": 4}, "lacks the tensor model.layers.3."),
        ({"hidden_act": "relu", "intermediate_size": 100}, "down_proj.weight"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3.input_layernorm.weight"),
        ({"intermediate_size": 100}, "gate_proj.weight has shape [101, 78]"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"num_key_value_heads": 4}, "6 heads cannot share 4"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"vocab_size": 10**12}, "GB of memory"),
    ],
)
def test_a_config_that_cannot_be_run(copy, changes, cause):
    tiny.edit_json(copy / "config.json", **changes)
    assert cause in refusal(copy)


@pytest.mark.parametrize(
    ("change", "cause"), [(lambda x: x.to(torch.int8), "is int8"), (lambda x: x * torch.nan, "not finite")]
)
def test_unusable_weights(copy, change, cause):
    tensors = {name: tensor.clone() for name, tensor in load_file(copy / "model.safetensors").items()}
    save_file(tensors | {"lm_head.weight": change(tensors["lm_head.weight"])}, copy / "model.safetensors")
    assert cause in refusal(copy)


def test_a_model_too_big_for_memory(target, monkeypatch):
    monkeypatch.setattr(system, "available_memory", lambda: 300_000)
    assert "free some memory, or choose a smaller model or quantize='int8'" in refusal(target)
    assert LLM(target, quantize="int8").generate("a", SamplingParams(max_tokens=2))[0].token_ids


@pytest.mark.parametrize(
    "option",
    [
        {"drafter": "psychic"},
        {"drafter": "model"},
        {"drafter": None},
        {"drafter_options": {"model": {"depth": 3}}},
        {"drafter_options": {"psychic": {}}},
        {"tree": "rows:0"},
        {"tree": "chain:9999"},
        {"tree": "bushy"},
        {"verify": "typical"},
        {"quantize": "int3"},
        {"device": "tpu"},
        {"threads": 0},
        {"max_model_len": 513},
        {"kv_cache_gb": 0},
        {"kv_cache_gb": 1e-5},
        {"kv_cache_gb": 5e-5, "max_model_len": 100},
        {"kv_dtype": "int4"},
        {"model_impl": "fast"},
        {"trust_remote_code": "yes"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(target, option):
    assert next(iter(option)).removesuffix("_options") in refusal(target, **option)


def test_names_that_are_no_model(target):
    assert "there is no folder" in refusal("./no/such/model")
    assert "is a file" in refusal(f"{target}/config.json")
    assert "neither a folder nor" in refusal("not a name!")
    assert "neither a folder nor" in refusal("")


def test_scales_beside_the_weights_are_not_passed_over(copy):
    """NVIDIA's quantiser says so only in a file of its own."""
    tensors = load_file(copy / "model.safetensors") | {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, copy / "model.safetensors")
    for implementation in ("native", "transformers"):
        assert "already quantised" in refusal(copy, model_impl=implementation)


def test_a_config_may_name_its_weights(copy, sibling):
    shutil.copy(f"{sibling}/model.safetensors", copy / "tuned.safetensors")
    tiny.edit_json(copy / "config.json", transformers_weights="tuned.safetensors")
    ours, theirs = (LLM(one, "none").generate("a", SamplingParams(max_tokens=2, logprobs=0)) for one in (copy, sibling))
    assert ours[0].token_logprobs == theirs[0].token_logprobs
    tiny.edit_json(copy / "config.json", transformers_weights="../tuned.safetensors")
    assert "must name a file" in refusal(copy)


def test_a_byte_level_tokenizer_that_is_declared_as_llamas_keeps_its_spaces(copy):
    """As DeepSeek-R1-Distill-Llama's is. `make test-oldest` has a transformers that would drop them."""
    tiny.edit_json(copy / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", legacy=True)
    words = LLM(copy, "none").tokenizer
    assert words.encode("How are you") == tiny.tokenizer().encode("How are you")
    assert (words.decode(words.encode("How are you")), words.chat_template) == ("How are you", tiny.TEMPLATE)
