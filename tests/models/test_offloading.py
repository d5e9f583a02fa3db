"""Layers that stream in from disk, on a CPU."""

import errno
import gc
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from forerun import LLM, ForerunError, SamplingParams, system
from forerun.models import placement, weights
from forerun.utils.files import cache_folder

from support import gguf_files, tiny
from support.families import CASES
from support.scripted import Thicket, results
from support.systems import count_open_files

PROMPTS = [[1, 2, 3], list(range(40))]
PARAMS = SamplingParams(max_tokens=10, logprobs=2, ignore_eos=True)
LAYER_BYTES, TABLE_BYTES = 92_196, 81_432


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("deep"), num_hidden_layers=7)


@pytest.fixture
def all_on_disk(monkeypatch):
    """Also for a model that is too small to gain from it."""

    def place(checkpoint, spec, backend, kind, offload):
        return placement.Placement(0, 1) if offload else placement.Placement(spec.layers)

    monkeypatch.setattr(weights, "place_layers", place)


def collect():
    for thread in threading.enumerate():
        if thread.name == "forerun-offload":
            thread.join()
    gc.collect()


def offloaded(folder, drafter="none", resident=1, **options):
    room = (TABLE_BYTES + (resident + 2.5) * LAYER_BYTES) / 1e9
    return LLM(folder, drafter, device="cpu", offload=True, weights_gb=room, **options)


@pytest.mark.parametrize("resident", [0, 1, 4])
@pytest.mark.parametrize("drafter", ["none", "layerskip:3"])
def test_offloading_changes_no_bit(deep, notices, drafter, resident):
    expected = LLM(deep, drafter, "chain:2", device="cpu").generate(PROMPTS, PARAMS)
    llm = offloaded(deep, drafter, resident, tree="chain:2")
    assert f"{resident} of the 7 layers stay in memory, and the others stream in" in notices
    assert results(llm.generate(PROMPTS, PARAMS)) == results(expected)


@pytest.mark.parametrize("case", CASES)
def test_nor_in_any_family(all_on_disk, tmp_path, case):
    folder = tiny.save(tmp_path, **CASES[case])
    expected = LLM(folder, "none", device="cpu").generate(PROMPTS, PARAMS)
    outputs = LLM(folder, Thicket(expected), "rows:6", device="cpu", offload=True).generate(PROMPTS, PARAMS)
    assert results(outputs) == results(expected)
    assert all(one.stats.tokens_per_pass > 1 for one in outputs)


def test_nor_with_quantised_weights_whose_cache_stays_right(all_on_disk, deep):
    first = LLM(deep, "none", quantize="int4", device="cpu", offload=True).generate(PROMPTS, PARAMS)
    for _ in range(2):  # the second reads the cache
        assert results(LLM(deep, "none", quantize="int4", device="cpu").generate(PROMPTS, PARAMS)) == results(first)


def test_nor_from_gguf_with_several_types_in_a_layer(all_on_disk, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
    path = gguf_files.save(
        tmp_path / "m.gguf", tiny.save(tmp_path / "m", **sizes), lambda name: "Q8_0" if "_v." in name else "Q4_0"
    )
    plain, streamed = (LLM(path, "none", device="cpu", offload=one).generate(PROMPTS, PARAMS) for one in (False, True))
    assert results(streamed) == results(plain)


def test_each_pass_reads_each_layer_once_and_the_file_goes_with_the_model(deep, monkeypatch):
    collect()
    open_files, llm = count_open_files(), offloaded(deep)
    streamer, read, read_at = llm.session.target.weights.streamer, [], system.read_at
    llm.generate([[1]], SamplingParams(max_tokens=1))
    streamer._held[0][1]()
    monkeypatch.setattr(system, "read_at", lambda *arguments: read.append(count := read_at(*arguments)) or count)
    llm.generate([[2]], SamplingParams(max_tokens=3, ignore_eos=True))
    streamer._held[0][1]()
    assert sum(read) == 3 * sum(streamer.sizes)
    assert not list(cache_folder().glob("tmp*"))
    del llm, streamer
    collect()
    assert count_open_files() <= open_files


def test_a_failed_read_is_an_error_and_never_another_layers_weights(deep, monkeypatch):
    llm, expected = offloaded(deep), LLM(deep, "none", device="cpu").generate(PROMPTS, PARAMS)

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(system, "read_at", fail)
        with pytest.raises(ForerunError, match=r"cannot be kept in .*Input/output error"):
            llm.generate(PROMPTS, PARAMS)
    assert results(llm.generate(PROMPTS, PARAMS)) == results(expected)


def test_two_engines_on_the_same_weights_take_turns(deep):
    llm, expected = offloaded(deep), results(LLM(deep, "none", device="cpu").generate(PROMPTS, PARAMS))
    with ThreadPoolExecutor(2) as pool:
        replies = pool.map(lambda one: results(one.generate(PROMPTS, PARAMS)), [llm, llm.with_drafter("none")] * 4)
        assert list(replies) == [expected] * 8


def test_an_interrupt_before_a_read_starts_loses_nothing(deep, monkeypatch):
    llm, expected = offloaded(deep), LLM(deep, "none", device="cpu").generate(PROMPTS, PARAMS)

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("threading.Thread.start", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPTS, PARAMS)
    assert results(llm.generate(PROMPTS, PARAMS)) == results(expected)


def test_a_model_that_does_not_fit_names_offloading_and_then_runs(deep, monkeypatch, notices):
    monkeypatch.setattr("forerun.system.available_memory", lambda: 700_000)
    with pytest.raises(ForerunError, match="set offload=True"):
        LLM(deep, "none", device="cpu")
    llm = LLM(deep, "none", device="cpu", offload=True, max_model_len=32)
    assert "0 of the 7 layers stay in memory, and the others stream in" in notices
    assert len(llm.generate([[1]], PARAMS)[0].token_ids) == 10


def test_what_cannot_be_offloaded_is_refused(deep, monkeypatch):
    with pytest.raises(ForerunError, match="needs a model that runs natively"):
        offloaded(deep, model_impl="transformers")
    with pytest.raises(ForerunError, match="in memory even with every layer offloaded"):
        offloaded(deep, resident=-1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(ForerunError, match=r"GB is free.*FORERUN_CACHE_DIR"):
        offloaded(deep)
