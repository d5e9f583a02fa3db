import random
import subprocess
import sys
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import _native
from forerun.suffix import SuffixDecodingCache, SuffixDecodingDraft


class BruteForce:
    """SuffixDecoding from its definition."""

    def __init__(self, texts, depth):
        runs = (
            tuple(text[at : at + n])
            for text in texts
            for at in range(len(text))
            for n in range(1, min(depth, len(text) - at) + 1)
        )
        self.counts, self.followers = Counter(runs), {}
        for run in self.counts:
            self.followers.setdefault(run[:-1], []).append(run)

    def offers(self, run, chance, least):
        children = (
            (child, chance * Fraction(self.counts[child], self.counts[run])) for child in self.followers.get(run, ())
        )
        return {child: chance for child, chance in children if chance >= least}

    def lowest_score(self, run, budget, least, branch, chance=Fraction(1)):
        """Over every way to break ties. They can change a path's score, but not a tree's."""
        frontier, score = self.offers(run, chance, least), 0
        while frontier and budget:
            best = max(frontier.values())
            tied = [child for child, chance in frontier.items() if chance == best]
            if not branch:
                return best + min(self.lowest_score(child, budget - 1, least, False, best) for child in tied)
            frontier |= self.offers(tied[0], frontier.pop(tied[0]), least)
            score, budget = score + best, budget - 1
        return score

    def allows(self, draft, run, budget, least, branch):
        """Whether each token was a likeliest one on offer, and the draft stopped only when it had to."""
        frontier, runs = self.offers(run, Fraction(1), least), {-1: run}
        for node, (token, parent, chance) in enumerate(zip(draft.token_ids, draft.parents, draft.probs, strict=True)):
            runs[node] = (*runs[parent], token)
            if runs[node] not in frontier or not chance == pytest.approx(frontier[runs[node]]) == max(
                frontier.values()
            ):
                return False
            children = self.offers(runs[node], frontier.pop(runs[node]), least)
            frontier = frontier | children if branch else children
        return len(draft.token_ids) == budget or (len(draft.token_ids) < budget and not frontier)


def check(cache, request, context, indexes, chance):
    most, factor, offset = chance.randint(0, 7), chance.choice([0, 0.5, 1, 2, -1]), chance.choice([0, 1, 3, -1])
    least, branch = chance.choice([0, 0.0701, 0.3001]), chance.random() < 0.5
    draft = cache.speculate(request, context, most, factor, offset, least, branch)
    context = tuple(context[-cache.max_tree_depth :])

    def budget(length):
        return max(0, min(most, int(length * factor + offset)))

    matches = [
        (index, length) for index in indexes for length in range(1, len(context)) if context[-length:] in index.counts
    ]
    assert draft.score == pytest.approx(sum(draft.probs))
    for index, length in matches:
        assert draft.score >= index.lowest_score(context[-length:], budget(length), least, branch) - 1e-5
    if draft.token_ids:
        assert any(
            index.allows(draft, context[-length:], budget(length), least, branch)
            for index, length in matches
            if length == draft.match_len
        )
    return bool(draft.token_ids)


@pytest.mark.parametrize("seed", range(40))
def test_drafts_agree_with_brute_force_under_random_appends_and_evictions(seed):
    chance = random.Random(seed)
    depth, limit, symbols = (
        chance.choice([2, 3, 5, 9]),
        chance.choice([-1, -1, 0, 3, 30]),
        chance.choice([1, 2, 3, 6, 50]),
    )
    cache, active, cached, said, drafts = SuffixDecodingCache(depth, limit), {}, {}, [0, 0], 0

    def tokens():
        at, count = chance.randrange(len(said)), chance.randint(0, 12)
        new = said[at : at + count] if chance.random() < 0.5 else [chance.randrange(symbols) - 1 for _ in range(count)]
        said.extend(new)
        return new

    for _ in range(250):
        request = chance.choice([*active, chance.randrange(40)])
        if request not in active:
            cache.start_request(request, prompt := tokens())
            active[request] = list(prompt)
            if limit:
                cached.pop(request, None)
                cached = dict([*cached.items(), (request, [])][-limit if limit > 0 else 0 :])
        elif chance.random() < 0.25:
            cache.stop_request(request)
            del active[request]
        else:
            cache.add_active_response(request, np.array(new := tokens(), np.int32))
            active[request] += new
            cached.get(request, []).extend(new)
            indexes = BruteForce([active[request]], depth), BruteForce(cached.values(), depth)
            drafts += check(cache, request, active[request], indexes, chance) + check(
                cache, request, tokens(), indexes, chance
            )
        if cached and chance.random() < 0.08:
            cache.evict_cached_response(victim := chance.choice(list(cached)))
            del cached[victim]
        assert (list(cache.active_requests), list(cache.cached_requests)) == (list(active), list(cached))
    assert drafts > 20
    for request in cached:
        cache.evict_cached_response(request)
    assert cache.cached_bytes == 0


