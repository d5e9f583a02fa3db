"""What must hold on every system. `make test-windows` runs it under wine."""

import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from forerun import LLM, SamplingParams, _native, system
from forerun.errors import ModelError
from forerun.ops import Span, open_backend
from forerun.ops.cpu import CpuProgram
from forerun.server.launch import take_address
from forerun.system.children import ConfinedChild
from forerun.utils.files import write_atomically

from support import gguf_files, tiny
from support.systems import WINDOWS, is_private

SOURCE = Path(__file__).parents[2]
PARAMS = SamplingParams(max_tokens=8, ignore_eos=True)


def test_no_other_code_asks_which_system_it_runs_on():
    signs = r"sys\.platform|os\.name\b|platform\.system|import (fcntl|resource|msvcrt)|_WIN32|__APPLE__|__linux__"
    files = [*SOURCE.glob("src/**/*.py"), *SOURCE.glob("csrc/**/*.*")]
    assert {file.parent.name for file in files if re.search(signs, file.read_text("utf-8"))} == {"system"}


def test_the_cores_and_memory_are_those_of_the_machine():
    assert 1 <= system.usable_cores() <= psutil.cpu_count()
    assert 10**7 < system.available_memory() <= psutil.virtual_memory().total
    assert 10**7 < system.resident_memory(os.getpid())[0] <= 2 * system.peak_memory()
    assert system.processor()


def test_a_private_file_stays_private_when_it_is_replaced(tmp_path):
    write_atomically(path := tmp_path / "grüß 世界", b"one", is_private=True)
    write_atomically(path, b"two\n")
    write_atomically(other := tmp_path / "other", b"")
    assert (path.read_bytes(), is_private(path), sorted(tmp_path.iterdir())) == (b"two\n", True, [path, other])


