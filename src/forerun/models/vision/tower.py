"""Turns a tile into embeddings for the text model, in pieces that are short enough to fit between other passes."""

from collections.abc import Generator, Iterator
from typing import NamedTuple

from forerun.cache import pages_for
from forerun.loader.checkpoint import check_memory
from forerun.loader.vision.spec import VisionCheckpoint
from forerun.models.vision.embedding import PatchEmbedding, Patches
from forerun.models.vision.layer import EncoderLayer
from forerun.models.vision.modules import Loader, Workspace
from forerun.models.vision.projectors import PROJECTORS, Merger, Projector
from forerun.models.weight_plan import WeightPlan
from forerun.ops import KVFormat, KVShape
from forerun.ops.arrays import HostArray, aligned_empty
from forerun.vision.processors import Tile

_ROWS = 256  # in one piece


class _Weights(NamedTuple):
    embedding: PatchEmbedding
    layers: list[EncoderLayer]
    projector: Projector
    deepstack: dict[int, Projector]


class VisionTower:
    """Its weights are loaded for the first picture. Its kernels are row-invariant, so the pieces change no bit."""

    def __init__(self, files: VisionCheckpoint, plan: WeightPlan) -> None:
        self.files, self._plan = files, plan.with_8_bits
        self._weights: _Weights | None = None

    def encode(self, tile: Tile, kv_dtype: str) -> Generator[None, None, HostArray]:
        """Yields after each piece. Returns [tokens, parts * outputs]: the embedding, and then any of deepstack."""
        self._weights = weights = self._weights or (yield from self._load())
        spec, backend = self.files.spec, self._plan.backend
        patches, each = Patches(tile, spec), spec.merge**2
        count, step = len(patches), max(_ROWS // each, 1) * each
        pieces = [slice(first, min(first + step, count)) for first in range(0, count, step)]
        work, states = Workspace(backend, step, spec.norm_eps), aligned_empty(count, spec.hidden)
        out = aligned_empty(count // each, (1 + len(spec.deepstack)) * spec.outputs)

        def project(projector: Projector, part: int) -> Iterator[None]:
            columns = out[:, part * spec.outputs : (part + 1) * spec.outputs]
            for rows in pieces:
                projector.run(work, states[rows], columns[rows.start // each : rows.stop // each])
                yield

        for rows in pieces:
            weights.embedding.run(work, patches, rows, states[rows])
            yield
        if weights.layers:
            # Its keys last only for a layer, so 8 bits would save nothing.
            kind = backend.kv_format(kv_dtype if kv_dtype == KVFormat.FLOAT32 else "auto")
            store = backend.kv_store(KVShape(1, spec.kv_heads, spec.head_dim, kind), pages_for(count))
            rotations = patches.rotations(spec) if spec.rope_theta else None
        for number, layer in enumerate(weights.layers):
            for record, end in ((layer.record_keys, None), (layer.record_rest, count)):
                for rows in pieces:
                    with work.running(rows.stop - rows.start, end or rows.stop):
                        record(work, states[rows], None if rotations is None else rotations[rows], store)
                    yield
            if number in weights.deepstack:
                yield from project(weights.deepstack[number], 1 + spec.deepstack.index(number))
        yield from project(weights.projector, 0)
        return out

    def _load(self) -> Generator[None, None, _Weights]:
        files, spec, loader = self.files, self.files.spec, Loader(self.files, self._plan)
        check_memory(f"the vision tower of {files.name}", spec.parameters, 2, may_quantize=False)
        layers = []
        for number in range(spec.layers):
            layers.append(EncoderLayer(loader, number))
            yield
        deepstack: dict[int, Projector] = {layer: Merger(loader, layer) for layer in spec.deepstack}
        weights = _Weights(PatchEmbedding(loader), layers, PROJECTORS[spec.projector](loader), deepstack)
        files.check_read()
        return weights
