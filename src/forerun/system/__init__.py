"""All that Forerun's Python asks of the operating system. No other module tests which one it runs on.

`linux` and `macos` have the cores and memory, and `posix` the files, processes and console. `windows` has them all.
"""

import os
import sys
from pathlib import Path

if sys.platform == "win32":
    from forerun.system import windows as _machine
    from forerun.system import windows as _os
elif sys.platform == "darwin":
    from forerun.system import macos as _machine
    from forerun.system import posix as _os
else:
    from forerun.system import linux as _machine
    from forerun.system import posix as _os

processor = _machine.processor
usable_cores = _machine.usable_cores
available_memory = _machine.available_memory
address_space = _machine.address_space
release_freed_memory = _machine.release_freed_memory
resident_memory = _machine.resident_memory
peak_memory = _machine.peak_memory
GPU_DRIVER = _machine.GPU_DRIVER

open_shared = _os.open_shared
open_private = _os.open_private
open_uncached = _os.open_uncached
read_at = _os.read_at
write_at = _os.write_at
native_handle = _os.native_handle
changed_ns = _os.changed_ns
copy_permissions = _os.copy_permissions
replace = _os.replace
link = _os.link
lock = _os.lock

after_fork = _os.after_fork
DETACHED = _os.DETACHED
stop_signals = _os.stop_signals
cause_of_death = _os.cause_of_death
prepare_listener = _os.prepare_listener
prepare_console = _os.prepare_console
has_unread_input = _os.has_unread_input
is_broken_pipe = _os.is_broken_pipe
NO_INPUT = _os.NO_INPUT


def user_folder(kind: str) -> Path:
    """Forerun's own "cache" or "config" folder. The XDG variables name it on any system."""
    if home := os.environ.get(f"XDG_{kind.upper()}_HOME"):
        return Path(os.path.expanduser(home)) / "forerun"  # noqa: PTH111 (pathlib's raises for an unknown user)
    import platformdirs

    folders = platformdirs.PlatformDirs("forerun", appauthor=False)
    return folders.user_cache_path if kind == "cache" else folders.user_config_path
