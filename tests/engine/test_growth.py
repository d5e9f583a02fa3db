"""A step costs the same however much is queued or cached."""

import random
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun import SamplingParams
from forerun.cache.prefix_tree import PrefixTree
from forerun.tree import common_length

from support.work import lines_run

SHORT = SamplingParams(max_tokens=2, ignore_eos=True)


def prompts(count, seed):
    chance = random.Random(seed)
    return [[chance.randrange(256) for _ in range(4)] for _ in range(count)]


@pytest.mark.parametrize("drafter", ["none", "suffix+recycle"])
def test_with_what_is_cached(plain, drafter):
    llm, lines = plain.with_drafter(drafter, "rows:2"), []
    for cached in (100, 1500):
        llm.generate(prompts(cached, cached), SHORT)
        lines.append(lines_run(lambda: llm.generate(prompts(64, len(lines)), SHORT)))
    assert lines[1] < 1.1 * lines[0]


def test_with_what_is_queued(plain):
    lines = []
    for queued in (400, 4000):
        llm = plain.with_drafter("none")
        with closing(llm.session.run(llm.session.requests(prompts(queued, 0), SHORT))) as steps:
            next(steps)
            lines.append(lines_run(lambda steps=steps: [next(steps) for _ in range(4)]))
    assert lines[1] == lines[0]


def test_a_request_that_waits_counts_the_wait(plain):
    replies = plain.generate(prompts(200, 0), SHORT)
    first, last = replies[0].stats, replies[-1].stats
    assert last.prefill_seconds > first.prefill_seconds + first.decode_seconds


pages = st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple)


@given(st.lists(pages, max_size=12, unique=True), st.integers(0, 12), pages)
def test_the_closest_page_is_found_among_its_siblings(contents, evicted, wanted):
    tree = PrefixTree()
    root = tree.root(None)
    for number, tokens in enumerate(contents):
        tree.hold(page := root.child(tokens, number))
        tree.let_go([page])
    for _ in contents[:evicted]:
        tree.evict()
    _, page, shared = tree.find(wanted, 8, None)
    assert shared == max((common_length(tokens, wanted) for tokens in contents[evicted:]), default=0)
    assert page.tokens[:shared] == wanted[:shared]
