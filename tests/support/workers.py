"""What the processes of pytest-xdist share: the cores, and files that take long to make."""

import json
import os
import tempfile
from pathlib import Path

from filelock import FileLock

_FOLDER = "FORERUN_TEST_FOLDER"
if _FOLDER not in os.environ:  # the first process imports this before it starts the others
    _scratch = tempfile.TemporaryDirectory()
    os.environ[_FOLDER] = _scratch.name


def made_once(name, make):
    """What `make(folder)` returned, in whichever process asked first."""
    folder = Path(os.environ[_FOLDER], name)
    with FileLock(f"{folder}.lock"):
        if not (result := Path(f"{folder}.json")).exists():
            result.write_text(json.dumps(make(Path(tempfile.mkdtemp(dir=folder.parent)))))
    return json.loads(result.read_text())


def take_share_of_cores():
    """Otherwise each process would start a thread for every core, and those would spin in each other's way."""
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        if hasattr(os, "sched_setaffinity"):
            cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
            os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: count] or cores)
