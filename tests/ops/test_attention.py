import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.ops import PAGE_SLOTS, KVFormat, KVShape, Span
from forerun.tree import ROOT

from support.devices import GPU, INTERPRETED, few
from support.operators import apply, randn, same_bits

PAGES = 24
SHAPES = few([(1, 1, 2), (2, 3, 18), (3, 1, 64), (1, 17, 80), (1, 2, 576)], (2, 3, 18), (1, 1, 64), (1, 17, 6))
DTYPES = ["auto", "float32", "int8"]
# Against float64. Floats are given the rounding of their cache there, and integers are not.
TOLERANCES = {KVFormat.FLOAT32: 1e-5, KVFormat.FLOAT16: 1e-5, KVFormat.INT16: 2.5e-3, KVFormat.INT8: 0.3}


class Layer:
    def __init__(self, backend, kv_heads=2, group=3, dim=18, dtype="auto", window=0, cap=0.0, pages=PAGES):
        if dtype == "int8" and not backend.name.startswith("cpu"):
            pytest.skip("only the CPU's kernels have it")
        self.window, self.cap, self.scale, dtype = window, cap, min(0.3, 3 / dim**0.5), backend.kv_format(dtype)
        self.backend, self.shape, self.width = backend, KVShape(2, kv_heads, dim, dtype), kv_heads * group * dim
        self.store = backend.kv_store(self.shape, pages)
        # Whatever an earlier sequence left in a page must never be read.
        self.attend(self.rows(1) * math.nan, [Span([0], 0, [0])])
        self.store.move([0] * pages * PAGE_SLOTS, range(pages * PAGE_SLOTS))

    def rows(self, count, seed=0):
        return randn(count, self.width + 2 * self.shape.heads * self.shape.dim, seed=seed)

    def attend(self, qkv, spans):
        def record(program, out):
            program.attention(qkv, self.store, 1, self.scale, out, self.window, self.cap)

        return apply(self.backend, record, self.width, spans)

    def one_by_one(self, qkv, pages, start=0):
        return torch.cat([self.attend(row[None], [Span([0], start + at, pages)]) for at, row in enumerate(qkv)])

    def assert_close(self, got, history):
        # The Triton kernels round queries and weights to the cache's type too.
        is_rounded = self.backend.name.startswith("cuda") and self.shape.dtype == KVFormat.FLOAT16
        tolerance = TOLERANCES[KVFormat.INT16 if is_rounded else self.shape.dtype]
        torch.testing.assert_close(got, self.in_float64(history), rtol=1e-4, atol=tolerance)

    def in_float64(self, history, dtype=None):
        """For the last row."""
        _, heads, dim, stored = self.shape
        dtype = dtype or (stored if stored == KVFormat.FLOAT16 else "float32")
        keys, values = (
            history[-self.window :, self.width :]
            .to(getattr(torch, dtype))
            .double()
            .view(-1, 2, heads, dim)
            .permute(1, 2, 0, 3)
        )
        queries = history[-1, : self.width].double().view(heads, -1, dim)
        scores = queries @ keys.mT * self.scale
        return (((scores / self.cap).tanh() * self.cap if self.cap else scores).softmax(-1) @ values).flatten().float()


def ancestry(parents, node):
    return [] if node == ROOT else [*ancestry(parents, parents[node]), node]


trees = st.integers(0, 40).flatmap(lambda size: st.tuples(*(st.integers(ROOT, node - 1) for node in range(size))))


@pytest.mark.parametrize("dtype", DTYPES)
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
        layer.assert_close(got[row], qkv[list(seen)])


@settings(max_examples=4 if INTERPRETED else 100)
@given(
    parents=trees,
    trunk=st.integers(1, 100) | st.integers(*few((225, 265), 1, 100)),
    group=st.integers(1, 4),
    seed=st.integers(0, 99),
)
def test_a_node_has_the_bits_of_plain_decoding(native, parents, trunk, group, seed):
    chance = random.Random(seed)
    dtype, window = chance.choice(DTYPES[: 2 if GPU else 3]), chance.choice([0, 0, 2, 8, 33])
    layer = Layer(native, group=group, dtype=dtype, window=window, cap=chance.choice([0, 2]))
    pages = chance.sample(range(PAGES), PAGES)
    qkv, neighbour = layer.rows(trunk + len(parents), seed), layer.rows(5, seed + 1)
    # In two passes, cut anywhere, and beside another sequence.
    cut = chance.randint(1, len(qkv))
    got = layer.attend(qkv[:cut], [Span([0] * cut, 0, pages[:11], parents[: max(cut - trunk, 0)])])
    if cut < len(qkv):
        spans = [Span([0] * 5, 0, pages[11:12]), Span([0] * (len(qkv) - cut), cut, pages[:11], parents)]
        got = torch.cat([got, layer.attend(torch.cat([neighbour, qkv[cut:]]), spans)[5:]])

    assert same_bits(got[:trunk], layer.one_by_one(qkv[:trunk], pages[12:]))
    for leaf in set(range(len(parents))) - set(parents):
        path = [trunk + node for node in ancestry(parents, leaf)]
        assert same_bits(got[path], layer.one_by_one(qkv[path], pages[12:], trunk))


