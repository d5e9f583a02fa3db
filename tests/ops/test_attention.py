import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.ops import PAGE_SLOTS, KVShape, Span, WeightFormat
from forerun.tree import ROOT

from support.devices import GPU, INTERPRETED, few
from support.operators import apply, randn, same_bits

PAGES = 12
SHAPES = few([(1, 1, 2), (2, 3, 18), (3, 1, 64), (1, 17, 80)], (2, 3, 18), (1, 1, 64), (1, 17, 6))


class Layer:
    def __init__(self, backend, kv_heads=2, group=3, dim=18, dtype=WeightFormat.FLOAT16, window=0, cap=0.0):
        self.window, self.cap = window, cap
        self.backend, self.shape, self.width = backend, KVShape(2, kv_heads, dim, dtype), kv_heads * group * dim
        self.store = backend.kv_store(self.shape, PAGES)
        # Whatever an earlier sequence left in a page must never be read.
        self.attend(self.rows(1) * math.nan, [Span([0], 0, [0])])
        self.store.move([0] * PAGES * PAGE_SLOTS, range(PAGES * PAGE_SLOTS))

    def rows(self, count, seed=0):
        return randn(count, self.width + 2 * self.shape.heads * self.shape.dim, seed=seed)

    def attend(self, qkv, spans):
        def record(program, out):
            program.attention(qkv, self.store, 1, 0.3, out, self.window, self.cap)

        return apply(self.backend, record, self.width, spans)

    def one_by_one(self, qkv, pages, start=0):
        return torch.cat([self.attend(row[None], [Span([0], start + at, pages)]) for at, row in enumerate(qkv)])

    def in_float64(self, history):
        """For the last row."""
        _, heads, dim, dtype = self.shape
        keys, values = (
            history[-self.window :, self.width :]
            .to(getattr(torch, dtype))
            .double()
            .view(-1, 2, heads, dim)
            .permute(1, 2, 0, 3)
        )
        queries = history[-1, : self.width].double().view(heads, -1, dim)
        scores = queries @ keys.mT * 0.3
        return (((scores / self.cap).tanh() * self.cap if self.cap else scores).softmax(-1) @ values).flatten().float()


def ancestry(parents, node):
    return [] if node == ROOT else [*ancestry(parents, parents[node]), node]


trees = st.integers(0, 40).flatmap(lambda size: st.tuples(*(st.integers(ROOT, node - 1) for node in range(size))))


@pytest.mark.parametrize("dtype", [WeightFormat.FLOAT16, WeightFormat.FLOAT32])
@pytest.mark.parametrize(("kv_heads", "group", "dim"), SHAPES)
@pytest.mark.parametrize(("window", "cap"), few([(0, 0), (1, 0), (3, 1.5), (40, 0)], (0, 0), (3, 1.5)))
def test_each_row_sees_the_trunk_and_its_ancestors_only(backend, dtype, kv_heads, group, dim, window, cap):
    if backend.name == "cuda:cublas":
        pytest.skip("its attention is that of cuda")
    layer = Layer(backend, kv_heads, group, dim, dtype, window, cap)
    parents, trunk = [-1, -1, 1, 0, 2, -1, 4, 4], 61
    qkv = layer.rows(trunk + len(parents))
    got = layer.attend(qkv, [Span([0] * len(qkv), 0, [7, 2, 9], parents)])
    for row in range(len(qkv)):
        seen = range(row + 1) if row < trunk else [*range(trunk), *(trunk + n for n in ancestry(parents, row - trunk))]
        torch.testing.assert_close(got[row], layer.in_float64(qkv[list(seen)]), rtol=1e-4, atol=1e-5)


@settings(max_examples=4 if INTERPRETED else 50)
@given(parents=trees, trunk=st.integers(1, 100), group=st.integers(1, 4), seed=st.integers(0, 99))
def test_a_node_has_the_bits_of_plain_decoding(native, parents, trunk, group, seed):
    chance = random.Random(seed)
    dtype, window = chance.choice([WeightFormat.FLOAT16, WeightFormat.FLOAT32]), chance.choice([0, 0, 2, 8, 33])
    layer = Layer(native, group=group, dtype=dtype, window=window, cap=chance.choice([0, 2]))
    pages = chance.sample(range(PAGES), PAGES)
    qkv, neighbour = layer.rows(trunk + len(parents), seed), layer.rows(5, seed + 1)
    # In two passes, cut anywhere, and beside another sequence.
    cut = chance.randint(1, len(qkv))
    got = layer.attend(qkv[:cut], [Span([0] * cut, 0, pages[:5], parents[: max(cut - trunk, 0)])])
    if cut < len(qkv):
        spans = [Span([0] * 5, 0, pages[5:6]), Span([0] * (len(qkv) - cut), cut, pages[:5], parents)]
        got = torch.cat([got, layer.attend(torch.cat([neighbour, qkv[cut:]]), spans)[5:]])

    assert same_bits(got[:trunk], layer.one_by_one(qkv[:trunk], pages[6:]))
    for leaf in set(range(len(parents))) - set(parents):
        path = [trunk + node for node in ancestry(parents, leaf)]
        assert same_bits(got[path], layer.one_by_one(qkv[path], pages[6:], trunk))


