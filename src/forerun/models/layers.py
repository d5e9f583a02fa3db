"""A decoder layer, for the one decoder and for the heads that draft for it."""

from forerun.cache import CacheLayout, KVLayer
from forerun.cache.sliding_window import WINDOWS
from forerun.loader.spec import DecoderSpec
from forerun.models.feed_forward import load_feed_forward
from forerun.models.mixers import MIXERS, Attention
from forerun.models.per_layer_embeddings import PerLayerInput
from forerun.models.recorder import Recorder
from forerun.models.weight_loader import Norm, WeightLoader
from forerun.ops import Matrix
from forerun.ops.arrays import Array, HostArray


class Layer:
    def __init__(self, loader: WeightLoader, number: int = 0, has_norm: bool = True, inputs: int | None = None) -> None:
        """`number` is its place in the spec and the cache. A head's mixer may lack its norm, or have other `inputs`."""
        spec, names, layer = loader.spec.of_layer(number), loader.spec.names, loader.spec.each_layer[number]
        loader, self._number = loader._replace(spec=spec), number

        def norm(module: str) -> Norm | None:
            return loader.norm(module, spec.hidden) if module else None

        self._before_mixer = norm(names.attention_norm) if has_norm else None
        self._after_mixer = norm(names.after_attention_norm)
        self.mixer = MIXERS[layer.mixer](loader, layer, inputs or spec.hidden)
        self._before_mlp, self._after_mlp = norm(names.mlp_norm), norm(names.after_mlp_norm)
        self.mlp = load_feed_forward(loader, layer)
        self._per_layer_input = PerLayerInput(loader) if spec.per_layer_width else None
        self._scalar = float(loader.vector(names.layer_scalar, 1)[0]) if names.layer_scalar else 1.0

    @property
    def matrices(self) -> list[Matrix]:
        last = self._per_layer_input.matrices if self._per_layer_input else []
        return [*self.mixer.matrices, self.mixer.out.matrix, *self.mlp.matrices, *last]

    def channel_scales(self, loader: WeightLoader) -> HostArray | None:
        """For its part of the KV cache, if that needs any."""
        if not isinstance(self.mixer, Attention):
            return None
        own = loader._replace(spec=loader.spec.of_layer(self._number))
        return self.mixer.channel_scales(own, loader.spec.each_layer[self._number], self._before_mixer)

    def record_mixer(self, recorder: Recorder, x: Array | None = None) -> None:
        """It reads `x`, or else the states after the layer's norm."""
        mixed = self.mixer.record(recorder, self._number, recorder.enter(self._before_mixer) if x is None else x)
        recorder.residual(mixed, self.mixer.out, self._after_mixer)

    def record_mlp(self, recorder: Recorder) -> None:
        self.mlp.record(recorder, recorder.enter(self._before_mlp), self._after_mlp)
        if self._per_layer_input:
            self._per_layer_input.record(recorder, self._number)
        if self._scalar != 1:
            recorder.program.scale(recorder.states, self._scalar)


def cache_layout(spec: DecoderSpec) -> CacheLayout:
    def of_layer(number: int) -> KVLayer | None:
        layer, sizes = spec.each_layer[number], spec.of_layer(number)
        if layer.is_recurrent or layer.kv_source is not None:
            return None
        return KVLayer(sizes.kv_heads, sizes.head_dim, layer.window * (WINDOWS * layer.window < spec.max_positions))

    return CacheLayout([of_layer(number) for number in range(len(spec.each_layer))], spec.state)
