import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from forerun.ops import PAGE_SLOTS, KVFormat, KVShape, Span, WeightFormat

from support.devices import exact_devices
from support.operators import apply, flat, opened, randn, same_bits
from support.systems import posix_only

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def bound_product(backend, seed=0):
    x, out, program = randn(3, 256, seed=seed), torch.zeros(3, 900), backend.program()
    program.linear(x, backend.matrix([randn(900, 256)]), out)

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


CPUS = [device for device in exact_devices() if device.startswith("cpu")]


@pytest.mark.parametrize("device", CPUS)
@pytest.mark.parametrize("quantize", [None, WeightFormat.INT8, WeightFormat.INT4])
@pytest.mark.parametrize("rows", [1, 7, 120])
def test_a_product_that_is_cut_into_slices_keeps_its_bits(device, quantize, rows):
    x, weights, results = randn(rows + 1, 4100), randn(130, 4100).bfloat16(), []
    for threads in (1, 5, 48):
        backend = opened(device, threads)
        matrix = backend.matrix([weights], quantize)
        results.append(apply(backend, lambda program, out, w=matrix: program.linear(x, w, out), 130, flat(rows)))
    assert all(same_bits(one, results[0]) for one in results)


@pytest.mark.parametrize("device", CPUS)
@pytest.mark.parametrize(("parents", "window"), [([], 0), ([-1, -1, 0, 1, 2], 0), ([-1, 0], 700)])
@pytest.mark.parametrize("dtype", [KVFormat.INT16, KVFormat.INT8, KVFormat.FLOAT32])
def test_and_so_does_attention(device, parents, window, dtype):
    length, dim, rows, results = 2046, 70, len(parents) + 1, []
    qkv, pages = randn(length, 5 * dim), range(length // PAGE_SLOTS + 2)
    for threads in (1, 5, 48):
        backend = opened(device, threads)
        store, filling = backend.kv_store(KVShape(1, 1, dim, dtype), len(pages)), backend.program()
        filling.cache_kv(qkv, store, 0)
        filling.run([Span([0] * length, 0, pages)])

        def record(program, out, store=store):
            program.attention(qkv, store, 0, 0.2, out, window, sinks=randn(3).numpy())

        results.append(apply(backend, record, 3 * dim, [Span([0] * rows, length, pages, parents)]))
    assert all(same_bits(one, results[0]) for one in results)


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
@posix_only("fork")
def test_a_forked_child_works_without_the_helpers():
    run = bound_product(opened(threads=3))
    expected = run()
    if (child := os.fork()) == 0:
        same = run() == expected
        del run
        os._exit(0 if same else 1)
    assert os.waitpid(child, 0)[1] == 0