def test_a_node_with_thousands_of_children_keeps_them_in_order():
    chance, cache, counts = random.Random(0), SuffixDecodingCache(3), Counter()
    texts = [[-1, int(3000 * chance.random() ** 3)] for _ in range(6000)]
    for number, text in enumerate(texts):
        cache.add_cached_response(number, text)
        counts[text[1]] += 1
    cache.start_request("reader", [])
    for number in chance.sample(range(6000), 5990):
        cache.evict_cached_response(number)
        counts[texts[number][1]] -= 1
        if number % 100 == 0:
            draft = cache.speculate("reader", [0, -1], 10, 0, 10, 0, True)
            assert [counts[token] for token in draft.token_ids] == [count for _, count in counts.most_common(10)]


def test_the_documented_example():
    cache = SuffixDecodingCache()
    cache.start_request("a", [1, 2, 3, 4, 9, 1, 2])
    # The live context is an occurrence too, so one earlier occurrence gives a half.
    assert cache.speculate("a", [9, 1, 2]) == SuffixDecodingDraft([3, 4], [-1, 0], [0.5, 0.5], 1.0, 2)
    assert cache.speculate("a", [9, 1, 2], max_spec_tokens=0).token_ids == []
    assert cache.speculate("a", []) == SuffixDecodingDraft()


def test_prompts_stay_out_of_the_global_index_and_replies_stay_in():
    cache = SuffixDecodingCache()
    cache.start_request("a", [1, 2, 3])
    cache.add_active_response("a", [7, 8, 9])
    cache.start_request("b", [])
    assert (cache.speculate("b", [0, 1]).token_ids, cache.speculate("b", [0, 7]).token_ids) == ([], [8])
    cache.stop_request("a")
    assert cache.speculate("b", [0, 7]).token_ids == [8]
    assert cache.cached_requests - cache.active_requests == {"a"}


def test_a_byte_cap_holds_and_spares_active_requests_their_own_index():
    chance, cache = random.Random(0), SuffixDecodingCache(max_cached_bytes=200_000)
    cache.start_request("old", [1, 2, 3, 1])
    for request in range(60):
        cache.start_request(request, [])
        for _ in range(100 if request == 30 else 5):  # one reply is over the cap by itself
            cache.add_active_response(request, chance.choices(range(500), k=100))
            assert cache.cached_bytes <= 200_000
        cache.stop_request(request)
    assert 50 < min(cache.cached_requests) < 59
    cache.add_active_response("old", [2])
    assert cache.speculate("old", [3, 1, 2]).token_ids[0] == 3


def test_one_token_repeated_takes_no_room():
    cache = SuffixDecodingCache()
    cache.start_request(0, [5] * 100_000)
    cache.add_active_response(0, [5] * 100_000)
    assert cache.speculate(0, [5] * 100, 8).token_ids == [5] * 8
    assert cache.cached_bytes < 5 * 100_000


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda cache: SuffixDecodingCache(max_cached_requests=2**31), "max_cached_requests"),
        (lambda cache: SuffixDecodingCache(max_tree_depth=0), "max_tree_depth"),
        (lambda cache: cache.start_request("a", []), "already active"),
        (lambda cache: cache.stop_request("b"), "not active"),
        (lambda cache: cache.add_active_response("b", [1]), "not active"),
        (lambda cache: cache.speculate("b", [1]), "not active"),
        (lambda cache: cache.evict_cached_response("b"), "not cached"),
        (lambda cache: cache.start_request("b", np.zeros((2, 2), np.int32)), "ndim=1"),
        (lambda cache: cache.add_active_response("a", np.zeros(2, np.int64)), "int32"),
        (lambda cache: cache.add_active_response("a", np.zeros(2, np.float32)), "int32"),
        (lambda cache: cache.speculate("a", np.zeros(4, np.int32)[::2]), "contiguous"),
        (lambda cache: cache.add_active_response("a", [1, 2**31]), "32 bits"),
        (lambda cache: cache.add_active_response("a", [2**80]), "32 bits"),
        (lambda cache: cache.speculate("a", [1], max_spec_factor=float("nan")), "finite"),
    ],
)
def test_misuse_is_a_value_error_and_changes_nothing(misuse, cause):
    cache = SuffixDecodingCache()
    cache.start_request("a", [1])
    before = cache.cached_bytes
    with pytest.raises(ValueError, match=cause):
        misuse(cache)
    assert (list(cache.active_requests), list(cache.cached_requests), cache.cached_bytes) == (["a"], ["a"], before)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.sampled_from(["open", "append", "append", "close", "remove"]), st.integers(-1, 3))))
def test_the_native_tree_refuses_texts_that_it_does_not_have(calls):
    tree, states = _native.SuffixTree(3), {}
    for call, text in calls:
        arguments = (text, [text, 1, 1, 2]) if call == "append" else (text,)
        if call == "open":
            states[tree.open()] = "open"
        elif states.get(text) == "open" or (call == "remove" and states.get(text)):
            getattr(tree, call)(*arguments)
            states[text] = {"append": "open", "close": "closed", "remove": None}[call]
        else:
            with pytest.raises(ValueError, match="text"):
                getattr(tree, call)(*arguments)


def test_it_imports_without_torch():
    code = (
        "import sys, forerun.suffix.corpus, forerun.suffix.sa_spec; print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
