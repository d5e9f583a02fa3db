"""Each way to name a GGUF file, and the list of the models on a machine."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, scan_cache_dir

from forerun import ForerunError
from forerun.loader import open_checkpoint
from forerun.loader.gguf.names import named_file

from support import gguf_files, hub, tiny
from support.loaded import Loaded
from support.operators import same_bits
from support.stores import OLD, add, manifest, state

REPOSITORY = "someone/Tiny-GGUF"
FILES = [
    "Tiny-BF16.gguf",
    "Tiny-F16.gguf",
    "Tiny-Q4_K_M.gguf",
    "Tiny-UD-Q4_K_XL.gguf",
    "mmproj-F32.gguf",
    "tiny.q8_0.gguf",
]


def save(path, target, **options):
    """Its name inside says which file it is."""
    return gguf_files.save(path, target, keys={"general.name": Path(path).name}, **options)


def opened(name, **options):
    checkpoint = open_checkpoint(name, **options)
    return checkpoint._title if checkpoint.is_gguf else checkpoint.original_name


@pytest.fixture(scope="module")
def published(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    for name in FILES:
        save(folder / name, target)
    save(folder / "Q6_K/Tiny-Q6_K.gguf", target, split_max_tensors=12)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


@pytest.fixture(autouse=True)
def server(published, tmp_path):
    with hub.running(tmp_path / "cache") as server:
        server.publish(REPOSITORY, published)
        yield server


def downloads(tmp_path):
    return sorted(path.name for path in (tmp_path / "cache").glob("*/snapshots/**/*") if path.is_file())


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("Q4_K_M", "Tiny-Q4_K_M.gguf"),
        ("f16", "Tiny-F16.gguf"),
        ("Q4_K_XL", "Tiny-UD-Q4_K_XL.gguf"),
        ("Q8_0", "tiny.q8_0.gguf"),
        ("Tiny-BF16.gguf", "Tiny-BF16.gguf"),
    ],
)
def test_only_the_named_file_is_downloaded_and_only_once(server, published, tmp_path, tag, expected):
    assert opened(f"{REPOSITORY}:{tag}") == opened(f"{published}:{tag}") == expected
    assert downloads(tmp_path) == [expected]
    server.requests.clear()
    assert opened(f"{REPOSITORY}:{tag}") == opened(f"hf.co/{REPOSITORY}:{tag}") == expected
    assert not server.requests


def test_without_a_tag_it_is_q4_k_m(server, published, notices):
    server.publish("someone/plainly-named", published)
    assert {opened(name) for name in (REPOSITORY, "someone/plainly-named", published)} == {"Tiny-Q4_K_M.gguf"}
    assert f"using Tiny-Q4_K_M.gguf of {REPOSITORY}" in notices[1] + notices[0]


def test_a_repository_that_has_safetensors_too_keeps_loading_those(server, target, tmp_path):
    save(Path(shutil.copytree(target, tmp_path / "both")) / "Tiny-Q4_K_M.gguf", target)
    name = server.publish("someone/Both-GGUF", tmp_path / "both")
    for _ in range(2):
        assert opened(f"{name}:Q4_K_M") == "Tiny-Q4_K_M.gguf"
        assert opened(name) == "Both-GGUF"
    assert opened(tmp_path / "both") == "both"


def test_a_revision_asks_the_hub_for_a_newer_file(server, target, tmp_path):
    opened(f"{REPOSITORY}:Q4_K_M")
    server.publish(REPOSITORY, Path(save(tmp_path / "new/New-Q4_K_M.gguf", target)).parent)
    assert opened(f"{REPOSITORY}:Q4_K_M") == "Tiny-Q4_K_M.gguf"
    assert opened(f"{REPOSITORY}:Q4_K_M", revision="main") == opened(f"{REPOSITORY}:Q4_K_M") == "New-Q4_K_M.gguf"


def test_a_split_model_opens_by_any_part_and_needs_them_all(published, target, tmp_path):
    parts, expected = (
        sorted(Path(shutil.copytree(published / "Q6_K", tmp_path / "split")).iterdir()),
        Loaded(target).logits(),
    )
    for name in (f"{REPOSITORY}:Q6_K", f"{REPOSITORY}:{parts[0].name}", parts[0], parts[2], tmp_path / "split"):
        assert same_bits(Loaded(name).logits(), expected)
    assert downloads(tmp_path) == [part.name for part in parts]
    next((tmp_path / "cache").glob(f"*/snapshots/*/Q6_K/{parts[1].name}")).unlink()
    assert same_bits(Loaded(f"{REPOSITORY}:Q6_K").logits(), expected)
    parts[1].unlink()
    with pytest.raises(ForerunError, match=r"00002-of-00003\.gguf is missing"):
        opened(parts[0])
    with pytest.raises(ForerunError, match="is part 3 of 3, and its name does not say so"):
        opened(parts[2].rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (f"{REPOSITORY}:Q4_K", "no GGUF file that matches 'Q4_K'; after a colon, name one of Q6_K/Tiny-Q6_K-00001"),
        (f"{REPOSITORY}:F32", "no GGUF file that matches 'F32'"),
        (f"{REPOSITORY}/Tiny-F16.gguf", "is named as OWNER/MODEL:FILE.gguf"),
        ("missing.gguf", "there is no file missing.gguf"),
        ("someone/missing:Q4_K_M", "there is no model someone/missing"),
        ("llama3:8b", "run `ollama pull llama3:8b`"),
        ("ollama:missing", "run `ollama pull missing:latest`"),
    ],
)
def test_a_name_of_nothing_is_refused(tmp_path, name, cause):
    with pytest.raises(ForerunError) as caught:
        opened(name)
    assert cause in str(caught.value)
    assert not downloads(tmp_path)


def test_without_the_hub_only_a_copy_opens(server, notices):
    opened(f"{REPOSITORY}:F16")
    server.status = 503
    assert opened(f"{REPOSITORY}:F16") == opened(REPOSITORY) == "Tiny-F16.gguf"
    assert "on this machine, since the Hugging Face Hub fails to send" in notices[-1]
    with pytest.raises(ForerunError, match="503"):
        opened(f"{REPOSITORY}:Q8_0")


@pytest.mark.parametrize("is_moved", [False, True])
def test_lm_studios_copy_saves_the_download(server, published, tmp_path, is_moved):
    (home := tmp_path / "home/.lmstudio").mkdir(parents=True)
    models = tmp_path / "elsewhere" if is_moved else home / "models"
    if is_moved:
        (home / "settings.json").write_text(json.dumps({"downloadsFolder": str(models)}))
    shutil.copytree(published, models / REPOSITORY)
    before = state(models)
    assert opened(f"{REPOSITORY}:Q8_0") == "tiny.q8_0.gguf"
    assert (server.requests, state(models)) == ([], before)


def test_damaged_settings_of_lm_studio_cost_only_a_notice(published, tmp_path, notices, forerun):
    shutil.copytree(published, (home := tmp_path / "home/.lmstudio") / "models" / REPOSITORY)
    (home / "settings.json").write_text('{"downloadsFo')
    assert opened(f"{REPOSITORY.upper()}:F16") == "Tiny-F16.gguf"
    assert "only LM Studio's usual folder is searched" in notices[0]
    assert forerun("models")[0] == 0
    with pytest.raises(ForerunError, match="there is no model someone/missing"):
        opened("someone/missing")


def test_odd_names_open_the_right_file(server, target, tmp_path, notices):
    for name in ("A-Q4_0.gguf", "B-Q4_0.gguf", "A-Q5_0-imatrix.gguf", "A.imatrix.gguf"):
        save(tmp_path / "odd" / name, target)
    repository = server.publish("someone/model.gguf", tmp_path / "odd")
    assert opened(f"{repository}:Q5_0") == "A-Q5_0-imatrix.gguf"
    assert opened(f"{repository}:Q4_0") == "A-Q4_0.gguf"
    assert "A-Q4_0.gguf, B-Q4_0.gguf all match Q4_0" in notices[-1]


def test_the_list_has_every_store_and_each_name_opens(server, published, target, wide, tmp_path, forerun):
    assert forerun("models")[1].startswith("There are no models")
    opened(f"{REPOSITORY}:Q6_K")
    open_checkpoint(server.publish("someone/tiny", target)).has("weights")
    open_checkpoint(server.publish("someone/other", tiny.save(tmp_path / "other", family="olmo"))).has("weights")
    studio = tmp_path / "home/.lmstudio/models/someone"
    small = Path(gguf_files.save(studio / "Wide-GGUF/Wide-Q4_0.gguf", wide, "Q4_0"))
    gguf_files.save(studio / "Snake-GGUF/snake.gguf", target, keys={"general.architecture": "mamba"})
    add(tmp_path / "ollama", f"{OLD}/tiny/1b", manifest(tmp_path / "ollama", published / FILES[0]))
    server.requests.clear()
    listed = {one.pop("name"): one for one in json.loads(forerun("models", "--json")[1])["models"]}
    assert not server.requests
    assert {name: (one["store"], one["format"], one["runs"], one["drafter"]) for name, one in listed.items()} == {
        f"{REPOSITORY}:Q6_K/Tiny-Q6_K-00001-of-00003.gguf": ("Hugging Face", "float32", "natively", "suffix+recycle"),
        "someone/tiny": ("Hugging Face", "bfloat16", "natively", "suffix+recycle"),
        "someone/other": ("Hugging Face", "bfloat16", "transformers", "suffix+recycle"),
        "someone/Snake-GGUF:snake.gguf": ("LM Studio", None, "no", None),
        "someone/Wide-GGUF:Wide-Q4_0.gguf": ("LM Studio", "Q4_0", "natively", "suffix+recycle"),
        "ollama:tiny:1b": ("Ollama", "float32", "natively", "suffix+recycle"),
    }
    assert listed["someone/Wide-GGUF:Wide-Q4_0.gguf"]["bytes"] == small.stat().st_size
    text = forerun("models")[1]
    assert "architecture 'mamba'" in text
    for name in (name for name, one in listed.items() if one["runs"] == "natively"):
        assert f"\n{name} " in text
        assert forerun("generate", "Hi", "--model", name, "--max-tokens", 2)[0] == 0


def test_what_cannot_run_or_fit_is_refused_before_the_download(server, tmp_path, monkeypatch):
    server.gguf = {"architecture": "mamba"}
    with pytest.raises(ForerunError, match="has the architecture 'mamba'"):
        open_checkpoint(f"{REPOSITORY}:F16")
    server.gguf = {"architecture": "clip"}
    monkeypatch.setattr("forerun.system.available_memory", lambda: 1000)
    with pytest.raises(ForerunError, match="GB of memory"):
        open_checkpoint(f"{REPOSITORY}:F16")
    assert downloads(tmp_path) == []
    assert open_checkpoint(f"{REPOSITORY}:F16", must_fit=False).is_gguf  # as when it is offloaded
    server.gguf = {"architecture": "nomic-bert"}
    with pytest.raises(ForerunError, match="is an embedding model"):
        open_checkpoint(f"{REPOSITORY}:Q8_0")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (f"hf.co/{REPOSITORY}:latest", "Tiny-Q4_K_M.gguf"),
        (f"https://huggingface.co/{REPOSITORY}", "Tiny-Q4_K_M.gguf"),
        (f"https://hf.co/{REPOSITORY}:Q8_0", "tiny.q8_0.gguf"),
        (f"https://huggingface.co/{REPOSITORY}/resolve/main/Tiny-F16.gguf?download=true", "Tiny-F16.gguf"),
        (f"https://huggingface.co/{REPOSITORY}?show_file_info=Tiny-F16.gguf", "Tiny-F16.gguf"),
    ],
)
def test_names_as_other_programs_and_pages_give_them(tmp_path, name, expected):
    assert [opened(name)] == [expected] == [one for one in downloads(tmp_path) if one != "config.json"]


@pytest.mark.parametrize("drafter", ["MTP/Tiny-Q8_0-MTP.gguf", "Tiny-Q8_0-MTP.gguf", "Tiny-assistant-Q8_0.gguf"])
def test_a_type_chooses_the_model_and_a_full_name_its_drafter(server, target, tmp_path, drafter):
    keys, tensors = gguf_files.llama(target)
    (path := tmp_path / "both" / drafter).parent.mkdir(parents=True)
    gguf_files.write(path, keys, {name: one for name, one in tensors.items() if not name.startswith("blk.0.")})
    save(tmp_path / "both/tiny-Q8_0.gguf", target)
    repository = server.publish("someone/both", tmp_path / "both")
    assert named_file(f"{repository}:{drafter}", None)[0].name == path.name
    for name in (f"{repository}:Q8_0", f"{repository}:Q8_0", repository, f"{tmp_path}/both:Q8_0"):
        assert opened(name) == "tiny-Q8_0.gguf"


def test_a_whole_model_may_have_mtp_in_its_name(server, target, tmp_path):
    repository = server.publish("someone/whole", Path(save(tmp_path / "whole/Tiny-Q8_0-MTP.gguf", target)).parent)
    assert opened(f"{repository}:Q8_0") == "Tiny-Q8_0-MTP.gguf"
    server.status = 503
    assert opened(f"{repository}:Q8_0") == "Tiny-Q8_0-MTP.gguf"


def prune(tmp_path):
    """As `hf cache prune` does. Returns the files that are left."""
    cache = scan_cache_dir(tmp_path / "cache")
    assert not cache.warnings
    detached = [one.commit_hash for repository in cache.repos for one in repository.revisions if not one.refs]
    cache.delete_revisions(*detached).execute()
    return [name for name in downloads(tmp_path) if name.endswith(".gguf")]


def test_pruning_the_cache_keeps_the_newest_copy_of_each_file(server, target, tmp_path):
    for name in ("A-F16.gguf", "A-Q8_0.gguf", "A-Q4_K_M.gguf"):
        save(tmp_path / "own" / name, target)
    repository = server.publish("someone/own", tmp_path / "own")
    opened(f"{repository}:F16")
    assert prune(tmp_path) == ["A-F16.gguf"]
    assert [*next(iter(scan_cache_dir(tmp_path / "cache").repos)).refs] == ["main"]
    server.publish(repository, tmp_path / "own")
    opened(f"{repository}:Q8_0")
    assert prune(tmp_path) == ["A-F16.gguf", "A-Q8_0.gguf"]
    server.publish(repository, tmp_path / "own")
    opened(repository)
    assert prune(tmp_path) == ["A-F16.gguf", "A-Q4_K_M.gguf", "A-Q8_0.gguf"]
    opened(f"{repository}:F16", revision="main")
    assert downloads(tmp_path).count("A-F16.gguf") == 2
    assert prune(tmp_path) == ["A-F16.gguf", "A-Q4_K_M.gguf", "A-Q8_0.gguf"]


def test_a_file_that_has_no_ref_gets_one_when_it_is_used(tmp_path):
    opened(f"{REPOSITORY}:F16")
    shutil.rmtree(next((tmp_path / "cache").glob("models--*/refs")))
    opened(f"{REPOSITORY}:F16")
    assert prune(tmp_path) == ["Tiny-F16.gguf"]


def test_a_newer_gguf_file_leaves_the_safetensors_usable_offline(server, target, tmp_path, monkeypatch):
    save(Path(shutil.copytree(target, tmp_path / "both")) / "Tiny-F16.gguf", target)
    open_checkpoint(name := server.publish("someone/both", tmp_path / "both")).has("weights")
    opened(server.publish(name, tmp_path / "both") + ":F16")
    assert prune(tmp_path) == ["Tiny-F16.gguf"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(name).has("model.norm.weight")
