import threading
from collections import deque


class FairLock:
    """First come, first served. A thread that steps in a loop would take a plain lock back before anyone else woke."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[object] = deque()  # the holder, then those waiting

    def acquire(self, blocking: bool = True) -> bool:
        with self._changed:
            if self._queue and not blocking:
                return False
            self._queue.append(ticket := object())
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

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()
