"""A user's own drafter: its hooks, and merging it with the built-in ones."""

import numpy as np
import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.draft import BaseDrafter, Draft

from support import hub as hubs
from support.scripted import Oracle, chain, results

PARAMS = SamplingParams(max_tokens=30, ignore_eos=True, logprobs=1)
PROMPT = [[1, 2, 3]]


@pytest.fixture(scope="module")
def expected(plain):
    return plain.generate(PROMPT, PARAMS)


def test_a_list_merges_names_and_objects(plain, sibling, expected):
    own = [Oracle(expected, right, length=1) for right in (0, 1)]  # short, so that the model gets rows
    [reply] = plain.with_drafter([f"suffix+model:{sibling}", *own], "rows:12").generate(PROMPT, PARAMS)
    assert results([reply]) == results(expected)
    assert reply.stats.drafter == f"suffix+model:{sibling}+Oracle+Oracle:4"
    assert reply.stats.accepted_by_source["model"] > 3
    assert reply.stats.accepted_by_source["Oracle:4"] > 3


def test_propose_is_all_that_a_subclass_needs(plain):
    class Repeat(BaseDrafter):
        def propose(self, seqs, budgets):
            return [chain(seq.tokens[-1:] * 3) for seq in seqs]

    params = SamplingParams(max_tokens=21, logit_bias={64: 100})
    assert plain.with_drafter(Repeat(), "rows:4").generate("a", params)[0].stats.tokens_per_pass == 4


class Slow(BaseDrafter):
    runs_model = True

    def __init__(self, backlog=0, usual_gain=None):
        self.backlog, self.usual_gain, self.asked, self.forgotten = backlog, usual_gain, 0, 0

    def catch_up_seconds(self, seqs, spare_seconds):
        self.spare_seconds = spare_seconds
        return self.backlog

    def propose(self, seqs, budgets):
        self.asked += 1
        return [Draft()] * len(seqs)

    def forget(self):
        self.forgotten += 1


@pytest.mark.parametrize(("backlog", "gain", "asked"), [(0, None, 1), (1000, None, 0), (0, 0.5, 1), (0, 0.0, 0)])
def test_a_model_is_asked_only_if_that_can_pay(machine, plain, backlog, gain, asked):
    llm = plain.with_drafter(slow := Slow(backlog, gain))
    next(stream := llm.stream("a", PARAMS))
    next(stream)
    assert slow.asked == asked
    assert 0 < slow.spare_seconds < 1000
    stream.close()
    llm.reset()
    assert slow.forgotten == 1


def test_under_a_fixed_tree_only_a_confident_draft_spares_it(plain, expected):
    plain.with_drafter(slow := Slow(1000, 0.0), "chain:3").generate(PROMPT, PARAMS)
    assert slow.asked == 28
    plain.with_drafter([Oracle(expected), spared := Slow()], "chain:3").generate(PROMPT, PARAMS)
    assert spared.asked <= 1  # before the oracle's scores are trusted


def test_it_gets_the_backends_own_arrays(plain, expected):
    class Reader(Oracle):
        def observe(self, step):
            seen.extend(x for one in step.advances for x in (one.logits, *(one.draft.resume or ())[2:]))

    seen = []
    llm = plain.with_drafter(["layerskip:2", Reader(expected, right=1)], "rows:5")
    assert results(llm.generate(PROMPT, PARAMS)) == results(expected)
    assert {x.shape[1] for x in seen} == {261, 78}
    assert all(isinstance(x, np.ndarray) for x in seen)


@pytest.mark.parametrize(
    ("drafter", "options", "cause"),
    [
        ([], {}, "drafter must be a name"),
        (BaseDrafter, {}, "an instance of a subclass"),
        (["suffix", 3], {}, "not 3"),
        (["suffix", "auto"], {}, "no drafter 'auto'"),
        (["suffix", "recycle+suffix"], {}, "twice"),
        ("eagle", {}, "needs an id or a folder"),
        ("suffix:3", {}, "takes nothing after a colon"),
        ("auto", {"model": {"quantize": "int3"}}, "model.quantize must be"),
        ("model:owner/draft", {"model": {"device": "tpu"}}, "'tpu' is not available"),
        ("suffix", {"suffix": {"max_cached_requests": "many"}}, "max_cached_requests must be"),
        ("eagle:owner/head", {"eagle": {"top_k": 0}}, "eagle.top_k must be"),
        ("jacobi", {"jacobi": {"init": "above"}}, "needs jacobi.row_width"),
        ("lookahead", {"lookahead": {"ngram": 1}}, "lookahead.ngram must be"),
    ],
)
def test_a_slip_costs_no_download(tmp_path, drafter, options, cause):
    with hubs.running(tmp_path) as hub, pytest.raises(ForerunError, match=cause):
        LLM("owner/tiny", drafter, drafter_options=options)
    assert hub.requests == []
