"""Loads a checkpoint's tensors into a backend, one at a time, so that the weights are in memory once."""

from typing import NamedTuple, cast

import numpy as np

from forerun.loader.checkpoint import Checkpoint
from forerun.loader.spec import DecoderSpec
from forerun.loader.tensors.weight_cache import WeightCache, is_enabled
from forerun.models.layers import Layer
from forerun.models.per_layer_embeddings import PerLayerEmbeddings
from forerun.models.placement import Offload, place_layers, where
from forerun.models.weight_loader import Norm, WeightLoader
from forerun.models.weight_plan import WeightPlan
from forerun.ops import Matrix
from forerun.ops.arrays import HostArray, to_float32
from forerun.ops.cpu import CpuBackend, is_compressed
from forerun.ops.formats import BlockTensor, WeightFormat
from forerun.ops.offload import open_streamer
from forerun.ops.offload.streamer import LayerStreamer
from forerun.utils.log import notice
from forerun.utils.progress import doing


class Weights(NamedTuple):
    embedding: Matrix
    positions: Matrix | None
    per_layer_embeddings: PerLayerEmbeddings | None
    layers: list[Layer]
    channel_scales: list[HostArray | None]  # of each layer
    final_norm: Norm
    head: Matrix
    format: WeightFormat
    embeddings: tuple[str, str]  # the names of the embedding and the LM head in the checkpoint
    streamer: LayerStreamer | None  # of the last layers, if they are offloaded

    @property
    def is_compressed(self) -> bool:
        return any(map(is_compressed, self.layers[0].matrices))


def tensor_root(checkpoint: Checkpoint, spec: DecoderSpec) -> str:
    """The prefix that this checkpoint gives the decoder's tensors."""
    names = spec.names
    return next((root for root in names.roots if checkpoint.has(f"{root}{names.final_norm}.weight")), names.roots[0])


def load_weights(checkpoint: Checkpoint, spec: DecoderSpec, plan: WeightPlan, offload: Offload | None) -> Weights:
    names, backend, stored = spec.names, plan.backend, checkpoint.quantization
    place_layers(checkpoint, spec, plan, stored or WeightFormat.FLOAT16, offload)  # known before any download
    checkpoint.check_tensors()
    root = tensor_root(checkpoint, spec)
    head = next((head for head in names.heads if checkpoint.has(f"{head}.weight")), names.heads[0])

    def table(module: str) -> HostArray | BlockTensor:
        return checkpoint.table(module, spec.vocabulary, spec.hidden)

    embeddings = [root + names.embedding, head]
    if spec.tied_embeddings:
        # Either name may hold the shared table. Two that differ are both kept, as transformers does.
        embeddings = [module for module in embeddings if checkpoint.has(f"{module}.weight")] or embeddings
        if len(embeddings) == 2 and _are_equal(*map(table, embeddings)):
            del embeddings[1]
    stored = stored or checkpoint.stored_format or WeightFormat.of(table(embeddings[0]))
    kind, (resident, offloaded) = plan.format_in_memory(stored), place_layers(checkpoint, spec, plan, stored, offload)
    streamer = open_streamer(backend, offloaded) if offloaded else None
    step = f"loading {checkpoint.name} in {kind}"
    if stored.is_gguf and not backend.multiplies_gguf and not plan.convert_to:
        notice(f"only the CPU's kernels multiply {stored}, so on {backend.name} {checkpoint.name} is in {kind}")
    cache = _open_cache(checkpoint, plan) if streamer is None else None  # it needs all in memory
    top = WeightLoader(checkpoint, spec, plan, cache=cache)
    # The largest tensors go first, while there is most room to map them.
    with doing(f"{step}: its embeddings"):
        matrices = [top.table(module) for module in embeddings]
    positions = None
    if names.positions:
        positions = plan.as_stored.matrix([checkpoint.table(root + names.positions, spec.max_positions, spec.hidden)])
    per_layer = PerLayerEmbeddings(top.under(root)) if spec.per_layer_width else None
    layers, channel_scales = [], []
    for number in range(spec.layers):
        with doing(f"{step}: layer {number + 1} of {spec.layers}"):
            layers.append(Layer(top.under(root + names.layer.format(number)), number))
            channel_scales.append(layers[-1].channel_scales(top))
        if streamer is not None and number >= resident:
            streamer.take(layers[-1].matrices)
    final_norm = top.under(root).norm(names.final_norm, spec.hidden)
    checkpoint.check_unwritten()
    if cache:
        with doing(f"{step}: keeping its weights for the next start"):
            cache.save()
    if streamer:
        streamer.open_buffers()
    if offload:
        notice(
            f"{resident} of the {spec.layers} layers stay {where(backend)}"
            + (", and the others stream in" if streamer else "")
        )
    return Weights(
        matrices[0],
        positions,
        per_layer,
        layers,
        channel_scales,
        final_norm,
        matrices[-1],
        kind,
        (embeddings[0], embeddings[-1]),
        streamer,
    )


def _are_equal(a: HostArray | BlockTensor, b: HostArray | BlockTensor) -> bool:
    """A strip at a time, since a table may take gigabytes."""
    strips = (slice(row, row + 4096) for row in range(0, len(a), 4096))
    return all(np.array_equal(to_float32(a[strip]), to_float32(b[strip])) for strip in strips)


def _open_cache(checkpoint: Checkpoint, plan: WeightPlan) -> WeightCache | None:
    if not (plan.convert_to and plan.backend.exposes_bytes and is_enabled() and (stamps := checkpoint.stamp())):
        return None
    place, stamp = stamps
    return WeightCache(cast(CpuBackend, plan.backend), f"{place} {plan.convert_to}", stamp)
