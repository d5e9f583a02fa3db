"""No input from Python may crash the native code. `make sanitize` runs these under ASan and UBSan."""

import contextlib
import gc
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import _native
from forerun._native import Activation, Device, Format, KVFormat, KVStore, Matrix, MatrixStack, Program, RecurrentState
from forerun.ops import Routing, Span, StateShape
from forerun.sampling import SamplingRule

REFUSED = (TypeError, ValueError)
DEVICE, OTHER = (Device(_native.instruction_sets()[0], 2) for _ in range(2))


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def codes(outputs, groups):
    return zeros(outputs, 32 * groups, dtype=np.uint8), zeros(outputs, groups), zeros(outputs, groups, dtype=np.uint8)


def blocks(outputs, row_bytes, kind):
    return zeros(outputs, row_bytes, dtype=np.uint8), kind, zeros(0, dtype=np.uint8)


def matrix(device=DEVICE):
    return Matrix(device, Format.float32, 6, 4)


def store(device=DEVICE):
    return KVStore(device, KVFormat.int16, 2, 1, 1, 2)


def whole_program(device=DEVICE):
    """For 40 rows, 3 outputs, 6 token ids and 2 pages. It alone keeps its arrays alive."""
    program, x, qkv, rotations, selected = Program(device), zeros(40, 4), zeros(40, 6), zeros(40, 2), zeros(3, 4)
    program.embed(matrix(device), x)
    program.linear(x, Matrix(device, Format.int8, 6, 4), qkv, zeros(6), False)
    program.rotations(zeros(1), 1, rotations)
    program.rope(qkv, rotations, 2, 2)
    program.attention(qkv, store(device), 0, 1, zeros(40, 2))
    program.select_outputs(x, selected)
    program.linear(selected, matrix(device), zeros(3, 6), None, True)
    gc.collect()
    return program


def mix(logits=1, chosen=1, inner=3, first=..., groups=1, **vectors):
    experts = [matrix() if first is ... else first], [Matrix(DEVICE, Format.float32, 4, inner)]
    routing = Routing(logits, chosen, True, groups=groups)
    Program(DEVICE).mix_experts(
        zeros(2, 4), zeros(2, logits), zeros(2, 4), *experts, routing, Activation.silu, **vectors
    )


SHAPE = StateShape(layers=1, channels=7, taps=3, heads=1, key_heads=1, key_dim=2, value_dim=3)


def state(shape=SHAPE, device=DEVICE):
    return RecurrentState(device, shape)


def recurrent_program():
    program, qkv = Program(DEVICE), zeros(40, 7)
    program.short_conv(zeros(40, 7), zeros(3, 7), SHAPE, 0, qkv)
    program.delta_rule(qkv, zeros(40, 2), zeros(2, 1), SHAPE, 0, zeros(40, 3))
    return program


def after_a_tree():
    recurrent_program().run([Span([0] * 4, 0, [0], [-1, -1, 0], state=(own := state()))])
    return own


def read_only(array):
    array.flags.writeable = False
    return array


