import math

import pytest
import torch
from scipy import stats
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from forerun.ops.reference_sampling import gumbel, threefry
from forerun.sampling import SamplingRule

from support.devices import INTERPRETED, few
from support.operators import randn


def test_threefry_gives_its_published_values():
    known = [
        (0, (0, 0), (0x6B200159, 0x99BA4EFE)),
        (2**64 - 1, (2**32 - 1, 2**32 - 1), (0x1CB996FC, 0xBB002BE7)),
        (0x03707344_13198A2E, (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ]
    for key, counter, expected in known:
        assert tuple(map(int, threefry(key, *torch.tensor(counter)))) == expected


def test_noise_is_the_references_and_is_gumbel(backend):
    size, key = 503 if INTERPRETED else 5003, 0xFEDCBA9876543210
    tokens, scores = backend.rank(torch.zeros(size), SamplingRule(temperature=1, key=key, position=9), size)
    torch.testing.assert_close(torch.tensor(scores), gumbel(key, 9, torch.tensor(tokens)), rtol=1e-5, atol=2e-6)
    assert backend.noise(SamplingRule(key=key, position=9), tokens[:50]) == pytest.approx(
        scores[:50], rel=1e-5 if backend.gpu else 1e-6
    )
    assert stats.kstest(scores, "gumbel_r").pvalue > 0.01


def test_noise_does_not_depend_on_the_size_of_the_vocabulary(native):
    rule = SamplingRule(temperature=0.7, key=5, position=3)
    long, short = (dict(zip(*native.rank(torch.zeros(size), rule, size), strict=True)) for size in (64, 21))
    assert short == {token: long[token] for token in range(21)}


@pytest.mark.parametrize("size", [1, 7, 300, 49152])
def test_greedy_is_the_argmax_and_ties_go_to_the_lower_id(backend, size):
    logits = (randn(size) * 2).round()
    values, order = logits.sort(descending=True, stable=True)
    assert backend.rank(logits, SamplingRule(), 9) == (order[:9].tolist(), values[:9].tolist())


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [(5, 1, 0), (0, 0.8, 0), (0, 1, 0.1), (40, 0.7, 0.3), (1, 1, 0), (0, 1e-9, 0), (999, 1, 1)],
)
@pytest.mark.parametrize("temperature", [0.5, 1.7])
def test_filters_keep_what_transformers_keeps(backend, top_k, top_p, min_p, temperature):
    warpers = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 999), TopPLogitsWarper(top_p)]
    for seed in few(range(5), 0):
        expected = (logits := randn(301, seed=seed) * 2)[None]
        for warper in [*warpers, MinPLogitsWarper(min_p)]:
            expected = warper(None, expected)
        kept = backend.rank(logits, SamplingRule(temperature, top_k, top_p, min_p), 301).tokens
        assert sorted(kept) == expected[0].isfinite().nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(40, 0.9, 0), (0, 0.9, 0), (0, 1, 0.01), (5000, 1, 0), (0, 0.9, 0.1), (0, 1, 0)]
)
def test_a_real_vocabulary_is_ranked_as_by_the_reference(native, reference, top_k, top_p, min_p):
    """A GPU first narrows such a row, lane by lane. Every 4096th token is in one lane."""
    logits = (randn(9001 if INTERPRETED else 50_257) * 24).round() / 8
    logits[5::4096] = logits.max()
    rule = SamplingRule(0.8, top_k, top_p, min_p, key=3, position=5, repetition_penalty=1.5, repeated=range(0, 9000, 9))
    assert native.rank(logits, rule, 9).tokens == reference.rank(logits, rule, 9).tokens
    chances, expected = (torch.from_numpy(one.distribution(logits, rule)) for one in (native, reference))
    torch.testing.assert_close(chances, expected, rtol=1e-4, atol=0)


def test_the_distribution_is_the_softmax_of_what_the_filters_keep(backend):
    logits, rule = randn(301) * 2, SamplingRule(0.7, top_k=40, top_p=0.9)
    kept, expected = backend.rank(logits, rule, 301).tokens, torch.zeros(301, dtype=torch.float64)
    expected[kept] = (logits[kept].double() / 0.7).softmax(0)
    torch.testing.assert_close(torch.from_numpy(backend.distribution(logits, rule)), expected, rtol=1e-5, atol=0)
    assert backend.distribution(logits, SamplingRule(1e-60))[logits.argmax()] == 1
    assert backend.distribution(logits * math.nan, rule) is None


