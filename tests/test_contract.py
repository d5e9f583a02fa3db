"""What every drafter must do: leave tokens and logprobs bit for bit as they were, and get guesses accepted.

A new drafter joins by adding a line to DRAFTERS. With FORERUN_TEST_GPU, this runs on the Triton kernels.
"""

import functools
import importlib.util
import random
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import LLM, SamplingParams
from forerun.drafters import METHODS

from support import heads, tiny
from support.devices import GPU, INTERPRETED, exact_devices, few
from support.scripted import Garbage, Oracle, Scripted, Thicket, assert_idle, results


class Entry(NamedTuple):
    make: Callable  # (the plain completions, the sibling's folder) -> a drafter or its name
    least_tokens_per_pass: float  # with 6 rows, over all of REQUESTS
    suited: dict | None = None  # for a drafter that finds little in REQUESTS, a request to judge it on instead
    remembers: bool = False  # a random model's text is too wild to guess, so it is judged on a second run


_scratch = tempfile.TemporaryDirectory()


@functools.cache
def variant_of_the_sibling(save, **config):
    return save(tempfile.mkdtemp(dir=_scratch.name), noise=0.06, **config)


SAYING = " is where the grammar leaves no choice "
RUNS = {"logit_bias": {64: 100, 65: 97}}  # mostly one letter
DRAFTERS = {
    "always right": Entry(lambda expected, _: Oracle(expected), 5.0),
    "right twice": Entry(lambda expected, _: Oracle(expected, right=2), 2.8),
    "always wrong": Entry(lambda expected, _: Oracle(expected, right=0), 1.0),
    "thicket": Entry(lambda expected, _: Thicket(expected), 1.8),
    "garbage": Entry(lambda *_: Garbage(), 1.0),
    "empty": Entry(lambda *_: Scripted(), 1.0),
    "model": Entry(lambda _, sibling: f"model:{sibling}", 1.8),
    "another tokenizer": Entry(lambda *_: f"model:{variant_of_the_sibling(tiny.save_renumbered)}", 1.3),
    "pard": Entry(lambda *_: f"model:{variant_of_the_sibling(tiny.save, pard_token=260)}", 1.5),
    "own copy": Entry(lambda *_: "model:self", 1.5),
    "own copy after layerskip": Entry(lambda *_: "layerskip:2+model:self", 1.5),  # whose keys it must not overwrite
    "suffix": Entry(lambda *_: "suffix", 4.0, remembers=True),
    "automaton": Entry(lambda *_: "automaton", 1.5, RUNS),
    "recycle": Entry(lambda *_: "recycle", 1.6, remembers=True),
    "prediction": Entry(lambda *_: "prediction", 5.0, {"logit_bias": dict.fromkeys(range(64, 90), 100)}),
    "grammar": Entry(lambda *_: "grammar", 4.0, {"regex": f"[a-z]{SAYING}[0-9]{SAYING}", "ignore_eos": False}),
    "medusa": Entry(lambda *_: heads.trained("medusa"), 1.2),
    "eagle": Entry(lambda *_: heads.trained("eagle"), 1.2),
    "eagle3": Entry(lambda *_: heads.trained("eagle3"), 1.2),
    "dflash": Entry(lambda *_: heads.trained("dspark"), 1.2),
    "mtp": Entry(lambda *_: heads.trained("mtp", "--depth", 2), 1.2),
    "mtp-parallel": Entry(lambda *_: heads.trained("mtp-parallel"), 1.2),
    "lookahead": Entry(lambda *_: "lookahead", 1.5, RUNS),
    "jacobi": Entry(lambda *_: "jacobi", 1.5, RUNS),
    "layerskip": Entry(lambda *_: "layerskip:2", 1.3),
    "itself": Entry(lambda *_: f"lookahead+jacobi+layerskip:1+suffix+{heads.trained('eagle')}", 1.2),
    "merged": Entry(lambda _, sibling: f"suffix+automaton+recycle+model:{sibling}", 1.8),
}


def request(length, **params):
    prompt = random.Random(length).choices(range(256), k=length)
    return prompt, SamplingParams(**{"max_tokens": 40, "logprobs": 3, "ignore_eos": True} | params)


