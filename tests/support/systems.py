"""What a test must do differently on Windows."""

import ctypes
import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")
HOME = "USERPROFILE" if WINDOWS else "HOME"


def posix_only(what):
    return pytest.mark.skipif(WINDOWS, reason=f"Windows has no {what}")


changes_a_file_in_use = posix_only("way to change a file that is in use")


def interrupt(process, number):
    """Windows has one signal that can be sent to a process, and it must have been started as `system.DETACHED`."""
    if WINE:
        pytest.skip("wine cannot send a Ctrl-Break to a group of processes")
    process.send_signal(signal.CTRL_BREAK_EVENT if WINDOWS else number)


def symlink(path, target):
    """On Windows only some users may make one, and wine only pretends to."""
    if WINDOWS:
        pytest.skip("needs symbolic links")
    path.symlink_to(target)


def is_private(path):
    if not WINDOWS:
        return not path.stat().st_mode & 0o077
    security, descriptor, text = ctypes.WinDLL("advapi32"), ctypes.create_string_buffer(4096), ctypes.c_wchar_p()
    assert security.GetFileSecurityW(os.fspath(path), 4, descriptor, 4096, ctypes.byref(ctypes.c_ulong()))
    assert security.ConvertSecurityDescriptorToStringSecurityDescriptorW(descriptor, 1, 4, ctypes.byref(text), None)
    others = [sid for sid in re.findall(r";;;([\w-]+)\)", text.value) if sid not in ("SY", "BA")]
    return len(others) <= 1 and all(sid.startswith("S-1-5-21-") or sid == "LA" for sid in others)


def count_open_files():
    return psutil.Process().num_handles() if WINDOWS else psutil.Process().num_fds()


def load_file(path):
    """safetensors' own maps the file, which Windows then lets no one replace."""
    import safetensors.torch

    return safetensors.torch.load(Path(path).read_bytes())
