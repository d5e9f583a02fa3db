"""What `linux` and `posix` have, and describe, for Windows."""

import ctypes
import errno
import functools
import io
import math
import msvcrt
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
import winreg
from collections.abc import Callable, Iterator
from contextlib import suppress
from ctypes import byref
from ctypes.wintypes import DWORD, HANDLE
from pathlib import Path
from typing import Any, Literal

import psutil

from forerun.system import win32
from forerun.system.cores import worth_using

assert sys.platform == "win32"

GPU_DRIVER = "nvcuda.dll"
DETACHED: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
NO_INPUT = "<NUL"

_READ, _WRITE, _SHARE_ALL = 0x8000_0000, 0x4000_0000, 7
_CREATE_NEW, _CREATE_ALWAYS, _OPEN_EXISTING = 1, 2, 3
_NO_BUFFERING, _DELETE_ON_CLOSE = 0x2000_0000, 0x0400_0000
_ACCESS_LIST, _EXCLUSIVE_LOCK, _ESCAPE_SEQUENCES = 4, 2, 4
_NO_ACCESS_LISTS = (1, 50)  # the errors of a file system that has none, such as FAT
_ACCESS_VIOLATION, _STACK_OVERFLOW, _FAIL_FAST = 0xC000_0005, 0xC000_00FD, 0xC000_0409
_REPLACING_SECONDS = 2


def processor() -> str:
    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
        return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()


def usable_cores() -> int:
    cores = list(_cores())
    if not any(group for _, _, group in cores):  # an affinity mask names only one group of 64 threads
        allowed = sum(1 << cpu for cpu in psutil.Process().cpu_affinity())
        cores = [core for core in cores if core[1] & allowed]
    speeds = [speed for speed, _, _ in cores]
    return worth_using(len(speeds), speeds.count(max(speeds, default=0)))


def _cores() -> Iterator[tuple[int, int, int]]:
    """Each one's efficiency class, the mask of its threads, and their group."""
    records, size, at = ctypes.create_string_buffer(2**17), DWORD(2**17), 0
    win32.processor_information(0, records, byref(size))
    while at < size.value:
        length, speed, mask, group = struct.unpack_from("<4xIxB22xQH", records, at)
        yield speed, mask, group
        at += length


def available_memory() -> int:
    """Memory that is committed counts against a limit of its own, whether or not it is used."""
    win32.memory_status(status := (ctypes.c_uint64 * 8)(64))
    physical, uncommitted = status[2], status[4]
    return int(min(physical, uncommitted))


def address_space() -> float:
    return math.inf


def release_freed_memory() -> None:
    """Windows' heap does so by itself."""


def resident_memory(pid: int) -> tuple[int, int]:
    return psutil.Process(pid).memory_info().rss, 0


def peak_memory() -> int:
    return int(psutil.Process().memory_info().peak_wset)


def open_shared(path: Path) -> int:
    return _open(path, _READ, _OPEN_EXISTING)


def open_private(path: str | Path, flags: int) -> int:
    return _open(path, _WRITE, _CREATE_NEW if flags & os.O_EXCL else _CREATE_ALWAYS, is_private=True)


def open_uncached(folder: Path) -> int:
    path = folder / f"offload-{secrets.token_hex(8)}"
    return _open(path, _READ | _WRITE, _CREATE_NEW, _NO_BUFFERING | _DELETE_ON_CLOSE, is_private=True)


def _open(path: str | Path, access: int, disposition: int, flags: int = 0, is_private: bool = False) -> int:
    security = byref(_only_this_user()) if is_private else None
    try:
        handle = win32.create_file(os.fspath(path), access, _SHARE_ALL, security, disposition, flags, None)
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


@functools.cache
def _only_this_user() -> win32.SecurityAttributes:
    """And the system and administrators, who are as root is. Nothing is inherited from the folder."""
    token, user, sid = HANDLE(), (ctypes.c_void_p * 32)(), ctypes.c_wchar_p()
    win32.open_process_token(-1, 8, byref(token))  # this process's, to query it
    win32.token_information(token, 1, user, ctypes.sizeof(user), byref(DWORD()))
    win32.sid_as_text(user[0], byref(sid))
    descriptor = ctypes.c_void_p()
    win32.parse_security(f"D:P(A;;FA;;;{sid.value})(A;;FA;;;SY)(A;;FA;;;BA)", 1, byref(descriptor), None)
    return win32.SecurityAttributes(ctypes.sizeof(win32.SecurityAttributes), descriptor, False)


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    return _transfer(win32.read_file, descriptor, buffer, offset)


def write_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    return _transfer(win32.write_file, descriptor, buffer, offset)


def _transfer(call: Any, descriptor: int, buffer: memoryview, offset: int) -> int:
    start, place = ctypes.c_char.from_buffer(buffer), win32.Overlapped(offset=offset)
    call(native_handle(descriptor), byref(start), buffer.nbytes, byref(count := DWORD()), byref(place))
    return count.value


def native_handle(descriptor: int) -> int:
    return msvcrt.get_osfhandle(descriptor)


def changed_ns(descriptor: int) -> int:
    win32.file_information(native_handle(descriptor), 0, times := (ctypes.c_int64 * 5)(), 40)
    return int(100 * times[3])


def copy_permissions(source: Path, target: Path) -> None:
    descriptor = ctypes.create_string_buffer(2**17)  # a list has at most 64 kB
    try:
        win32.file_security(str(source), _ACCESS_LIST, descriptor, len(descriptor), byref(DWORD()))
        win32.set_file_security(str(target), _ACCESS_LIST, descriptor)
    except OSError as error:
        if error.winerror not in _NO_ACCESS_LISTS:
            raise


def replace(source: Path, target: Path) -> None:
    """It fails while anyone has either file open, as a virus scanner or another reader does for a moment."""
    deadline = time.monotonic() + _REPLACING_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.02)
    source.replace(target)


def link(path: Path, target: Path) -> None:
    """A symbolic link needs a privilege, and a hard one needs both on one drive."""
    if target.is_file():
        try:
            path.hardlink_to(target.resolve())
        except OSError:
            shutil.copyfile(target, path)


def lock(descriptor: int) -> None:
    win32.lock_file(native_handle(descriptor), _EXCLUSIVE_LOCK, 0, 1, 0, byref(win32.Overlapped()))


def after_fork(in_child: Callable[[], None]) -> None:
    """There is no fork."""


def stop_signals() -> list[signal.Signals]:
    return [signal.SIGTERM, signal.SIGBREAK]


def cause_of_death(status: int) -> Literal["killed", "aborted", "bad access"] | None:
    return (
        "bad access" if status in (_ACCESS_VIOLATION, _STACK_OVERFLOW) else "aborted" if status == _FAIL_FAST else None
    )


def prepare_listener(listener: socket.socket) -> None:
    """A server can restart at once as it is. Here SO_REUSEADDR would let two of them share a port."""


def prepare_console() -> None:
    """A pipe or a file gets the bytes that it would get on Linux, and a console shows colours."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            try:
                win32.console_mode(handle := native_handle(stream.fileno()), byref(mode := DWORD()))
            except OSError:  # it is no console
                encoding = None if os.environ.get("PYTHONIOENCODING") else "utf-8"
                stream.reconfigure(encoding=encoding, errors=stream.errors, newline="\n")
            else:
                with suppress(OSError):
                    win32.set_console_mode(handle, mode.value | _ESCAPE_SEQUENCES)


def has_unread_input() -> bool:
    return bool(msvcrt.kbhit())


def is_broken_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError) or (
        error.errno == errno.EINVAL and not (error.filename or error.winerror)
    )
