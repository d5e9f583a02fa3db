"""Runs a program with a limit on its memory, and less stack than its parent's threads have.

Its arguments are the bytes of memory, the parent's `threading.stack_size()`, the program, and the program's own. It is
started as a script, and imports nothing of Forerun's.
"""

import contextlib
import ctypes
import runpy
import sys
import threading

if sys.platform == "win32":
    from ctypes.wintypes import HANDLE, ULONG

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _PROCESS_MEMORY, _NO_CRASH_DIALOG, _EXTENDED_LIMITS = 0x100, 0x400, 9

    def confine(memory: int, own_stack: int) -> None:
        limits = (ctypes.c_uint64 * 18)()  # a JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[2], limits[14] = _PROCESS_MEMORY | _NO_CRASH_DIALOG, memory
        _kernel.CreateJobObjectW.restype = HANDLE
        job = HANDLE(_kernel.CreateJobObjectW(None, None))
        is_set = _kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        if not (is_set and _kernel.AssignProcessToJobObject(job, HANDLE(-1))):
            raise ctypes.WinError(ctypes.get_last_error())

    def shorten_stack() -> None:
        """No thread has less than the executable asks for, but the end of its stack can be put out of reach."""
        _kernel.SetThreadStackGuarantee(ctypes.byref(ULONG(2**18)))

else:
    import resource

    def confine(memory: int, own_stack: int) -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(ValueError):  # there is a lower limit already, or this is macOS, which has none
            resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
        stack = min(2**21 if limit == resource.RLIM_INFINITY else limit, 2**23)  # without a limit, glibc gives 2 MB
        threading.stack_size((min(stack, own_stack or stack) * 7 // 8) >> 14 << 14)

    def shorten_stack() -> None:
        """`confine` has."""


def _run() -> None:
    shorten_stack()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    confine(int(sys.argv[1]), int(sys.argv[2]))
    del sys.argv[:3]
    (thread := threading.Thread(target=_run)).start()
    thread.join()
