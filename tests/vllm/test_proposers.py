"""The proposers, driven by a small stand-in for vLLM's first model runner. `make test-vllm` uses the real one."""

import random
import subprocess
import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import numpy as np
import pytest

from forerun import ForerunError
from forerun.vllm import CustomClassProposer, SuffixDecodingProposer

LIMIT = 200
STORY = random.Random(0).sample(range(1000, 9000), 60)


def config(tokens=5, **options):
    named = {f"suffix_decoding_{name}": value for name, value in options.items()}
    return SimpleNamespace(
        speculative_config=SimpleNamespace(num_speculative_tokens=tokens, **named),
        model_config=SimpleNamespace(max_model_len=LIMIT),
    )


class Runner:
    def __init__(self, kind, **options):
        self.proposer, self.texts, self.prompts = kind(config(**options)), {}, {}
        self.proposer.load_model(None)

    def add(self, request, prompt):
        self.texts[request], self.prompts[request] = list(prompt), len(prompt)

    def step(self, unsupported=(), leading=(), **sampled):
        """The rows are the requests that are named, in that order."""
        tokens, lengths = np.full((8, LIMIT), -7, np.int32), np.full(8, 99, np.int32)
        for row, (request, new) in enumerate(sampled.items()):
            self.texts[request] += new
            lengths[row] = len(self.texts[request])
            tokens[row, : lengths[row]] = self.texts[request]
        if isinstance(self.proposer, CustomClassProposer):
            chains = self.proposer.propose(list(sampled.values()), lengths, tokens, slot_mappings=None)
        else:
            batch = SimpleNamespace(
                req_ids=list(sampled),
                req_id_to_index={request: row for row, request in enumerate(sampled)},
                num_prompt_tokens=np.array([self.prompts[request] for request in sampled]),
                num_tokens_no_spec=lengths,
                token_ids_cpu=tokens,
                spec_decode_unsupported_reqs=set(unsupported),
            )
            chains = self.proposer.propose(*leading, batch, list(sampled.values()), slot_mappings=None)
        return dict(zip(sampled, chains, strict=True))

    @property
    def cache(self):
        return self.proposer._drafts.cache


@pytest.fixture(params=[SuffixDecodingProposer, CustomClassProposer])
def kind(request):
    return request.param


def test_a_copy_of_the_prompt_is_drafted_as_far_as_its_match_is_long(kind):
    runner = Runner(kind)
    runner.add("a", STORY)
    assert runner.step(a=STORY[10:12]) == {"a": STORY[12:14]}
    assert runner.step(a=STORY[12:18]) == {"a": STORY[18:23]}


def test_a_partial_prefill_gets_nothing_and_rows_may_change_places(kind):
    runner = Runner(kind)
    runner.add("a", STORY[:30])
    runner.add("b", STORY[30:])
    assert runner.step(a=[], b=STORY[40:42]) == {"a": [], "b": STORY[42:44]}
    assert runner.step(b=STORY[42:43], a=STORY[:3]) == {"b": STORY[43:46], "a": STORY[3:6]}
    assert runner.step(a=STORY[3:4], b=[]) == {"a": STORY[4:8], "b": []}
    assert runner.step(b=STORY[43:44]) == {"b": STORY[44:48]}
    assert (len(runner.cache.active_requests), len(runner.cache.cached_requests)) == (1, 2)


def test_equal_rows_are_two_requests(kind):
    runner = Runner(kind)
    for request in "ab":
        runner.add(request, STORY)
    runner.step(a=STORY[:2], b=STORY[:2])
    assert runner.step(a=STORY[2:3], b=[5]) == {"a": STORY[3:6], "b": []}
    assert len(runner.cache.cached_requests) == 2


