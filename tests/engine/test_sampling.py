import itertools
import math
from collections import Counter

import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from forerun import LLM, ForerunError, SamplingParams

from support import tiny
from support.scripted import Oracle, Thicket, result, results

PROMPT = [3, 1, 2]


def sample(llm, **params):
    return llm.generate([PROMPT], SamplingParams(**{"max_tokens": 24, "ignore_eos": True} | params))


@pytest.fixture(scope="module")
def five_tokens(tmp_path_factory):
    """Two unrelated models of five tokens."""
    sizes = {"vocab_size": 5, "eos_token_id": None, "initializer_range": 0.1, "dtype": torch.float32}
    return [
        tiny.save(tmp_path_factory.mktemp("five"), seed=seed, words=tiny.tokenizer(eos=None), **sizes)
        for seed in (0, 1)
    ]


@pytest.mark.parametrize(
    ("verify", "drafter", "tree", "top_k", "top_p"),
    [
        ("match", "model:{}", "rows:5", 5, 1.0),
        ("match", "model:{}", "chain:2", 4, 0.9),
        ("match", "model:{}", "rows:30", 2, 1.0),
        ("rejection", "model:{}", "2x2", 5, 1.0),
        ("rejection", "model:{}", "4x1", 2, 1.0),  # more children than the draft has tokens
        ("rejection", "suffix+recycle+model:{}", "rows:4", 4, 0.9),
        ("rejection-replacement", "model:{}", "rows:6", 4, 0.9),
    ],
)
def test_multi_token_frequencies_match_the_exact_ones(five_tokens, verify, drafter, tree, top_k, top_p):
    target, draft = five_tokens
    texts = torch.tensor(list(itertools.product(range(5), repeat=4)))
    ids = torch.cat([torch.tensor(PROMPT).expand(len(texts), -1), texts], 1)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(target)(ids).logits[:, 2:-1].flatten(0, 1).double() / 0.9
    chances = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, logits)).softmax(-1)
    exact = chances.gather(1, texts.reshape(-1, 1)).view(-1, 4).prod(1)

    llm = LLM(target, drafter.format(draft), tree, verify, threads=1)
    completions = sample(llm, n=3000, max_tokens=4, temperature=0.9, top_k=top_k, top_p=top_p, seed=1)
    assert 300 < sum(c.stats.accepted for c in completions) < 6000, "drafts must be both accepted and rejected"
    counts = Counter(tuple(c.token_ids) for c in completions)
    observed, expected = (
        torch.tensor([counts[tuple(text)] for text in texts.tolist()]).double(),
        exact * 3000 / exact.sum(),
    )
    assert observed[exact == 0].sum() == 0
    common = expected >= 5
    cells = [[*x[common].tolist(), x[~common].sum().item() + 1e-9] for x in (observed, expected)]
    assert stats.chisquare(*cells).pvalue > 0.001


def test_each_token_is_scored_from_its_own_history(tmp_path):
    """Penalties, bias and min_tokens against a plain loop over transformers, with decoys in every tree."""
    folder = tiny.save(tmp_path, dtype=torch.float32)
    reference, tokens, logprobs = AutoModelForCausalLM.from_pretrained(folder), list(PROMPT), []
    while tokens[-1] != tiny.END:
        with torch.no_grad():
            logits = (raw := reference(torch.tensor([tokens])).logits[0, -1]).clone()
        for token in set(tokens):
            logits[token] *= 1 / 1.2 if logits[token] > 0 else 1.2
        for token, count in Counter(tokens[3:]).items():
            logits[token] -= -1.9 + 0.7 * count
        logits[tiny.END] += 50 if len(tokens) - 3 >= 60 else -math.inf
        logits[11] += 3
        tokens.append(int(logits.argmax()))
        logprobs.append(raw.log_softmax(0))
    assert len(set(tokens)) < len(tokens) - 5, "the penalties need repeats to act on"

    params = {"repetition_penalty": 1.2, "presence_penalty": -1.9, "frequency_penalty": 0.7, "min_tokens": 60}
    params |= {"logit_bias": {tiny.END: 50, 11: 3}, "max_tokens": 99, "ignore_eos": False, "logprobs": 2}
    plain = LLM(folder, "none", kv_dtype="float32")
    [got] = sample(plain.with_drafter(Thicket(sample(plain, **params)), "rows:25"), **params)
    assert got.token_ids == tokens[3:]
    assert got.stats.accepted > 20
    # Logprobs are the model's own, before any processor.
    for token, logprob, top, expected in zip(
        got.token_ids, got.token_logprobs, got.top_logprobs, logprobs, strict=True
    ):
        assert logprob == pytest.approx(expected[token].item(), abs=1e-3)
        assert list(top) == expected.topk(2).indices.tolist()


def test_logprobs_are_absent_unless_asked_for(plain):
    assert (sample(plain)[0].token_logprobs, sample(plain)[0].top_logprobs) == (None, None)


