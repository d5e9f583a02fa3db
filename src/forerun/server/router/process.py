"""The router's side of one model's process."""

import asyncio
import json
import signal
import time
from contextlib import suppress
from typing import Any

import psutil

from forerun import system
from forerun.server.catalog import LoadedModel, ModelCard
from forerun.server.errors import ApiError
from forerun.server.router import child
from forerun.server.router.offers import Offer

_STOPPING_SECONDS = 20  # for it to save its corpus


class Worker:
    """It exists from the first request for its model, so that others can wait for the same load."""

    def __init__(self, offer: Offer) -> None:
        assert offer.card
        self.offer, self.name, self.card = offer, offer.settings.name, offer.card
        self.keep_alive = offer.settings.keep_alive
        self.users = 0  # requests that it answers, or that wait for it to load
        self.idle_since = time.monotonic()
        self.url = ""  # once it is loaded
        self.failure: ApiError | None = None  # why it did not load
        self.is_draining = False  # new requests wait, since its place is wanted
        self._process: asyncio.subprocess.Process | None = None
        self._pid, self._is_stopping = 0, False
        self.free_on_gpu: int | None = None  # bytes, after it was loaded there

    @property
    def seconds_left(self) -> float:
        return self.keep_alive - (0 if self.users else time.monotonic() - self.idle_since)

    @property
    def is_alive(self) -> bool:
        return bool(self._process and self._process.returncode is None)

    def loaded(self) -> LoadedModel:
        return LoadedModel(
            self.name, self.card, self.memory()[0], self.free_on_gpu is not None, max(self.seconds_left, 0)
        )

    def memory(self) -> tuple[int, int]:
        """What is resident, and the part of that which maps files."""
        with suppress(psutil.Error):
            if self._process and self.is_alive:
                return system.resident_memory(self._pid or self._process.pid)
        return 0, 0

    async def load(self, shared: dict[str, Any]) -> None:
        """`shared` is what every worker is told."""
        values = self.offer.settings.values
        if "max_model_len" in values:  # one limit for all models may be more than this one has
            values = values | {"max_model_len": self.card.max_length}
        pipe = asyncio.subprocess.PIPE
        # It does not get the terminal's Ctrl-C, and so can finish its replies.
        self._process = process = await asyncio.create_subprocess_exec(
            *child.command("worker"), stdin=pipe, stdout=pipe, env=child.environment(), **system.DETACHED
        )
        assert process.stdin and process.stdout  # noqa: PT018
        process.stdin.write(json.dumps(shared | {"name": self.name, "values": values}).encode() + b"\n")
        line = await process.stdout.readline()
        answer: dict[str, Any] = json.loads(line) if line else {"error": f"its process {await self.ending()}"}
        if "error" in answer:
            raise ApiError(f"{self.name} could not be loaded: {answer['error']}", 500, code="model_not_loaded")
        self.card = self.offer.card = ModelCard(*answer["card"])  # its context may be shorter than was known
        self.free_on_gpu, self._pid = answer["free_on_gpu"], answer["pid"]
        self.url = f"http://127.0.0.1:{answer['port']}"

    async def ending(self) -> str:
        """Waits for it, and says how it went."""
        assert self._process
        status = await self._process.wait()
        if system.cause_of_death(status) == "killed":
            return "was killed, perhaps for lack of memory"
        return f"ended with {f'signal {-status}' if status < 0 else f'status {status}'}; see the server's log"

    async def stop(self) -> None:
        if process := self._process:
            self._ask_to_stop()
            try:
                await asyncio.wait_for(process.wait(), _STOPPING_SECONDS)
            except TimeoutError:
                self.kill()
                await process.wait()

    def end_replies(self) -> None:
        """A second signal makes it stop at once. It still saves its corpus."""
        self._ask_to_stop()
        self._signal(signal.SIGINT)

    def kill(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()

    def _ask_to_stop(self) -> None:
        if self._process and not self._is_stopping:
            self._is_stopping = True
            self._signal(signal.SIGTERM)

    def _signal(self, number: int) -> None:
        if self._process and (pipe := self._process.stdin) and not pipe.is_closing():
            pipe.write(bytes([number]))
