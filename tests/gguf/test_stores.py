"""Ollama's store, and a list of models among which some are damaged."""

import json
import shutil
import struct
from pathlib import Path

import pytest

from forerun import LLM, ForerunError
from forerun.frontend import inventory
from forerun.loader import open_checkpoint
from forerun.loader.gguf import ollama_store

from support import gguf_files, hub, tiny
from support.loaded import Loaded
from support.operators import same_bits
from support.stores import NEW, OLD, add, blob, manifest, manifest_list, path_of, state
from support.systems import symlink


@pytest.fixture(scope="module")
def files(target, tmp_path_factory):
    """Each has its letter as its name inside."""
    folder = tmp_path_factory.mktemp("files")
    return {name: gguf_files.save(folder / f"{name}.gguf", target, keys={"general.name": name}) for name in "abc"}


@pytest.fixture(autouse=True)
def server(tmp_path):
    with hub.running(tmp_path / "cache") as server:
        yield server


@pytest.fixture
def store(tmp_path):
    return tmp_path / "ollama"


def opened(name):
    checkpoint = open_checkpoint(name)
    return checkpoint._title if checkpoint.is_gguf else "safetensors"


def listed(forerun):
    status, out, _ = forerun("models", "--json")
    assert status == 0
    return {one["name"]: one for one in json.loads(out)["models"]}


@pytest.mark.parametrize("library", [OLD, NEW])
def test_the_store_is_read_and_not_changed(store, files, notices, library):
    layout, host, _ = library.split("/")
    add(store, f"{library}/tiny/latest", first := manifest(store, files["a"], others=["template", "draft"]))
    add(store, f"{layout}/{host}/someone/tiny/1b-q4_K_M", manifest(store, files["b"], others=["system", "params"]))
    add(store, f"{layout}/hf.co/someone/Tiny-GGUF/Q4_K_M", manifest(store, files["c"]))
    add(store, f"{library}/tuned/latest", manifest(store, files["a"], others=["adapter"]))
    before, file = state(store), path_of(store, first["layers"][0]["digest"])
    names = "ollama:tiny", "ollama:library/Tiny:latest", "ollama:ollama.com/library/tiny", file
    assert {*map(opened, names), opened("https://ollama.com/library/tiny")} == {"a"}
    assert not notices
    assert opened("ollama:someone/tiny:1b-q4_k_m") == "b"
    assert opened("ollama:hf.co/someone/Tiny-GGUF:Q4_K_M") == "c"
    with pytest.raises(ForerunError, match="has a LoRA adapter"):
        opened("ollama:tuned")
    assert state(store) == before
    file.unlink()
    with pytest.raises(ForerunError, match="is missing from"):
        opened("ollama:tiny")


def test_a_list_gives_the_build_that_ollama_runs(store, files, forerun):
    a, b, c = (manifest(store, file) for file in files.values())
    mlx = manifest(store, others=["tensor", "json"])
    add(store, f"{OLD}/tiny/both", c)
    add(store, f"{NEW}/tiny/both", manifest_list(store, mlx=mlx, ggml=a, llamacpp=b))
    add(store, f"{NEW}/tiny/one", manifest_list(store, llamacpp=None, mlx=mlx, ggml=a))
    add(store, f"{NEW}/tiny/inline", manifest_list(store) | {"manifests": [c | {"runner": "ggml"}]})
    add(store, "manifests-v2/localhost%3A5000/me/tiny/latest", b)
    add(store, f"{NEW}/tiny/mlx", manifest_list(store, llamacpp=None, mlx=mlx))
    add(store, f"{NEW}/tiny/none", manifest_list(store, llamacpp=None))
    found = listed(forerun)
    assert "as tensors for MLX" in found.pop("ollama:tiny:mlx")["reason"]
    assert "run `ollama pull tiny:none`" in found.pop("ollama:tiny:none")["reason"]
    assert {name: opened(name) for name in found} == {
        "ollama:tiny:both": "b",
        "ollama:tiny:one": "a",
        "ollama:tiny:inline": "c",
        "ollama:localhost:5000/me/tiny:latest": "b",
    }


def test_the_renderer_is_that_of_the_tag_or_of_the_file(store, files):
    plain = manifest(store, files["a"])
    add(store, f"{OLD}/tiny/plain", plain)
    config = {"config": {"digest": blob(store, {"renderer": "qwen3-vl-thinking"})}}
    add(store, f"{NEW}/tiny/thinking", manifest_list(store, ggml=plain | config))
    file = path_of(store, plain["layers"][0]["digest"])
    found = [
        ollama_store.chat_format(name, file).renderer for name in ("ollama:tiny:plain", "tiny:thinking", str(file))
    ]
    assert found == ["", "qwen3-vl-thinking", "qwen3-vl-thinking"]
    assert not any(ollama_store.chat_format(files["a"], Path(files["a"])))


def test_a_split_model_has_a_layer_for_each_part(store, target, tmp_path, forerun):
    gguf_files.save(tmp_path / "split/tiny.gguf", target, split_max_tensors=12)
    add(store, f"{NEW}/tiny/latest", manifest(store, *(parts := sorted((tmp_path / "split").iterdir()))))
    assert same_bits(Loaded("ollama:tiny").logits(), Loaded(target).logits())
    assert (len(parts), listed(forerun)["ollama:tiny:latest"]["bytes"]) == (3, sum(one.stat().st_size for one in parts))


