"""The formats of the KV cache, on whole models."""

import pytest
import torch

from forerun import LLM, ForerunError, SamplingParams
from forerun.cache import BlockTable, KVBudget
from forerun.loader import open_checkpoint
from forerun.models import load_model
from forerun.ops import KVShape, open_backend

from support import families, tiny
from support.scripted import Thicket, results

TOKENS = [(7 * index * index + index) % 250 for index in range(400)]
SIZES = {"hidden_size": 128, "head_dim": 128, "num_attention_heads": 4, "num_hidden_layers": 1}
PARAMS = SamplingParams(max_tokens=40, ignore_eos=True, logprobs=1, temperature=1, seed=1)


def logits(folder, device, dtype, implementation="native"):
    model, slots = load_model(open_checkpoint(folder), open_backend(device), None, implementation), BlockTable()
    cache = model.new_cache(KVBudget(10**8, dtype))
    cache.reserve(slots, len(TOKENS))
    return torch.as_tensor(model.bind(cache, len(TOKENS)).run([slots.span(TOKENS, 0, outputs=len(TOKENS))]))


def raise_bias(attention, part, channel, size):
    getattr(attention, f"{part}_proj").bias.view(-1, 128)[:, channel] = size


def raise_row(attention, part, channel, size):
    getattr(attention, f"{part}_proj").weight.view(-1, 128, 128)[:, channel] *= size


def raise_gain(attention, part, channel, size):
    getattr(attention, f"{part}_norm").weight[channel] *= size


@pytest.mark.parametrize("size", [100, 1000])
@pytest.mark.parametrize("where", ["keys", "queries", "the same channel", "two channels", "opposite"])
@pytest.mark.parametrize("change", [raise_bias, raise_row, raise_gain])
def test_outliers_cost_sixteen_bit_integers_less_than_they_cost_float16(tmp_path, change, where, size):
    model = tiny.model(family="qwen3" if change == raise_gain else "qwen2", initializer_range=0.09, **SIZES)
    attention = model.model.layers[0].self_attn
    if where != "queries":
        change(attention, "k", 62, size)
    if where == "opposite":  # RoPE mixes these two
        change(attention, "q", [62, 126], 1 / size)
    elif where != "keys":
        change(attention, "q", 59 if where == "two channels" else 62, size)
    folder = tiny.save(tmp_path, model, torch.float32)
    # Each is set against the float32 of its own backend. In a few rows two scores nearly tie, so those are left out.
    ours, adapted, halves = (
        (logits(folder, device, "auto", how) - logits(folder, device, "float32", how)).norm(dim=1).quantile(0.75)
        for device, how in (("cpu", "native"), ("cpu", "transformers"), ("torch", "native"))
    )
    assert 0 < max(ours, adapted) <= halves


@pytest.mark.parametrize("case", ["llama", "gemma4_text", "gpt_oss", "deepseek_v3", "gemma2", "qwen3_5_text"])
def test_int8_is_near_float32_and_just_as_exact_under_speculation(tmp_path, case):
    folder = tiny.save(tmp_path / "model", **families.CASES[case] | {"initializer_range": 0.1})
    wide, narrow = (logits(folder, "cpu", dtype).log_softmax(1) for dtype in ("float32", "int8"))
    assert 0 < (wide.exp() * (wide - narrow)).sum(1).median() < 0.01
    prompts = [TOKENS[:3], TOKENS[:240]]
    expected = LLM(folder, "none", kv_dtype="int8", threads=1).generate(prompts, PARAMS)
    got = LLM(folder, Thicket(expected), "rows:20", kv_dtype="int8", threads=3).generate(prompts, PARAMS)
    assert results(got) == results(expected)
    assert got[1].stats.tokens_per_pass > 2
    for cached in (0, 224):
        [again] = LLM(folder, kv_dtype="int8", prompt_cache=tmp_path / "cache").generate(prompts[1:], PARAMS)
        assert (results([again]), again.stats.cached_tokens) == (results(expected[1:]), cached)


def test_int8_takes_half_the_memory_and_float16_names_the_default():
    def page_bytes(dtype):
        backend = open_backend("cpu")
        return backend.kv_page_bytes(KVShape(36, 4, 128, backend.kv_format(dtype)))

    assert page_bytes("float16") == page_bytes("auto") == 32 * 36 * 4 * (2 * 2 * 128 + 8)
    assert page_bytes("int8") == 32 * 36 * 4 * (2 * 128 + 8)


def test_a_backend_without_int8_refuses_it(target):
    with pytest.raises(ForerunError, match="no kernels for kv_dtype=int8"):
        LLM(target, device="torch", kv_dtype="int8")


def test_so_does_a_model_that_keeps_its_own_cache(tmp_path):
    folder = tiny.save(tmp_path, family="bloom", head_dim=tiny.UNSET, intermediate_size=tiny.UNSET)
    with pytest.raises(ForerunError, match="a KV cache of its own"):
        LLM(folder, kv_dtype="int8")
