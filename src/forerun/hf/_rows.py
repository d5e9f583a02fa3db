"""One row of a `generate` call, and the sequence that runs ahead of it in the engine."""

from collections import deque
from typing import Any, Self

import torch
from torch import Tensor

from forerun.draft import Step
from forerun.engine.verify import reject_or_accept
from forerun.errors import OptionError
from forerun.frontend.session import Session
from forerun.models.transformers_backend.calls import Caller
from forerun.ops.arrays import copy, to_torch
from forerun.sampling import Sampler, SamplingParams, SamplingRule
from forerun.sampling.rng import Rng
from forerun.sequence import Prompt, Sequence
from forerun.utils.log import notice

_MOST_AHEAD = 64  # tokens, each of which keeps a row of logits


class Prepared:
    """A session for a loaded model. It queues the logits of each token that it generates."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.queues: dict[Sequence, deque[tuple[Tensor, int]]] = {}
        queues = self.queues  # and not self, so that the weights are freed without the garbage collector

        def enqueue(step: Step) -> None:
            for one in step.advances:
                if len(one.logits) and not one.seq.error and (queue := queues.get(one.seq)) is not None:
                    logits = [to_torch(copy(one.logits[node + 1])) for node in (-1, *one.path)]
                    queue.extend(zip(logits, one.seq.tokens[-len(logits) :], strict=True))

        session.engine.listeners.append(enqueue)


class Row:
    def __init__(
        self, prepared: Prepared, model: Any, prompt: list[int], params: SamplingParams, seed: int, number: int
    ) -> None:
        self._session, self._queues = prepared.session, prepared.queues
        self._model, self._prompt, self._params = model, prompt, params
        self._seed, self._number = seed, number
        self._ends = frozenset(params.stop_token_ids or ())
        self._sampler = Sampler(params, prompt, self._ends, seed, number, "match")  # at the pick, not ahead of it
        self._rejects = self._session.args.verify != "match" and bool(params.temperature)
        self._rng = Rng(self._sampler.key)
        self._reply: list[int] = []
        self._queue: deque[tuple[Tensor, int]] = deque()  # the logits of each position, and the engine's pick there
        self._seq: Sequence | None = None
        self._own_cache: Any = None  # transformers', past the engine's limit
        self._threads = torch.get_num_threads()

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop("stop")
        if self._session.autosaver and self._reply:
            self._session.autosaver.add([self._reply])
        self._reply = []

    def next_logits(self) -> Tensor:
        if not self._queue and self._length >= self._session.max_length:
            return self._transformers_logits()
        while not self._queue:
            with self._session.engine.lock:  # another thread's step may be about to queue some
                is_stuck = not self._queue and (self._seq is None or self._seq.finish_reason)
            if self._seq and self._seq.error and is_stuck:
                raise self._seq.error
            if is_stuck:
                self._start()
            self._session.engine.step()
        return self._queue[0][0]

    def pick(self, scores: Tensor) -> int:
        """From the processed scores. If the engine drafted another token, it is set right."""
        logits, drafted = self._queue[0] if self._queue else (None, None)
        token = self._choose(scores.float().contiguous(), logits, drafted)
        self._reply.append(token)
        self._sampler.commit(token)
        if drafted is None or self._seq is None:
            return token
        with self._session.engine.lock:
            self._queue.popleft()
            self._seq.max_length = self._limit
            if token != drafted and not self._queue and not self._seq.finish_reason:
                self._seq.replace_last(token)
                drafted = token
        if token != drafted:
            self._stop("cancelled")
            self._start()
        return token

    @property
    def _length(self) -> int:
        return len(self._prompt) + len(self._reply)

    @property
    def _limit(self) -> int:
        wanted = max(len(self._prompt) + (self._params.max_tokens or 0), self._length + 1)
        return min(wanted, self._length + _MOST_AHEAD, self._session.max_length)

    def _choose(self, scores: Tensor, logits: Tensor | None, drafted: int | None) -> int:
        backend, rule, token = self._session.target.backend, self._sampler.rule(), None
        row = backend.asarray(scores.detach())
        plain = SamplingRule(temperature=float(bool(rule.temperature)), key=rule.key, position=rule.position)
        if not self._rejects:
            token = next(iter(backend.rank(row, plain, 1).tokens), None)
        elif (p := backend.distribution(row, plain)) is not None:
            # The engine drew its pick from q, so it can be judged as a draft.
            q = None if logits is None else backend.distribution(backend.asarray(logits), rule)
            token = (
                self._rng.draw(p)
                if q is None or drafted is None
                else reject_or_accept(p, q, [drafted], True, self._rng)[0]
            )
        if token is not None:
            return token
        if rule.temperature:
            raise OptionError("the logits processors left no token to sample, or scores that are not finite")
        return int(scores.argmax())

    def _start(self) -> None:
        """From the reply so far. The cache still has most of it."""
        self._stop("cancelled")
        if self._length >= self._session.max_length:
            return
        # The match rule's noise is fixed by position. Random draws must not repeat.
        seed = self._rng.seed() if self._rejects else self._seed
        self._seq = seq = Sequence(
            Prompt(self._prompt),
            self._params,
            max_length=self._limit,
            end_tokens=self._ends,
            seed=seed,
            choice=self._number,
            verify=self._session.args.verify,
        )
        for token in self._reply:
            seq.append(token)
        seq.finish_reason, seq.max_length = None, self._limit
        self._queues[seq] = self._queue = deque()
        self._session.engine.add([seq])

    def _stop(self, reason: str) -> None:
        seq, self._seq, self._queue = self._seq, None, deque()
        if seq:
            seq.finish_reason = seq.finish_reason or reason
            self._queues.pop(seq, None)
            self._session.engine.cancel([seq])
            self._session.advice.observe([seq.stats])

    def _transformers_logits(self) -> Tensor:
        caller, text = Caller(self._model, self._session.checkpoint.spec, self._threads), self._prompt + self._reply
        if self._own_cache is None:
            notice(
                f"the text is past Forerun's limit of {self._session.max_length} tokens, so transformers does the rest"
            )
        tokens = text if self._own_cache is None else text[-1:]
        cache = {caller.cache_name: self._own_cache} if caller.cache_name else {}
        logits, _, self._own_cache = caller(tokens, [len(tokens) - 1], use_cache=True, **cache)
        return logits[0]
