"""While no request is under way, fills the caches with what a chat's next request is sure to begin with."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from forerun.errors import ForerunError
from forerun.frontend.request import RequestState
from forerun.frontend.session import Session
from forerun.ops import PAGE_SLOTS
from forerun.sampling import SamplingParams
from forerun.sequence import Prompt, Sequence
from forerun.server import limits
from forerun.server.errors import ApiError
from forerun.structured.allowance import Allowance, Cancelled, check_cancelled
from forerun.tree import common_length
from forerun.utils.core_lock import CoreLock
from forerun.utils.log import warn

NextPrompt = Callable[[RequestState], Prompt]

_RECENT = 8  # the last replies: their chats may go on, so their texts must fit in the cache beside this work

_expected: WeakKeyDictionary[RequestState, NextPrompt] = WeakKeyDictionary()


def expect(choice: RequestState, next_prompt: NextPrompt) -> None:
    """Marks a reply after which a chat may go on. The function is given it once it is finished."""
    _expected[choice] = next_prompt


@dataclass
class _Turn:
    tokens: list[int]  # which the cache has too
    salt: str | None
    pending: tuple[RequestState, NextPrompt] | None  # None once there is nothing more to do, so the request is freed

    def is_followed_by(self, seq: Sequence) -> bool:
        """Or asked for again."""
        if not self.pending:
            return False
        own = self.pending[0].seq
        if not (own.chat and seq.chat) or own.params.cache_salt != seq.params.cache_salt:
            return False
        messages = own.chat.messages[: len(own.chat.messages) - own.chat.is_continued]
        return seq.chat.messages[: len(messages)] == messages


class IdlePrefill:
    """It has a thread of its own, so that no request waits for its template or its tokenizer."""

    def __init__(self, session: Session) -> None:
        self._session, self._engine = session, session.engine
        self._changed = threading.Condition()
        self._recent_turns: deque[_Turn] = deque(maxlen=_RECENT)  # newest first
        self._busy = 0  # requests that are being read, and replies that are not over
        self._attempt: Allowance | None = None  # by which the work in hand is cancelled
        # Without exact kernels, the sizes of passes would change bits. With offloading, no pass is short.
        self._is_stopped = not session.target.exact or session.args.offload
        self._thread = threading.Thread(target=self._run, name="forerun-idle", daemon=True)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        with self._changed:
            return not (self._attempt or self._next())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """From a request's first byte, so that the last pass ends while the request is still being prepared."""
        self._add_busy(1)
        try:
            yield
        finally:
            self._add_busy(-1)

    def started(self, choices: list[RequestState]) -> None:
        with self._changed:
            self._add_busy(len(choices))
            for turn in self._recent_turns:
                if any(turn.is_followed_by(choice.seq) for choice in choices[:1]):
                    turn.pending = None

    def ended(self, choice: RequestState) -> None:
        with self._changed:
            next_prompt, is_whole = _expected.pop(choice, None), choice.seq.finish_reason in ("stop", "length")
            if not self._is_stopped:
                pending = (choice, next_prompt) if next_prompt and is_whole else None
                self._recent_turns.appendleft(_Turn(choice.seq.keys, choice.seq.params.cache_salt, pending))
            self._add_busy(-1)

    def stop(self) -> None:
        """For good. It does not wait."""
        with self._changed:
            self._is_stopped = True
            self._recent_turns.clear()
            self._add_busy(1)

    def join(self) -> None:
        self._thread.join()

    def _add_busy(self, count: int) -> None:
        with self._changed:
            self._busy += count
            if self._attempt and self._busy:
                self._attempt.is_cancelled = True
            self._changed.notify()

    def _next(self) -> _Turn | None:
        return next((turn for turn in self._recent_turns if turn.pending), None)

    def _run(self) -> None:
        while self._take_a_turn():
            pass

    def _take_a_turn(self) -> bool:
        """Waits for one. Returns False once it is stopped."""
        with self._changed:
            self._attempt = None
            self._changed.wait_for(lambda: self._is_stopped or (not self._busy and self._next()))
            if not ((turn := self._next()) and (pending := turn.pending)):
                return False
            self._attempt, recent = Allowance(limits.MAX_PREPARING_SECONDS), list(self._recent_turns)
        try:
            with suppress(Cancelled), self._attempt.shared():
                self._prefill(*pending, recent)
                check_cancelled()
                turn.pending = None
        except Exception as error:
            warn("prefilling a chat's next turn failed, so the idle time is no longer used", error)
            self.stop()
        return True

    def _prefill(self, choice: RequestState, next_prompt: NextPrompt, recent: list[_Turn]) -> None:
        try:
            prompt = next_prompt(choice)
        except (ApiError, ForerunError):  # the client will hear of that if it does go on
            return
        last, tokens = choice.seq, prompt.keys
        if not (1 < len(tokens) < self._session.max_length and self._fits(tokens, last.params.cache_salt, recent)):
            return
        seq = Sequence(
            prompt,
            SamplingParams(temperature=0, cache_salt=last.params.cache_salt, speculate=last.speculates),
            max_length=self._session.max_length,
            shared_length=last.shared_length,
            generates=False,
        )
        try:
            goes_on = True
            while goes_on:
                with CoreLock():
                    check_cancelled()
                    goes_on = self._engine.prefill(seq)
        finally:
            self._engine.cancel([seq])

    def _fits(self, prompt: list[int], salt: str | None, recent: list[_Turn]) -> bool:
        """The cache evicts what was used least recently, so it then gives up only texts older than these."""
        cache, texts = self._engine.scheduler.cache, [(prompt, salt)]
        texts += [(turn.tokens, turn.salt) for turn in recent]
        pages = [cache.pages_needed(len(tokens)) for tokens, _ in texts]
        for at, (tokens, own) in enumerate(texts):
            if sum(pages) <= cache.pages:
                break
            check_cancelled()
            shared = max((common_length(tokens, other) for other, its in texts[:at] if its == own), default=0)
            pages[at] -= shared // PAGE_SLOTS
        return sum(pages) <= cache.pages
