"""Checks that a model's weights have room, and decides which layers are offloaded."""

from typing import NamedTuple

from forerun.errors import ModelError, OptionError, UnfitForGpuError
from forerun.loader.checkpoint import Checkpoint, check_memory
from forerun.loader.spec import DecoderSpec
from forerun.models.weight_plan import WeightPlan
from forerun.ops import Backend
from forerun.ops.formats import WeightFormat
from forerun.ops.offload.streamer import STAGING_BUFFERS

# Shares of the device's free memory. The rest is for the caches, the buffers and a draft model.
_MOST_SHARE = 0.9
_COMFORTABLE_SHARE = 0.75
_OFFLOADED_SHARE = 0.5


class Offload(NamedTuple):
    most_bytes: float | None  # that the target's weights may take in the device's memory

    @staticmethod
    def checked(offload: bool, weights_gb: float | None, backend: Backend) -> "Offload | None":
        if not offload:
            if weights_gb is not None:
                raise OptionError("weights_gb is for offloading; set offload=True too")
            return None
        if not backend.can_offload:
            raise OptionError(f"offload needs a GPU or the CPU's own kernels, and the device is {backend.name}")
        return Offload(None if weights_gb is None else 1e9 * weights_gb)


class Placement(NamedTuple):
    resident: int  # the layers, from the first on, that stay in the device's memory
    offloaded_bytes: float = 0


def place_layers(
    checkpoint: Checkpoint, spec: DecoderSpec, plan: WeightPlan, stored: WeightFormat, offload: Offload | None
) -> Placement:
    backend, kind = plan.backend, plan.format_in_memory(stored)
    in_tables = spec.vocabulary * spec.hidden * (1 if spec.tied_embeddings else 2)
    tables = in_tables * plan.with_8_bits.format_in_memory(stored).bytes_per_weight
    name, each = checkpoint.name, kind.bytes_per_weight
    saved = spec.expert_parameters() * max(each - (checkpoint.expert_format or kind).bytes_per_weight, 0)
    layer = ((spec.parameters - in_tables) * each - saved) / spec.layers
    whole, free = tables + spec.layers * layer, backend.free_memory()
    if offload is None:
        if not backend.has_own_memory:
            check_memory(name, int(whole / each), each, not kind.is_gguf, may_offload=True)
        elif whole > _MOST_SHARE * free:
            raise UnfitForGpuError(
                f"{name} needs {whole / 1e9:.1f} GB, and the GPU has {free / 1e9:.1f} GB free; "
                "quantize shrinks a model, and offload streams a target's layers in"
            )
        return Placement(spec.layers)
    room = offload.most_bytes or free * (_COMFORTABLE_SHARE if whole <= _COMFORTABLE_SHARE * free else _OFFLOADED_SHARE)
    if room > free:
        owner = "GPU" if backend.has_own_memory else "machine"
        raise OptionError(f"weights_gb is {room / 1e9:.3g}, and the {owner} has {free / 1e9:.3g} GB free")
    if whole <= room:
        return Placement(spec.layers)
    resident = int((room - tables) // layer) - STAGING_BUFFERS
    if resident < 0:
        raise ModelError(
            f"{name} needs {(tables + STAGING_BUFFERS * layer) / 1e9:.3g} GB {where(backend)} even with every layer "
            f"offloaded, and may take {room / 1e9:.3g} GB; raise weights_gb, or set quantize"
        )
    offloaded = (spec.layers - resident) * layer
    if backend.has_own_memory:
        check_memory(f"the offloaded part of {name}", int(offloaded / each), each)
    return Placement(resident, offloaded)


def where(backend: Backend) -> str:
    return "on the GPU" if backend.has_own_memory else "in memory"