def test_a_seed_repeats_and_its_choices_differ(plain):
    choices = sample(plain, temperature=1, seed=5, n=4)
    assert results(choices) == results(sample(plain, temperature=1, seed=5, n=4))
    assert result(choices[0]) == result(sample(plain, temperature=1, seed=5)[0])
    others = [sample(plain, temperature=1, seed=seed)[0] for seed in (6, -5, 5 + 2**64)]
    assert len({tuple(c.token_ids) for c in choices + others}) == 7


def test_requests_without_a_seed_are_independent_and_leave_torchs_generator_alone(plain):
    state = torch.get_rng_state()
    completions = plain.generate([PROMPT] * 2, SamplingParams(temperature=2, max_tokens=24, ignore_eos=True))
    completions += sample(plain, temperature=2)
    assert len({tuple(c.token_ids) for c in completions}) == 3
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("only", [{"top_k": 50}, {"top_p": 0.99}, {"min_p": 0.001}])
def test_a_filter_alone_means_sampling(plain, only):
    assert results(sample(plain, seed=1, **only)) == results(sample(plain, seed=1, temperature=1, **only))
    assert results(sample(plain, seed=1, **only)) != results(sample(plain))


@pytest.mark.parametrize("off", [{"top_k": -1}, {"top_k": 0}, {"top_p": 1}, {"min_p": 0}])
def test_a_filter_that_is_off_leaves_decoding_greedy(plain, off):
    assert results(sample(plain, **off)) == results(sample(plain))


def test_a_draft_that_the_filters_exclude_is_never_emitted(plain):
    greedy = sample(plain)
    banned = dict.fromkeys(greedy[0].token_ids, -math.inf)
    [got] = sample(plain.with_drafter(Oracle(greedy), "chain:4"), temperature=1, seed=1, logit_bias=banned)
    assert got.stats.drafted > 0
    assert not set(got.token_ids) & set(banned)


def test_banning_every_token_is_an_error(plain):
    with pytest.raises(ForerunError, match="leave no token"):
        sample(plain, logit_bias=dict.fromkeys(range(tiny.VOCABULARY), -math.inf))


def test_unset_values_come_from_the_generation_config(tmp_path, plain, notices):
    config = {"do_sample": True, "temperature": 0.6, "top_k": 9, "max_new_tokens": 11, "repetition_penalty": 1.1}
    llm = LLM(tiny.save(tmp_path, generation=config | {"no_repeat_ngram_size": 3, "num_beams": 1}), "none")
    same = {"max_tokens": 11, "repetition_penalty": 1.1}
    assert results(sample(llm, seed=1, max_tokens=None)) == results(
        sample(plain, seed=1, temperature=0.6, top_k=9, **same)
    )
    assert results(sample(llm, temperature=0, max_tokens=None)) == results(sample(plain, **same))
    assert any("sets no_repeat_ngram_size, which" in message for message in notices)


@pytest.mark.parametrize(
    "bad",
    [
        {"max_tokens": 0},
        {"max_tokens": 2.5},
        {"max_tokens": True},
        {"min_tokens": 5, "max_tokens": 4},
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": 10**400},
        {"temperature": "1"},
        {"top_k": -2},
        {"top_p": 0},
        {"top_p": 1.1},
        {"min_p": 2},
        {"seed": 1.5},
        {"stop": ""},
        {"stop": [1]},
        {"stop_token_ids": 2},
        {"stop_token_ids": [-1]},
        {"stop_token_ids": [tiny.VOCABULARY]},
        {"ignore_eos": "no"},
        {"repetition_penalty": 0},
        {"presence_penalty": 3},
        {"frequency_penalty": math.inf},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {1: math.inf}},
        {"logit_bias": {tiny.VOCABULARY: 1}},
        {"logprobs": 21},
        {"n": 0},
    ],
    ids=lambda bad: str(bad)[:40],
)
def test_a_bad_parameter_is_named(plain, bad):
    with pytest.raises(ForerunError, match=next(iter(bad))):
        sample(plain, **bad)


def test_the_tokens_that_a_generation_config_suppresses_are_never_written(plain, tmp_path):
    params = SamplingParams(max_tokens=12, ignore_eos=True)
    usual = plain.generate("Hi", params)[0].token_ids
    llm = LLM(tiny.save(tmp_path, generation={"suppress_tokens": [*usual[:3], 10**6]}))
    banned = SamplingParams(max_tokens=12, ignore_eos=True, logit_bias=dict.fromkeys(usual[:3], -math.inf))
    assert llm.generate("Hi", params)[0].token_ids == plain.generate("Hi", banned)[0].token_ids != usual
    allowed = SamplingParams(max_tokens=3, ignore_eos=True, logit_bias=dict.fromkeys(usual[:3], 0))
    assert llm.generate("Hi", allowed)[0].token_ids == usual[:3]
