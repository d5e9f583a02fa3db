"""What requests on one engine share, and what they must not."""

import random

import pytest

from forerun import LLM, SamplingParams

from support import tiny
from support.scripted import Scripted, assert_idle, results

PROMPT, LONG = (random.Random(count).choices(range(256), k=count) for count in (70, 450))


def params(**more):
    return SamplingParams(**{"max_tokens": 40, "ignore_eos": True} | more)


def counts(completion):
    stats = completion.stats
    return stats.cached_tokens, stats.drafted_by_source, stats.accepted_by_source


@pytest.mark.parametrize(("theirs", "ours"), [("a", "b"), ("a", None), (None, "b")])
def test_a_salt_hides_all_that_another_left_behind(plain, sibling, theirs, ours):
    fresh, used = (plain.with_drafter(f"suffix+automaton+recycle+model:{sibling}", "rows:6") for _ in range(2))
    [first], [second] = (used.generate([PROMPT], params(cache_salt=theirs)) for _ in range(2))
    assert second.stats.cached_tokens == 69
    assert second.stats.accepted > first.stats.accepted
    forward, rows = used.session.engine.drafter.sources["model"]._forward, []
    forward.run = lambda spans, run=forward.run: rows.extend(spans) or run(spans)
    assert counts(used.generate([PROMPT], params(cache_salt=ours))[0]) == counts(
        fresh.generate([PROMPT], params(cache_salt=ours))[0]
    )
    assert rows[0].start == 0


def test_salts_leave_nothing_behind_beyond_the_caps(plain):
    options = {"suffix": {"max_cached_bytes": 20_000}, "recycle": {"max_contexts": 200}}
    llm = plain.with_drafter("suffix+recycle", "rows:4", drafter_options=options)
    llm.generate([PROMPT] * 300, [params(max_tokens=4, cache_salt=str(number)) for number in range(300)])
    suffix, recycle = (llm.session.engine.drafter.sources[name] for name in ("suffix", "recycle"))
    assert sum(cache.cached_bytes for cache in suffix._caches.salted.values()) <= 20_000
    assert sum(len(memory.table) for memory in recycle._memories.salted.values()) <= 200
    assert len(suffix._models.salted) <= 256
    llm.reset()
    assert not llm.session.engine.scheduler.cache._prefixes._roots


def test_no_drafter_hears_of_a_request_that_does_not_speculate(plain):
    llm = plain.with_drafter(drafter := Scripted(), "rows:4")
    on, off = llm.generate([PROMPT] * 2, [params(), params(speculate=False)])
    assert (on.token_ids, drafter.attachments, off.stats.drafter) == (off.token_ids, 1, "none")


def test_choices_compute_their_prompt_once(plain):
    completions = plain.with_drafter("none").generate([LONG], params(n=4, temperature=1))
    assert [one.stats.cached_tokens for one in completions] == [0, 448, 448, 448]


@pytest.mark.parametrize("drafter", ["none", "auto"])
@pytest.mark.parametrize(("choices", "kv_cache_gb"), [(64, None), (200, None), (64, 0.0004)])
def test_one_request_of_many_replies_leaves_a_place_for_the_next(target, plain, drafter, choices, kv_cache_gb):
    session = LLM(target, drafter, threads=2, max_model_len=128, kv_cache_gb=kv_cache_gb).session
    prompts = [[token] * 3 for token in range(choices)]
    many, [late] = session.requests(prompts, params(max_tokens=60)), session.requests([PROMPT], params(max_tokens=4))
    steps = session.run(many)
    next(steps)
    assert sum(1 for _ in session.run([late])) <= 6
    assert not any(choice.seq.finish_reason for choice in many)
    list(steps)
    expected = plain.generate(prompts, params(max_tokens=60)) + plain.generate([PROMPT], params(max_tokens=4))
    assert results(session.finish([*many, late])) == results(expected)
    assert_idle(session)


def test_a_request_that_needs_the_whole_cache_gets_its_turn(target, plain):
    gigabytes = 16.5e-9 * plain.session.engine.scheduler.cache.stores.page_bytes
    session, steps = LLM(target, "none", max_model_len=512, kv_cache_gb=gigabytes, threads=2).session, []
    session.engine.listeners.append(steps.append)
    many = session.run(session.requests([[token] * 40 for token in range(32)], params(max_tokens=20)))
    next(many)
    list(session.run(session.requests([LONG + PROMPT[:58]], params(max_tokens=2))))
    assert len(steps) < 50  # it waits for the last running reply of the other
    list(many)
    assert len(steps) < 160  # one at a time, those would take 640


def test_requests_come_to_equal_shares_and_then_stay(plain):
    session = plain.with_drafter("none").session
    scheduler = session.engine.scheduler
    for token in range(4):
        session.engine.add(choice.seq for choice in session.requests([[token]], params(n=64, temperature=1)))
        session.engine.step()
    assert list(scheduler._places().values()) == [16] * 4
    before = scheduler.preemptions
    session.engine.step()
    assert scheduler.preemptions == before


def test_a_long_prompt_stalls_neither_a_reply_nor_a_newcomer(tmp_path):
    llm, steps = LLM(tiny.save(tmp_path, max_position_embeddings=2048), "none", threads=2), []
    llm.session.engine.listeners.append(
        lambda step: steps.append({one.seq.prompt_length: len(one.kept) for one in step.advances})
    )
    llm.generate([[5], LONG * 2, PROMPT * 2, LONG[::-1]], params(max_tokens=60))
    assert all(rows[1] == 1 and sum(rows.values()) <= 32 + 3 for rows in steps[1:60])
    assert all(rows[900] >= 16 for rows in steps[:30])
    assert steps[3][140] == 16
