import random

import pytest

from forerun import LLM, SamplingParams

from support.scripted import assert_idle, result, results

PARAMS = SamplingParams(max_tokens=25, ignore_eos=True, logprobs=2, temperature=1, seed=1)
START = random.Random(0).choices(range(256), k=100)


@pytest.fixture(scope="module")
def cold(target):
    llm = LLM(target, "none")

    def complete(prompt):
        llm.reset()
        [completion] = llm.generate([prompt], PARAMS)
        assert completion.stats.cached_tokens == 0
        return completion

    return complete


@pytest.mark.parametrize("drafter", ["none", "suffix+automaton+recycle+model:{}"])
def test_turns_an_edit_and_an_unrelated_prompt(plain, sibling, cold, drafter):
    llm = plain.with_drafter(drafter.format(sibling), "rows:6")

    def ask(prompt, cached):
        [got] = llm.generate([prompt], PARAMS)
        assert (result(got), got.stats.cached_tokens) == (result(cold(prompt)), cached)
        assert drafter == "none" or got.stats.accepted > 5
        return prompt + got.token_ids

    first = ask(START, 0)
    second = ask([*first, 1, 2, 3], len(first) - 1)  # the reply's last token never ran
    ask([*second, 4], len(second) - 1)
    ask([*second[:70], 255 - second[70], *second[71:]], 70)
    ask([255 - START[0], 9], 0)
    ask(START, len(START) - 1)
    ask(START[:64], 63)
    ask(START[:65], 64)
    assert_idle(llm)


def test_the_draft_model_prefills_only_what_is_new_and_guesses_as_if_cold(plain, target):
    llm = plain.with_drafter(f"model:{target}", "chain:5", drafter_options={"model": {"quantize": "none"}})
    [first] = llm.generate([START], PARAMS)
    forward, rows = llm.session.engine.drafter.sources["model"]._forward, []
    run = forward.run
    forward.run = lambda spans: rows.append(len(spans[0].tokens)) or run(spans)
    for prompt in ([*START, *first.token_ids, 1, 2], [*START[:90], 1, 2]):
        stats = llm.generate([prompt], PARAMS)[0].stats
        assert stats.accepted == stats.drafted == 20
    assert max(rows) <= 4


@pytest.mark.parametrize("seed", range(6))
def test_random_overlaps_in_a_cache_that_must_evict(target, sibling, cold, seed):
    chance, texts = random.Random(seed), [START]
    llm = LLM(target, f"suffix+model:{sibling}", "rows:5", max_model_len=160, kv_cache_gb=0.0003)
    reused = 0
    for _ in range(12):
        prompts = [
            chance.choice(texts)[: chance.randint(1, 125)] + [7] * chance.randint(0, 3)
            for _ in range(chance.randint(1, 4))
        ]
        completions = llm.generate(prompts, PARAMS)
        assert results(completions) == results(map(cold, prompts))
        texts += [c.prompt_token_ids + c.token_ids for c in completions]
        reused += sum(c.stats.cached_tokens for c in completions)
        assert_idle(llm)
    assert reused > 300


def test_memory_levels_off_over_many_requests(plain, sibling):
    llm = plain.with_drafter(f"suffix+automaton+recycle+model:{sibling}", "rows:5")
    cache, merged = llm.session.engine.scheduler.cache, llm.session.engine.drafter
    cache._budget._idle_bytes = 5 * cache._budget._bytes_of_a_page_in_each()
    for token in range(100):
        llm.generate([[token] * 40], SamplingParams(max_tokens=4, prediction="abc"))
    assert cache._touched <= 2 + 5 + 1
    tables = [
        value
        for owner in (merged, *merged.sources.values())
        for name, value in vars(owner).items()
        if name != "sources"
    ]
    assert not any(table for table in tables if isinstance(table, dict))
