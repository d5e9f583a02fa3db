"""Checks that a model's weights have room, and decides which layers are offloaded."""

from typing import NamedTuple

from forerun.errors import ModelError, OptionError, UnfitForGpuError, check_flag, check_number
from forerun.loader.checkpoint import Checkpoint, check_memory
from forerun.loader.spec import DecoderSpec
from forerun.ops import Backend
from forerun.ops.base import STAGING_BUFFERS
from forerun.ops.formats import WeightFormat

# Shares of a GPU's free memory. The rest is for the caches, the buffers and a draft model.
_MOST_SHARE = 0.9
_COMFORTABLE_SHARE = 0.75
_OFFLOADED_SHARE = 0.5


class Offload(NamedTuple):
    gpu_bytes: float | None  # the most that the target's weights may take there

    @staticmethod
    def checked(offload: object, gpu_weights_gb: object, backend: Backend) -> "Offload | None":
        if not check_flag("offload", offload):
            if gpu_weights_gb is not None:
                raise OptionError("gpu_weights_gb is for offloading; set offload=True too")
            return None
        if not backend.gpu:
            raise OptionError(f"offload streams layers to a GPU, and the device is {backend.name}")
        if gpu_weights_gb is None:
            return Offload(None)
        return Offload(1e9 * check_number("gpu_weights_gb", gpu_weights_gb, 0, 10_000, above=True))


def resident_layers(
    checkpoint: Checkpoint,
    spec: DecoderSpec,
    backend: Backend,
    kind: WeightFormat,
    offload: Offload | None,
) -> int:
    """How many layers, from the first on, stay in the backend's memory."""
    in_tables = spec.vocabulary * spec.hidden * (1 if spec.tied_embeddings else 2)
    tables = in_tables * kind.for_embeddings.bytes_per_weight
    name, each = checkpoint.name, kind.bytes_per_weight
    saved = spec.expert_parameters() * max(each - (checkpoint.expert_format or kind).bytes_per_weight, 0)
    layer = ((spec.parameters - in_tables) * each - saved) / spec.layers
    whole, free = tables + spec.layers * layer, backend.free_memory()
    if not backend.gpu:
        check_memory(name, int(whole / each), each, not kind.is_gguf)
        return spec.layers
    if offload is None:
        if whole > _MOST_SHARE * free:
            raise UnfitForGpuError(
                f"{name} needs {whole / 1e9:.1f} GB, and the GPU has {free / 1e9:.1f} GB free; "
                "quantize shrinks a model, and offload streams a target's layers in"
            )
        return spec.layers
    room = offload.gpu_bytes or free * (_COMFORTABLE_SHARE if whole <= _COMFORTABLE_SHARE * free else _OFFLOADED_SHARE)
    if room > free:
        raise OptionError(f"gpu_weights_gb is {room / 1e9:.3g}, and the GPU has {free / 1e9:.3g} GB free")
    if whole <= room:
        return spec.layers
    resident = int((room - tables) // layer) - STAGING_BUFFERS
    if resident < 0:
        least = tables + STAGING_BUFFERS * layer
        raise ModelError(
            f"{name} needs {least / 1e9:.3g} GB on the GPU even with every layer offloaded, and may "
            f"take {room / 1e9:.3g} GB; raise gpu_weights_gb, or set quantize"
        )
    check_memory(f"the offloaded part of {name}", int((spec.layers - resident) * layer / each), each)
    return resident