def test_a_file_is_replaced_once_its_reader_has_done(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    (closing := threading.Timer(0.1, path.open("rb").close)).start()
    write_atomically(path, b"new")
    closing.join()
    assert path.read_bytes() == b"new"


def test_a_lock_is_held_until_its_file_is_closed(tmp_path):
    with (tmp_path / "lock").open("a") as first, (tmp_path / "lock").open("a") as second:
        system.lock(first.fileno())
        (waiter := threading.Thread(target=system.lock, args=[second.fileno()], daemon=True)).start()
        waiter.join(0.2)
        assert waiter.is_alive()
        first.close()
        waiter.join(60)
        assert not waiter.is_alive()


def test_two_servers_cannot_have_one_port():
    with take_address("127.0.0.1", 0) as first:
        first.listen()
        with pytest.raises(ValueError, match="cannot listen"):
            take_address(*first.getsockname())


CHILD = """
import os, sys
print(os.getpid(), flush=True)
for line in sys.stdin:
    print(eval(line), flush=True)
"""


def test_a_child_is_stopped_when_its_time_is_up(tmp_path):
    (program := tmp_path / "child.py").write_text(CHILD)
    child = ConfinedChild(program, "", 2**30, {})
    assert child.ask(b"6 * 7", 60).strip() == b"42"
    assert (child.ask(b"any(iter(int, 1))", 0.2), child.exceeded) == (b"", "time")
    child.end()


def test_a_child_gets_no_more_than_its_memory(tmp_path):
    (program := tmp_path / "child.py").write_text(CHILD)
    child = ConfinedChild(program, "", 2**28, {})
    assert child.ask(b"len(b'a' * 2**24)", 60)
    assert not child.ask(b"len([b'a' * 2**20 + bytes([n % 2]) for n in range(2000)])", 60)
    child.end()


@pytest.mark.skipif(not WINDOWS, reason="only Windows commits memory before it is used")
def test_the_kv_cache_is_committed_as_it_is_used():
    import ctypes

    def is_committed(address):
        region = (ctypes.c_uint32 * 12)()
        assert ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(address), region, ctypes.c_size_t(48))
        return region[8] == 0x1000

    store = _native.KVStore(_native.Device("portable", 1), _native.KVFormat.int16, 2**16, 32, 8, 128)  # 270 GB
    start, size = store.page(0).ctypes.data, _native.KVStore.page_bytes(_native.KVFormat.int16, 32, 8, 128)
    store.move([0], [5 * 32])
    assert [page for page in range(8) if is_committed(start + page * size + size // 2)] == [0, 5]
    store.discard([5])
    assert not is_committed(start + 5 * size + size // 2)


def test_a_model_may_be_anywhere(target, plain, tmp_path):
    """On Windows these paths have a drive's colon."""
    folder = shutil.copytree(target, tmp_path / "My Models" / "größer (1)")
    expected = plain.generate("Hi", PARAMS)[0].token_ids
    for name in (str(folder), folder.as_posix()):
        [done] = LLM(name, f"model:{name}", tree="chain:3").generate("Hi", PARAMS)
        assert (done.token_ids, done.stats.accepted > 0) == (expected, True)
    wide = tiny.save(tmp_path / "wide", **gguf_files.WIDE)
    (files := folder.with_name("as GGUF")).mkdir()
    file = gguf_files.save(files / "model-Q8_0.gguf", wide, lambda _: "Q8_0")
    assert len({LLM(name).generate("Hi", PARAMS)[0].text for name in (file, files, f"{files}:Q8_0")}) == 1
    for missing, cause in (("gone", "there is no folder"), ("gone.gguf", "there is no file")):
        with pytest.raises(ModelError, match=cause):
            LLM(str(folder / missing))


def test_a_pipe_gets_the_same_bytes_on_every_system(target):
    reply = "größer 世界\nzwei"
    command = [sys.executable, "-m", "forerun", "generate", "--model", target, "--regex", reply.replace("\n", r"\n")]
    environment = os.environ | ({} if WINDOWS else {"PYTHONUTF8": "1"})
    done = subprocess.run(command, input="Grüße\r\n".encode(), capture_output=True, env=environment)
    assert done.stdout == f"{reply}\n".encode(), done.stderr


def test_our_cosines_and_sines_are_the_nearest_floats():
    program, frequencies = open_backend("cpu").program(), np.logspace(1, -6, 64, dtype=np.float32)
    out = np.empty((500, 128), np.float32)
    program.rotations(frequencies, 1.0, out)
    for start in (0, 130_000, 4_000_000):
        program.run([Span([0] * 500, start, [0] * 2**17)])
        angles = (np.arange(start, start + 500, dtype=np.float32)[:, None] * frequencies).astype(np.float64)
        assert np.array_equal(out, np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32))


def test_the_doctor_describes_the_machine_and_passes(forerun):
    status, report, _ = forerun("doctor")
    assert (status, system.processor() in report, "FAILED" in report) == (0, True, False)
    assert all(re.search(rf"(?m)^cpu:{name} +ok$", report) for name in _native.instruction_sets())
    assert f"{Path.home()}{os.sep}" not in report


@pytest.mark.parametrize(("error", "cause"), [(1.2, "far from"), (1 + 2**-20, "depend on the other rows")])
def test_the_doctor_finds_a_faulty_product(forerun, monkeypatch, error, cause):
    outputs, linear, run = {}, CpuProgram.linear, CpuProgram.run

    def remembered(program, x, matrix, out, *more, **named):
        linear(program, x, matrix, out, *more, **named)
        outputs[program] = out if x.shape[1] == 512 else out[:0]

    def faulty(program, spans):
        run(program, spans)
        outputs[program] *= error if len(spans[0].tokens) > 7 else 1

    monkeypatch.setattr(CpuProgram, "linear", remembered)
    monkeypatch.setattr(CpuProgram, "run", faulty)
    status, report, _ = forerun("doctor")
    assert (status, cause in report) == (1, True)
