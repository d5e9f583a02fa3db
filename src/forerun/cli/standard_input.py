"""Reads what is piped to a command."""

import errno
import sys
import threading

from forerun import system
from forerun.errors import PromptError
from forerun.utils.files import decode_text
from forerun.utils.log import notice

_SILENT_SECONDS = 2.0


def is_piped() -> bool:
    return not (sys.stdin and sys.stdin.isatty())


def read_input() -> str:
    """To its end. A slow writer cannot be told from a pipe that nobody will write to, so a long wait is announced."""
    waiting = f"waiting for standard input to end; if there is none to read, run the command with {system.NO_INPUT}"
    reminder = threading.Timer(_SILENT_SECONDS, notice, [waiting])
    if is_piped():
        reminder.start()
    try:
        return decode_text(sys.stdin.buffer.read() if sys.stdin else b"", "standard input")
    except OSError as error:
        if error.errno == errno.EBADF:  # as under nohup, which opens it only for writing
            return ""
        raise PromptError(f"standard input cannot be read: {error.strerror}") from None
    finally:
        reminder.cancel()