REQUESTS = [
    request(1),
    request(31, max_tokens=70),
    request(300, repetition_penalty=1.4, logprobs=0),
    request(9, temperature=0.8, seed=1),
    request(64, temperature=1.3, top_k=20, top_p=0.9, min_p=0.02, seed=2),
    request(17, temperature=0.7, seed=3, presence_penalty=1.5, frequency_penalty=-0.6, logit_bias={5: 4.0, 9: -100}),
    request(3, logit_bias={64: 100, 65: 100}, temperature=0.2, seed=5, prediction="aabbababbbaaab"),
    request(5, temperature=1e-6, seed=4, ignore_eos=False, min_tokens=25, logit_bias={tiny.END: 5}),
    request(7, regex="[a-z]{4} and then [0-9]{60}", ignore_eos=False, temperature=1, seed=6),
]
REQUESTS = few(
    REQUESTS,
    request(30, max_tokens=5, temperature=1.3, top_k=20, top_p=0.9, seed=2, repetition_penalty=1.4),
    request(3, max_tokens=10, logit_bias={64: 100, 65: 100}, temperature=0.2, seed=5, prediction="aabbababbbaaab"),
    request(2, max_tokens=5, regex="[a-z] and then", ignore_eos=False),
)
if not importlib.util.find_spec("llguidance"):  # as on a GPU's host, where `make gpu-check` installs nothing
    del REQUESTS[-1]
    DRAFTERS["grammar"] = DRAFTERS["grammar"]._replace(least_tokens_per_pass=1.0, suited=None)
PROMPTS, PARAMS = map(list, zip(*REQUESTS, strict=True))


PRECISIONS = {"bf16": (torch.bfloat16, "auto"), "fp32": (torch.float32, "float32")}


def one_at_a_time(llm):
    return [llm.generate([prompt], params)[0] for prompt, params in REQUESTS]


@pytest.fixture(scope="module", params=few(list(PRECISIONS), "bf16"))
def case(request, tmp_path_factory):
    """A model, and what it writes plainly: one request at a time, on one thread."""
    dtype, kv_dtype = PRECISIONS[request.param]
    folder = tiny.save(tmp_path_factory.mktemp("contract"), dtype=dtype)
    expected = one_at_a_time(LLM(folder, drafter="none", threads=1, kv_dtype=kv_dtype))
    return LLM(folder, drafter="none", threads=3, kv_dtype=kv_dtype), expected


def test_every_built_in_drafter_is_under_contract():
    assert set(METHODS) <= set(DRAFTERS)


@pytest.mark.parametrize("tree", few(["auto", "rows:1", "rows:6", "rows:40", "chain:3", "3x2x1"], "rows:6"))
@pytest.mark.parametrize("name", DRAFTERS)
def test_speculation_changes_no_bit(case, sibling, name, tree, request):
    plain, expected = case
    drafter = DRAFTERS[name].make(expected, sibling)
    if tree == "auto":  # on a clock by which rows are cheap, so that the planner is sure to ask for drafts
        request.getfixturevalue("machine").row_cost = 0.01
    llm = plain.with_drafter(drafter, tree)
    together = llm.generate(PROMPTS, PARAMS)
    assert results(together) == results(expected)
    if not INTERPRETED:  # every engine also drafts from a request's own grammar and prediction
        sources = {source for c in together for source in c.stats.drafted_by_source} - (
            {"grammar", "prediction"} - {name}
        )
        declines = name == "empty" or (name, tree) == ("layerskip", "auto")  # it finds that no early exit would pay
        assert bool(sources) == (tree != "rows:1" and not declines)
    if (
        INTERPRETED
        and not DRAFTERS[name].remembers
        and DRAFTERS[name].least_tokens_per_pass > 1
        and not DRAFTERS[name].suited
    ):
        assert sum(c.stats.accepted for c in together) > 0
    else:
        assert results(llm.generate(PROMPTS[::-1], PARAMS[::-1])) == results(expected[::-1])
    assert all(len(c.token_ids) - 1 == c.stats.target_passes + c.stats.accepted and c.stats.exact for c in together)
    assert_idle(llm)


@pytest.mark.skipif(INTERPRETED, reason="the floors are for the long requests")
@pytest.mark.parametrize("name", DRAFTERS)
def test_guesses_are_accepted(case, sibling, name):
    plain, expected = case
    llm = plain.with_drafter(DRAFTERS[name].make(expected, sibling), "rows:6")
    if suited := DRAFTERS[name].suited:
        prompt, params = request(12, max_tokens=80, **suited)
        expected = plain.generate([prompt], params)
        given = replace(params, prediction=expected[0].text) if name == "prediction" else params
        completions = llm.generate([prompt], given)
    else:
        completions = [one_at_a_time(llm) for _ in range(1 + DRAFTERS[name].remembers)][-1]
    assert results(completions) == results(expected)
    passes = sum(c.stats.target_passes for c in completions)
    assert sum(len(c.token_ids) - 1 for c in completions) / passes >= DRAFTERS[name].least_tokens_per_pass
    assert sum(c.stats.drafted for c in completions) <= 5 * passes


