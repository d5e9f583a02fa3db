"""The thread that steps the engine for all requests, and hands each what it has gained."""

import asyncio
import bisect
import threading
from contextlib import suppress
from typing import Any, NamedTuple

from forerun.draft import Draft, Step
from forerun.frontend.request import RequestState
from forerun.frontend.session import Session
from forerun.outputs import Chunk, Completion
from forerun.sequence import Sequence
from forerun.server import limits
from forerun.server.errors import ApiError
from forerun.server.idle import IdlePrefill
from forerun.server.metrics import Metrics
from forerun.server.stats import CachedPages, reported
from forerun.utils.core_lock import CoreLock


class Update(NamedTuple):
    """What a step did for one of a job's choices."""

    number: int
    chunk: Chunk
    stats: dict[str, Any]  # so far, and as its client may know them
    draft: Draft | None  # the one that this step checked, if the client may know


class Job:
    """One request's choices. `updates` ends with None, or with the exception that stopped them."""

    def __init__(self, choices: list[RequestState]) -> None:
        self.choices = choices
        self.updates: asyncio.Queue[Update | Exception | None] = asyncio.Queue()
        self.sent = dict.fromkeys(range(len(choices)), (0, 0))  # tokens and characters, of each unfinished choice
        self.cached_tokens: dict[int, int] = {}  # as each choice is told
        self.is_cancelled = False
        self._loop = asyncio.get_running_loop()

    def post(self, *updates: Update | Exception | None) -> None:
        def put() -> None:
            for update in updates:
                self.updates.put_nowait(update)

        with suppress(RuntimeError):  # the server was stopped by force
            self._loop.call_soon_threadsafe(put)


class Runner:
    def __init__(self, session: Session, max_queue: int, full_stats: bool = False) -> None:
        """With `full_stats`, even a request with no salt is told all its figures."""
        self._session, self._engine, self.max_queue = session, session.engine, max_queue
        self.metrics = Metrics(self._engine.scheduler, full_stats)
        self._full_stats, self._cached_pages = full_stats, CachedPages()
        self.idle = IdlePrefill(session)
        self._changed = threading.Condition()
        self._new: list[Job] = []
        self._unfinished = 0  # the places in the queue that all jobs take
        self._failure: Exception | None = None  # of every job from now on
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
        if self._unfinished + _places(choices) > self.max_queue:
            message = f"the queue of {self.max_queue} replies is full; try again soon"
            raise ApiError(message, 429, code="queue_full", headers={"Retry-After": "1"})

    def submit(self, job: Job) -> None:
        with self._changed:
            self.check_room(len(job.choices))
            self._unfinished += _places(len(job.choices))
            self.idle.started(job.choices)
            self._new.append(job)
            self._changed.notify()

    def fail_all(self, error: Exception) -> None:
        self._failure = error

    def stop(self) -> None:
        self.idle.stop()
        with self._changed:
            self._is_stopping = True
            self._changed.notify()
        self._thread.join()
        self.idle.join()

    def _run(self) -> None:
        jobs: list[Job] = []
        cores = CoreLock()
        while True:
            if not jobs or self._is_stopping:
                cores.release()
            with self._changed:
                while not (jobs or self._new or self._is_stopping):
                    self._changed.wait()
                if self._is_stopping:
                    return
                new, self._new = self._new, []
            for job in new:  # the scheduler shares its places fairly between calls
                self._engine.add(choice.seq for choice in job.choices)
            if jobs := [job for job in jobs + new if self._report(job)]:
                cores.take()
                self._step()
                jobs = [job for job in jobs if self._report(job)]

    def _step(self) -> None:
        preemptions = self._engine.scheduler.preemptions
        self._engine.step_or_fail()
        self.metrics.preemptions.inc(self._engine.scheduler.preemptions - preemptions)

    def _keep_trees(self, step: Step) -> None:
        self._trees = {advance.seq: advance.draft for advance in step.advances}

    def _report(self, job: Job) -> bool:
        """Returns whether the job goes on."""
        failure = self._failure
        try:
            for number in () if job.is_cancelled else list(job.sent):
                self._report_choice(job, number)
        except Exception as error:
            failure = error
        if job.sent and not (job.is_cancelled or failure):
            return True
        is_unfinished = bool(job.sent)
        for number in list(job.sent):
            self._retire(job, number)
        job.post(failure if is_unfinished else None)
        return False

    def _report_choice(self, job: Job, number: int) -> None:
        choice, (tokens, characters) = job.choices[number], job.sent[number]
        seq = choice.seq
        if not (seq.finish_reason or seq.generated > tokens):
            return
        stats, is_full = self._stats(job, number), self._is_full(seq)
        completion = self._session.finish([choice])[0] if seq.finish_reason else None
        split = _by_pass if is_full else _by_token
        chunks, draft = split(choice, tokens, characters, completion), self._trees.pop(seq, Draft())
        if completion:
            self._retire(job, number)
        else:
            tokens += sum(len(chunk.token_ids) for chunk in chunks)
            job.sent[number] = tokens, characters + sum(len(chunk.text) for chunk in chunks)
        job.post(*(Update(number, chunk, stats, draft if is_full else None) for chunk in chunks))

    def _is_full(self, seq: Sequence) -> bool:
        return self._full_stats or seq.params.cache_salt is not None

    def _stats(self, job: Job, number: int) -> dict[str, Any]:
        seq = job.choices[number].seq
        is_full = self._is_full(seq)
        if seq.generated and number not in job.cached_tokens:
            job.cached_tokens[number] = seq.stats.cached_tokens if is_full else self._cached_pages.tokens_of(seq)
        return reported(seq, job.cached_tokens.get(number, 0), is_full)

    def _retire(self, job: Job, number: int) -> None:
        seq = job.choices[number].seq
        del job.sent[number]
        with self._changed:
            self._unfinished -= _places(len(job.sent) + 1) - _places(len(job.sent))
        self._engine.cancel([seq])
        self.metrics.count(seq, self._stats(job, number))
        self.idle.ended(job.choices[number])


def _places(choices: int) -> int:
    """So that one request with many prompts does not fill the queue, and have all others refused."""
    return min(choices, limits.MAX_CHOICES)


def _by_pass(choice: RequestState, tokens: int, characters: int, completion: Completion | None) -> list[Chunk]:
    return [choice.chunk(tokens, characters, completion)]


def _by_token(choice: RequestState, tokens: int, characters: int, completion: Completion | None) -> list[Chunk]:
    """A chunk for each token whose text is certain, so that no chunk shows how many draft tokens a pass accepted."""
    seq, ends = choice.seq, choice.detokenizer.token_ends
    text = choice.detokenizer.text if completion else choice.detokenizer.certain_text
    chunks = []
    for at in range(tokens, seq.generated if completion else bisect.bisect(ends, len(text))):
        last = completion if at == seq.generated - 1 else None
        piece = text[characters : None if last else ends[at]]
        pieces: list[tuple[str, str | None]] = [(piece, None)] if piece else []
        chunks.append(Chunk(text=piece, token_ids=[seq.tokens[seq.prompt_length + at]], pieces=pieces, completion=last))
        characters += len(piece)
    return chunks