MISUSES = {
    "unknown instruction set": lambda: Device("mmx", 1),
    "no threads": lambda: Device("portable", 0),
    "no device": lambda: Program(None),
    "empty matrix": lambda: Matrix(DEVICE, Format.float32, 0, 4),
    "negative matrix": lambda: Matrix(DEVICE, Format.int8, 4, -1),
    "fill past the end": lambda: matrix().fill(5, zeros(2, 16, dtype=np.uint8), Format.float32),
    "fill before the start": lambda: matrix().fill(-1, zeros(1, 16, dtype=np.uint8), Format.float32),
    "fill too narrow": lambda: matrix().fill(0, zeros(1, 12, dtype=np.uint8), Format.float32),
    "fill with another type": lambda: matrix().fill(0, zeros(1, 8, dtype=np.uint8), Format.float16),
    "half a block": lambda: Matrix(DEVICE, Format.Q4_K, 4, 128),
    "blocks cut short": lambda: Matrix(DEVICE, Format.Q4_0, 4, 32).fill_blocks(0, *blocks(1, 17, Format.Q4_0)),
    "too few blocks": lambda: Matrix(DEVICE, Format.Q4_0, 4, 64).fill_blocks(0, *blocks(1, 18, Format.Q4_0)),
    "blocks past the end": lambda: Matrix(DEVICE, Format.Q4_0, 4, 32).fill_blocks(1, *blocks(4, 18, Format.Q4_0)),
    "blocks of another type": lambda: Matrix(DEVICE, Format.Q4_0, 4, 32).fill_blocks(0, *blocks(1, 34, Format.Q8_0)),
    "blocks of floats": lambda: matrix().fill_blocks(0, *blocks(1, 16, Format.float32)),
    "no codebook": lambda: Matrix(DEVICE, Format.IQ1_S, 4, 256).fill_blocks(0, *blocks(1, 50, Format.IQ1_S)),
    "codes for blocks": lambda: Matrix(DEVICE, Format.Q4_0, 4, 32).fill_codes(0, *codes(4, 1)),
    "quantise to blocks": lambda: DEVICE.quantise(
        zeros(1, 128, dtype=np.uint8), Format.float32, Format.Q8_0, *codes(1, 1)
    ),
    "no room for a block": lambda: _native.dequantise(*blocks(1, 18, Format.Q4_0), zeros(31)),
    "an empty stack": lambda: MatrixStack([]),
    "a tall stack": lambda: MatrixStack([matrix()] * 5),
    "a ragged stack": lambda: MatrixStack([matrix(), Matrix(DEVICE, Format.int8, 6, 5)]),
    "a stack on two devices": lambda: MatrixStack([matrix(), matrix(OTHER)]),
    "codes for floats": lambda: matrix().fill_codes(0, *codes(1, 1)),
    "codes too wide": lambda: Matrix(DEVICE, Format.int4, 4, 32).fill_codes(0, *codes(4, 2)),
    "codes past the end": lambda: Matrix(DEVICE, Format.int4, 4, 32).fill_codes(1, *codes(4, 1)),
    "too few scales": lambda: Matrix(DEVICE, Format.int4, 4, 64).fill_codes(0, codes(4, 2)[0], *codes(4, 1)[1:]),
    "no room for codes": lambda: DEVICE.quantise(
        zeros(2, 132, dtype=np.uint8), Format.float32, Format.int8, *codes(2, 1)
    ),
    "too few packed bytes": lambda: Matrix(DEVICE, Format.int8, 4, 4, zeros(8, dtype=np.uint8)),
    "scales of another size": lambda: store().scale_channels(0, zeros(2, 1, 3) + 1),
    "scales of another layer": lambda: store().scale_channels(1, zeros(2, 1, 2) + 1),
    "scales that round": lambda: store().scale_channels(0, zeros(2, 1, 2) + 3),
    "enormous cache": lambda: KVStore(DEVICE, KVFormat.float32, 2**24, 2**12, 2**12, 4096),
    "move outside": lambda: store().move([64], [0]),
    "move from below": lambda: store().move([0], [-1]),
    "move unpaired": lambda: store().move([0, 1], [0]),
    "float64": lambda: Program(DEVICE).copy(zeros(2, 2, dtype=np.float64), zeros(2, 2)),
    "strided": lambda: Program(DEVICE).copy(zeros(2, 4)[:, ::2], zeros(2, 2)),
    "read-only": lambda: Program(DEVICE).copy(zeros(2, 2), read_only(zeros(2, 2))),
    "misaligned": lambda: Program(DEVICE).copy(
        zeros(17, dtype=np.uint8)[1:].view(np.float32).reshape(2, 2), zeros(2, 2)
    ),
    "vector for a matrix": lambda: Program(DEVICE).copy(zeros(4), zeros(4)),
    "empty array": lambda: Program(DEVICE).copy(zeros(2, 0), zeros(2, 0)),
    "copy widths": lambda: Program(DEVICE).copy(zeros(2, 2), zeros(2, 3)),
    "copy past the end": lambda: Program(DEVICE).copy(zeros(2, 3), zeros(2, 2), 2),
    "copy before the start": lambda: Program(DEVICE).copy(zeros(2, 3), zeros(2, 2), -1),
    "no matrix": lambda: Program(DEVICE).embed(None, zeros(2, 4)),
    "no store": lambda: Program(DEVICE).attention(zeros(2, 6), None, 0, 1, zeros(2, 2)),
    "embed width": lambda: Program(DEVICE).embed(matrix(), zeros(2, 3)),
    "linear input": lambda: Program(DEVICE).linear(zeros(2, 3), matrix(), zeros(2, 6), None, False),
    "linear output": lambda: Program(DEVICE).linear(zeros(2, 4), matrix(), zeros(2, 5), None, False),
    "linear bias": lambda: Program(DEVICE).linear(zeros(2, 4), matrix(), zeros(2, 6), zeros(5), False),
    "foreign matrix": lambda: Program(DEVICE).linear(zeros(2, 4), matrix(OTHER), zeros(2, 6), None, False),
    "norm weight": lambda: Program(DEVICE).rms_norm(zeros(2, 4), zeros(3), 1e-5, zeros(2, 4)),
    "rotations width": lambda: Program(DEVICE).rotations(zeros(3), 1, zeros(2, 4)),
    "rope heads": lambda: Program(DEVICE).rope(zeros(2, 6), zeros(2, 4), 2, 4),
    "rope wider than a head": lambda: Program(DEVICE).rope(zeros(2, 6), zeros(2, 4), 1, 2),
    "rope without heads": lambda: Program(DEVICE).rope(zeros(2, 6), zeros(2, 4), 1, 0),
    "positions width": lambda: Program(DEVICE).embed_positions(matrix(), zeros(2, 3)),
    "layer norm bias": lambda: Program(DEVICE).layer_norm(zeros(2, 4), zeros(4), zeros(3), 1e-5, zeros(2, 4)),
    "normed heads": lambda: Program(DEVICE).norm_heads(zeros(2, 5), zeros(3, 2), 1e-5),
    "activate width": lambda: Program(DEVICE).activate(zeros(2, 5), Activation.silu, zeros(2, 3)),
    "add width": lambda: Program(DEVICE).add(zeros(2, 5), zeros(2, 3)),
    "no cap": lambda: Program(DEVICE).soft_cap(zeros(2, 5), 0),
    "negative window": lambda: Program(DEVICE).attention(zeros(2, 6), store(), 0, 1, zeros(2, 2), -1),
    "more logits than experts": lambda: mix(logits=2),
    "more chosen than experts": lambda: mix(chosen=2),
    "no expert chosen": lambda: mix(chosen=0),
    "an expert's halves": lambda: mix(inner=2),
    "a missing expert": lambda: mix(first=None),
    "a foreign expert": lambda: mix(first=matrix(OTHER)),
    "gate width": lambda: Program(DEVICE).gate(zeros(2, 5), Activation.silu, zeros(2, 3)),
    "attention layer": lambda: Program(DEVICE).attention(zeros(2, 6), store(), 1, 1, zeros(2, 2)),
    "attention width": lambda: Program(DEVICE).attention(zeros(2, 5), store(), 0, 1, zeros(2, 2)),
    "foreign store": lambda: Program(DEVICE).attention(zeros(2, 6), store(OTHER), 0, 1, zeros(2, 2)),
    "embed after selection": lambda: whole_program().embed(matrix(), zeros(3, 4)),
    "too many rows": lambda: whole_program().run([Span([0] * 41, 0, [0, 1], [], 0)]),
    "too many outputs": lambda: whole_program().run([Span([0] * 4, 0, [0], [], 4)]),
    "token too high": lambda: whole_program().run([Span([6], 0, [0], [], 0)]),
    "negative token": lambda: whole_program().run([Span([-1], 0, [0], [], 0)]),
    "page too high": lambda: whole_program().run([Span([0], 0, [2], [], 0)]),
    "too few pages": lambda: whole_program().run([Span([0], 32, [0], [], 0)]),
    "start overflows": lambda: whole_program().run([Span([0], 2**31 - 1, [0], [], 0)]),
    "cycle": lambda: whole_program().run([Span([0] * 3, 0, [0], [1, 0], 0)]),
    "no root": lambda: whole_program().run([Span([0], 0, [0], [-1], 0)]),
    "groups of no experts": lambda: mix(groups=2),
    "expert biases": lambda: mix(down_bias=zeros(1, 3)),
    "sinks": lambda: Program(DEVICE).attention(zeros(2, 6), store(), 0, 1, zeros(2, 2), sinks=zeros(2)),
    "overlapping rows": lambda: Program(DEVICE).scale(np.lib.stride_tricks.as_strided(zeros(8), (2, 4), (4, 4)), 2),
    "reversed rows": lambda: Program(DEVICE).scale(zeros(2, 4)[::-1], 2),
    "heads too narrow": lambda: Program(DEVICE).linear_heads(zeros(2, 6), [matrix()] * 2, zeros(2, 12)),
    "heads copy too much": lambda: Program(DEVICE).linear_heads(zeros(2, 8), [matrix()] * 2, zeros(2, 14)),
    "no period": lambda: Program(DEVICE).scale_by_position(zeros(2, 4), 1, 0),
    "discard beyond": lambda: store().discard([2]),
    "one tap": lambda: state(SHAPE._replace(taps=1)),
    "no key heads": lambda: state(SHAPE._replace(key_heads=0)),
    "state layer": lambda: Program(DEVICE).short_conv(zeros(2, 7), zeros(3, 7), SHAPE, 1, zeros(2, 7)),
    "two shapes": lambda: recurrent_program().short_conv(
        zeros(2, 7), zeros(2, 7), SHAPE._replace(taps=2), 0, zeros(2, 7)
    ),
    "no state": lambda: recurrent_program().run([Span([0], 0, [0])]),
    "another shape": lambda: recurrent_program().run([Span([0], 0, [0], state=state(SHAPE._replace(layers=2)))]),
    "foreign state": lambda: recurrent_program().run([Span([0], 0, [0], state=state(device=OTHER))]),
    "one state twice": lambda: recurrent_program().run([Span([0], 0, [0], state=state())] * 2),
    "stale state": lambda: recurrent_program().run([Span([0], 2, [0], state=after_a_tree())]),
    "another tree": lambda: recurrent_program().run([Span([0], 4, [0], [-1, 0, 0, 2], state=after_a_tree())]),
    "no path": lambda: after_a_tree().commit([1, 2]),
    "path beyond": lambda: after_a_tree().commit([3]),
    "copy of another shape": lambda: state().copy_from(state(SHAPE._replace(channels=8))),
    "save in the past": lambda: after_a_tree().save_at(1, state()),
    "no logits": lambda: DEVICE.rank(zeros(0), SamplingRule(), 1),
    "short weights": lambda: DEVICE.weigh(zeros(3), SamplingRule(1), zeros(2)),
    "negative count": lambda: DEVICE.rank(zeros(3), SamplingRule(), -1),
    "NaN temperature": lambda: DEVICE.rank(zeros(3), SamplingRule(math.nan), 1),
    "greedy, with a negative top_p": lambda: DEVICE.rank(zeros(3), SamplingRule(top_p=-1.0), 1),
    "greedy, among a negative token": lambda: DEVICE.rank(zeros(2), SamplingRule(), 1, np.int32([0, -1])),
    "unpaired offsets": lambda: DEVICE.rank(zeros(3), SamplingRule(offsets=[1.0]), 1),
    "logprob of no token": lambda: DEVICE.log_probabilities(zeros(3), 3, 1),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_misuse_is_refused(misuse):
    with pytest.raises(REFUSED):
        MISUSES[misuse]()


def test_a_matrix_beyond_the_address_space_is_a_memory_error():
    if "sanitized" in _native.__file__:
        pytest.skip("the sanitizer's allocator aborts instead")
    with pytest.raises(MemoryError):
        Matrix(DEVICE, Format.float32, 2**24, 2**24)


def mostly(usual):
    return st.one_of(*[usual] * 6, st.sampled_from([-(2**31), -2, -1, 64, 2**24, 2**31 - 1]))


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_random_batches_run_or_are_refused(instruction_set):
    program, outcomes = whole_program(Device(instruction_set, 2)), set()
    span = st.tuples(
        st.lists(mostly(st.integers(0, 5)), max_size=6),
        mostly(st.integers(0, 62)),
        st.lists(mostly(st.integers(0, 1)), min_size=1, max_size=3),
        st.lists(mostly(st.integers(-1, 0)), max_size=4),
        mostly(st.integers(0, 2)),
    )

    @settings(max_examples=300)
    @given(st.lists(span, max_size=3))
    def run(spans):
        try:
            program.run([Span(*span) for span in spans])
            outcomes.add("ran" if spans else "empty")
        except REFUSED:
            outcomes.add("refused")

    run()
    assert outcomes >= {"ran", "refused"}


def test_random_trees_and_paths_run_on_a_state_or_are_refused():
    program, own, outcomes = recurrent_program(), state(), set()
    own.save_each_page(state())

    @settings(max_examples=400)
    @given(st.integers(1, 40), st.integers(-1, 3), *[st.lists(mostly(st.integers(-1, 1)), max_size=4)] * 2)
    def run(rows, skipped, parents, path):
        try:
            program.run([Span([0] * rows, own.length + skipped, [0] * 999, parents, state=own)])
            own.commit(path)
            outcomes.add("ran")
        except REFUSED:
            outcomes.add("refused")

    run()
    assert outcomes == {"ran", "refused"}


floats, ids = st.floats(width=32), st.lists(mostly(st.integers(0, 40)), min_size=2, max_size=2)
shares = st.floats(0, 1) | floats
rules = st.tuples(
    shares,
    mostly(st.integers(0, 9)),
    shares,
    shares,
    st.just(1),
    st.just(0),
    floats,
    ids,
    ids,
    st.tuples(floats, floats),
)


@settings(max_examples=300)
@given(st.lists(floats, min_size=1, max_size=40), rules, mostly(st.integers(0, 50)))
def test_random_rules_pick_real_tokens_or_are_refused(logits, rule, count):
    with contextlib.suppress(*REFUSED):
        tokens, _ = DEVICE.rank(np.array(logits, np.float32), rule, count)
        assert len(set(tokens)) == len(tokens) <= count
        assert all(0 <= token < len(logits) for token in tokens)