@pytest.mark.skipif(INTERPRETED, reason="the floors are for the long requests")
@pytest.mark.parametrize("name", ["own copy after layerskip", "itself", "merged"])
@pytest.mark.slow
def test_every_member_of_a_merge_guesses_right(case, sibling, name):
    """The stats credit a token to only one of those that proposed it, so each member's own drafts are watched."""
    plain, expected = case
    llm, guesses = plain.with_drafter(drafter := DRAFTERS[name].make(expected, sibling), "rows:24"), {}

    def watched(seqs, budgets, propose, seen):
        drafts = propose(seqs, budgets)
        for seq, draft in zip(seqs, drafts, strict=True):
            seen += [
                (seq, len(seq.tokens), token) for token, up in zip(draft.tokens, draft.parents, strict=True) if up < 0
            ]
        return drafts

    for member in (part.partition(":")[0] for part in drafter.split("+")):
        source = llm.session.engine.drafter.sources[member]
        source.propose = functools.partial(watched, propose=source.propose, seen=guesses.setdefault(member, []))
    for prompt, params in [*REQUESTS[:2], request(12, max_tokens=80, **RUNS), *REQUESTS[:2]]:
        llm.generate([prompt], params)
    right = {member: sum(seq.tokens[at] == token for seq, at, token in seen) for member, seen in guesses.items()}
    assert min(right.values()) >= 5, right


@pytest.mark.parametrize("name", few(DRAFTERS, "always right"))
def test_a_full_cache_changes_no_bit(target, plain, sibling, name):
    seeds, length, gigabytes = ((3, 4), 10, 0.000045) if INTERPRETED else (range(5), 90, 0.0002)
    params = [
        SamplingParams(max_tokens=length, ignore_eos=True, logprobs=1, temperature=1, seed=seed) for seed in seeds
    ]
    prompts = [[seed] * (3 + 7 * seed) for seed in seeds]
    expected = plain.generate(prompts, params)
    drafter = DRAFTERS[name].make(expected, sibling)
    llm = LLM(target, drafter, "rows:12", max_model_len=length + 38, kv_cache_gb=gigabytes)
    assert results(llm.generate(prompts, params)) == results(expected)
    if isinstance(drafter, Scripted):
        assert drafter.attachments > len(prompts), "nothing was preempted"
        assert not drafter.attached
    assert_idle(llm)


@settings(max_examples=2 if INTERPRETED else 20)
@given(
    seed=st.integers(0, 10**6),
    rows=st.integers(2, 30),
    chunk=st.integers(1, 256),
    batch=st.lists(st.integers(0, len(REQUESTS) - 1), min_size=1, max_size=5),
)
def test_random_trees_batches_and_chunks(case, seed, rows, chunk, batch):
    plain, expected = case
    llm = plain.with_drafter(Thicket(expected, seed), f"rows:{rows}")
    llm.session.engine.scheduler._prompt_rows = chunk
    got = llm.generate([PROMPTS[i] for i in batch], [PARAMS[i] for i in batch])
    assert results(got) == results(expected[i] for i in batch)


@pytest.mark.parametrize("quantize", few([None, "int8", "int4"], "int4"))
@pytest.mark.parametrize("device", exact_devices())
def test_every_instruction_set_is_exact(target, device, quantize):
    expected = one_at_a_time(LLM(target, "none", device=device, threads=1, quantize=quantize))
    llm = LLM(target, Thicket(expected), "rows:20", device=device, threads=2, quantize=quantize)
    assert results(llm.generate(PROMPTS, PARAMS)) == results(expected)


@pytest.mark.skipif(bool(GPU), reason="a GPU rounds activations to the weights' type; tests/cuda compares it")
def test_the_torch_backend_agrees_up_to_rounding_and_says_so(target, sibling):
    expected = LLM(target, "none", quantize="none", kv_dtype="float32").generate(PROMPTS, PARAMS)
    got = LLM(target, f"model:{sibling}", "rows:6", device="torch", kv_dtype="float32").generate(PROMPTS, PARAMS)
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.token_logprobs == pytest.approx(theirs.token_logprobs, abs=1e-3)
        assert ours.stats.accepted > 0
        assert not ours.stats.exact
