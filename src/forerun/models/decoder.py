"""The one decoder. Its forward pass is recorded once as a program of operators, and then replayed."""

import functools
import itertools
from collections.abc import Iterable, Sequence

from forerun.cache import KVBudget, KVCache, Role
from forerun.errors import DrafterError
from forerun.loader.checkpoint import Checkpoint
from forerun.loader.spec import DecoderSpec
from forerun.models.base import OUTPUT_STATES, Embeddings, Speculation, Tap, check_taps
from forerun.models.layers import cache_layout
from forerun.models.placement import Offload
from forerun.models.recorder import Recorder
from forerun.models.vision import VisionTower
from forerun.models.weight_plan import WeightPlan
from forerun.models.weights import load_weights
from forerun.ops import Span
from forerun.ops.arrays import Array


class Decoder:
    speculation: Speculation = "trees"

    def __init__(
        self, checkpoint: Checkpoint, spec: DecoderSpec, plan: WeightPlan, offload: Offload | None = None
    ) -> None:
        self.checkpoint, self.spec, self.plan, self.backend = checkpoint, spec, plan, plan.backend
        self.weights = load_weights(checkpoint, spec, plan, offload)
        self.weight_format, self.offloaded_layers = self.weights.format, len(self.weights.streamer or ())
        self.exact, self.heads = plan.backend.exact, spec.heads
        self.tower = VisionTower(checkpoint.vision, plan) if checkpoint.vision and plan.backend.reads_images else None

    @property
    def decoder(self) -> "Decoder":
        return self

    def embeddings(self) -> Embeddings:
        spec = self.spec
        tables = {
            name: self.checkpoint.table(name, spec.vocabulary, spec.hidden) for name in set(self.weights.embeddings)
        }
        embedding, head = (tables[name] for name in self.weights.embeddings)
        return Embeddings(embedding, head, spec.embedding_scale, spec.logit_scale, spec.logit_cap)

    def new_cache(self, budget: KVBudget, role: Role = "target") -> KVCache:
        cache = KVCache(self.backend, cache_layout(self.spec), budget, role)
        for number, scales in enumerate(self.weights.channel_scales):
            if scales is not None:
                cache.stores.scale_channels(number, scales)
        return cache

    def bind(
        self, cache: KVCache, max_rows: int, taps: Iterable[Tap] = (), layers: range | None = None
    ) -> "DecoderPass":
        """With `layers`, only that range runs.

        A range that stops early still ends in the final norm and the head, and one that starts late is given
        the states that enter it.
        """
        layers = range(self.spec.layers) if layers is None else layers
        if not (0 <= layers.start <= layers.stop <= self.spec.layers and layers.step == 1):
            raise DrafterError(f"{layers} is not a run of the model's {self.spec.layers} layers")
        if self.spec.state and len(layers) < self.spec.layers:
            raise DrafterError("a model with recurrent layers runs all of its layers in every pass")
        return DecoderPass(self, cache, max_rows, taps, layers)


class DecoderPass:
    def __init__(self, decoder: Decoder, cache: KVCache, max_rows: int, taps: Iterable[Tap], layers: range) -> None:
        spec, weights = decoder.spec, decoder.weights
        self._backend, self._checkpoint = decoder.backend, decoder.checkpoint
        self._per_layer = weights.per_layer_embeddings
        self._program = program = decoder.backend.program()
        recorder = Recorder(spec, program, cache, max_rows)
        self.taps = {tap: program.buffer(max_rows, spec.hidden) for tap in taps}
        check_taps(self.taps, layers)
        self._needs_states = layers.start > 0
        self._states = x = recorder.states
        self._normed = normed = recorder.normed
        self._logits = recorder.buffer("logits", spec.vocabulary)

        def record_taps(number: int) -> None:
            if Tap(number) in self.taps:
                program.copy(x, self.taps[Tap(number)])
            if Tap(number, normed=True) in self.taps:
                recorder.norm(x, weights.final_norm, self.taps[Tap(number, normed=True)])

        def embed(out: Array) -> None:
            program.embed(weights.embedding, out, spec.embedding_scale)
            if decoder.tower:
                program.embed_images(out)

        if not self._needs_states:
            embed(x)
            if weights.positions is not None:
                program.embed_positions(weights.positions, normed)
                program.add(normed, x)
        if self._per_layer:
            if self._needs_states:
                embed(normed)
            self._per_layer_rows = self._per_layer.record(recorder, normed if self._needs_states else x)
        # A row that wants no logits stops at the last mixer that adds to the cache, unless more is tapped.
        writers = (number for number in layers if spec.each_layer[number].kv_source is None)
        last = max([layers.start, *writers, *(tap.layer for tap in self.taps)])
        if decoder.backend.gathers_repeatedly:
            recorder.final_layers = range(last, layers.stop)
        for number in layers:
            if weights.streamer and (streamed := number - spec.layers + len(weights.streamer)) >= 0:
                program.call(functools.partial(weights.streamer.enter, streamed))
            record_taps(number)
            weights.layers[number].record_mixer(recorder)
            if number == last and not recorder.has_selected:
                recorder.select_outputs(range(number + 1, layers.stop))
            weights.layers[number].record_mlp(recorder)
            if decoder.tower:
                program.embed_images(x, part=number + 1)  # Qwen3-VL's deepstack
        record_taps(layers.stop)
        if last == layers.stop:
            recorder.select_outputs()
        program.linear(recorder.norm(x, weights.final_norm, normed), weights.head, self._logits)
        if spec.logit_scale != 1:
            program.scale(self._logits, spec.logit_scale)
        if spec.logit_cap:
            program.soft_cap(self._logits, spec.logit_cap)

    @property
    def experts_read(self) -> int | None:
        return self._program.experts_read

    def run(self, spans: Sequence[Span], states: Array | None = None) -> Array:
        if self._needs_states != (states is not None):
            raise DrafterError("a pass takes states if, and only if, it starts after the first layer")
        if states is not None:
            self._states[: sum(len(span.tokens) for span in spans)] = states
        if self._per_layer:
            rows = self._per_layer.rows([token for span in spans for token in self._padded(span)])
            self._checkpoint.check_unwritten()
            self._per_layer_rows[: len(rows)] = self._backend.asarray(rows)
        self._program.run(spans)
        if OUTPUT_STATES in self.taps:
            ends = zip(spans, itertools.accumulate(len(span.tokens) for span in spans), strict=True)
            outputs = [row for span, end in ends for row in range(end - span.outputs, end)]
            self.taps[OUTPUT_STATES][outputs] = self._normed[: len(outputs)]
        return self._logits[: sum(span.outputs for span in spans)]

    def _padded(self, span: Span) -> Sequence[int]:
        """Its tokens, with the pad token in a picture's rows."""
        if not (span.images and (vision := self._checkpoint.vision)):
            return span.tokens
        tokens = list(span.tokens)
        for start, embeddings, _ in span.images:
            tokens[start - span.start : start - span.start + len(embeddings)] = [vision.spec.pad_token] * len(
                embeddings
            )
        return tokens
