"""Compressed bfloat16 loses no bit, of a weight or of a product."""

import pytest
import torch

from forerun import LLM, SamplingParams, _native
from forerun.models.weight_plan import WeightPlan
from forerun.ops import Span, open_backend
from forerun.ops.arrays import to_numpy

from support import tiny
from support.operators import apply, flat, opened, randn, same_bits

COMPRESSED = _native.Format.bfloat16_compressed


@pytest.fixture(params=[name for name in _native.instruction_sets() if name != "portable"])
def pair(request):
    return opened(f"cpu:{request.param}", 3), opened(f"cpu:{request.param}", 1)


def matrices(pair, *parts):
    return pair[0].compressed_matrix(list(map(to_numpy, parts))), pair[1].matrix(parts)


def product(backend, x, matrix):
    return apply(backend, lambda program, out: program.linear(x, matrix, out), matrix.outputs, flat(len(x)))


def rows_of(backend, matrix):
    spans = [Span(range(matrix.outputs), 0, range(-(-matrix.outputs // 32)))]
    return apply(backend, lambda program, out: program.embed(matrix, out), matrix.inputs, spans)


def with_outliers(outputs, inputs):
    """Some of any size, and a row of zeros."""
    weights = (randn(outputs, inputs, seed=1) * 0.02).bfloat16()
    rare = randn(outputs, inputs, seed=2) > 2.4
    weights[rare] = (weights * 2 ** (20 * randn(outputs, inputs, seed=3)).clamp(-125, 60))[rare].bfloat16()
    weights[outputs // 2] = 0
    return weights


@pytest.mark.parametrize(("outputs", "inputs"), [(64, 64), (139, 150), (33, 1100), (700, 129)])
def test_products_have_the_bits_of_plain_bfloat16(pair, outputs, inputs):
    x, weights = randn(240, inputs), with_outliers(outputs, inputs)
    compressed, plain = matrices(pair, weights[:21], weights[21:])
    assert (compressed.format, plain.format) == (COMPRESSED, _native.Format.bfloat16)
    expected = product(pair[1], x, plain)
    for rows in [*range(1, 31), 100, 240]:
        assert same_bits(product(pair[0], x[:rows], compressed), expected[:rows]), rows


def test_every_value_comes_back(pair):
    weights = (randn(2048, 2048) * 0.02).bfloat16()
    weights.view(-1)[::64] = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    compressed, plain = matrices(pair, weights)
    assert compressed.format == COMPRESSED
    got, expected = rows_of(pair[0], compressed), rows_of(pair[1], plain)
    assert torch.equal(got.view(torch.int32), expected.view(torch.int32))
    assert torch.equal(got.nan_to_num(), weights.float().nan_to_num())


@pytest.mark.parametrize("size", [1e-30, 0.02, 1e30])
def test_a_weight_takes_little_over_12_bits(pair, size):
    assert 12 < 8 * matrices(pair, (randn(256, 2048) * size).bfloat16())[0].nbytes / (256 * 2048) < 12.05


def test_weights_of_every_size_are_kept_as_they_are(pair):
    weights = to_numpy((2 ** (20 * randn(70, 300, seed=1))).bfloat16())
    assert WeightPlan(open_backend(pair[0].name), compress=True).matrix([weights]).format == _native.Format.bfloat16


def test_such_a_matrix_cannot_be_made_from_bytes_or_filled(pair):
    matrix, _ = matrices(pair, randn(64, 64).bfloat16())
    with pytest.raises(ValueError, match="only by compressing"):
        _native.Matrix(pair[0]._device, COMPRESSED, 64, 64, matrix.packed)
    with pytest.raises(ValueError, match="not of the matrix's type"):
        matrix.fill(0, matrix.packed[:128].reshape(1, 128), COMPRESSED)


@pytest.mark.parametrize("offload", [{}, {"offload": True, "weights_gb": 0.0006}])
def test_a_model_gives_the_same_logprobs(tmp_path, notices, offload):
    folder, params = tiny.save(tmp_path, dtype=torch.bfloat16, num_hidden_layers=8), SamplingParams(logprobs=2)
    llm = LLM(folder, "model:self", "chain:3", device="cpu", compress_weights=True, **offload)
    [got], [expected] = llm.generate("Hello", params), LLM(folder, "none", device="cpu").generate("Hello", params)
    assert (got.token_ids, got.top_logprobs) == (expected.token_ids, expected.top_logprobs)
    target = llm.session.target
    assert (target.weights.layers[-1].matrices[0].format, target.offloaded_layers > 0) == (COMPRESSED, bool(offload))
    assert not [one for one in notices if "compress_weights" in one]


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"device": "torch"}, {"device": "cpu:portable"}])
def test_it_says_when_nothing_is_compressed(tmp_path, notices, options):
    LLM(tiny.save(tmp_path, dtype=torch.bfloat16), "none", compress_weights=True, **options)
    assert len([one for one in notices if one.startswith("compress_weights is ignored")]) == 1
