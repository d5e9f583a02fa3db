"""Buckets, and the table that tells the kernels what each row sees."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from forerun.ops import PAGE_SLOTS, Span
from forerun.ops.cuda.table import RECORD, bucket, tabulate
from forerun.ops.reference import _Batch


def test_a_bucket_is_the_next_power_of_two():
    assert [bucket(rows) for rows in (0, 1, 2, 3, 16, 17, 64, 65, 1344)] == [0, 1, 2, 4, 16, 32, 64, 128, 2048]


@st.composite
def spans(draw):
    parents = [draw(st.integers(-1, node - 1)) for node in range(draw(st.integers(0, 20)))]
    end = draw(st.integers(1, 70)) + len(parents)
    rows = draw(st.integers(1, end))
    return Span(range(rows), end - rows, draw(st.permutations(range(5))), parents, draw(st.integers(0, rows)))


@given(st.lists(spans(), min_size=1, max_size=3))
def test_each_row_sees_the_slots_of_the_reference_in_order_of_position(batch):
    table, expected = tabulate(batch), _Batch(batch, torch.device("cpu"))
    masks = [(pages * PAGE_SLOTS + places)[seen].tolist() for _, pages, places, rows in expected.masks for seen in rows]
    numbers = table.numbers
    assert numbers[:2] == [len(masks), len(expected.outputs)] == [table.rows, table.outputs]
    assert numbers[RECORD + 6 :: RECORD][: table.outputs] == expected.outputs.tolist()
    for row, mask in enumerate(masks):
        token, position, trunk, own, pages, branch = numbers[RECORD * (1 + row) :][:6]
        in_trunk = [numbers[pages + slot // PAGE_SLOTS] * PAGE_SLOTS + slot % PAGE_SLOTS for slot in range(trunk)]
        assert in_trunk + numbers[branch : branch + position + 1 - trunk] == mask
        assert (token, own) == (expected.tokens[row], mask[-1])


def test_a_chain_needs_no_branches():
    first_tile = tabulate([Span([0] * 1000, 0, range(32), range(-1, 998))]).numbers[3]
    assert first_tile == RECORD * 1001 + 32


def test_a_tree_shares_its_body_and_only_a_prompt_its_tails():
    batch = [Span([0] * 7, 99, range(4), [-1, -1, 0, 1, 1, 2]), Span([0] * 12, 90, range(4, 8))]
    numbers = tabulate(batch, body_height=8, tail_height=4).numbers
    bodies, tails = (numbers[at:][: count + 1] for count, at in (numbers[2:4], numbers[4:6]))
    assert bodies == [0, 7, 15, 19]
    assert tails == [*range(8), 11, 13, 17, 19]


@pytest.mark.parametrize(
    "span",
    [
        Span([], 0, [0]),
        Span([0], -1, [0]),
        Span([0], 32, [0]),
        Span([0], 0, [-1]),
        Span([-1], 0, [0]),
        Span([0], 0, [0], outputs=2),
        Span([0], 0, [0], [-1]),
        Span([0, 0], 0, [0], [0]),
    ],
)
def test_a_span_that_would_lead_a_kernel_astray_is_refused(span):
    with pytest.raises(ValueError, match=r"span|tree"):
        tabulate([span])