def test_the_services_stores_are_searched_after_the_users(tmp_path, files, monkeypatch):
    assert {"/var/snap/ollama/common/models", "/var/lib/ollama"} < set(ollama_store._STORES)
    places = [one if one.startswith("~") else f"{tmp_path}{one}" for one in ollama_store._STORES]
    monkeypatch.setattr(ollama_store, "_STORES", places)
    monkeypatch.delenv("OLLAMA_MODELS")
    for number, store in enumerate(Path(place).expanduser() for place in places):
        for tag in (number, "shared"):
            add(store, f"{OLD}/tiny/{tag}", manifest(store, files["b" if number else "a"]))
    assert [opened(f"ollama:tiny:{tag}") for tag in ("shared", *range(len(places)))] == [
        "a",
        "a",
        *"b" * (len(places) - 1),
    ]


def test_a_name_in_the_store_needs_no_prefix_and_no_network(store, files, server, notices):
    add(store, f"{NEW}/mario/latest", manifest(store, files["a"]))
    add(store, f"{OLD}/mario/1b", manifest(store, files["b"]))
    add(store, "manifests/registry.ollama.ai/someone/mario/1b", manifest(store, files["b"]))
    add(store, "manifests/hf.co/someone/Tiny-GGUF/Q8_0", manifest(store, files["c"]))
    add(store, "manifests/hf.co/someone/Tiny-GGUF/latest", manifest(store, files["a"]))
    names = {"mario": "a", "Mario:1b": "b", "someone/mario:1b": "b", "hf.co/someone/Tiny-GGUF": "a"}
    names |= {"hf.co/someone/Tiny-GGUF:Q8_0": "c", "someone/Tiny-GGUF:Q8_0": "c"}
    assert {name: opened(name) for name in names} == names
    assert (notices[0], server.requests) == ("using ollama:mario:latest", [])


def test_a_folder_or_the_hubs_model_of_the_same_name_comes_first(store, files, server, target, tmp_path, monkeypatch):
    add(store, f"{OLD}/mario/latest", manifest(store, files["a"]))
    add(store, "manifests/registry.ollama.ai/someone/mario/latest", manifest(store, files["a"]))
    assert opened("someone/mario") == "a"
    assert opened(server.publish("someone/mario", target)) == "safetensors"
    monkeypatch.chdir(shutil.copytree(target, tmp_path / "mario").parent)
    assert opened("mario") == "safetensors"


def cached(tmp_path, name, source):
    return shutil.copytree(source, tmp_path / f"cache/models--someone--{name}/snapshots/{'0' * 40}")


BAD_CONFIGS = [
    ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
    ({"num_hidden_layers": 1e9}, "num_hidden_layers is 1000000000"),
    ({"num_hidden_layers": 4}, "layers"),
    ({"head_dim": 2 * 10**9}, "head_dim is"),
    ({"head_dim": None, "hidden_size": 10**12}, "hidden_size is"),
    ({"vocab_size": 10**400}, "vocab_size is"),
    ({"vocab_size": 300}, "embed_tokens"),
    ({"model_type": "gpt2", "n_layer": 10**9, "num_hidden_layers": 10**9}, "is 1000000000"),
    ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**9}}, "num_hidden_layers is"),
    ({"model_type": "cohere2", "num_hidden_layers": 10**9}, "num_hidden_layers is"),
    ({"model_type": "olmo", "num_labels": 10**9}, "num_labels is"),
]


def test_a_config_with_absurd_counts_is_listed_as_not_running_and_is_refused(target, tmp_path, forerun):
    cached(tmp_path, "good", target)
    folders = [cached(tmp_path, number, target) for number in range(len(BAD_CONFIGS))]
    for folder, (changes, _) in zip(folders, BAD_CONFIGS, strict=True):
        tiny.edit_json(folder / "config.json", **changes)
    found = listed(forerun)
    assert found["someone/good"]["runs"] == "natively"
    for number, (_, cause) in enumerate(BAD_CONFIGS):
        assert (found[f"someone/{number}"]["runs"], cause in found[f"someone/{number}"]["reason"]) == ("no", True)
        with pytest.raises(ForerunError, match=cause):
            LLM(folders[number])


def test_damaged_files_and_links_hide_no_other_model(store, files, target, tmp_path, forerun, monkeypatch):
    cached(tmp_path, "good", target)
    for name, link in {"dangling": "gone", "looping": "model.safetensors", "folder": "."}.items():
        (weights := cached(tmp_path, name, target) / "model.safetensors").unlink()
        symlink(weights, link)
    (cached(tmp_path, "nested", target) / "config.json").write_text("[" * 100_000)
    (cached(tmp_path, "header", target) / "model.safetensors").write_bytes(b"\xff" * 64)
    (tmp_path / "counts").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 2**62, 2**62))
    add(store, f"{OLD}/counts/latest", manifest(store, tmp_path / "counts"))
    deep = gguf_files.save(tmp_path / "deep.gguf", target, keys={"llama.block_count": 10**9})
    add(store, f"{OLD}/deep/latest", manifest(store, deep))
    add(store, f"{OLD}/list/latest", [])
    add(store, f"{NEW}/dangling/latest", {"layers": 1}).resolve().unlink()
    bad = {name: one for name, one in listed(forerun).items() if name != "someone/good"}
    assert [one["runs"] for one in bad.values()] == ["no"] * 9
    for name in (name for name in bad if name.startswith("ollama:")):
        with pytest.raises(ForerunError):
            LLM(name)
    monkeypatch.setattr(inventory, "native_spec", lambda *_: [0] * 2**62)
    assert "MemoryError" in listed(forerun)["someone/good"]["reason"]
