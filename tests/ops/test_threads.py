import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support.operators import flat, opened, randn

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def bound_product(backend, seed=0):
    x, out, program = randn(3, 64, seed=seed), torch.zeros(3, 900), backend.program()
    program.linear(x, backend.matrix([randn(900, 64)]), out)

    def run():
        out.numpy().fill(0)
        program.run(flat(3))
        return out.numpy().tobytes()

    return run


def thread_ids():
    return {task.name for task in Path("/proc/self/task").iterdir()}


def eventually(condition):
    return any(condition() or time.sleep(0.01) for _ in range(3000))


@pytest.mark.parametrize("threads", [2, 7, 40])
def test_every_task_runs_once_however_many_threads(threads):
    expected, run = bound_product(opened(threads=1))(), bound_product(opened(threads=threads))
    assert all(run() == expected for _ in range(300))


def test_python_threads_can_share_a_backend():
    backend = opened(threads=2)
    runs = [bound_product(backend, seed) for seed in range(4)]
    expected = [{run()} for run in runs]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda run: {run() for _ in range(200)}, runs)) == expected


@linux
def test_helpers_sleep_when_idle_and_end_with_their_backend():
    before = thread_ids()
    backend = opened(threads=3)
    helpers = thread_ids() - before
    assert len(helpers) == 2
    bound_product(backend)()
    assert eventually(lambda: all(") S " in Path(f"/proc/self/task/{id_}/stat").read_text() for id_ in helpers))
    del backend
    assert eventually(lambda: not helpers & thread_ids())


@linux
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_works_without_the_helpers():
    run = bound_product(opened(threads=3))
    expected = run()
    if (child := os.fork()) == 0:
        same = run() == expected
        del run
        os._exit(0 if same else 1)
    assert os.waitpid(child, 0)[1] == 0
