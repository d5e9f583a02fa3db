"""Products in 16-bit integers, and their weights in 12 bits."""

import pytest
import torch

from forerun import LLM, SamplingParams, _native
from forerun.ops import Span, open_backend
from forerun.ops.arrays import to_numpy

from support import tiny
from support.families import CASES
from support.operators import apply, flat, opened, randn, same_bits

Format = _native.Format
ON_X86 = pytest.mark.skipif(not open_backend("cpu").prefers_int16, reason="this processor keeps to floats")


@pytest.fixture(params=_native.instruction_sets())
def backend(request):
    return opened(f"cpu:{request.param}", 3)


@pytest.fixture(params=[False, True], ids=["whole", "compressed"])
def compress(request):
    return request.param


def packed(backend, *parts, compress=False):
    return backend.int16_matrix(list(map(to_numpy, parts)), compress)


def product(backend, x, matrix):
    return apply(backend, lambda program, out: program.linear(x, matrix, out), matrix.outputs, flat(len(x)))


def rows_of(backend, matrix):
    spans = [Span(range(matrix.outputs), 0, range(-(-matrix.outputs // 32)))]
    return apply(backend, lambda program, out: program.embed(matrix, out), matrix.inputs, spans)


def with_outliers(rows, inputs, seed=1):
    """Some of very different sizes, and a row of zeros."""
    numbers = randn(rows, inputs, seed=seed) * 0.02
    rare = randn(rows, inputs, seed=seed + 1) > 2.4
    numbers[rare] *= 2 ** (4 * randn(rows, inputs, seed=seed + 2))[rare]
    numbers[rows // 2] = 0
    return numbers


def error(got, x, weights):
    """The worst, as a share of what the product of those two rows could be at most."""
    x, weights = x.double(), weights.double()
    return ((got - x @ weights.T).abs() / (x.norm(dim=1, keepdim=True) * weights.norm(dim=1) + 1e-300)).max()


@pytest.mark.parametrize(("outputs", "inputs"), [(64, 256), (139, 150), (33, 1100), (300, 257), (22, 1)])
def test_a_row_has_the_same_bits_in_any_pass_and_compressed(backend, outputs, inputs):
    x, weights = with_outliers(240, inputs, 5), with_outliers(outputs, inputs).bfloat16()
    alone = opened(backend.name, 1)
    expected = product(alone, x, packed(alone, weights))
    assert error(expected, x, weights) < 3e-4
    for kind in (Format.int16, Format.int16_compressed):
        matrix = packed(backend, weights[:21], weights[21:], compress=kind != Format.int16)
        assert matrix.format == kind
        for rows in [*range(1, 31), 100, 240]:
            assert same_bits(product(backend, x[-rows:], matrix), expected[-rows:]), rows


@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 1.3e-4), (torch.float16, 2.2e-4)])
def test_it_errs_a_tenth_as_much_as_rounding_activations_to_bfloat16(backend, dtype, most):
    x, weights = randn(20, 1024), (randn(200, 1024, seed=1) * 0.02).to(dtype)
    exact = x.double() @ weights.double().T
    assert (product(backend, x, packed(backend, weights)) - exact).norm() < most * exact.norm()
    assert (x.bfloat16().double() @ weights.double().T - exact).norm() > 1.5e-3 * exact.norm()


@pytest.mark.parametrize("width", [1, 3, 4, 5, 16, 64, 255, 256])
def test_no_sum_overflows_where_the_signs_all_agree(backend, compress, width):
    weights = torch.zeros(256, 256)
    weights[:, :width] = torch.cat([sign * torch.arange(128, 256) for sign in (1, -1)])[:, None]
    x = weights[::37] * 1.37
    assert error(product(backend, x, packed(backend, weights.bfloat16(), compress=compress)), x, weights) < 3e-4


@pytest.mark.parametrize("largest", [1 - 2**-8, 1 - 2**-20])  # the second rounds up to the limit
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_weight_plus_the_largest_activation_fits_16_bits(backend, compress, largest, sign):
    """Winograd's inner product adds each activation to the weight that is two inputs away."""
    weights, x = torch.zeros(32, 256), torch.zeros(24, 256)
    weights[:, 0], weights[:, 2], x[:, 0], x[:, 2] = sign * largest, 0.125, 0.1, sign
    alone = opened(backend.name, 1)  # more threads would each take too few rows
    matrix = packed(alone, weights, compress=compress)
    assert same_bits(product(alone, x, matrix), product(alone, x[:1], matrix).expand(24, -1))


@pytest.mark.parametrize(("size", "other"), [(1e-20, 1), (1, 1e-20), (1e30, 1e-20), (1e-20, 1e30), (1e15, 1e15)])
def test_numbers_of_any_size(backend, compress, size, other):
    x, weights = randn(5, 300) * other, (randn(40, 300, seed=1) * size).bfloat16()
    assert error(product(backend, x, packed(backend, weights, compress=compress)), x, weights) < 1e-4


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_rounding_hides_no_fault_and_spreads_none(backend, compress, bad):
    x, weights = randn(5, 600), randn(40, 600, seed=1).bfloat16()
    x[3, 599] = weights[7, 300] = bad
    spoilt = (torch.arange(5) == 3)[:, None] | (torch.arange(40) == 7)
    assert torch.equal(product(backend, x, packed(backend, weights, compress=compress)).isnan(), spoilt)


def test_only_small_weights_are_rounded(backend, compress):
    weights = (randn(70, 1000) * 0.02).bfloat16()
    got = rows_of(backend, packed(backend, weights, compress=compress))
    is_large = weights.abs() > 0.003
    assert torch.equal(got[is_large], weights[is_large].float())
    assert (got - weights).abs().max() < 2e-5


def test_float16_is_compressed_only_if_it_holds_bfloat16(backend):
    weights = (randn(64, 2048) * 0.02).bfloat16().half()
    matrix = packed(backend, weights, compress=True)
    assert 8 * matrix.nbytes / weights.numel() == 12 + 16 / 256
    assert same_bits(rows_of(backend, matrix), rows_of(backend, packed(backend, weights)))
    weights[63, 2047] = 1 + 2**-8
    assert packed(backend, weights[:30], weights[30:], compress=True).format == Format.int16


def test_only_floats_fill_a_matrix(backend):
    matrix = packed(backend, randn(64, 64).bfloat16())
    with pytest.raises(ValueError, match="not of the matrix's type"):
        matrix.fill(0, matrix.packed[:128].reshape(1, 128), Format.int16)


def formats(llm):
    return {matrix.format for layer in llm.session.target.weights.layers for matrix in layer.matrices}


@ON_X86
@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (torch.bfloat16, {}, Format.int16_compressed),
        (torch.float16, {}, Format.int16),
        (torch.float32, {}, Format.float32),
        (torch.bfloat16, {"quantize": "none"}, Format.bfloat16),
        (torch.bfloat16, {"device": "cpu:portable"}, Format.bfloat16),
    ],
)
def test_which_models_run_in_integers(tmp_path, dtype, options, expected):
    llm = LLM(tiny.save(tmp_path, dtype=dtype), "none", **{"device": "cpu"} | options)
    assert formats(llm) == {expected}


