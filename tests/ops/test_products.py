import math

import numpy as np
import pytest
import torch

from forerun.ops import QuantizedTensor, Span, WeightFormat

from support.devices import GPU, INTERPRETED, few, rounded
from support.operators import apply, flat, opened, randn, same_bits

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
KINDS = ["int8", "int4"]
FORMATS = [*((dtype, None) for dtype in DTYPES), *((torch.bfloat16, kind) for kind in KINDS)]


def product(backend, x, matrix, outputs, bias=None):
    return apply(backend, lambda program, out: program.linear(x, matrix, out, bias), outputs, flat(len(x)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 1, 1), (3, 64, 64), (7, 131, 77), (31, 33, 300), (2, 9, 1100)]
)
def test_product_agrees_with_float64(backend, dtype, rows, outputs, inputs):
    x, weights, bias = randn(rows, inputs), randn(outputs, inputs, seed=1).to(dtype), randn(outputs, seed=2)
    got = product(backend, x, backend.matrix([weights]), outputs, bias)
    expected = rounded(backend, x, dtype).double() @ weights.double().T + bias
    torch.testing.assert_close(got.double(), expected, rtol=1e-5, atol=2e-4 if inputs > 1000 else 1e-4)


def test_stacked_parts_of_mixed_types_and_accumulation(backend):
    x, parts = randn(5, 40), [randn(7, 40, seed=1).bfloat16(), randn(70, 40, seed=2).half()]
    out = (before := randn(5, 77, seed=3)).clone()
    program = backend.program()
    program.linear(x, backend.matrix(parts), out, accumulate=True)
    program.run(flat(5))
    torch.testing.assert_close(out, before + x @ torch.cat([part.float() for part in parts]).T, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.02), ("int4", 0.15)])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 5, 3), (4, 64, 128), (13, 45, 203)])
def test_a_quantised_product_agrees_with_the_reference(backend, reference, kind, error, rows, outputs, inputs):
    x, weights = randn(rows, inputs), randn(outputs, inputs, seed=1).bfloat16()
    codes = opened("cpu").quantize(weights, kind)
    got, expected = (product(b, x, b.matrix([codes]), outputs) for b in (backend, reference))
    if backend.gpu:
        expected = x.bfloat16().float() @ torch.from_numpy(codes.dequantize()).bfloat16().float().T
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-4)
    own = product(backend, x, backend.matrix([weights[:2], weights[2:]], kind), outputs)
    assert (own - x @ weights.float().T).norm() < error * own.norm()


@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_int8_errs_less_than_the_scale_that_just_spans_a_group(size):
    weights = (randn(500, 32) * size).bfloat16()
    codes, exact = opened("cpu").quantize(weights, "int8"), weights.double()
    step = exact.abs().amax(1, keepdim=True) / 127
    misses = torch.from_numpy(codes.dequantize()).double() - exact
    assert misses.square().sum() < 0.9 * ((exact / step).round() * step - exact).square().sum()
    assert (misses.abs() <= 0.501 * torch.from_numpy(codes.scales)).all()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("code", "zero"), [(15, 0), (0, 15), (15, 14)])
def test_int4_sums_do_not_saturate(backend, sign, code, zero):
    codes, zeros = np.full((3, 64), code, np.uint8), np.full((3, 2), zero, np.uint8)
    matrix = backend.matrix([QuantizedTensor(WeightFormat.INT4, 64, codes, np.ones((3, 2), np.float32), zeros)])
    for rows in (2, 12):
        got = product(backend, torch.full((rows, 64), sign * 112.0), matrix, 3)
        assert got.eq(sign * 112 * (code - zero) * 64).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_int8_sums_do_not_saturate(backend, sign):
    x, weights = torch.full((2, 128), 127.0), torch.full((3, 128), sign * 127.0)
    assert product(backend, x, backend.matrix([weights], "int8"), 3).eq(sign * 127 * 127 * 128).all()


@pytest.mark.parametrize("kind", KINDS)
def test_quantising_passes_on_zeros_and_faults(backend, kind):
    x = torch.zeros(3, 70)
    x[1, 3], x[2, 69] = math.nan, math.inf
    got = product(backend, x, backend.matrix([randn(4, 70)], kind), 4)
    assert got[0].eq(0).all()
    assert not got[1:].isfinite().any()
    got = product(backend, torch.ones(1, 70), backend.matrix([x], kind), 3)
    assert got[0, 0] == 0
    assert not got[0, 1:].isfinite().any()


