import pytest
import torch
from torch.nn import functional

from forerun import ForerunError
from forerun.ops import Experts, Routing, Span

from support.operators import apply, flat, randn, same_bits


def rms_norm(backend, x):
    return apply(backend, lambda p, out: p.rms_norm(x, randn(x.shape[1], seed=1), 1e-5, out), x.shape[1], flat(len(x)))


def gate(backend, x, activation="silu"):
    return apply(backend, lambda p, out: p.gate(x, activation, out), x.shape[1] // 2, flat(len(x)))


def layer_norm(backend, x):
    weight, bias = randn(2, x.shape[1], seed=1)
    return apply(backend, lambda p, out: p.layer_norm(x, weight, bias, 1e-5, out), x.shape[1], flat(len(x)))


def in_place(backend, x, record):
    return apply(backend, lambda p, out: (p.copy(x, out), record(p, out)), x.shape[1], flat(len(x)))


def soft_cap(backend, x):
    return in_place(backend, x, lambda p, out: p.soft_cap(out, 3.0))


def norm_heads(backend, x):
    return in_place(backend, x, lambda p, out: p.norm_heads(out, randn(3, 18, seed=1), 1e-5))


def mix_experts(backend, x, normalise=True):
    """Adds two of five experts to x. Its first five numbers are the router's logits."""
    first, second = ([backend.matrix([weights]) for weights in part] for part in expert_weights(x.shape[1]))
    experts = Experts(first, second, Routing(5, 2, normalise), "silu")
    return in_place(backend, x, lambda p, out: p.mix_experts(x, x[:, :5].contiguous(), experts, out))


def expert_weights(width):
    return randn(5, 2 * 21, width, seed=2) / 8, randn(5, width, 21, seed=3) / 8


def test_layer_norm(backend):
    x = randn(3, 75) + torch.tensor([[0.0], [5.0], [-20.0]])
    expected = functional.layer_norm(x.double(), [75], *randn(2, 75, seed=1).double())
    torch.testing.assert_close(layer_norm(backend, x), expected.float(), rtol=1e-4, atol=1e-5)


def test_only_the_first_heads_are_normed(backend):
    x = randn(4, 72)
    normed = functional.rms_norm(x[:, :54].view(4, 3, 18), [18], eps=1e-5) * randn(3, 18, seed=1)
    torch.testing.assert_close(norm_heads(backend, x), torch.cat([normed.flatten(1), x[:, 54:]], 1))


def test_the_soft_cap_over_the_whole_range(backend):
    x = torch.cat([torch.linspace(-30, 30, 2001), torch.tensor([-1e30, -300, 300, 1e30])])[None]
    torch.testing.assert_close(soft_cap(backend, x), (x / 3).tanh() * 3)


@pytest.mark.parametrize("normalise", [True, False])
def test_each_row_takes_its_own_experts(backend, normalise):
    x, (first, second) = randn(9, 37), expert_weights(37)
    for row, got in zip(x, mix_experts(backend, x, normalise), strict=True):
        weights, chosen = row[:5].softmax(0).topk(2)
        gates, up = (first[chosen] @ row).chunk(2, 1)
        outputs = (second[chosen] @ (functional.silu(gates) * up)[..., None])[..., 0]
        torch.testing.assert_close(got, row + weights @ outputs / (weights.sum() if normalise else 1))


@pytest.mark.parametrize("width", [1, 16, 75, 5000])
def test_rms_norm(backend, width):
    x = randn(4, width) * torch.tensor([[1.0], [1e-4], [1e4], [0.0]])
    expected = x.double() * (x.double().square().mean(1, keepdim=True) + 1e-5).rsqrt() * randn(width, seed=1)
    torch.testing.assert_close(rms_norm(backend, x), expected.float())


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gates_over_the_whole_range(backend, activation):
    gates = torch.cat([torch.linspace(-20, 20, 2001), torch.tensor([-1e4, -100, -88, 88, 100, 1e4])])[None]
    up = randn(1, gates.shape[1])
    exact = (
        functional.silu(gates.double()) if activation == "silu" else functional.gelu(gates.double(), approximate="tanh")
    )
    torch.testing.assert_close(gate(backend, torch.cat([gates, up], 1), activation), (exact * up).float())


@pytest.mark.parametrize("operator", [rms_norm, layer_norm, norm_heads, gate, soft_cap, mix_experts])
def test_rows_are_independent(native, operator):
    x = randn(70, 202)
    assert same_bits(operator(native, x), torch.cat([operator(native, row[None]) for row in x]))


def test_a_vectors_tail_gets_the_same_arithmetic(native):
    for value in randn(50).tolist():
        assert len(gate(native, torch.full((1, 2 * 37), value)).unique()) == 1


def test_rope_turns_by_position_and_a_nodes_position_is_its_depth(backend):
    frequencies, x = torch.rand(9, generator=torch.Generator().manual_seed(0)), randn(6, 3 * 18)
    spans = [Span([0] * 5, 4000, [0] * 126, parents=[-1, -1, 0, 2]), Span([0], 0, [0])]
    angles = (torch.tensor([4000, 4001, 4001, 4002, 4003, 0.0])[:, None] * frequencies).double()
    turned = x.clone()

    def record(program, rotations):
        program.rotations(frequencies, 1.5, rotations)
        program.rope(turned, rotations, 2, 18)

    apply(backend, record, 18, spans)
    pairs = torch.complex(*x[:, :36].double().view(6, 2, 2, 9).unbind(2)) * 1.5 * (1j * angles[:, None]).exp()
    torch.testing.assert_close(turned[:, :36], torch.cat([pairs.real, pairs.imag], -1).flatten(1).float())
    assert torch.equal(turned[:, 36:], x[:, 36:])


def test_operators_after_the_selection_see_only_the_outputs(backend):
    x, selected, out = randn(9, 5), torch.zeros(3, 5), torch.zeros(4, 5)
    program = backend.program()
    program.select_outputs(x, selected)
    program.copy(selected, out)
    program.run([Span([0] * 4, 0, [0], outputs=1), Span([0] * 2, 0, [0]), Span([0] * 3, 0, [0], outputs=2)])
    assert torch.equal(out, torch.cat([x[[3, 7, 8]], torch.zeros(1, 5)]))


def test_copy_takes_a_run_of_columns(backend):
    x = torch.randn(5, 23)
    assert torch.equal(apply(backend, lambda p, out: p.copy(x, out, first=7), 9, flat(5)), x[:, 7:16])


@pytest.mark.parametrize(("taps", "group"), [(2, 16), (3, 3)])
def test_a_convolution_stays_within_its_block(backend, taps, group):
    x, kernel, shifts = randn(8, 48), randn(taps, 48, seed=1), randn(8, taps * 48 // group, seed=2)
    got = apply(backend, lambda p, out: p.convolve(x, kernel, shifts, 4, out), 48, flat(8))
    for row in range(8):
        weights = kernel + shifts[row].view(taps, -1).repeat_interleave(group, 1)
        torch.testing.assert_close(got[row], sum(x[row - tap] * weights[tap] for tap in range(min(taps, row % 4 + 1))))


def scale_by_position(backend, x):
    return apply(backend, lambda p, out: (p.copy(x, out), p.scale_by_position(out, 0.3, 8)), x.shape[1], flat(len(x)))


def on_some_columns(backend, x):
    def record(program, out):
        program.activate(out[:, :19], "sigmoid", out[:, :19])
        program.multiply(out[:, :19], out[:, 19:38])
        program.multiply(out[:, :1], out[:, 38:50])
        program.scale(out[:, 50:60], -1.5)
        program.add(out[:, 19:29], out[:, 60:70], 0.3)
        program.gate(x[:, 2:] * 6, "swiglu_oai", out[:, 70:170])

    return in_place(backend, x, record)


def linear_heads(backend, x):
    matrices = [backend.matrix([weights]) for weights in randn(2, 35, 90, seed=1) / 8]
    return apply(backend, lambda p, out: p.linear_heads(x, matrices, out), 2 * 40, flat(len(x)))


def mix_by_sigmoids(backend, x):
    first, second = (
        [backend.matrix([weights]) for weights in part[[0, 1, 2, 3, 4, 0]]] for part in expert_weights(202)
    )
    vectors = (randn(*shape, seed=4).numpy() for shape in ([6], [6], [6, 42], [6, 202]))
    experts = Experts(first, second, Routing(6, 3, True, True, 3, 2, 1.7, 0.1), "swiglu_oai", *vectors)
    return in_place(backend, x, lambda p, out: p.mix_experts(x, x[:, :6], experts, out))


def with_inputs_that_threads_divide(backend, x):
    def record(program, out):
        program.linear_heads(wide, [backend.matrix([one]) for one in randn(2, 10, 600, seed=1) / 25], out[:, :30])
        program.mix_experts(x[:, :172], x[:, :2], Experts(first, second, Routing(2, 1, True), "silu"), out[:, 30:])

    wide = x.repeat(1, 6)
    first, second = (
        [backend.matrix([one]) for one in randn(2, *shape, seed=2) / 20] for shape in ((1400, 172), (172, 700))
    )
    return in_place(backend, x, record)


def with_products_of_other_columns_than_a_gates(backend, x):
    def record(program, out):
        for inputs, outputs in ((slice(0, 60), slice(100, 150)), (slice(50, 150), slice(150, 200))):
            program.gate(x[:, :200] / inputs.stop * 100, "silu", out[:, :100])
            weights = randn(50, inputs.stop - inputs.start, seed=1) / 8
            program.linear(out[:, inputs], backend.matrix([weights]), out[:, outputs])

    return in_place(backend, x, record)


@pytest.mark.parametrize(
    "operator",
    [
        scale_by_position,
        on_some_columns,
        linear_heads,
        mix_by_sigmoids,
        with_inputs_that_threads_divide,
        with_products_of_other_columns_than_a_gates,
    ],
)
def test_operators_that_only_a_cpu_has(native, reference, operator):
    x = randn(30, 202)
    if native.gpu:
        with pytest.raises((ForerunError, ValueError)):
            operator(native, x)
        return
    torch.testing.assert_close(operator(native, x), operator(reference, x), rtol=1e-4, atol=1e-4)
    assert same_bits(operator(native, x)[:7], operator(native, x[:7]))
