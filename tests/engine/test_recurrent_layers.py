"""Speculation and prefix caching on recurrent layers. Each test is of a fault that another engine has had."""

import functools
import itertools
import random
from dataclasses import replace

import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.draft import Draft

from support import tiny
from support.families import CASES, HYBRIDS
from support.scripted import Oracle, Thicket, assert_idle, chain, result, results

PARAMS = SamplingParams(max_tokens=45, ignore_eos=True, logprobs=2, temperature=1, seed=1)
each_drafter = pytest.mark.parametrize("drafter", ["none", "auto"])


def text(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


@pytest.fixture(scope="module", params=HYBRIDS)
def family(request):
    return CASES[request.param] | {"max_position_embeddings": 8192}


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("hybrid"), **family)


@pytest.fixture(scope="module")
def plain(folder):
    return LLM(folder, "none", threads=1)


def watch_states(llm):
    """The state after each step, by the text that it has seen."""
    states, engine = {}, llm.session.engine

    def note(step):
        for one in step.advances:
            state = engine.scheduler.running[one.seq].state
            states[tuple(one.seq.tokens[: state.length])] = state.values.tobytes()

    engine.listeners.append(note)
    return states


@pytest.fixture(scope="module")
def cold(plain):
    """A plain completion from an empty cache. It keeps every state that it went through."""
    llm = plain.with_drafter("none")

    def complete(prompt, params=PARAMS):
        llm.reset()
        return llm.generate([prompt], params)[0]

    complete.states = watch_states(llm)
    return complete


def assert_plain_states(states, cold):
    assert len(shared := states.keys() & cold.states.keys()) > 5
    assert all(states[key] == cold.states[key] for key in shared)


class Fitful(Oracle):
    """In turn it is right, has no draft, is wrong, and is right in part."""

    def __init__(self, completions):
        super().__init__(completions)
        self._turns = itertools.count()

    def draft(self, seq, budget):
        future = self.future(seq, 3)
        wrong = [(token + 1) % 256 for token in future]
        return [chain(future), Draft(), chain(wrong), chain(future[:1] + wrong[1:])][next(self._turns) % 4]


def test_accepted_empty_and_rejected_drafts_leave_no_stale_state(plain, cold):
    expected = cold(text(9))
    states = watch_states(llm := plain.with_drafter(Fitful([expected]), "rows:6"))
    [got] = llm.generate([text(9)], PARAMS)
    assert (result(got), got.stats.accepted) == (result(expected), 5 * (3 + 1) + 3)
    assert_plain_states(states, cold)


def test_the_states_stay_those_of_plain_decoding_through_a_long_reply_of_trees(folder, cold):
    params = replace(PARAMS, max_tokens=700)
    expected = cold(text(5), params)
    states = watch_states(llm := LLM(folder, Thicket([expected]), "rows:24", threads=3))
    [got] = llm.generate([text(5)], params)
    assert result(got) == result(expected)
    assert got.stats.tokens_per_pass > 3
    assert_plain_states(states, cold)


def test_a_state_that_was_saved_within_an_accepted_run_is_reused(plain, cold):
    first = cold(text(25))
    llm = plain.with_drafter(Oracle([first]), "chain:50")
    [got] = llm.generate([text(25)], PARAMS)
    assert got.stats.target_passes == 1
    again = text(25) + first.token_ids + [1, 2]
    [got] = llm.generate([again], PARAMS)
    assert (result(got), got.stats.cached_tokens) == (result(cold(again)), 64)


def test_requests_that_end_or_are_cancelled_mid_batch_disturb_no_other(plain, cold):
    prompts, params = (
        [text(3 + 20 * n, n) for n in range(5)],
        [replace(PARAMS, max_tokens=n) for n in (9, 60, 3, 60, 25)],
    )
    expected = list(map(cold, prompts, params))
    states = watch_states(llm := plain.with_drafter(Thicket(expected), "rows:12"))
    session = llm.session
    choices = session.requests(prompts, params)
    for step, _ in enumerate(session.run(choices)):
        if step == 5:
            session.engine.cancel([choices[1].seq])
    assert choices.pop(1).seq.finish_reason == "cancelled"
    assert results(session.finish(choices)) == results(expected[:1] + expected[2:])
    assert_plain_states(states, cold)
    assert_idle(llm)


