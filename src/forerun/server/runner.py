"""The thread that steps the engine for all requests, and hands each what it has gained."""

import asyncio
import copy
import threading
from contextlib import suppress
from typing import NamedTuple

from forerun.draft import Draft, Step
from forerun.frontend.request import RequestState
from forerun.frontend.session import Session
from forerun.outputs import Chunk
from forerun.sequence import Sequence, Stats
from forerun.server.errors import ApiError
from forerun.server.metrics import Metrics
from forerun.utils.log import warn


class Update(NamedTuple):
    """What a step did for one of a job's choices."""

    number: int
    chunk: Chunk
    stats: Stats  # so far
    draft: Draft  # the one that this step checked


class Job:
    """One request's choices. `updates` ends with None, or with the exception that stopped them."""

    def __init__(self, choices: list[RequestState]) -> None:
        self.choices = choices
        self.updates: asyncio.Queue[Update | Exception | None] = asyncio.Queue()
        self.sent = dict.fromkeys(range(len(choices)), (0, 0))  # tokens and characters, of each unfinished choice
        self.is_cancelled = False
        self._loop = asyncio.get_running_loop()

    def post(self, update: Update | Exception | None) -> None:
        with suppress(RuntimeError):  # the server was stopped by force
            self._loop.call_soon_threadsafe(self.updates.put_nowait, update)


class Runner:
    def __init__(self, session: Session, max_queue: int) -> None:
        self._session, self._engine, self.max_queue = session, session.engine, max_queue
        self.metrics = Metrics(self._engine.scheduler)
        self._changed = threading.Condition()
        self._new: list[Job] = []
        self._unfinished = 0  # choices of all jobs
        self._is_stopping = False
        self._trees: dict[Sequence, Draft] = {}  # of the last step
        self._engine.listeners.append(self._keep_trees)
        self._thread = threading.Thread(target=self._run, name="forerun-engine", daemon=True)
        self._thread.start()

    def check_alive(self) -> None:
        if not self._thread.is_alive():
            raise ApiError("the engine has stopped; see the server's log", 503)

    def check_room(self, choices: int) -> None:
        self.check_alive()
        if choices > self.max_queue:
            raise ApiError(f"the request asks for {choices} replies, and --max-queue is {self.max_queue}", param="n")
        if self._unfinished + choices > self.max_queue:
            message = f"the queue of {self.max_queue} replies is full; try again soon"
            raise ApiError(message, 429, code="queue_full", headers={"Retry-After": "1"})

    def submit(self, job: Job) -> None:
        with self._changed:
            self.check_room(len(job.choices))
            self._unfinished += len(job.choices)
            self._new.append(job)
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        jobs: list[Job] = []
        while True:
            with self._changed:
                while not (jobs or self._new or self._is_stopping):
                    self._changed.wait()
                if self._is_stopping:
                    return
                new, self._new = self._new, []
            self._engine.add(choice.seq for job in new for choice in job.choices)
            if jobs := [job for job in jobs + new if self._report(job)]:
                self._step(jobs)
                jobs = [job for job in jobs if self._report(job)]

    def _step(self, jobs: list[Job]) -> None:
        """A fault in one reply's own processing never gets here: the verifier fails that reply alone."""
        preemptions = self._engine.scheduler.preemptions
        try:
            self._engine.step()
        except Exception as error:
            if self._engine.stop_drafting():
                warn("a step failed, so the replies under way go on without drafts", error)
            else:
                for job in jobs:
                    for choice in job.choices:
                        if not choice.seq.finish_reason:
                            choice.seq.fail(error)
        self.metrics.preemptions.inc(self._engine.scheduler.preemptions - preemptions)

    def _keep_trees(self, step: Step) -> None:
        self._trees = {advance.seq: advance.draft for advance in step.advances}

    def _report(self, job: Job) -> bool:
        """Returns whether the job goes on."""
        failure = None
        try:
            for number in () if job.is_cancelled else list(job.sent):
                self._report_choice(job, number)
        except Exception as error:
            failure = error
        if job.sent and not (job.is_cancelled or failure):
            return True
        for number in list(job.sent):
            self._retire(job, number)
        job.post(failure)
        return False

    def _report_choice(self, job: Job, number: int) -> None:
        choice, (tokens, characters) = job.choices[number], job.sent[number]
        seq = choice.seq
        if seq.finish_reason:
            chunk = choice.chunk(tokens, characters, *self._session.finish([choice]))
            self._retire(job, number)
        elif seq.generated > tokens:
            chunk = choice.chunk(tokens, characters)
            job.sent[number] = seq.generated, characters + len(chunk.text)
        else:
            return
        job.post(Update(number, chunk, copy.deepcopy(seq.stats), self._trees.pop(seq, Draft())))

    def _retire(self, job: Job, number: int) -> None:
        seq = job.choices[number].seq
        del job.sent[number]
        with self._changed:
            self._unfinished -= 1
        self._engine.cancel([seq])
        self.metrics.count(seq)
