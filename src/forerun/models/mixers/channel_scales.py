"""Evens out the channels of a head before the KV cache rounds it to integers, as SmoothQuant does for activations.

A key has one scale, so an outlier in one channel would coarsen all the others. Outliers come from the weights: from a
bias, a norm's gain or a large row. So they show on any input, and no text is needed to find them.
"""

import hashlib

import numpy as np

from forerun.models.weight_loader import Norm
from forerun.ops.arrays import HostArray

PROBES = 12  # rows
_MOST_EXPONENT = 12


def probes(width: int, norm: Norm | None) -> HostArray:
    """[PROBES, width]: random signs, as the layer's norm would pass them on."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"").digest(PROBES * width), np.uint8))[: PROBES * width]
    rows = (2 * bits.astype(np.float32) - 1).reshape(PROBES, width)
    if norm:
        rows = rows * norm.weight + (0 if norm.bias is None else norm.bias)
    return rows


def channel_scales(queries: HostArray, keys: HostArray, values: HostArray, turned: int) -> HostArray:
    """[keys or values, KV head, dim], as powers of two. Each argument is [any number of rows, KV head, dim].

    A key's channel and its query's end up equally large, which gives the least product of the two vectors' lengths.
    RoPE mixes the two halves of the first `turned` channels.
    """
    of_queries, of_keys, of_values = (_sizes(x) for x in (queries, keys, values))
    for sizes in (of_queries, of_keys):
        sizes[:, :turned] = np.tile(np.maximum(*np.split(sizes[:, :turned], 2, axis=1)), 2)
    # Only a value's outliers are scaled, since a channel that is small here may be large on real text.
    exponents = np.stack([(of_keys - of_queries) / 2, np.maximum(of_values - 1, 0)])
    return np.asarray(np.exp2(exponents.round()), np.float32)


def _sizes(x: HostArray) -> HostArray:
    """The logarithm of each channel's size, over its head's median. It is 0 for weights that are zero or not finite."""
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.square(x, dtype=np.float64).mean(0))
        relative = np.nan_to_num(np.log2(sizes / np.median(sizes, 1, keepdims=True)))
    return np.asarray(relative.clip(-_MOST_EXPONENT, _MOST_EXPONENT))
