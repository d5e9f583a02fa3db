"""Layers with a sliding window keep only the keys that can still be read, or reused.

A freed page reads as zeros, so any use of one would change the text.
"""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import LLM, SamplingParams
from forerun.cache import KVBudget, KVCache
from forerun.loader.families import decoder_spec
from forerun.models.layers import cache_layout
from forerun.ops import open_backend

from support import tiny
from support.families import MIXED
from support.scripted import Thicket, assert_idle, result, results

PARAMS = SamplingParams(max_tokens=40, ignore_eos=True, logprobs=1, temperature=1, seed=1)
WINDOWS = {"family": "ministral", "head_dim": 32, "max_position_embeddings": 2048, "sliding_window": 40}
each_drafter = pytest.mark.parametrize("drafter", ["none", "auto"])


def text(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


@pytest.fixture(scope="module", params=[MIXED["layer_types"], ["sliding_attention"] * 3], ids=["some", "all"])
def folder(request, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("windows"), layer_types=request.param, **WINDOWS)


@pytest.fixture(scope="module")
def cold(folder):
    """It keeps every key."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("forerun.ops.cpu.CpuBackend.discards", False)
        llm = LLM(folder, "none")

    def complete(prompt, params=PARAMS):
        llm.reset()
        return llm.generate([prompt], params)[0]

    return complete


def frugal(folder, drafter="none", **options):
    """It keeps as little as it may for reuse."""
    llm = LLM(folder, drafter, "rows:9", **options)
    llm.session.engine.scheduler.cache._budget._idle_bytes = 30 * llm.session.engine.scheduler.cache.stores.page_bytes
    return llm


@each_drafter
def test_a_long_text_holds_a_few_windows_and_its_next_turn_is_cached(folder, cold, drafter):
    llm, held = LLM(folder, drafter), []
    cache = llm.session.engine.scheduler.cache
    cache._budget._idle_bytes = 0
    llm.session.engine.listeners.append(lambda _: held.append(len(cache._manager._passed | cache._manager._last)))
    long = SamplingParams(max_tokens=600, ignore_eos=True, logprobs=1)
    [first] = llm.generate([text(900)], long)
    assert result(first) == result(cold(text(900), long))
    assert max(held) <= 13  # of 46 pages
    [second] = llm.generate([prompt := text(900) + text(20, 1)], PARAMS)  # the reply is dropped, as reasoning is
    assert (result(second), second.stats.cached_tokens) == (result(cold(prompt)), 864)


@each_drafter
def test_a_prefix_whose_window_is_gone_is_computed_again_and_then_kept(folder, cold, drafter):
    llm = LLM(folder, drafter)
    llm.session.engine.scheduler.cache._budget._idle_bytes = 0
    for seed, cached in ((1, 0), (2, 0), (3, 192)):
        [got] = llm.generate([prompt := text(200) + text(600 if seed == 1 else 90, seed)], PARAMS)
        assert result(got) == result(cold(prompt))
        assert cached <= got.stats.cached_tokens <= cached + 8


@settings(max_examples=6)
@given(seed=st.integers(0, 10**6), drafter=st.sampled_from(["thicket", "model:self"]))
def test_branching_texts_in_a_small_cache_change_no_bit(folder, cold, seed, drafter):
    chance, prompts = random.Random(seed), [text(300, seed)]
    for number in range(7):
        prompts.append(chance.choice(prompts)[: chance.randint(1, 400)] + text(chance.randint(1, 200), number))
    expected = list(map(cold, prompts))
    llm = frugal(folder, Thicket(expected) if drafter == "thicket" else drafter, max_model_len=640, kv_cache_gb=0.0012)
    assert results(llm.generate(prompts[:3], PARAMS) + llm.generate(prompts[3:], PARAMS)) == results(expected)
    assert_idle(llm)


def test_a_whole_context_of_gemma_3_12b_needs_about_10_gb():
    sizes = {"num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 1024}
    layout = cache_layout(decoder_spec({"model_type": "gemma3_text", **sizes}))
    cache = KVCache(open_backend("cpu"), layout, KVBudget(10**8, "auto"))
    assert 8.6e9 < cache.pages_needed(131072) * cache.stores.page_bytes < 10.2e9


def test_a_draft_model_takes_no_more_of_the_budget_than_it_would_beside_whole_texts(folder, monkeypatch):
    def tokens():
        llm = LLM(folder, f"model:{folder}", "rows:2", max_model_len=64, kv_cache_gb=0.01)
        return llm.session.engine.drafter.sources["model"]._cache.pages

    beside_windows = tokens()
    monkeypatch.setattr("forerun.ops.cpu.CpuBackend.discards", False)
    assert beside_windows == pytest.approx(tokens(), rel=0.15)
