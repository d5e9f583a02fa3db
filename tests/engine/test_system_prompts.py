"""Chats that share a system prompt compute it once, whatever the layers and the drafter."""

import random
import string

import pytest

from forerun import LLM, SamplingParams
from forerun.ops import PAGE_SLOTS

from support import families, own_drafters, tiny
from support.scripted import result

PARAMS = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=1)
SHARED = 1500  # tokens, one for each letter
CASES = {
    "dense": {},
    "delta rule": families.CASES["qwen3_5_text"],
    "convolutions": families.CASES["lfm2"],
    "windows": families.CASES["gemma4_text"],
}


def words(length, seed):
    return "".join(random.Random(seed).choices(string.ascii_uppercase, k=length))


def chat(seed):
    system = words(SHARED - len("system: _user: "), 0)
    return [{"role": "system", "content": system}, {"role": "user", "content": words(150, seed)}]


def ask(llm, messages):
    return llm.chat(messages, PARAMS)[0]


@pytest.fixture(scope="module", params=[*CASES, "delta rule with MTP"])
def folder(request, tmp_path_factory):
    model = tiny.model(**CASES[request.param.removesuffix(" with MTP")], max_position_embeddings=4096)
    if request.param in CASES:
        return tiny.save(tmp_path_factory.mktemp("model"), model)
    return own_drafters.save_qwen(tmp_path_factory.mktemp("model"), model, own_drafters.mtp_module(model))


@pytest.mark.parametrize("restarts", [False, True])
def test_the_second_chat_computes_at_most_two_pages_of_it_again(folder, tmp_path, restarts, record_property):
    options = {"prompt_cache": tmp_path} if restarts else {}
    llm = LLM(folder, **options)
    assert ask(llm, chat(1)).stats.cached_tokens == 0
    for seed in (2, 3):
        got = ask(LLM(folder, **options) if restarts else llm, chat(seed))
        assert 0 <= SHARED - got.stats.cached_tokens <= 2 * PAGE_SLOTS
        assert result(got) == result(ask(LLM(folder, "none"), chat(seed)))
    record_property("computed again", SHARED - got.stats.cached_tokens)


def test_chats_that_arrive_together_share_it(folder):
    first, *others = LLM(folder).chat([chat(seed) for seed in (1, 2, 3)], PARAMS)
    assert first.stats.cached_tokens == 0
    assert all(SHARED - one.stats.cached_tokens <= 2 * PAGE_SLOTS for one in others)


def test_a_long_chat_does_not_push_it_out(folder):
    llm, messages = LLM(folder), chat(1)
    llm.session.engine.scheduler.cache._budget._idle_bytes = 0
    for turn in range(10):
        ask(llm, messages)
        messages += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": words(90, turn)}]
    assert SHARED - ask(llm, chat(2)).stats.cached_tokens <= 2 * PAGE_SLOTS


def test_a_recurrent_draft_model_reads_it_once_too(tmp_path, monkeypatch):
    folder = tiny.save(tmp_path, **CASES["delta rule"], max_position_embeddings=4096)
    llm = LLM(folder, f"model:{folder}", "chain:3", drafter_options={"model": {"quantize": "none"}})
    ask(llm, chat(1))
    forward, starts = llm.session.engine.drafter.sources["model"]._forward, []
    monkeypatch.setattr(forward, "run", lambda spans, run=forward.run: starts.append(spans[0].start) or run(spans))
    stats = ask(llm, chat(2)).stats
    assert (starts[0], stats.accepted) == (SHARED // PAGE_SLOTS * PAGE_SLOTS, stats.drafted)
    assert stats.accepted == 8
