"""The rejection rules, proved by walking through every outcome of every random choice, on three tokens."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.draft import ROOT, Budget, Draft, Sequence
from forerun.engine.verify import verify
from forerun.ops import open_backend
from forerun.sampling.rng import draw_children
from forerun.sequence import Prompt
from forerun.tree import branch, children_of

from support.scripted import EveryOutcome, results

BACKEND = open_backend(threads=1)
RULES = ["rejection", "rejection-replacement"]
# The next token's distribution, by the last token.
P = [[0.5, 0.3, 0.2], [0.1, 0.6, 0.3], [0.25, 0, 0.75]]
DRAFTS = {
    "unrelated": [[0.2, 0.2, 0.6], [0.7, 0.2, 0.1], [0.3, 0.4, 0.3]],
    "the target itself": P,
    "exhausted": [[0, 1, 0], [0.5, 0.5, 0], [1, 0, 0]],
    "disjoint after 2": [[0.4, 0.6, 0], [0, 0, 1], [0, 1, 0]],
}


def logits_after(tokens):
    return torch.tensor([P[token] for token in tokens]).log()


def error(rule, propose, length=2):
    """The total variation between the law of the whole reply and the target's."""
    law, scripts = Counter(), [[]]
    while scripts:
        seq = Sequence(Prompt([0]), SamplingParams(temperature=1), max_length=1 + length, verify=rule)
        seq.sampler.rng = rng = EveryOutcome(scripts.pop(), scripts)
        draft = propose(rng)
        verify(BACKEND, seq, draft, logits_after([0, *draft.tokens]))
        while not seq.finish_reason:
            verify(BACKEND, seq, Draft(), logits_after(seq.tokens[-1:]))
        law[tuple(seq.tokens)] += rng.chance
    # Against the distributions that the float32 logits really give.
    p = [BACKEND.distribution(row, seq.sampler.rule()) for row in logits_after(range(3))]
    texts = [(0, *rest) for rest in itertools.product(range(3), repeat=length)]
    return sum(abs(law[text] - np.prod([p[a][b] for a, b in itertools.pairwise(text)])) for text in texts) / 2


def sampled(shape, table, replacement, rng):
    tokens, parents, q, places, children = [], [], {}, [(ROOT, ROOT)], children_of(shape)
    for node, place in places:
        if children[place]:
            q[node] = np.array(table[([0, *branch(tokens, parents, node)])[-1]], float)
            for child, token in zip(
                children[place], draw_children(q[node], len(children[place]), replacement, rng), strict=False
            ):
                places.append((len(tokens), child))
                tokens.append(token)
                parents.append(node)
    return Draft(tokens, parents, [1.0] * len(tokens), q=q)


@pytest.mark.parametrize("shape", [[ROOT, 0], [ROOT] * 4, [ROOT, ROOT, 0, 0, 1]], ids=["chain", "fan", "tree"])
@pytest.mark.parametrize("table", DRAFTS)
@pytest.mark.parametrize("rule", RULES)
def test_each_rule_gives_the_targets_law(rule, table, shape):
    assert error(rule, lambda rng: sampled(shape, DRAFTS[table], rule != "rejection", rng), length=3) < 1e-14


@pytest.mark.parametrize("rule", RULES)
def test_guesses_without_q_give_it_too(rule):
    assert error(rule, lambda _: Draft([0, 2, 0, 1], [ROOT, ROOT, 0, 1], [1.0] * 4), length=3) < 1e-14


def pruned_by_value(rng):
    draft = sampled([ROOT], P, False, rng)
    return draft if draft.tokens == [0] else Draft()


def argmax_with_a_q(rng):
    return Draft([0], [ROOT], [1.0], q={ROOT: np.array(P[0])})


def siblings_sorted(rng):
    draft = sampled([ROOT, ROOT], DRAFTS["unrelated"], False, rng)
    return Draft(sorted(draft.tokens), draft.parents, draft.scores, q=draft.q)


def duplicates_removed(rng):
    draft = sampled([ROOT] * 3, DRAFTS["unrelated"], True, rng)
    tokens = list(dict.fromkeys(draft.tokens))
    return Draft(tokens, [ROOT] * len(tokens), [1.0] * len(tokens), q=draft.q)


def the_other_scheme(rng):
    return sampled([ROOT, ROOT], DRAFTS["unrelated"], False, rng)


TRAPS = [
    ("rejection", pruned_by_value),
    ("rejection", argmax_with_a_q),
    ("rejection", siblings_sorted),
    ("rejection-replacement", duplicates_removed),
    ("rejection-replacement", the_other_scheme),
]


@pytest.mark.parametrize(("rule", "trap"), TRAPS)
def test_the_proof_fails_for_each_known_trap_and_holds_once_q_is_dropped(rule, trap):
    assert error(rule, trap) > 0.01
    assert error(rule, lambda rng: (draft := trap(rng)).select(range(len(draft)))) < 1e-14


def test_a_sampled_tree_is_kept_whole_or_loses_its_q():
    draft = Draft([0, 1, 2], [ROOT, ROOT, 0], [0.1, 0.9, 0.1], q={ROOT: np.array(P[0])})
    assert draft.within(Budget(4, 2, 2, sampled=True)) is draft
    assert not any(
        draft.within(budget).q
        for budget in (Budget(3, 2, 2, sampled=True), Budget(4, 1, 2, sampled=True), Budget(4, 2, 2))
    )


@pytest.mark.parametrize("rule", RULES)
class TestInTheEngine:
    PARAMS = SamplingParams(max_tokens=61, ignore_eos=True, temperature=1.2, top_p=0.9, frequency_penalty=1, seed=2)

    def test_the_target_as_its_own_draft_is_always_accepted(self, target, rule):
        llm = LLM(target, f"model:{target}", "2x1x1", rule, drafter_options={"model": {"quantize": "none"}})
        stats = llm.generate("hello", self.PARAMS)[0].stats
        assert (stats.target_passes, stats.accepted, stats.verify) == (15, 45, rule)
        assert not stats.exact

    def test_greedy_decoding_stays_exact(self, target, sibling, plain, rule):
        params = SamplingParams(max_tokens=40, logprobs=1)
        got = LLM(target, f"model:{sibling}", "3x2", rule).generate("hello", params)
        assert results(got) == results(plain.generate("hello", params))
        assert got[0].stats.exact

    @pytest.mark.parametrize("tree", ["auto", "rows:8", "chain:3", "4x2x2"])
    @pytest.mark.usefixtures("machine")
    def test_drafts_carry_q_and_are_accepted(self, target, sibling, rule, tree):
        llm, drafts = LLM(target, f"model:{sibling}", tree, rule), []
        llm.session.engine.listeners.append(lambda step: drafts.extend(one.draft for one in step.advances if one.draft))
        completions = llm.generate(["hello", "there"], self.PARAMS)
        assert all(draft.q for draft in drafts)
        assert all(completion.stats.tokens_per_pass > 1.7 for completion in completions)

    def test_more_candidates_are_accepted_more_often(self, target, sibling, rule):
        base, prompts = LLM(target, "none", verify=rule), [[token] for token in range(8)]
        wins = [
            sum(c.stats.accepted for c in base.with_drafter(f"model:{sibling}", k).generate(prompts, self.PARAMS))
            for k in "18"
        ]
        assert wins[1] > 1.1 * wins[0]
