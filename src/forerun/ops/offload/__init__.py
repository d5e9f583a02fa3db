"""Runs a model whose layers do not all fit in the device's memory."""

from forerun.ops.base import Backend
from forerun.ops.offload.disk import DiskStore
from forerun.ops.offload.streamer import LayerStreamer


def open_streamer(backend: Backend, size: float) -> LayerStreamer:
    """For so many bytes of layers. A GPU streams them from the host's memory, and a CPU from disk."""
    if not backend.gpu:
        return LayerStreamer(DiskStore(size))
    from forerun.ops.offload.pinned import PinnedStore

    return LayerStreamer(PinnedStore(backend.gpu))