@pytest.mark.parametrize("window", [0, 70])
def test_a_long_trunk_is_shared_by_the_rows_of_a_tree(native, window):
    layer, parents, trunk = Layer(native, kv_heads=1, group=2, window=window), [-1, -1, 1, 0, 2, -1, 4, 4, 7, 8], 253
    qkv, pages = layer.rows(trunk + len(parents)), [11, 3, 5, 0, 8, 2, 9, 7, 1]
    layer.attend(qkv[: trunk - 1], [Span([0] * (trunk - 1), 0, pages)])
    got = layer.attend(qkv[trunk - 1 :], [Span([0] * (1 + len(parents)), trunk - 1, pages, parents)])
    path = [trunk + node for node in ancestry(parents, 9)]
    assert same_bits(got[[row - trunk + 1 for row in path]], layer.one_by_one(qkv[path], pages, trunk))
    torch.testing.assert_close(got[-1], layer.in_float64(qkv[[*range(trunk), *path]]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [WeightFormat.FLOAT16, WeightFormat.FLOAT32])
def test_a_moved_path_equals_a_fresh_prefill(backend, dtype):
    layer = Layer(backend, dtype=dtype)
    qkv, last = layer.rows(35), layer.rows(1, seed=1)
    layer.attend(qkv, [Span([0] * 35, 0, [5, 3], [-1, -1, 0, 1, 3])])
    layer.store.move([5 * 32 + 31, 3 * 32 + 1, 3 * 32 + 2], [5 * 32 + 30, 5 * 32 + 31, 3 * 32])
    layer.attend(qkv[[*range(30), 31, 33, 34]], [Span([0] * 33, 0, [0, 1])])
    assert same_bits(layer.attend(last, [Span([0], 33, [5, 3])]), layer.attend(last, [Span([0], 33, [0, 1])]))


def test_values_are_rounded_to_the_caches_type_before_their_own_row_reads_them(backend):
    halves = torch.arange(0, 0x7C00, 7).short().view(torch.float16).float()
    ties = (halves + (halves.half().view(torch.int16) + 1).view(torch.float16).float()) / 2
    values = torch.cat([halves, ties, -ties, ties.nextafter(halves), torch.tensor([65519.0, 65520.0, 1e9, 1e-9])])
    values = torch.cat([values, torch.zeros(-len(values) % 128)])
    store = backend.kv_store(KVShape(1, len(values) // 128, 128, WeightFormat.FLOAT16), 1)
    qkv = torch.cat([torch.zeros(2 * len(values)), values])[None]
    got = apply(backend, lambda p, out: p.attention(qkv, store, 0, 1.0, out), len(values), [Span([0], 0, [0])])
    assert torch.equal(got[0], values.half().float())


@pytest.mark.parametrize("window", [0, 9])
def test_a_block_sees_its_later_rows_and_a_context_that_was_only_cached(backend, window):
    layer, block, sequences = Layer(backend), 5, [(70, [7, 2, 9]), (3, [4])]
    texts = [layer.rows(length + block, seed=length) for length, _ in sequences]
    program = backend.program()
    program.cache_kv(torch.cat([text[:-block, layer.width :] for text in texts]), layer.store, 1)
    program.run([Span([0] * length, 0, pages) for length, pages in sequences])

    def record(program, out):
        program.attention(torch.cat([text[-block:] for text in texts]), layer.store, 1, 0.3, out, window, causal=False)

    got = apply(backend, record, layer.width, [Span([0] * block, length, pages) for length, pages in sequences])
    for rows, text in zip(got.split(block), texts, strict=True):
        for at, row in enumerate(rows, len(text) - block):
            seen = [other for other in range(len(text)) if other != at and (not window or at - other < window)]
            torch.testing.assert_close(row, layer.in_float64(text[[*seen, at]]), rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(bool(GPU), reason="there are no Triton kernels for these")
def test_a_later_layer_reads_the_keys_for_the_outputs_alone_and_a_sink_takes_its_share(backend):
    layer, sinks = Layer(backend, kv_heads=1, group=3, window=9), torch.tensor([-math.inf, 0.5, 90.0])
    qkv = layer.rows(47)
    spans = [Span([0] * 40, 0, [3, 1], [-1, -1, 0], outputs=4), Span([0] * 2, 0, [2]), Span([0] * 5, 0, [4], outputs=1)]
    plain, queries, out = layer.attend(qkv, spans), torch.empty(5, layer.width), torch.empty(5, layer.width)
    program = backend.program()
    program.select_outputs(qkv[:, : layer.width], queries)
    program.attention(queries, layer.store, 1, 0.3, out, 9, 0.0, True, sinks)
    program.run(spans)
    torch.testing.assert_close(out[:, :18], plain[[36, 37, 38, 39, 46], :18])
    scores = qkv[42:, layer.width : layer.width + 18].half().float() @ qkv[46, 18:36] * 0.3
    torch.testing.assert_close(out[4, 18:36], plain[46, 18:36] * (scores.logsumexp(0) - 0.5).sigmoid())
    assert out[:, 36:].abs().max() < 1e-30