def test_a_chat_that_drops_its_reasoning_computes_only_the_rewritten_tail(plain, cold):
    """The template also drops the last tokens of the generation prompt, which open the reasoning."""
    llm, history, opening = plain.with_drafter("suffix", "rows:6"), text(150), [7, 7, 7]
    for turn in range(5):
        prompt = [*history, *text(30 + 11 * turn, turn + 1), *opening]
        [got] = llm.generate([prompt], PARAMS)
        assert result(got) == result(cold(prompt))
        if turn:
            assert 0 <= len(history) - len(answer) - got.stats.cached_tokens < 48  # noqa: F821
        answer = got.token_ids[30:]
        history = prompt[: -len(opening)] + answer


@each_drafter
def test_a_shared_start_is_saved_once_two_texts_have_parted_there(plain, cold, drafter):
    llm = plain.with_drafter(drafter)
    for seed, cached in ((1, 0), (2, 0), (3, 96)):
        [got] = llm.generate([prompt := text(100) + text(90, seed)], PARAMS)
        assert (result(got), got.stats.cached_tokens) == (result(cold(prompt)), cached)


@each_drafter
def test_a_long_prompt_is_saved_along_the_way(plain, drafter):
    llm, params = plain.with_drafter(drafter), replace(PARAMS, max_tokens=1)
    llm.generate([text(3300)], params)
    assert llm.generate([text(2500) + text(9, 1)], params)[0].stats.cached_tokens == 2048


@each_drafter
def test_several_choices_share_the_prompt(plain, cold, drafter):
    got = plain.with_drafter(drafter).generate([text(140)], replace(PARAMS, n=3))
    assert result(got[0]) == result(cold(text(140)))
    assert [one.stats.cached_tokens for one in got] == [0, 96, 128]
    assert len({tuple(one.token_ids) for one in got}) == 3


@pytest.mark.parametrize("drafter", ["thicket", "model:self", "sibling", "lookahead"])
def test_preemption_and_drafters_with_states_change_no_bit(folder, family, plain, cold, tmp_path, drafter):
    params = replace(PARAMS, max_tokens=120, logit_bias={4: 100, 8: 100} if drafter == "lookahead" else None)
    prompts = [text(3 + 17 * n, n) for n in range(4)]
    expected = [cold(prompt, params) for prompt in prompts]
    if drafter == "sibling":
        drafter = f"model:{tiny.save(tmp_path, noise=0.03, **family)}"
    cache = plain.session.engine.scheduler.cache
    gigabytes = 1e-9 * cache.stores.page_bytes * (3 * cache.pages_needed(128) + 1) * (1.2 if "/" in drafter else 1)
    drafter = Thicket(expected) if drafter == "thicket" else drafter
    llm = LLM(folder, drafter, "rows:9", max_model_len=192, kv_cache_gb=gigabytes)
    got = llm.generate(prompts, params)
    assert results(got) == results(expected)
    assert llm.session.engine.scheduler.preemptions > 0
    assert sum(one.stats.accepted for one in got) > 40
    assert_idle(llm)


def test_a_hybrid_draft_model_rebuilds_the_states_of_its_earlier_nodes(folder, plain):
    """It is the target itself, so its first choice is always right."""
    llm = plain.with_drafter(f"model:{folder}", "3x2x2x1", drafter_options={"model": {"quantize": "none"}})
    for prompt in (text(70), text(70) + text(40, 1)):
        [got] = llm.generate([prompt], replace(PARAMS, max_tokens=41))
        assert (got.stats.target_passes, got.stats.accepted) == (8, 32)


def test_the_reference_backend_keeps_its_states_alike(folder):
    open_llm = functools.partial(LLM, folder, kv_dtype="float32")
    expected = open_llm("none").generate([text(70)] * 2, PARAMS)
    llm = open_llm(Thicket(expected), "rows:9", device="torch")
    got = [llm.generate([text(70)], PARAMS)[0] for _ in range(2)]
    assert [(one.token_ids, one.stats.cached_tokens) for one in got] == [(expected[0].token_ids, n) for n in (0, 32)]


def test_what_needs_a_state_to_step_back_says_so(folder, plain, notices, tmp_path):
    [reply] = plain.with_drafter("layerskip:1", "rows:4").generate([text(9)], PARAMS)
    assert reply.stats.drafted == 0
    assert any("layerskip drafts nothing" in message for message in notices)
    with pytest.raises(ForerunError, match="only for a target with its own tokenizer"):
        LLM(tiny.save_renumbered(tmp_path), f"model:{folder}")


def test_a_cache_with_no_room_for_a_draft_models_state_is_refused(folder, plain):
    cache = plain.session.engine.scheduler.cache
    gigabytes = 1e-9 * cache.stores.page_bytes * (cache.pages_needed(512) + 1.5)
    with pytest.raises(ForerunError, match="leaves none for"):
        LLM(folder, f"model:{folder}", max_model_len=512, kv_cache_gb=gigabytes)
