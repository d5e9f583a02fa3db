"""What Forerun chose or gave up on the user's behalf. It goes to standard error, by the `forerun` logger."""

import functools
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since notebooks and progress bars replace the stream.
        print(f"forerun: {record.getMessage()}", file=sys.stderr)
        if record.exc_info:
            traceback.print_exception(record.exc_info[1])


_logger = logging.getLogger("forerun")
if not _logger.handlers:
    _logger.addHandler(_StandardError())
    _logger.propagate = False
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


def notice(message: str) -> None:
    _logger.info(message)


@functools.lru_cache(1024)
def notice_once(message: str) -> None:
    """For what each request of a client might bring again."""
    notice(message)


@contextmanager
def held() -> Iterator[None]:
    """Until the end of the block."""
    records: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        records.append(record)
        return False

    _logger.addFilter(hold)
    try:
        yield
    finally:
        _logger.removeFilter(hold)
        for record in records:
            _logger.callHandlers(record)


def warn(message: str, error: Exception | None = None) -> None:
    _logger.warning(f"warning: {message}", exc_info=error)
