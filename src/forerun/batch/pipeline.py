"""Keeps an engine as full as pays, from a stream of requests."""

from collections.abc import Callable, Generator, Iterable
from typing import Generic, NamedTuple, TypeVar

from forerun.draft import MAX_SEQUENCES
from forerun.frontend.request import RequestState
from forerun.frontend.session import Session
from forerun.outputs import Completion
from forerun.planner import PassCosts
from forerun.planner.base import Load

_Item = TypeVar("_Item")
_Reply = TypeVar("_Reply")
_NEAR_BEST = 1.02
_IDLE_TOKENS = 1024  # of finished text. No request comes back, and a shared preamble is always in use


class Started(NamedTuple, Generic[_Reply]):
    choices: list[RequestState]
    finish: Callable[[list[Completion]], _Reply]


def sequences_at_once(costs: PassCosts) -> int:
    """The fewest whose tokens cost about as little as any number's. More take memory, and an interrupt loses them."""
    each = {count: costs(Load(count, 0, 0, count)) / count for count in range(1, MAX_SEQUENCES + 1)}
    least = min(each.values())
    return next(count for count, seconds in each.items() if seconds <= _NEAR_BEST * least)


class Pipeline:
    def __init__(self, session: Session) -> None:
        self._session, self.at_once = session, sequences_at_once(session.costs())
        session.engine.scheduler.favour_throughput()
        if session.args.kv_cache_gb is None:
            session.engine.scheduler.cache.limit_idle(_IDLE_TOKENS)

    def run(
        self, items: Iterable[_Item], start: Callable[[_Item], Started[_Reply]]
    ) -> Generator[tuple[_Item, _Reply | Exception], None, None]:
        """Each item with its reply, or with its error, as they finish."""
        engine, waiting = self._session.engine, iter(items)
        running: list[tuple[_Item, Started[_Reply]]] = []
        try:
            while True:
                room = self.at_once - sum(not one.seq.finish_reason for _, own in running for one in own.choices)
                for item in waiting if room > 0 else ():
                    try:
                        running.append((item, started := start(item)))
                    except Exception as error:
                        yield item, error
                        continue
                    engine.add(choice.seq for choice in started.choices)
                    if (room := room - len(started.choices)) <= 0:
                        break
                if not running:
                    return
                engine.step_or_fail()
                for pair in [pair for pair in running if all(one.seq.finish_reason for one in pair[1].choices)]:
                    running[:] = [other for other in running if other is not pair]
                    yield pair[0], self._finished(pair[1])
        finally:
            engine.cancel(choice.seq for _, started in running for choice in started.choices)

    def _finished(self, started: Started[_Reply]) -> _Reply | Exception:
        try:
            if failure := next((choice.seq.error for choice in started.choices if choice.seq.error), None):
                raise failure
            return started.finish(self._session.finish(started.choices))
        except Exception as error:
            return error