@pytest.mark.parametrize(("dtype", "kind"), FORMATS)
def test_a_row_has_the_same_bits_in_every_batch_and_thread_count(native, dtype, kind):
    x, weights, bias = randn(45, 150), randn(139, 150, seed=1).to(dtype), randn(139, seed=2)
    single = opened(native.name, threads=1)
    matrix = single.matrix([weights], kind)
    alone = torch.cat([product(single, row[None], matrix, 139, bias) for row in x])
    matrix = native.matrix([weights], kind)
    for rows in [*range(1, 31), 45]:
        assert same_bits(product(native, x[-rows:], matrix, 139, bias), alone[-rows:]), rows


@pytest.mark.parametrize("kind", [None, "int4"])
def test_so_has_a_row_of_a_long_product_in_a_large_batch(native, kind):
    x, matrix = randn(140, 1100), native.matrix([randn(20, 1100, seed=1).bfloat16()], kind)
    together = product(native, x, matrix, 20)
    for rows in (1, 17, 40, 70):
        assert same_bits(product(native, x[-rows:], matrix, 20), together[-rows:]), rows


@pytest.mark.parametrize(("dtype", "kind"), FORMATS)
def test_threads_that_divide_the_columns_of_a_gate_and_its_product_change_no_bit(native, dtype, kind):
    both, weights = randn(35, 2 * 2100), randn(9, 2100, seed=1).to(dtype)
    single, many = opened(native.name, threads=1), opened(native.name, threads=7)
    gated = apply(single, lambda program, out: program.gate(both, "silu", out), 2100, flat(35))
    expected = product(single, gated, single.matrix([weights], kind), 9)
    assert (expected - gated @ weights.float().T).norm() < (0.15 if kind else 0.01) * expected.norm()
    program, inner, out = many.program(), torch.zeros(35, 2100), torch.zeros(35, 9)
    program.gate(both, "silu", inner)
    program.linear(inner, many.matrix([weights], kind), out)
    for rows in few([1, 5, 35], 1):
        program.run(flat(rows))
        assert same_bits(inner[:rows], gated[:rows]), rows
        assert same_bits(out[:rows], expected[:rows]), rows


@pytest.mark.skipif(not GPU, reason="only a GPU has such tiles")
def test_nor_do_the_larger_tiles_of_a_matrix_with_many_outputs(native):
    outputs, inputs = (520, 130) if INTERPRETED else (20_000, 1030)
    x, weights = randn(520, inputs), randn(outputs, inputs, seed=1).bfloat16()
    together = product(native, x, matrix := native.matrix([weights]), outputs)
    assert (together - x @ weights.float().T).norm() < 0.01 * together.norm()
    for count in few([1, 64, 128, 200], 1):
        assert same_bits(product(native, x[-count:], matrix, outputs), together[-count:]), count


@pytest.mark.skipif(not GPU, reason="only a GPU cuts a sum by its inputs")
@pytest.mark.parametrize("kind", [None, *KINDS])
def test_nor_do_so_many_rows_that_a_gpu_takes_a_sums_parts_in_turn(native, kind):
    rows, outputs = (300, 130) if INTERPRETED else (1100, 2100)
    x, weights = randn(rows, 1030), randn(outputs, 1030, seed=1).bfloat16()
    together = product(native, x, matrix := native.matrix([weights], kind), outputs)
    assert (together - x @ weights.float().T).norm() < 0.15 * together.norm()
    for count in few([1, 64, 200], 1):
        assert same_bits(product(native, x[-count:], matrix, outputs), together[-count:]), count


def test_bits_do_not_depend_on_the_callers_floating_point_mode(native):
    if native.gpu:
        pytest.skip("a GPU has no such mode")
    x, matrix = torch.full((2, 8), 1e-30), native.matrix([torch.full((300, 8), 1e-10)])
    expected = product(native, x, matrix, 300)
    assert expected.gt(0).all()
    try:
        torch.set_flush_denormal(True)
        got = product(native, x, matrix, 300)
    finally:
        torch.set_flush_denormal(False)
    assert same_bits(got, expected)


@pytest.mark.parametrize(("dtype", "kind"), FORMATS)
def test_embedding_reads_the_weights_back(backend, reference, dtype, kind):
    table, spans = randn(70, 303).to(dtype), [Span([69, 0, 17, 32, 17], 0, [0])]
    stored = opened("cpu").quantize(table, kind)
    got, expected = (
        apply(b, lambda program, out, b=b: program.embed(b.matrix([stored]), out), 303, spans)
        for b in (backend, reference)
    )
    assert torch.equal(got, expected)
    assert torch.equal(got, (torch.from_numpy(stored.dequantize()) if kind else table.float())[spans[0].tokens])


def test_every_finite_half_widens_exactly(backend):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    halves = halves[halves.isfinite()]
    assert torch.equal(
        product(backend, torch.ones(1, 1), backend.matrix([halves[:, None]]), len(halves))[0], halves.float()
    )