@pytest.mark.parametrize("window", [0, 70])
@pytest.mark.parametrize("dtype", few(DTYPES, "auto"))
def test_a_long_trunk_is_shared_by_the_rows_of_a_tree(native, window, dtype):
    layer, parents, trunk = Layer(native, 1, 2, dtype=dtype, window=window), [-1, -1, 1, 0, 2, -1, 4, 4, 7, 8], 253
    qkv, pages = layer.rows(trunk + len(parents)), [11, 3, 5, 0, 8, 2, 9, 7, 1]
    layer.attend(qkv[: trunk - 1], [Span([0] * (trunk - 1), 0, pages)])
    got = layer.attend(qkv[trunk - 1 :], [Span([0] * (1 + len(parents)), trunk - 1, pages, parents)])
    path = [trunk + node for node in ancestry(parents, 9)]
    assert same_bits(got[[row - trunk + 1 for row in path]], layer.one_by_one(qkv[path], pages, trunk))
    layer.assert_close(got[-1], qkv[[*range(trunk), *path]])


@pytest.mark.parametrize("window", [0, 150])
@pytest.mark.parametrize(
    ("kv_heads", "group", "dim"), few([(8, 4, 128), (16, 1, 64), (3, 3, 64), (4, 2, 256)], (1, 2, 64))
)
def test_a_long_prompt_and_a_deep_tree_have_the_bits_of_single_rows(native, kv_heads, group, dim, window):
    """A GPU has other tiles for many rows, and deals out a long text in another way."""
    trunk, depth = (330, 70) if INTERPRETED else (1300, 100)
    layer, pages = Layer(native, kv_heads, group, dim, window=window, pages=50), list(range(50))[::-1]
    parents = [ROOT, ROOT, *range(2 * depth - 2)]  # two chains, whose nodes alternate
    qkv = layer.rows(trunk + len(parents))
    prompt = layer.attend(qkv[:trunk], [Span([0] * trunk, 0, pages)])
    for row, count in ((70, 1), (trunk // 2, 30), (trunk - 1, 1)):
        assert same_bits(prompt[row:][:count], layer.attend(qkv[row:][:count], [Span([0] * count, row, pages)]))
    layer.assert_close(prompt[-1], qkv[:trunk])
    tree = layer.attend(qkv[trunk:], [Span([0] * len(parents), trunk, pages, parents)])
    path = qkv[trunk + 1 :: 2].contiguous()
    assert same_bits(tree[1::2], layer.attend(path, [Span([0] * depth, trunk, pages, range(ROOT, depth - 1))]))
    assert same_bits(tree[-1:], layer.one_by_one(path[-1:], pages, trunk + depth - 1))


@pytest.mark.parametrize(("window", "position"), [(16, 128), (33, 159), (64, 159), (70, 230)])
def test_no_page_before_a_window_is_read(native, window, position):
    layer, pages = Layer(native, 1, 1, window=window), list(range(8))
    qkv, unseen = layer.rows(position + 1), (position + 1 - window) // PAGE_SLOTS
    expected = layer.attend(qkv, [Span([0] * len(qkv), 0, pages)])[-1:]
    assert same_bits(layer.one_by_one(qkv[-1:], [PAGES - 1] * unseen + pages[unseen:], position), expected)


@pytest.mark.parametrize("node", [3, 75])
def test_a_draft_token_that_overflows_spoils_no_row_before_it(native, node):
    layer, trunk, nodes = Layer(native, 1, 1), 20, 140
    qkv, spans = layer.rows(trunk + nodes), [Span([0] * (trunk + nodes), 0, range(5), range(ROOT, nodes - 1))]
    expected = layer.attend(qkv, spans)[: trunk + node]
    qkv[trunk + node] = math.inf
    assert same_bits(layer.attend(qkv, spans)[: trunk + node], expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_moved_path_equals_a_fresh_prefill(backend, dtype):
    layer = Layer(backend, dtype=dtype)
    qkv, last = layer.rows(35), layer.rows(1, seed=1)
    layer.attend(qkv, [Span([0] * 35, 0, [5, 3], [-1, -1, 0, 1, 3])])
    layer.store.move([5 * 32 + 31, 3 * 32 + 1, 3 * 32 + 2], [5 * 32 + 30, 5 * 32 + 31, 3 * 32])
    layer.attend(qkv[[*range(30), 31, 33, 34]], [Span([0] * 33, 0, [0, 1])])
    assert same_bits(layer.attend(last, [Span([0], 33, [5, 3])]), layer.attend(last, [Span([0], 33, [0, 1])]))


def test_values_are_rounded_to_the_caches_type_before_their_own_row_reads_them(backend):
    if backend.kv_format("auto") != KVFormat.FLOAT16:
        pytest.skip("its cache holds integers")
    halves = torch.arange(0, 0x7C00, 7).short().view(torch.float16).float()
    ties = (halves + (halves.half().view(torch.int16) + 1).view(torch.float16).float()) / 2
    values = torch.cat([halves, ties, -ties, ties.nextafter(halves), torch.tensor([65519.0, 65520.0, 1e9, 1e-9])])
    values = torch.cat([values, torch.zeros(-len(values) % 128)])
    store = backend.kv_store(KVShape(1, len(values) // 128, 128, KVFormat.FLOAT16), 1)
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
            layer.assert_close(row, text[[*seen, at]])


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
    scores = qkv[42:, layer.width : layer.width + 18] @ qkv[46, 18:36] * 0.3
    share = (scores.logsumexp(0) - 0.5).sigmoid()
    torch.testing.assert_close(out[4, 18:36], plain[46, 18:36] * share, rtol=1e-3, atol=1e-5)
    assert out[:, 36:].abs().max() < 1e-15


cpu_only = pytest.mark.skipif(bool(GPU), reason="only the CPU's kernels have integers")


def last_row(layer, qkv):
    return layer.attend(qkv, [Span([0] * len(qkv), 0, range(PAGES))])[-1]


@cpu_only
@pytest.mark.parametrize("dtype", ["int16", "int8"])
@pytest.mark.parametrize("dim", [64, 128, 576])
@pytest.mark.parametrize("shape", ["constant", "one channel", "two channels"])
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e6])
def test_no_sum_overflows_where_all_vectors_are_parallel_and_weigh_alike(native, dtype, dim, shape, size):
    layer, vector = Layer(native, 1, 1, dim, dtype), torch.full([dim], size)
    vector[{"constant": dim, "one channel": 1, "two channels": 2}[shape] :] = 0
    qkv = vector.repeat(600, 3)
    qkv[::3, dim:] *= -1  # so that a score of the wrong sign would show
    expected = layer.in_float64(qkv)
    torch.testing.assert_close(last_row(layer, qkv), expected, rtol=0, atol=size * TOLERANCES[layer.shape.dtype] / 5)


@cpu_only
@pytest.mark.parametrize("trunk", [1, 257])
def test_nor_where_a_paths_slots_bring_its_weights_into_one_sum(native, trunk):
    """Without VNNI, the first two of every four slots share 16 bits."""
    layer, parents = Layer(native, 1, 1, 64, "int8"), [ROOT, ROOT, ROOT, 0, 3, ROOT, ROOT, 4, 7, ROOT, ROOT, 8, 11]
    qkv, pages = torch.ones(trunk + len(parents), 3 * 64), list(range(PAGES))
    got = layer.attend(qkv, [Span([0] * len(qkv), 0, pages, parents)])[-1]
    assert same_bits(got, last_row(layer, qkv[: trunk + len(ancestry(parents, 12))]))


@cpu_only
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fault", [math.nan, math.inf])
@pytest.mark.parametrize("column", [0, 18, 36], ids=["query", "key", "value"])
def test_a_number_that_is_not_finite_shows_in_the_rows_that_read_it(native, dtype, fault, column):
    layer = Layer(native, 1, 1, dtype=dtype)
    qkv = layer.rows(300).abs()
    qkv[270, column] = fault
    is_finite = layer.attend(qkv, [Span([0] * 300, 0, range(PAGES))]).isfinite().all(1)
    assert is_finite.tolist() == [True] * 270 + [False] + [column == 0] * 29


@cpu_only
@pytest.mark.parametrize("dtype", DTYPES)
def test_vectors_of_zeros_and_scales_of_channels_change_nothing_but_rounding(native, dtype):
    layer = Layer(native, dtype=dtype)
    scales = 2.0 ** torch.randint(-9, 9, (2, 2, 18), generator=torch.Generator().manual_seed(0))
    qkv = layer.rows(70)
    qkv[:9], qkv[-1, :18] = 0, 0
    layer.assert_close(expected := last_row(layer, qkv), qkv)
    layer.store.scale_channels(1, scales.numpy())
    of_keys, of_values = (part.repeat_interleave(3, 0).flatten() for part in scales)
    assert same_bits(last_row(layer, qkv * torch.cat([1 / of_keys, scales.flatten()])), expected * of_values)


@cpu_only
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("size", [1, 100, 1000])
@pytest.mark.parametrize("where", ["keys", "queries", "both"])
def test_outliers_cost_sixteen_bits_about_what_they_cost_float16_even_with_no_scales(native, dim, size, where):
    """Outliers in different channels of keys and of queries do need the scales, so they are tested on a model."""
    layer = Layer(native, 1, 8, dim)
    qkv, layer.scale = layer.rows(700), dim**-0.5 / (size if where == "both" else 1) / size**0.5
    qkv[:, 5 : 8 * dim : dim] *= 1 if where == "keys" else size
    qkv[:, 8 * dim + 5] *= 1 if where == "queries" else size
    ours, halves = last_row(layer, qkv), layer.in_float64(qkv, "float16")
    assert (ours - layer.in_float64(qkv)).norm() < 1.5 * (halves - layer.in_float64(qkv)).norm()
