import threading
from collections import deque


class FairLock:
    """First come, first served. A thread that steps in a loop would take a plain lock back before anyone else woke."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[tuple[int, object]] = deque()  # the holder, then those waiting, with their threads

    def acquire(self, blocking: bool = True) -> bool:
        with self._changed:
            if self._queue and not blocking:
                return False
            self._queue.append(ticket := (threading.get_ident(), object()))
            try:
                self._changed.wait_for(lambda: self._queue[0] is ticket)
            except BaseException:
                self._queue.remove(ticket)
                self._changed.notify_all()
                raise
            return True

    def release(self) -> None:
        with self._changed:
            self._queue.popleft()
            self._changed.notify_all()

    def drop_other_threads(self) -> bool:
        """After a fork. Returns whether one of them held it."""
        was_held = bool(self._queue) and self._queue[0][0] != threading.get_ident()
        self._changed = threading.Condition()
        self._queue = deque(ticket for ticket in self._queue if ticket[0] == threading.get_ident())
        return was_held

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()
