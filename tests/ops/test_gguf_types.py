"""Each of GGUF's quantised types on every instruction set, with the gguf package as the oracle."""

import functools

import numpy as np
import pytest
import torch

from forerun.ops import Span, WeightFormat
from forerun.ops.formats import BlockTensor

from support.gguf_files import TYPES, random_blocks, values_of
from support.operators import apply, flat, opened, randn, same_bits

HEIGHTS = [*range(1, 14), 29]  # every height of a tile, alone and beside others


@pytest.fixture
def cpu(native):
    if native.gpu:
        pytest.skip("a GPU gets these types as float32")
    return native


def product(backend, x, matrix, outputs, bias=None):
    return apply(backend, lambda program, out: program.linear(x, matrix, out, bias), outputs, flat(len(x)))


def moderate(random, count):
    return random.normal(0, 0.01, count)


@functools.cache
def case(kind, outputs, inputs, scales=None):
    blocks = random_blocks(kind, outputs, inputs, scales)
    return BlockTensor(kind, blocks), torch.from_numpy(values_of(kind, blocks))


@pytest.mark.parametrize("kind", TYPES)
def test_every_weight_keeps_its_bits(backend, kind):
    tensor, expected = case(kind, 131, 768)
    assert tensor.shape == expected.shape
    assert same_bits(tensor[:], expected)
    table, spans = backend.matrix([tensor]), [Span(range(131), 0, [0] * 5)]
    assert same_bits(apply(backend, lambda program, out: program.embed(table, out), 768, spans), expected)


def largest_activation(kind):
    return 112.0 if kind in ("Q4_0", "Q4_1", "Q4_K") else 127.0


def powers_of_two(random, count):
    return random.choice([-0.5, 0.25, 1], count)


@pytest.mark.parametrize("kind", TYPES)
def test_a_product_reads_each_weight_exactly_at_every_height(cpu, kind):
    """The largest activation is not rounded, and with these scales neither is its product with a weight."""
    tensor, weights = case(kind, 67, 512, powers_of_two)
    matrix, x, first = cpu.matrix([tensor]), largest_activation(kind) * torch.eye(512), 0
    expected = largest_activation(kind) * weights.T
    for rows in [*HEIGHTS, 512 - sum(HEIGHTS)]:
        assert torch.equal(product(cpu, x[first : first + rows], matrix, 67), expected[first : first + rows])
        first += rows


@pytest.mark.parametrize("kind", TYPES)
def test_sums_of_the_largest_weights_do_not_saturate(cpu, kind):
    tensor, weights = case(kind, 67, 512, powers_of_two)
    flat_blocks = np.concatenate([np.full_like(tensor.blocks[:1], byte) for byte in (0, 0x33, 0x77, 0x88, 0xBB, 0xFF)])
    flat_blocks.reshape(6, 512 // kind.block.weights, -1)[:, :, :2] = 0x3C  # where most types have their scale
    blocks = np.concatenate([flat_blocks, tensor.blocks])
    with np.errstate(invalid="ignore"):
        weights = torch.from_numpy(values_of(kind, blocks)).double()
    blocks, weights = blocks[(usable := weights.abs().amax(1).lt(1e30)).numpy()], weights[usable]
    x = torch.where(weights < 0, -1, 1) * largest_activation(kind)
    got = product(cpu, x, cpu.matrix([BlockTensor(kind, blocks)]), len(blocks)).diagonal()
    torch.testing.assert_close(got.double(), largest_activation(kind) * weights.abs().sum(1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", TYPES)
def test_a_row_has_the_same_bits_in_every_batch_and_agrees_with_float64(cpu, kind):
    tensor, weights = case(kind, 67, 512, moderate)
    x, bias, single = randn(29, 512), randn(67, seed=1), opened(cpu.name, threads=1)
    matrix = single.matrix([tensor])
    alone = torch.cat([product(single, row[None], matrix, 67, bias) for row in x])
    matrix = cpu.matrix([tensor])
    for rows in HEIGHTS:
        assert same_bits(product(cpu, x[-rows:], matrix, 67, bias), alone[-rows:]), rows
    groups = x.unflatten(1, (-1, 32))
    step = groups.abs().amax(2, keepdim=True) / largest_activation(kind)
    expected = ((groups * (1 / step)).round() * step).flatten(1).double() @ weights.double().T + bias
    assert (alone - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "Q8_0"])
def test_faulty_activations_are_passed_on(cpu, kind):
    x = torch.zeros(3, 512)
    x[1, 3], x[2, 511] = torch.nan, torch.inf
    got = product(cpu, x, cpu.matrix([case(WeightFormat(kind), 67, 512, moderate)[0]]), 67)
    assert got[0].eq(0).all()
    assert not got[1:].isfinite().any()


def test_stacked_parts_each_keep_their_type(cpu):
    q4_k, q6_k = (case(kind, 67, 512, moderate)[0] for kind in TYPES if kind in ("Q4_K", "Q6_K"))
    parts, x, bias = [q4_k, q4_k, randn(5, 512).half(), q6_k], randn(9, 512), randn(206, seed=1)
    biases = bias.split([len(part) for part in parts])
    each = [product(cpu, x, cpu.matrix([part]), len(part), own) for part, own in zip(parts, biases, strict=True)]
    assert same_bits(product(cpu, x, cpu.matrix(parts), 206, bias), torch.cat(each, 1))


@pytest.mark.parametrize("kind", [kind for kind in TYPES if not kind.has_codebook])
def test_packing_adds_little_memory(cpu, kind):
    tensor, _ = case(kind, 64, 512)
    assert cpu.matrix([tensor]).nbytes == 64 * 512 * kind.bytes_per_weight <= 1.04 * tensor.blocks.nbytes
