"""The functions of the Windows API that Python's own library does not offer."""

import ctypes
import sys
from ctypes import c_void_p as POINTER  # noqa: N812
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR
from typing import Any

assert sys.platform == "win32"

_kernel, _security = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32"))
_INVALID_HANDLE = HANDLE(-1).value


def _declared(library: ctypes.CDLL, name: str, result: Any, *parameters: Any) -> Any:
    """It raises OSError when it fails."""

    def checked(value: int | None, *_: object) -> int:
        if not value or value == _INVALID_HANDLE:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = library[name]
    function.restype, function.argtypes, function.errcheck = result, parameters, checked  # type: ignore[assignment]
    return function


class Overlapped(ctypes.Structure):
    _fields_ = (("status", POINTER * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))


class SecurityAttributes(ctypes.Structure):
    _fields_ = (("size", DWORD), ("descriptor", POINTER), ("is_inherited", BOOL))


create_file = _declared(_kernel, "CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, POINTER, DWORD, DWORD, HANDLE)
read_file = _declared(_kernel, "ReadFile", BOOL, HANDLE, POINTER, DWORD, POINTER, POINTER)
write_file = _declared(_kernel, "WriteFile", BOOL, HANDLE, POINTER, DWORD, POINTER, POINTER)
lock_file = _declared(_kernel, "LockFileEx", BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, POINTER)
file_information = _declared(_kernel, "GetFileInformationByHandleEx", BOOL, HANDLE, DWORD, POINTER, DWORD)
processor_information = _declared(_kernel, "GetLogicalProcessorInformationEx", BOOL, DWORD, POINTER, POINTER)
memory_status = _declared(_kernel, "GlobalMemoryStatusEx", BOOL, POINTER)
console_mode = _declared(_kernel, "GetConsoleMode", BOOL, HANDLE, POINTER)
set_console_mode = _declared(_kernel, "SetConsoleMode", BOOL, HANDLE, DWORD)

token_information = _declared(_security, "GetTokenInformation", BOOL, HANDLE, DWORD, POINTER, DWORD, POINTER)
open_process_token = _declared(_security, "OpenProcessToken", BOOL, HANDLE, DWORD, POINTER)
sid_as_text = _declared(_security, "ConvertSidToStringSidW", BOOL, POINTER, POINTER)
parse_security = _declared(
    _security, "ConvertStringSecurityDescriptorToSecurityDescriptorW", BOOL, LPCWSTR, DWORD, POINTER, POINTER
)
file_security = _declared(_security, "GetFileSecurityW", BOOL, LPCWSTR, DWORD, POINTER, DWORD, POINTER)
set_file_security = _declared(_security, "SetFileSecurityW", BOOL, LPCWSTR, DWORD, POINTER)
