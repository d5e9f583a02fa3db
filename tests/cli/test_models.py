"""`forerun pull` and `forerun rm`, the revision that a server keeps, and what else a day's use needs."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

from forerun import LLM, SamplingParams
from forerun.drafters.auto import known
from forerun.frontend.settings import ModelSettings, ServerArgs
from forerun.server.launch import serving

from support import gguf_files, hub, tiny
from support.stores import OLD, add, manifest, state
from support.systems import HOME, symlink


@pytest.fixture(autouse=True)
def online(tmp_path, monkeypatch):
    monkeypatch.setenv(HOME, str(tmp_path / "home"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("FORERUN_CACHE_DIR", str(tmp_path / "own"))
    with hub.running(tmp_path / "hub") as server:
        yield server


def listed(forerun):
    return json.loads(forerun("models", "--json")[1])


def test_pull_fetches_the_drafter_that_auto_chooses(forerun, online, target, tmp_path, monkeypatch):
    small = known.Known(
        online.publish("someone/small", tiny.save(tmp_path / "small", num_hidden_layers=1)), 1e-6, 0.001
    )
    monkeypatch.setattr(known, "table", lambda: {"head": [], "sibling": [small], "general": []})
    status, output, _ = forerun("pull", online.publish("someone/large", target))
    assert (status, output) == (0, "someone/large is ready, with the drafter suffix+model:someone/small.\n")
    online.status = 503
    assert LLM("someone/large").session.drafter_name == "suffix+model:someone/small"
    status, _, errors = forerun("pull", "someone/large")
    assert (status, "cannot be asked for a newer revision" in errors) == (1, True)


@pytest.mark.parametrize("file", ["", ":tiny.gguf"])
def test_a_server_keeps_its_revision_until_it_is_pulled(forerun, online, tmp_path, file):
    def publish(seed):
        folder = Path(tiny.save(tmp_path / str(seed), seed=seed))
        gguf_files.save(folder / "tiny.gguf", folder)
        return online.publish("someone/tiny", folder) + file

    def text(session):
        return session.complete(session.requests([[1, 2]], SamplingParams(max_tokens=9)))[0].token_ids

    def served():
        with serving(ModelSettings("m", {"model": name}), ServerArgs(), False) as service:
            return text(service.catalog.session)

    name = publish(0)
    old = served()
    publish(5)
    assert served() == old != (new := text(LLM(name, revision="main").session))
    assert served() == old
    assert all(one.refs for one in next(iter(huggingface_hub.scan_cache_dir(tmp_path / "hub").repos)).revisions)
    assert forerun("pull", name)[0] == 0
    assert served() == new


def test_rm_asks_and_deletes_only_that_model(forerun, online, target, tmp_path, monkeypatch):
    both = Path(shutil.copytree(target, tmp_path / "both"))
    for kind in ("F32", "F16"):
        gguf_files.save(both / f"tiny-{kind}.gguf", target, kind)
    names = [online.publish("someone/both", both), "someone/both:tiny-F16.gguf", "someone/both:tiny-F32.gguf"]
    for name in names:
        LLM(name, "none")
    before = state(tmp_path / "hub")
    assert "add --yes" in forerun("rm", names[0], stdin=b"y\n")[2]
    assert "did you mean someone/both" in forerun("rm", "-y", names[1], "someone/bth")[2]
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["forerun.cli.models"], "is_piped", lambda: False)
        status, _, errors = forerun("rm", names[0], stdin=b"n\n")
        assert (status, "Delete?" in errors, state(tmp_path / "hub")) == (1, True, before)
        assert forerun("rm", "someone/both:f16", stdin=b"y\n")[0] == 0
    assert forerun("rm", "--yes", names[0])[0] == 0
    assert [one["name"] for one in listed(forerun)["models"]] == names[2:]
    kept = [path.lstat().st_size for path in tmp_path.glob("hub/models--*/**/*")]  # Windows may have no links to blobs
    assert [size for size in kept if size > 1e5] == [(both / "tiny-F32.gguf").stat().st_size]
    online.status = 503
    assert LLM(names[2]).generate("a", SamplingParams(max_tokens=1))
    assert (forerun("rm", "--yes", names[2])[0], list(tmp_path.glob("hub/models--*"))) == (0, [])


def test_rm_never_touches_another_programs_files(forerun, target, tmp_path):
    (folder := tmp_path / "home/.lmstudio/models/someone/tiny").mkdir(parents=True)
    add(
        store := tmp_path / "ollama", f"{OLD}/mario/latest", manifest(store, gguf_files.save(folder / "a.gguf", target))
    )
    before = state(tmp_path)
    for name, cause in [
        ("mario", "run `ollama rm mario:latest`"),
        ("someone/tiny:a.gguf", "LM Studio's"),
        (target, "no model"),
    ]:
        status, _, errors = forerun("rm", "--yes", name)
        assert (status, cause in errors, state(tmp_path)) == (1, True, before)


def test_rm_takes_no_name_that_is_in_doubt_and_nothing_that_is_not_the_models(forerun, online, target, tmp_path):
    (folder := tmp_path / "files").mkdir()
    for name in ("a-F32.gguf", "b-F32.gguf"):
        gguf_files.save(folder / name, target, keys={"general.name": name})
        LLM(online.publish("someone/two", folder) + f":{name}", "none")
    LLM(online.publish("someone/tiny", target), "none")
    add(store := tmp_path / "ollama", f"{OLD}/../someone/tiny/latest", manifest(store, folder / name))
    (studio := tmp_path / "home/.lmstudio/models/other/linked").mkdir(parents=True)
    symlink(studio / "a.gguf", next(tmp_path.glob("hub/*two/snapshots/*/a-F32.gguf")).resolve())
    before = state(tmp_path)
    for name, cause in [
        ("ollama:someone/tiny:latest", "is Ollama's"),
        ("Someone/Tiny", "name one of those"),
        ("someone/two:F32", "name one of those"),
        ("someone/two", "name one of those"),
        ("someone/two:a-F32.gguf", "is a link to the files of"),
    ]:
        status, _, errors = forerun("rm", "--yes", name)
        assert (status, cause in errors, state(tmp_path)) == (1, True, before), errors
    (other := next(tmp_path.glob("hub/*tiny/snapshots/*")) / "model.onnx").write_text("another program's")
    assert (forerun("rm", "--yes", "someone/tiny")[0], other.exists()) == (0, True)
    assert [one.name for one in other.parent.glob("*.safetensors")] == []


def test_our_own_caches_are_listed_and_can_be_deleted(forerun, tmp_path):
    LLM(tiny.save(tmp_path / "model", hidden_size=96, intermediate_size=64, head_dim=32), quantize="int8")
    (tmp_path / "own/notes.txt").write_text("the user's own")
    assert [one["name"] for one in listed(forerun)["caches"] if one["bytes"]] == ["quantised weights", "measured costs"]
    assert f"quantised weights: 0.00 GB in {tmp_path / 'own'}" in forerun("models")[1]
    assert forerun("rm", "--caches", "--yes")[0] == 0
    assert [path.name for path in (tmp_path / "own").iterdir()] == ["notes.txt"]


def test_generate_takes_a_model_and_files(forerun, target, plain, tmp_path):
    def prompt(*arguments, **more):
        output = forerun("generate", target, *arguments, "--json", "--max-tokens", 1, **more)[1]
        return (
            plain.tokenizer.decode(json.loads(output)["prompt_token_ids"]).removeprefix("user: ").partition("<end>")[0]
        )

    (a := tmp_path / "a.txt").write_text("uno\nmás\n", "utf-16", newline="\r\n")
    (b := tmp_path / "b.txt").write_text("two")
    assert prompt("Why?", "-f", a) == "uno\nmás\n\nWhy?"
    assert prompt("Why?", "-f", a, "-f", b, stdin=b"piped") == "a.txt:\nuno\nmás\n\nb.txt:\ntwo\n\npiped\n\nWhy?"
    assert (prompt("", "-f", b), prompt("Why?", "-f", "-", stdin=b"piped")) == ("two", "piped\n\nWhy?")
    assert prompt("-f", b) == prompt(stdin=b"two") == "two"
    assert "cannot be read" in forerun("generate", target, "Why?", "-f", tmp_path / "none")[2]
    assert "two models" in forerun("generate", target, "Why?", "-m", "other")[2]


@pytest.mark.parametrize("command", ["serve", "generate", "chat"])
def test_help_has_the_everyday_flags_first(forerun, command):
    _, everyday, *others = re.split(r"\n\S.*:\n", forerun(command, "--help")[1])[1:]
    assert ("--temperature" in everyday, "--kv-dtype" in everyday, len(others) >= 4) == (True, False, True)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_the_unit_passes_systemds_check(tmp_path):
    (tmp_path / "home/.local/bin").mkdir(parents=True)
    symlink(tmp_path / "home/.local/bin/forerun", Path(sys.executable).with_name("forerun"))
    (runtime := tmp_path / "run").mkdir()
    unit = Path(__file__).parents[2] / "docs/forerun.service"
    command = ["env", f"XDG_RUNTIME_DIR={runtime}", "systemd-analyze", "--user", "verify", unit]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
