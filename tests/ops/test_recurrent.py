"""The convolution and the delta rule, on trees, against the reference and against one token at a time."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.ops import Span, StateShape
from forerun.tree import ROOT, branch

from support.devices import GPU
from support.operators import apply, randn, same_bits

pytestmark = pytest.mark.skipif(bool(GPU), reason="there are no Triton kernels for these")

SHAPES = [
    StateShape(2, 2 * 2 * 19 + 6 * 37, 4, 6, 2, 19, 37),
    StateShape(2, 2 * 2 * 3 + 4 * 64, 2, 4, 2, 3, 64, tiled_heads=True),
]
trees = st.integers(1, 14).flatmap(lambda size: st.tuples(*(st.integers(ROOT, node - 1) for node in range(size))))


def run(backend, shape, rows, spans):
    """A row has the convolution's input, and then the gates."""

    def record(program, out):
        qkv, own = torch.empty(len(rows), shape.channels), rows.clone()
        program.short_conv(own[:, : shape.channels], randn(shape.taps, shape.channels, seed=1) / 8, shape, 1, qkv)
        constants = torch.stack([-randn(shape.heads, seed=2).exp() / 8, randn(shape.heads, seed=3)])
        program.delta_rule(qkv, own[:, shape.channels :], constants, shape, 1, out)

    return apply(backend, record, shape.heads * shape.value_dim, spans)


def inputs(shape, count):
    return randn(count, shape.channels + 2 * shape.heads)


def span(state, start, count, parents=()):
    return Span([0] * count, start, [0] * 4, parents, state=state)


def one_by_one(backend, shape, rows):
    state = backend.recurrent_state(shape)
    return torch.cat([run(backend, shape, row[None], [span(state, at, 1)]) for at, row in enumerate(rows)]), state


@pytest.mark.parametrize("shape", SHAPES)
def test_a_prompt_a_tree_and_what_follows_agree_with_the_reference(native, reference, shape):
    def outputs(backend):
        state, rows = backend.recurrent_state(shape), inputs(shape, 48)
        rows[3, shape.channels :], rows[4, shape.channels :] = -200, 200
        first = run(backend, shape, rows[:46], [span(state, 0, 46, [-1, -1, 1, 0, 2, 2])])
        state.commit([1, 2, 5])
        return torch.cat([first, run(backend, shape, rows[46:], [span(state, 43, 2)])])

    torch.testing.assert_close(outputs(native), outputs(reference), rtol=1e-4, atol=1e-5)


@settings(max_examples=12)
@given(shape=st.sampled_from(SHAPES), trunk=st.sampled_from([1, 2, 30]), parents=trees, data=st.data())
def test_a_node_and_a_commit_have_the_bits_of_plain_decoding(native, shape, trunk, parents, data):
    """The tree is grown in two passes, beside another sequence."""
    rows, cut = inputs(shape, trunk + len(parents)), trunk + data.draw(st.integers(0, len(parents) - 1))
    state, other, latest = (native.recurrent_state(shape) for _ in range(3))
    state.save_each_page(latest)
    first = run(
        native,
        shape,
        torch.cat([rows[-1:], rows[:cut]]),
        [span(other, 0, 1), span(state, 0, cut, parents[: cut - trunk])],
    )
    got = torch.cat([first[1:], run(native, shape, rows[cut:], [span(state, cut, len(rows) - cut, parents)])])

    path = branch(range(len(parents)), parents, data.draw(st.integers(0, len(parents) - 1)))
    kept = [*range(trunk), *(trunk + node for node in path)]
    expected, plain = one_by_one(native, shape, rows[kept])
    assert same_bits(got[kept], expected)
    state.commit(path)
    assert (state.length, state.values.tobytes()) == (len(kept), plain.values.tobytes())
    assert latest.length == len(kept) // 32 * 32
    if latest.length:
        assert latest.values.tobytes() == one_by_one(native, shape, rows[kept[:32]])[1].values.tobytes()


def test_a_state_is_saved_in_the_middle_of_a_prompt(backend):
    shape, rows = SHAPES[0], inputs(SHAPES[0], 75)
    state, saved, latest, resumed = (backend.recurrent_state(shape) for _ in range(4))
    state.save_at(2, saved)
    state.save_each_page(latest)
    whole = run(backend, shape, rows, [span(state, 0, 75)])
    for copy, length in ((saved, 2), (latest, 64)):
        resumed.copy_from(copy)
        assert same_bits(run(backend, shape, rows[length:], [span(resumed, length, 75 - length)]), whole[length:])
