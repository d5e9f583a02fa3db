"""Tries a backend's kernels on this machine: before `auto` trusts a GPU with a model, and for `forerun doctor`.

One small layer runs a prompt and a tree. Its logits must be near the host's, and have the same bits in one pass as they
have one row at a time. On a CPU, so must a product in each format of weights, against NumPy's.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from importlib.metadata import version

import numpy as np

from forerun.ops.arrays import BFLOAT16, HostArray, round_to, to_float32, to_host
from forerun.ops.base import PAGE_SLOTS, Backend, Experts, KVShape, Matrix, Routing, Span, Walk
from forerun.ops.formats import GROUP, BlockTensor, QuantizedTensor, Weight, WeightFormat, as_floats
from forerun.sampling import SamplingRule
from forerun.utils.build import build_digest
from forerun.utils.files import cache_folder, write_atomically
from forerun.utils.progress import doing

_VERSION = 2
_WIDTH, _HEADS, _KV_HEADS, _DIM, _VOCABULARY, _EXPERTS = 128, 2, 1, 64, 200, 2
_TRUNK = 2 * PAGE_SLOTS + 2  # tokens. The two on its last page are also run alone
_PARENTS, _BRANCH = [-1, -1, 1], [1, 2]  # a tree, and the nodes that lead to its last
_PAGES, _OTHER_PAGES = [2, 0, 1], [2, 0, 3]
_ROWS, _INPUTS = 20, 512  # of a product: more rows than any tile has
_MOST_ERROR = 0.05  # of the logits' norm. Rounding activations to bfloat16 gives about 0.01


def verdict(backend: Backend, host: Backend) -> str | None:
    """What is wrong with the kernels, if anything. An exception is not remembered, since its cause may be mended."""
    assert backend.gpu
    key = repr((_VERSION, build_digest(), backend.gpu.name, version("torch"), version("triton")))
    path = cache_folder() / f"self-test-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if isinstance(fault := json.loads(path.read_bytes())["fault"], str | None):
            return fault
    with doing(f"testing the kernels on the {backend.gpu.name}"):
        fault = find_fault(backend, host)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps({"version": _VERSION, "fault": fault}).encode())
    return fault


def find_fault(backend: Backend, host: Backend) -> str | None:
    tokens = np.random.default_rng(0).integers(_VOCABULARY, size=_TRUNK + len(_PARENTS)).tolist()
    whole = Span(tokens, 0, _PAGES, _PARENTS, 2 + len(_PARENTS))
    layer, expected = _Layer(backend), _Layer(host).logits(whole)
    together = layer.logits(whole)
    if not np.linalg.norm(together - expected) < _MOST_ERROR * np.linalg.norm(expected):
        return "their logits are far from the reference"
    for slot, node in enumerate([-2, -1, *_BRANCH], _TRUNK - 2):
        alone = layer.logits(Span([tokens[_TRUNK + node]], slot, _OTHER_PAGES, outputs=1))
        if alone.tobytes() != together[2 + node].tobytes():
            return "a row's bits depend on the other rows of its pass"
    for rule in (SamplingRule(), SamplingRule(0.8, top_k=20, top_p=0.9, key=1, position=3)):
        [pick] = host.rank(expected[0], rule, 1).tokens
        if backend.gpu:
            walk = Walk(0, [pick], [-1], [rule, SamplingRule()], None)
            picked = [one.token for one in backend.walk(backend.asarray(expected), [walk])[0]]
        else:
            picked = [*backend.rank(expected[0], rule, 1).tokens, *backend.rank(expected[1], SamplingRule(), 1).tokens]
        if picked != [pick, expected[1].argmax()]:
            return "they pick other tokens than the reference does from the same logits"
    return next(filter(None, (_product_fault(backend, *case) for case in _matrices(backend))), None)


def _matrices(backend: Backend) -> Iterator[tuple[str, Weight, Matrix]]:
    random = np.random.default_rng(2)
    for kind in () if backend.gpu else WeightFormat:
        weights = _random_weights(kind, random)
        yield kind, weights, backend.matrix([weights])
    if backend.has_int16:
        halves = round_to(random.standard_normal((_VOCABULARY, _INPUTS), np.float32), BFLOAT16)
        yield "int16", halves, backend.int16_matrix([halves], compress=False)
        yield "compressed", halves, backend.int16_matrix([halves], compress=True)


def _product_fault(backend: Backend, kind: str, weights: Weight, matrix: Matrix) -> str | None:
    x = np.random.default_rng(3).standard_normal((_ROWS, _INPUTS), np.float32)
    out, program = np.empty((_ROWS, _VOCABULARY), np.float32), backend.program()
    program.linear(x, matrix, out)
    expected = x @ to_float32(as_floats(weights)).T
    program.run([Span([0] * _ROWS, 0, [0])])
    if not np.linalg.norm((together := out.copy()) - expected) < _MOST_ERROR * np.linalg.norm(expected):
        return f"a product with {kind} weights is far from NumPy's"
    for rows in range(1, _ROWS):
        out[:] = 0
        program.run([Span([0] * rows, 0, [0])])
        if out[:rows].tobytes() != together[:rows].tobytes():
            return f"with {kind} weights, a row's bits depend on the other rows of its pass"
    return None


def _random_weights(kind: WeightFormat, random: np.random.Generator) -> Weight:
    if not kind.is_gguf:
        floats = random.standard_normal((_VOCABULARY, _INPUTS), np.float32)
        if kind.is_quantized:
            codes = random.integers(0, 256 if kind == WeightFormat.INT8 else 16, floats.shape, np.uint8)
            scales = 2 ** random.integers(-4, 0, (_VOCABULARY, _INPUTS // GROUP)).astype(np.float32)
            zeros = np.full(scales.shape, 128 if kind == WeightFormat.INT8 else 7, np.uint8)
            return QuantizedTensor(kind, _INPUTS, np.maximum(codes, 1), scales, zeros)
        return round_to(floats, BFLOAT16 if kind == WeightFormat.BFLOAT16 else np.dtype(kind.value))
    blocks = random.integers(0, 256, (2000, kind.block.file_bytes), np.uint8)
    sizes = np.abs(BlockTensor(kind, blocks)[:]).max(1)
    moderate = blocks[(sizes > 0.01) & (sizes < 100)]  # random bytes make scales of any size
    return BlockTensor(
        kind, random.choice(moderate, (_VOCABULARY, _INPUTS // kind.block.weights)).reshape(_VOCABULARY, -1)
    )


class _Layer:
    """Attention and a mixture of experts, with the same random weights on any backend, in every format."""

    def __init__(self, backend: Backend) -> None:
        random, self._program = np.random.default_rng(1), backend.program()

        def matrix(outputs: int, inputs: int, kind: WeightFormat | None = None) -> Matrix:
            weights = random.standard_normal((outputs, inputs), np.float32) / np.float32(inputs**0.5)
            return backend.matrix([round_to(weights, BFLOAT16)], kind)

        program, ones, rows = self._program, np.ones(_WIDTH, np.float32), 2 * _TRUNK
        projected = (_HEADS + 2 * _KV_HEADS) * _DIM
        widths = _WIDTH, _WIDTH, _HEADS * _DIM, projected, _DIM, _EXPERTS, _VOCABULARY
        x, normed, attended, qkv, rotations, scores, self._logits = (program.buffer(rows, one) for one in widths)
        store = backend.kv_store(KVShape(1, _KV_HEADS, _DIM, backend.kv_format("auto")), 4)
        gates = [matrix(2 * _WIDTH, _WIDTH) for _ in range(_EXPERTS)]
        downs = [matrix(_WIDTH, _WIDTH) for _ in range(_EXPERTS)]

        program.embed(matrix(_VOCABULARY, _WIDTH), x, _WIDTH**0.5)
        program.rms_norm(x, ones, 1e-6, normed)
        program.linear(normed, matrix(projected, _WIDTH, WeightFormat.INT8), qkv)
        program.rotations(np.logspace(0, -4, _DIM // 2, dtype=np.float32), 1.0, rotations)
        program.rope(qkv, rotations, _HEADS + _KV_HEADS, _DIM)
        program.attention(qkv, store, 0, 2 * _DIM**-0.5, attended)
        program.linear(attended, matrix(_WIDTH, _HEADS * _DIM, WeightFormat.INT4), x, accumulate=True)
        program.select_outputs(x, x)
        program.rms_norm(x, ones, 1e-6, normed)
        program.linear(normed, matrix(_EXPERTS, _WIDTH), scores)
        # Every expert is chosen, so that rounding cannot change the choice.
        program.mix_experts(normed, scores, Experts(gates, downs, Routing(_EXPERTS, _EXPERTS, True), "silu"), x)
        program.linear(x, matrix(_VOCABULARY, _WIDTH), self._logits)

    def logits(self, span: Span) -> HostArray:
        self._program.run([span])
        return to_host(self._logits[: span.outputs]).copy()
