"""A model's files change after it was opened. The result is the model that was opened, or a refusal."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.frontend.args import EngineArgs
from forerun.frontend.session import load_session
from forerun.loader import open_checkpoint
from forerun.loader.tensors.open_file import OpenFile
from forerun.models import weights

from support import families, gguf_files, heads, tiny
from support.scripted import result
from support.systems import changes_a_file_in_use, posix_only

PARAMS = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=1)
PROMPT = list(range(100))


def reply(llm):
    return result(llm.generate([PROMPT], PARAMS)[0])


@pytest.fixture(params=["gguf", "safetensors"])
def models(request, tmp_path, target, sibling):
    """Two models of one shape, each as its name and its file of weights."""
    if request.param == "gguf":
        paths = [Path(gguf_files.save(tmp_path / f"{n}.gguf", folder)) for n, folder in enumerate((target, sibling))]
        return [(path, path) for path in paths]
    folders = [shutil.copytree(folder, tmp_path / str(n)) for n, folder in enumerate((target, sibling))]
    return [(folder, folder / "model.safetensors") for folder in folders]


def load_while(change, name, **options):
    """The change comes between the first layer and the second."""

    def layer(loader, number, build=weights.Layer):
        if number == 1:
            change()
        return build(loader, number)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "Layer", layer)
        return LLM(name, **options)


@pytest.mark.parametrize("quantize", [None, "int8"])
@changes_a_file_in_use
def test_a_file_that_is_replaced_during_the_load_gives_the_old_model_and_spoils_no_cache(models, tmp_path, quantize):
    (name, path), (new_name, new_path) = models
    old, new = (reply(LLM(one, quantize=quantize)) for one in (name, new_name))
    path.touch()  # so that the weight cache is made during the load
    options = {"quantize": quantize, "prompt_cache": tmp_path / "cache"}
    assert reply(load_while(lambda: new_path.replace(path), name, **options)) == old != new
    assert reply(LLM(name, **options)) == new


@changes_a_file_in_use
def test_a_file_that_is_replaced_before_with_drafter_is_not_read(models, tmp_path):
    (name, path), (new_name, new_path) = models
    llm, new = LLM(name, prompt_cache=tmp_path / "cache"), reply(LLM(new_name))
    old = reply(LLM(name))
    new_path.replace(path)
    assert reply(llm.with_drafter("suffix")) == old
    [drafted] = llm.with_drafter("model:self", "chain:3", drafter_options={"model": {"quantize": "int8"}}).generate(
        [PROMPT], PARAMS
    )
    assert (result(drafted), drafted.stats.accepted) == (old, drafted.stats.drafted)
    assert reply(LLM(name, prompt_cache=tmp_path / "cache")) == new


@pytest.mark.parametrize("how", ["overwritten", "truncated"])
@changes_a_file_in_use
def test_a_file_that_is_written_during_the_load_is_refused(models, how):
    (name, path), (_, new_path) = models
    os.utime(path, (0, 0))
    with pytest.raises(ForerunError, match=f"{path} has changed"):
        load_while(lambda: path.write_bytes(new_path.read_bytes() if how == "overwritten" else b""), name)


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors", "tokenizer.json", "chat_template.jinja"])
def test_a_folder_that_changes_between_its_config_and_the_rest_is_refused(target, sibling, tmp_path, filename):
    checkpoint = open_checkpoint(folder := shutil.copytree(target, tmp_path / "model"))
    Path(shutil.copy(Path(sibling, filename), tmp_path / "new")).replace(folder / filename)
    with pytest.raises(ForerunError, match=f"{filename} has changed"):
        load_session(EngineArgs(), checkpoint).checkpoint.tokenizer.get_vocab()


def test_other_files_may_come_and_go(target, plain, tmp_path):
    folder = shutil.copytree(target, tmp_path / "model")
    assert reply(load_while((folder / "log.txt").touch, folder)) == reply(plain)


@changes_a_file_in_use
def test_a_model_that_is_moved_or_deleted_goes_on_as_it_was(tmp_path):
    llm = LLM(tiny.save(tmp_path / "model", **families.CASES["gemma4_text"]))
    before = reply(llm), llm.session.checkpoint.stamp()
    shutil.rmtree((tmp_path / "model").rename(tmp_path / "moved"))
    llm.reset()
    assert (reply(llm), llm.session.checkpoint.stamp()) == before


@pytest.mark.parametrize("how", ["overwritten", "truncated"])
@changes_a_file_in_use
def test_a_table_that_stays_in_its_file_notices_a_write(tmp_path, how):
    folder, new = (tiny.save(tmp_path / str(n), seed=n, **families.CASES["gemma4_text"]) for n in range(2))
    os.utime(path := Path(folder, "model.safetensors"), (0, 0))
    llm = LLM(folder, prompt_cache=tmp_path / "cache")
    path.write_bytes(Path(new, path.name).read_bytes() if how == "overwritten" else b"")
    with pytest.raises(ForerunError, match=f"{path} has changed"):
        reply(llm)
    assert not list((tmp_path / "cache").iterdir())


def test_a_head_drafts_as_before_after_its_file_is_truncated(tmp_path):
    release = shutil.copytree(Path(__file__).parents[1] / "release" / "ce758f3", tmp_path / "release")
    drafter, guesses = f"dflash:{release / 'dspark'}", []
    for llm, seen in [heads.watched(release / "target", drafter) for _ in range(2)]:
        llm.generate([[1, 2, 3]], heads.NARROW)
        guesses.append(seen)
        os.truncate(release / "dspark" / "model.safetensors", 0)
    assert guesses[0]
    heads.assert_same(*guesses)


@changes_a_file_in_use
def test_lost_pages_are_noticed_though_the_file_looks_as_it_did(tmp_path):
    (path := tmp_path / "file").write_bytes(b"\1" * 100_000)
    file, before = OpenFile(path), path.stat()
    mapped = file.array(3, np.dtype(np.uint8), [99_000])
    os.truncate(path, 0)
    assert mapped.sum() == 0
    os.truncate(path, 100_000)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ForerunError, match="can no longer be read"):
        file.check()


@posix_only("SIGBUS")
def test_a_bus_error_elsewhere_still_ends_the_process(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(10_000))
    program = f"""if True:
        import mmap, pathlib, forerun.loader.tensors.open_file as module
        ours = module.OpenFile(path := pathlib.Path({str(path)!r})).data()
        theirs = mmap.mmap((file := path.open("r+b")).fileno(), 0)
        file.truncate(0)
        theirs[5000]"""
    assert subprocess.run([sys.executable, "-c", program]).returncode in (-signal.SIGBUS, 1)  # 1 under a sanitizer


def test_the_weight_cache_follows_every_option_of_the_config(tmp_path, monkeypatch):
    folder = tiny.save(tmp_path, **families.CASES["deepseek_v3"])
    first = reply(LLM(folder, quantize="int8"))
    tiny.edit_json(tmp_path / "config.json", rope_interleave=False)
    second = reply(LLM(folder, quantize="int8"))
    monkeypatch.setenv("FORERUN_WEIGHT_CACHE_GB", "0")
    monkeypatch.setenv("FORERUN_CACHE_DIR", str(tmp_path / "empty"))
    assert first != second == reply(LLM(folder, quantize="int8"))