@pytest.mark.parametrize(
    ("options", "remembers"), [({}, True), ({"max_cached_requests": 0}, False), ({"corpus_tokens": 20}, False)], ids=str
)
def test_a_departed_requests_reply_drafts_for_the_next(kind, options, remembers):
    runner = Runner(kind, **options)
    runner.add("a", [1])
    runner.step(a=STORY[:20])
    runner.add("b", [2])
    assert runner.step(b=STORY[:3]) == {"b": STORY[3:6] if remembers else []}
    assert len(runner.cache.active_requests) == 1


@pytest.mark.parametrize(("room", "drafted"), [(0, 0), (1, 0), (3, 2)])
def test_drafts_shrink_at_the_length_limit(kind, room, drafted):
    runner = Runner(kind)
    runner.add("a", [1] * (LIMIT - room - 70) + STORY)
    assert runner.step(a=STORY[:10]) == {"a": STORY[10 : 10 + drafted]}


def test_a_request_that_vllm_marks_unsupported_gets_nothing():
    runner = Runner(SuffixDecodingProposer)
    for request in "ab":
        runner.add(request, STORY)
    assert runner.step(unsupported="a", a=STORY[:2], b=STORY[:2]) == {"a": [], "b": STORY[2:4]}


def test_release_0_32_passes_the_count_of_tokens_first():
    runner = Runner(SuffixDecodingProposer)
    runner.add("a", STORY)
    assert runner.step(leading=[3], a=STORY[:9]) == {"a": STORY[9:12]}


def test_rows_that_end_alike_keep_their_own_prompts(kind):
    runner = Runner(kind)
    runner.add("a", STORY[:30] + [1] * 70)
    runner.add("b", STORY[30:] + [1] * 70)
    runner.step(a=[2], b=[2])
    assert runner.step(a=STORY[:2], b=STORY[30:32]) == {"a": STORY[2:4], "b": STORY[32:34]}


def test_a_preempted_request_comes_back_whole_and_an_id_may_be_reused(kind):
    runner = Runner(kind, max_cached_requests=0)
    runner.add("a", [1])
    runner.step(a=STORY[:20])
    runner.step()
    assert runner.step(a=STORY[:3]) == {"a": STORY[3:6]}
    runner.add("a", STORY[::-1])
    assert runner.step(a=STORY[9:6:-1]) == {"a": STORY[6:3:-1]}


def test_the_automaton_follows_a_match_that_is_too_long_for_the_tree(kind):
    """The last 30 tokens mostly went on one way. The whole text's longest match went the other."""
    runner, shared = Runner(kind), STORY[:30]
    runner.add("a", [7, *shared, *STORY[30:36], 8, *shared, *STORY[40:46], 9, *shared, *STORY[40:46]])
    assert runner.step(a=[7, *shared]) == {"a": STORY[30:35]}


@pytest.mark.parametrize(
    ("options", "drafted"),
    [({"tokens": 40}, 12), ({"max_tree_depth": 4}, 2), ({"max_spec_factor": 0.1}, 2), ({"min_token_prob": 1.0}, 0)],
    ids=str,
)
def test_the_options_limit_even_the_longest_match(kind, options, drafted):
    runner = Runner(kind, max_cached_requests=0, **options)
    runner.add("a", STORY)
    assert runner.step(a=STORY[:40]) == {"a": STORY[40 : 40 + drafted]}


def test_a_placeholder_is_never_drafted(kind):
    runner = Runner(kind)
    runner.add("a", [*STORY[:6], -1, -1, *STORY[6:]])
    assert runner.step(a=STORY[:5]) == {"a": STORY[5:6]}


@pytest.mark.parametrize("option", [{"max_tree_depth": 0}, {"max_cached_requests": -1}, {"min_token_prob": 2}], ids=str)
def test_a_bad_option_is_named_as_vllm_names_it(kind, option):
    with pytest.raises(ForerunError, match=f"suffix_decoding_{next(iter(option))}"):
        kind(config(**option))


def test_the_plug_in_is_an_entry_point_that_loads_no_torch():
    [plugin] = entry_points(group="vllm.general_plugins", name="forerun")
    code = f"import sys, {plugin.module} as m; m.{plugin.attr}(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
