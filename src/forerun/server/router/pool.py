"""Decides which models are loaded. It runs on the event loop alone."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from forerun import system
from forerun.errors import one_line
from forerun.frontend.settings import ServerArgs
from forerun.ops import WeightFormat
from forerun.server import limits
from forerun.server.catalog import LoadedModel
from forerun.server.errors import ApiError
from forerun.server.router.offers import Offer
from forerun.server.router.process import Worker
from forerun.utils.log import notice, warn

_BEYOND_WEIGHTS, _SPARE_BYTES = 1.25, 500_000_000  # for a drafter, the caches and the process itself


class Pool:
    def __init__(self, args: ServerArgs, shared: dict[str, Any]) -> None:
        """`shared` is what every worker is told."""
        self._args, self._shared = args, shared
        self._workers: dict[Offer, Worker] = {}  # that take requests, or will
        self._resident: list[Worker] = []  # that have a process, even one that is ending
        self._loading = asyncio.Lock()  # one at a time, and in the order of their requests
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._waiting = 0
        self._failure: ApiError | None = None  # of every request from now on

    @property
    def ready(self) -> list[Worker]:
        return [worker for worker in list(self._workers.values()) if worker.url]

    def loaded(self) -> list[LoadedModel]:
        """For any thread."""
        return [worker.loaded() for worker in self.ready]

    @asynccontextmanager
    async def using(self, offer: Offer, keep_alive: float | None) -> AsyncIterator[Worker]:
        """It is loaded if need be, and stays so until the end of the block."""
        await self._queue_until(lambda: not (offer in self._workers and self._workers[offer].is_draining))
        if (worker := self._workers.get(offer)) is None:
            worker = self._add(offer)
        worker.users += 1
        worker.keep_alive = worker.keep_alive if keep_alive is None else keep_alive
        try:
            await self._queue_until(lambda: worker.url or worker.failure)
            if worker.failure:
                raise worker.failure
            yield worker
        finally:
            worker.users, worker.idle_since = worker.users - 1, time.monotonic()
            self._announce()

    async def unload(self, name: str) -> None:
        """One that is answering finishes first, and is not waited for."""
        for worker in [one for one in self._workers.values() if one.name == name]:
            worker.keep_alive = 0
            self._announce()
            await self._until(lambda: worker.users or worker.keep_alive or worker not in self._resident)  # noqa: B023

    async def wait_for_end(self, worker: Worker) -> None:
        """Of one that no longer listens."""
        worker.kill()
        await self._until(lambda: self._workers.get(worker.offer) is not worker)

    def fail_all(self, error: ApiError) -> None:
        self._failure = error
        self._announce()

    async def close(self) -> None:
        self.fail_all(ApiError("the server is stopping; send the request again later", 503))
        await asyncio.gather(*(worker.stop() for worker in self._resident))
        await asyncio.gather(*self._tasks)

    def _add(self, offer: Offer) -> Worker:
        for outdated in self._workers.values():
            if outdated.name == offer.settings.name:
                outdated.keep_alive = 0
        self._workers[offer] = worker = Worker(offer)
        self._tasks.add(task := asyncio.create_task(self._run(worker)))
        task.add_done_callback(self._tasks.discard)
        self._announce()
        return worker

    async def _run(self, worker: Worker) -> None:
        """A worker's whole life."""
        try:
            async with self._loading:
                await self._make_room(worker)
                if not worker.users or self._failure:  # its clients have given up
                    return
                self._resident.append(worker)
                await self._load(worker)
            worker.idle_since = time.monotonic()
            self._announce()
            await self._keep(worker)
        except Exception as error:  # such as a system that can start no more processes
            message = f"{worker.name} could not be loaded: {one_line(error)}"
            worker.failure = error if isinstance(error, ApiError) else ApiError(message, 500)
            if not self._failure:
                warn(worker.failure.message)
        finally:
            self._withdraw(worker)
            await worker.stop()
            with suppress(ValueError):
                self._resident.remove(worker)
            self._announce()

    async def _load(self, worker: Worker) -> None:
        """With no client left it goes on for their next try, unless it is stopped or holds up another model."""

        def is_unwanted() -> bool:
            others = (one for one in self._workers.values() if one is not worker and one.users and not one.url)
            return not worker.users and (worker.keep_alive == 0 or any(others))

        loading = asyncio.create_task(worker.load(self._shared))
        loading.add_done_callback(lambda _: self._announce())
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.MAX_LOADING_SECONDS):
                await self._until(lambda: loading.done() or is_unwanted())
        if not loading.done():
            loading.cancel()
            worker.kill()
            reason = (
                f"it took more than {limits.MAX_LOADING_SECONDS} seconds" if worker.users else "no request waits for it"
            )
            raise ApiError(f"{worker.name} is not loaded, since {reason}", 503, code="model_not_loaded")
        loading.result()

    async def _keep(self, worker: Worker) -> None:
        """Until it has been idle for long enough, is made to give way, or dies."""
        ending = asyncio.create_task(worker.ending())
        ending.add_done_callback(lambda _: self._announce())
        while not ending.done() and worker in self._workers.values() and (worker.users or worker.seconds_left > 0):
            with suppress(TimeoutError):
                async with asyncio.timeout(None if worker.users else min(worker.seconds_left, 3600)):
                    await self._changed.wait()
        if not ending.done():
            notice(f"unloading {worker.name}" + ("" if worker in self._workers.values() else " to make room"))
        elif not self._failure:
            warn(f"the process of {worker.name} {ending.result()}")

    async def _make_room(self, new: Worker) -> None:
        """The least recently used go first. If all are answering, one takes no new requests, so that a wait ends."""
        draining = None
        try:
            while new.users and not self._failure and self._resident and not self._fits(new):
                ready = sorted(self.ready, key=lambda one: (one.users, one.seconds_left > 0, one.idle_since))
                if len(ready) == len(self._resident):  # or one is on its way out already
                    if not ready[0].users:
                        self._withdraw(ready[0])
                    elif draining not in ready:
                        (draining := ready[0]).is_draining = True
                await self._changed.wait()
        finally:
            if draining:
                draining.is_draining = False
                self._announce()

    def _fits(self, new: Worker) -> bool:
        """The system counts mapped weights as free memory, and they are not."""
        weights = new.card.parameters * WeightFormat(new.card.weight_format).bytes_per_weight
        free = system.available_memory() - sum(worker.memory()[1] for worker in self._resident)
        free = min([free, *(one.free_on_gpu for one in self._resident if one.free_on_gpu is not None)])
        return len(self._resident) < self._args.max_models and _BEYOND_WEIGHTS * weights + _SPARE_BYTES <= free

    def _withdraw(self, worker: Worker) -> None:
        if self._workers.get(worker.offer) is worker:
            del self._workers[worker.offer]
            self._announce()

    async def _queue_until(self, condition: Callable[[], object]) -> None:
        if not condition() and self._waiting >= self._args.max_queue:
            message = f"{self._waiting} requests wait for their models to load; try again soon"
            raise ApiError(message, 429, code="queue_full", headers={"Retry-After": "1"})
        self._waiting += 1
        try:
            await self._until(lambda: condition() or self._failure)
        finally:
            self._waiting -= 1
        if self._failure:
            raise self._failure

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    def _announce(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()
