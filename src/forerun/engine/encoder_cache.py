"""Runs the vision tower a little at each step, and keeps its outputs by the pictures' keys."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, wait

from forerun.cache import BlockTable
from forerun.errors import ForerunError
from forerun.models.vision import VisionTower
from forerun.ops import ImageRows
from forerun.ops.arrays import HostArray
from forerun.ops.memory import memory_errors
from forerun.sequence import Sequence
from forerun.vision.placeholders import Placeholder, after
from forerun.vision.processors import Tile

_MOST_BYTES = 256_000_000
_WAIT_SECONDS = 0.02  # for pixels, when there is nothing else to do

_Key = tuple[str | None, int]  # with the salt, or the time of a reply would tell who else has sent a picture


class EncoderCache:
    def __init__(self, tower: VisionTower, kv_dtype: str, clock: Callable[[], float]) -> None:
        self._tower, self._kv_dtype, self._clock = tower, kv_dtype, clock
        self._outputs: OrderedDict[_Key, HostArray] = OrderedDict()  # least recently used first
        self._job: tuple[_Key, Generator[None, None, HostArray]] | None = None
        self._tiles: tuple[object, Future[list[Tile]]] | None = None  # of the picture in hand
        self.encoded = 0  # tiles, so far

    def ready_until(self, seq: Sequence, start: int) -> int:
        """From that slot on, the first that waits for the tower, or else the end of the text."""
        lacking = self._first_lacking(seq, start)
        return max(lacking.start, start) if lacking else len(seq.tokens)

    def rows(self, seq: Sequence, start: int, end: int) -> list[ImageRows]:
        rows = []
        for one in after(seq.images, start):
            if one.start >= end:
                break
            self._outputs.move_to_end(key := _key(seq, one))
            embeddings = self._outputs[key][max(start - one.start, 0) : end - one.start]
            rows.append(ImageRows(max(start, one.start), embeddings, self._tower.files.spec.attention))
        return rows

    def work(self, running: Mapping[Sequence, BlockTable], seconds: float) -> None:
        """For about this long, on the next picture of the oldest sequence that needs one."""
        starts = {seq: slots.length for seq, slots in running.items() if not seq.finish_reason}
        lacking = {seq: one for seq, start in starts.items() if (one := self._first_lacking(seq, start))}
        wanted = {_key(seq, one): one for seq, one in lacking.items()}
        if self._job and self._job[0] not in wanted:
            self._job = None
        if not wanted:
            self._tiles = None
            return
        stalled = [_key(seq, one) for seq, one in lacking.items() if one.start <= starts[seq]]
        is_idle = len(stalled) == len(starts)
        # Without room it encodes nothing ahead, but only what will be read at once.
        if not (keys := [self._job[0]] if self._job else list(wanted) if self._make_room(starts) else stalled):
            return
        key = keys[0]
        try:
            with memory_errors():
                self._advance(key, wanted[key], seconds, is_idle)
        except BaseException as error:
            self._job = self._tiles = None
            if not isinstance(error, ForerunError):
                raise
            for seq in (seq for seq, one in lacking.items() if _key(seq, one) == key):
                seq.fail(error)

    def forget(self) -> None:
        self._outputs.clear()
        self._job = self._tiles = None

    def _advance(self, key: _Key, one: Placeholder, seconds: float, is_idle: bool) -> None:
        if not self._job:
            if not wait([tiles := self._tiles_of(key, one)], _WAIT_SECONDS * is_idle).done:
                return
            self._job = key, self._tower.encode(tiles.result()[one.tile], self._kv_dtype)
        until = self._clock() + seconds
        try:
            next(self._job[1])
            while self._clock() < until:
                next(self._job[1])
        except StopIteration as done:
            self._outputs[key], self._job = done.value, None
            self.encoded += 1

    def _tiles_of(self, key: _Key, one: Placeholder) -> Future[list[Tile]]:
        """In a thread of its own, since a large photo takes a second, which cannot be cut into pieces."""
        picture, processor = (key[0], one.image.digest, one.layout), self._tower.files.spec.processor
        if not self._tiles or self._tiles[0] != picture:
            self._tiles = picture, (tiles := Future[list[Tile]]())

            def decode() -> None:
                try:
                    tiles.set_result(processor.tiles(one.image, one.layout))
                except Exception as error:
                    tiles.set_exception(error)

            threading.Thread(target=decode, name="forerun-image", daemon=True).start()
        return self._tiles[1]

    def _first_lacking(self, seq: Sequence, start: int) -> Placeholder | None:
        return next((one for one in after(seq.images, start) if _key(seq, one) not in self._outputs), None)

    def _make_room(self, starts: Mapping[Sequence, int]) -> bool:
        """It drops only what no running sequence has yet to read."""
        needed = {_key(seq, one) for seq, start in starts.items() for one in after(seq.images, start)}
        size = sum(output.nbytes for output in self._outputs.values())
        for key in [key for key in self._outputs if key not in needed]:
            if size > _MOST_BYTES:
                size -= self._outputs.pop(key).nbytes
        return size <= _MOST_BYTES


def _key(seq: Sequence, one: Placeholder) -> _Key:
    return seq.params.cache_salt, one.key
