"""From a tile's pixels to the first states of its patches."""

import numpy as np

from forerun.errors import ImageError
from forerun.loader.vision.spec import VisionSpec
from forerun.models.vision.modules import Linear, Loader, Workspace
from forerun.models.weight_loader import Norm
from forerun.ops.arrays import HostArray
from forerun.vision.processors import Tile

_PATCH_NORM_EPS = 1e-5


class Patches:
    """They are numbered token by token, so that those of one token follow each other."""

    def __init__(self, tile: Tile, spec: VisionSpec) -> None:
        size, merge = spec.patch, spec.merge
        self.height, self.width = tile.shape[0] // size, tile.shape[1] // size
        self._pixels = tile[: self.height * size, : self.width * size].reshape(self.height, size, self.width, size, 3)
        numbers = np.arange(self.height * self.width).reshape(-1, merge, self.width // merge, merge).swapaxes(1, 2)
        self.ys, self.xs = np.divmod(numbers.ravel(), self.width)
        self._values = spec.processor.values()

    def __len__(self) -> int:
        return len(self.xs)

    def values(self, rows: slice) -> HostArray:
        """[patches, height * width * 3]."""
        pixels = self._pixels[self.ys[rows], :, self.xs[rows]]
        return np.asarray(self._values[pixels, np.arange(3)].reshape(len(pixels), -1))

    def rotations(self, spec: VisionSpec) -> HostArray:
        """[patches, cosines and sines]. Half of the frequencies turn with each axis."""
        exponents = np.arange(0, spec.head_dim // 2, 2, dtype=np.float32) / np.float32(spec.head_dim // 2)
        frequencies = 1 / np.power(spec.rope_theta, exponents, dtype=np.float64).astype(np.float32)
        angles = (np.arange(max(self.height, self.width), dtype=np.float32)[:, None] * frequencies).astype(np.float64)
        tables = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        axes = (self.xs, self.ys) if spec.has_gemma_layers else (self.ys, self.xs)
        return np.concatenate([table[axis] for table in tables for axis in axes], 1)


class PatchEmbedding:
    def __init__(self, loader: Loader) -> None:
        files, self._spec = loader.files, (spec := loader.files.spec)
        hidden, inputs = spec.hidden, 3 * spec.patch**2
        order = np.arange(inputs).reshape(3, -1).T.ravel() if files.channels_first else np.arange(inputs)
        kernel = files.floats("v.patch_embd.weight", hidden, 3, spec.frames, spec.patch**2).sum(2).reshape(hidden, -1)
        bias = None if spec.has_gemma_layers else files.floats("v.patch_embd.bias", hidden)
        self._kernel = Linear(loader.plan.as_stored.matrix([kernel[:, order]]), hidden, bias)
        rows = (2, spec.table_side) if spec.positions == "axes" else (spec.table_side,) * 2
        self._table = files.floats("v.position_embd.weight", *rows, hidden)
        self._norms: list[Norm] = []
        if spec.patch_norms:
            first = [files.floats(f"v.patch_norm.1.{part}", inputs)[order] for part in ("weight", "bias")]
            self._norms = [Norm(*first), *(loader.norm(f"v.patch_norm.{number}", hidden) for number in (2, 3))]

    def run(self, work: Workspace, patches: Patches, rows: slice, out: HostArray) -> None:
        x = patches.values(rows)
        with work.running(len(x)):
            if self._norms:
                x = work.linear(work.norm(x, self._norms[0], _PATCH_NORM_EPS), self._kernel, "patches")
                work.program.copy(work.norm(x, self._norms[1], _PATCH_NORM_EPS), out)
            else:
                work.linear(x, self._kernel, out)
            work.program.add(self._positions(patches, rows), out)
            if self._norms:
                work.program.copy(work.norm(out, self._norms[2], _PATCH_NORM_EPS), out)

    def _positions(self, patches: Patches, rows: slice) -> HostArray:
        table, ys, xs = self._table, patches.ys[rows], patches.xs[rows]
        if self._spec.positions == "fixed":
            return np.asarray(table[ys, xs])
        if self._spec.positions == "axes":
            if (side := max(patches.height, patches.width)) > table.shape[1]:
                raise ImageError(
                    f"a picture has {side} patches along a side, and the tower has {table.shape[1]} places"
                )
            return np.asarray(table[0, xs] + table[1, ys])
        corners = (
            table[y, x] * (of_y * of_x)[:, None]
            for y, of_y in _neighbours(ys, patches.height, len(table))
            for x, of_x in _neighbours(xs, patches.width, len(table))
        )
        return np.asarray(sum(corners))


def _neighbours(places: HostArray, count: int, side: int) -> list[tuple[HostArray, HostArray]]:
    """The two rows of the table that each lies between, and their weights. The first and the last place are aligned."""
    exact = places * (side - 1) / max(count - 1, 1)
    below = exact.astype(int)
    above = (exact - below).astype(np.float32)
    return [(below, 1 - above), (np.minimum(below + 1, side - 1), above)]
