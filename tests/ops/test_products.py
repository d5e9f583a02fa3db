import math

import pytest
import torch

from forerun.ops import Span, open_backend

from support.operators import apply, flat, randn, same_bits

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
FORMATS = [*((dtype, False) for dtype in DTYPES), (torch.bfloat16, True)]


def product(backend, x, matrix, outputs, bias=None):
    return apply(backend, lambda program, out: program.linear(x, matrix, out, bias), outputs, flat(len(x)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (3, 64, 64), (7, 131, 77), (31, 33, 300)])
def test_product_agrees_with_float64(backend, dtype, rows, outputs, inputs):
    x, weights, bias = randn(rows, inputs), randn(outputs, inputs, seed=1).to(dtype), randn(outputs, seed=2)
    got = product(backend, x, backend.matrix([weights]), outputs, bias)
    torch.testing.assert_close(got.double(), x.double() @ weights.double().T + bias, rtol=1e-5, atol=1e-4)


def test_stacked_parts_of_mixed_types_and_accumulation(backend):
    x, parts = randn(5, 40), [randn(7, 40, seed=1).bfloat16(), randn(70, 40, seed=2).half()]
    out = (before := randn(5, 77, seed=3)).clone()
    program = backend.program()
    program.linear(x, backend.matrix(parts), out, accumulate=True)
    program.run(flat(5))
    torch.testing.assert_close(out, before + x @ torch.cat([part.float() for part in parts]).T, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 5, 3), (4, 64, 128), (13, 45, 203)])
def test_int8_product_agrees_with_the_reference_and_nearly_with_floats(backend, reference, rows, outputs, inputs):
    x, weights = randn(rows, inputs), randn(outputs, inputs, seed=1).bfloat16()
    got, expected = (product(b, x, b.matrix([weights], int8=True), outputs) for b in (backend, reference))
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-4)
    assert (got - x @ weights.float().T).norm() < 0.02 * got.norm()


@pytest.mark.parametrize("sign", [1, -1])
def test_int8_sums_do_not_saturate(backend, sign):
    x, weights = torch.full((2, 128), 127.0), torch.full((3, 128), sign * 127.0)
    assert product(backend, x, backend.matrix([weights], int8=True), 3).eq(sign * 127 * 127 * 128).all()


def test_int8_passes_on_zeros_and_faults(backend):
    x = torch.zeros(3, 70)
    x[1, 3], x[2, 69] = math.nan, math.inf
    got = product(backend, x, backend.matrix([randn(4, 70)], int8=True), 4)
    assert got[0].eq(0).all()
    assert not got[1:].isfinite().any()


@pytest.mark.parametrize(("dtype", "int8"), FORMATS)
def test_a_row_has_the_same_bits_in_every_batch_and_thread_count(native, dtype, int8):
    x, weights, bias = randn(45, 150), randn(139, 150, seed=1).to(dtype), randn(139, seed=2)
    single = open_backend(native.name, threads=1)
    matrix = single.matrix([weights], int8)
    alone = torch.cat([product(single, row[None], matrix, 139, bias) for row in x])
    matrix = native.matrix([weights], int8)
    for rows in [*range(1, 31), 45]:
        assert same_bits(product(native, x[-rows:], matrix, 139, bias), alone[-rows:]), rows


def test_bits_do_not_depend_on_the_callers_floating_point_mode(native):
    x, matrix = torch.full((2, 8), 1e-30), native.matrix([torch.full((300, 8), 1e-10)])
    expected = product(native, x, matrix, 300)
    assert expected.gt(0).all()
    try:
        torch.set_flush_denormal(True)
        got = product(native, x, matrix, 300)
    finally:
        torch.set_flush_denormal(False)
    assert same_bits(got, expected)


@pytest.mark.parametrize(("dtype", "int8"), FORMATS)
def test_embedding_reads_the_weights_back(backend, reference, dtype, int8):
    table, spans = randn(70, 67).to(dtype), [Span([69, 0, 17, 32, 17], 0, [0])]
    got, expected = (
        apply(b, lambda program, out, b=b: program.embed(b.matrix([table], int8), out), 67, spans)
        for b in (backend, reference)
    )
    assert torch.equal(got, expected)
    assert int8 or torch.equal(got, table[spans[0].tokens].float())


def test_every_finite_half_widens_exactly(backend):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    halves = halves[halves.isfinite()]
    assert torch.equal(
        product(backend, torch.ones(1, 1), backend.matrix([halves[:, None]]), len(halves))[0], halves.float()
    )