def test_tokens_tied_at_a_cutoff_stay_together(backend):
    logits = torch.tensor([1.0, 3, 1, -0.0, 1, 0.0])
    assert sorted(backend.rank(logits, SamplingRule(1, top_k=2), 6).tokens) == [0, 1, 2, 4]
    assert sorted(backend.rank(logits, SamplingRule(1, top_p=0.7), 6).tokens) == [0, 1, 2, 4]


def test_penalties_apply_to_a_copy_and_skip_ids_beyond_the_row(backend):
    original = (logits := randn(50)).clone()
    expected = RepetitionPenaltyLogitsProcessor(1.3)(torch.arange(20)[None], logits[None].clone())[0]
    expected[3] += 2.5
    rule = SamplingRule(
        repetition_penalty=1.3, repeated=[*range(20), 50], offset_ids=[3, 4, 99], offsets=[2.5, -math.inf, 1]
    )
    tokens, scores = backend.rank(logits, rule, 50)
    assert sorted(tokens) == [token for token in range(50) if token != 4]
    torch.testing.assert_close(torch.tensor(scores), expected[tokens])
    assert torch.equal(logits, original)


@pytest.mark.parametrize("temperature", [1e-6, 1e-39, 1e-60])
def test_a_tiny_temperature_picks_the_best(backend, temperature):
    logits = randn(100) * 30
    for key in few(range(20), 0, 1):
        tokens, scores = backend.rank(logits, SamplingRule(temperature, top_p=0.9, min_p=0.01, key=key), 1)
        assert tokens == [logits.argmax()]
        assert math.isfinite(scores[0])


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [[1, math.nan, 2], [1, math.inf], [-math.inf] * 20])
def test_nothing_is_picked_from_broken_logits(backend, logits, temperature):
    assert backend.rank(torch.tensor(logits), SamplingRule(temperature), 2) == ([], [])


def test_log_probabilities(backend):
    logits = randn(1001) * 8 + 100
    expected = logits.double().log_softmax(0)
    value, (tokens, values) = backend.log_probabilities(logits, 17, 5)
    assert tokens == expected.topk(5).indices.tolist()
    assert [value, *values] == pytest.approx(expected[[17, *tokens]].tolist(), abs=2e-5)
    assert backend.log_probabilities(logits, tokens[0], 0) == (values[0], ([], []))


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_mask_may_be_shorter_or_longer_than_the_row(backend, temperature):
    logits = randn(70)
    for words, expected in (([0b101], [0, 2]), ([0, 1 << 31, 0xFFFFFFE0, 7], [63, 69]), ([0], [])):
        assert sorted(backend.rank(logits, SamplingRule(temperature, top_k=9, allowed=words), 70).tokens) == expected


def test_rows_ranked_together_are_ranked_as_alone(native):
    logits = randn(4, 263)[:, :261]
    rules = [
        SamplingRule(),
        SamplingRule(0.8, 30, 0.9, key=3),
        SamplingRule(repetition_penalty=2, repeated=[1, 2]),
        SamplingRule(allowed=[0]),
    ]
    assert native.rank_rows(logits, rules, 3) == [native.rank(*pair, 3) for pair in zip(logits, rules, strict=True)]
    assert native.likeliest(logits, 2) == [native.log_probabilities(row, 0, 2)[1] for row in logits]
    assert native.likeliest(logits[:0], 2) == []


@pytest.mark.parametrize(
    "rule",
    [
        SamplingRule(),
        SamplingRule(temperature=1.2, top_k=30, top_p=0.9, key=7, position=2),
        SamplingRule(repetition_penalty=2, repeated=range(0, 400, 2), offset_ids=range(90), offsets=[1.5] * 90),
        SamplingRule(temperature=0.5, allowed=[0x55555555] * 6),
    ],
)
def test_a_row_with_some_tokens_ranks_as_a_whole_row_without_the_others(backend, rule):
    tokens, logits = randn(300).argsort()[:53], randn(2, 53, seed=1)
    whole = torch.full((2, 300), -math.inf).index_copy(1, tokens, logits)
    assert backend.rank_among(logits, tokens.int().numpy(), [rule] * 2, 9) == backend.rank_rows(whole, [rule] * 2, 9)
