"""Each family of the decoder, on a tiny random checkpoint that transformers saved."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from forerun import LLM, ForerunError, SamplingParams
from forerun.hf import accelerate
from forerun.loader import open_checkpoint
from forerun.loader.families import FAMILIES, MULTIMODAL, decoder_spec
from forerun.loader.spec import Unsupported

from support import tiny
from support.families import CASES, PHI3, multimodal
from support.loaded import GREEDY, PROMPTS, TOKENS, Loaded, assert_matches_transformers, reference
from support.operators import same_bits
from support.scripted import Thicket, results
from support.systems import load_file


@pytest.fixture(scope="module", params=CASES)
def folder(request, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("family"), **CASES[request.param])


def test_every_family_has_a_case():
    assert set(FAMILIES) - set(CASES) == {"qwen3_vl_text", "qwen3_vl_moe_text"}  # which exist only beside a tower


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


@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe", "lfm3"])
def test_tensors_may_be_saved_as_transformers_holds_them(tmp_path, case):
    """It stacks experts as it loads them, and renames LFM3's gates."""
    model = tiny.model(**CASES[case]).bfloat16()
    expected = Loaded(tiny.save(tmp_path, model)).logits()
    assert not any(
        name.endswith(("gate_up_proj", "g_proj.weight")) for name in load_file(tmp_path / "model.safetensors")
    )
    save_file({name: one.clone() for name, one in model.state_dict().items()}, tmp_path / "model.safetensors")
    assert same_bits(Loaded(tmp_path).logits(), expected)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_checkpoint_runs_its_text_model(tmp_path, family):
    model = multimodal(family)
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS]), use_cache=False).logits[0]
    folder = tiny.save(tmp_path, model, torch.float32)
    torch.testing.assert_close(Loaded(folder).logits(), expected, rtol=1e-4, atol=3e-4)


@pytest.mark.parametrize(
    "case", ["qwen3_5_moe_text", "gemma4_text", "gpt_oss", "granitemoe", "deepseek_v3", "lfm2_moe"]
)
def test_a_model_in_memory_has_the_bits_of_its_files(tmp_path, case):
    model = tiny.model(**CASES[case])
    expected = LLM(tiny.save(tmp_path, model), "none").generate([TOKENS], GREEDY)[0].token_ids
    got = accelerate(model, "none").generate(torch.tensor([TOKENS]), max_new_tokens=24, eos_token_id=None)
    assert got[0, len(TOKENS) :].tolist() == expected


def test_experts_in_mxfp4_keep_their_values(tmp_path):
    """transformers' own reader of that format is the oracle."""
    folder = tiny.save(tmp_path, **CASES["gpt_oss"] | {"hidden_size": 64, "intermediate_size": 96})
    tensors, expected = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        count, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = scales = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
        expected[name] = convert_moe_packed_tensors(blocks, scales).float().mT
    save_file(tensors, tmp_path / "model.safetensors")
    tiny.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    checkpoint = open_checkpoint(folder)
    for name, values in expected.items():
        assert torch.equal(torch.from_numpy(checkpoint.expert(name, 5, tuple(values.shape), True)[:]), values[5])
    plain = LLM(folder, "none")
    assert plain.session.target.weights.layers[0].mlp.experts.down[0].format.name == "MXFP4"
    replies = plain.generate(PROMPTS, GREEDY)
    assert results(plain.with_drafter(Thicket(replies), "rows:24").generate(PROMPTS, GREEDY)) == results(replies)
    with pytest.raises(ForerunError, match="already quantised"):
        LLM(folder, model_impl="transformers")


@pytest.mark.parametrize("drafter", ["layerskip:2", "layerskip:4", "model:self", "lookahead"])
def test_a_model_with_shared_keys_drafts_for_itself(tmp_path, drafter):
    plain = LLM(tiny.save(tmp_path, **CASES["gemma4_text"]), "none")
    params = replace(GREEDY, logit_bias={4: 100, 8: 100})
    got = plain.with_drafter(drafter, "rows:9").generate(PROMPTS, params)
    assert results(got) == results(plain.generate(PROMPTS, params))
    assert sum(one.stats.accepted for one in got) > 10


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
        ("qwen3_5_text", {"attn_output_gate": False}),
        ("gpt_oss", {"swiglu_limit": 5.0}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("gpt2", {"add_cross_attention": True}),
    ],
    ids=str,
)
def test_an_option_that_the_decoder_lacks_is_named(family, option):
    with pytest.raises(Unsupported, match=next(iter(option))):
        decoder_spec({"model_type": family, **option})