@pytest.mark.parametrize(("compress_weights", "expected"), [(False, Format.bfloat16), (True, Format.int16_compressed)])
def test_a_mixture_keeps_to_floats_unless_it_is_compressed(tmp_path, compress_weights, expected):
    folder = tiny.save(tmp_path, **CASES["mixtral"])
    llm = LLM(folder, "none", device="cpu", compress_weights=compress_weights)
    assert formats(llm) - {Format.bfloat16} == {expected} - {Format.bfloat16}  # routers always do


@ON_X86
@pytest.mark.parametrize("offload", [{}, {"offload": True, "weights_gb": 0.0006}])
def test_speculation_on_a_compressed_model_keeps_its_logprobs(tmp_path, notices, offload):
    folder, params = tiny.save(tmp_path, dtype=torch.bfloat16, num_hidden_layers=8), SamplingParams(logprobs=2)
    llm = LLM(folder, "model:self", "chain:3", device="cpu", compress_weights=True, **offload)
    plain = LLM(folder, "none", device="cpu", threads=1)
    [got], [expected] = llm.generate("Hello", params), plain.generate("Hello", params)
    assert (got.token_ids, got.top_logprobs) == (expected.token_ids, expected.top_logprobs)
    assert got.stats.tokens_per_pass > 1
    assert (formats(llm), llm.session.target.offloaded_layers > 0) == ({Format.int16_compressed}, bool(offload))
    assert not [one for one in notices if "compress_weights" in one]


@pytest.mark.parametrize(
    "options", [{"quantize": "int8"}, {"quantize": "none"}, {"device": "torch"}, {"device": "cpu:portable"}]
)
def test_it_says_when_nothing_is_compressed(tmp_path, notices, options):
    LLM(tiny.save(tmp_path, dtype=torch.bfloat16), "none", compress_weights=True, **options)
    assert len([one for one in notices if one.startswith("compress_weights saves no memory")]) == 1
