"""The real client, against a Hub on loopback."""

import json
import shutil
import socket
from pathlib import Path

import pytest
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoTokenizer

from forerun import LLM, ForerunError, SamplingParams
from forerun.loader import open_checkpoint
from forerun.loader.hub.files import ModelFiles

from support import heads, tiny
from support import hub as hubs


@pytest.fixture
def hub(tmp_path, target):
    with hubs.running(tmp_path / "cache") as running:
        running.publish("owner/tiny", target)
        yield running


def reply(model, drafter="none", **arguments):
    return (
        LLM(model, drafter, "1" if drafter != "none" else "auto", **arguments)
        .generate("Hi", SamplingParams(max_tokens=8, logprobs=0))[0]
        .token_logprobs
    )


def test_what_is_downloaded_starts_when_the_hub_never_answers(hub, target, tmp_path, notices, monkeypatch):
    hub.publish("owner/head", heads.save(tmp_path / "head", *heads.random_network("medusa", target).export()))
    expected = reply("owner/tiny", "medusa:owner/head")
    monkeypatch.setattr("forerun.loader.hub.files._WAIT_WITH_A_COPY", 0.05)
    hub.answers.clear()
    hub.requests.clear()
    assert reply("owner/tiny", "medusa:owner/head") == expected == reply(target)
    assert len(hub.requests) <= 2
    assert "the Hugging Face Hub does not answer, so owner/tiny is used as it was downloaded" in notices


@pytest.mark.parametrize("status", [403, 429, 503])
def test_what_is_downloaded_starts_when_the_hub_refuses(hub, notices, status):
    expected, hub.status = reply("owner/tiny"), status
    assert reply("owner/tiny") == expected
    assert [f"answers with {status}" in message for message in notices] == [True]


def test_a_second_start_asks_one_question_and_an_offline_one_none(hub, notices, monkeypatch):
    expected = reply("owner/tiny")
    hub.requests.clear()
    assert reply("owner/tiny") == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert reply("owner/tiny") == expected
    assert (hub.requests, notices) == (["/api/models/owner/tiny"], [])


def test_a_silent_hub_ends_a_first_download_with_an_error(hub, monkeypatch):
    monkeypatch.setattr("forerun.loader.hub.files._WAIT_WITHOUT", 0.05)
    hub.answers.clear()
    with pytest.raises(ForerunError, match=r"not wholly downloaded, and .* cannot be reached"):
        LLM("owner/tiny")


def test_weights_that_never_came_are_not_waited_for(hub, forerun, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("text")
    assert forerun("corpus", tmp_path / "corpus", tmp_path / "notes.txt", "--model", "owner/tiny")[0] == 0
    monkeypatch.setattr("forerun.loader.hub.files._WAIT_WITH_A_COPY", 0.05)
    monkeypatch.setattr("forerun.loader.hub.files._WAIT_WITHOUT", 0.05)
    hub.answers.clear()
    with pytest.raises(ForerunError, match=r"not wholly downloaded \(it lacks model.safetensors\)"):
        LLM("owner/tiny")


@pytest.mark.parametrize("status", [None, 429])
def test_a_hub_that_fails_once_still_sends_what_is_missing(hub, target, monkeypatch, status):
    ModelFiles("owner/tiny")
    monkeypatch.setattr("forerun.loader.hub.files._WAIT_WITH_A_COPY", 0.05)
    hub.status = status
    if status is None:
        hub.answers.clear()
    files = ModelFiles("owner/tiny")
    hub.status = None
    hub.answers.set()
    assert files.fetch("model.safetensors").read_bytes() == (Path(target) / "model.safetensors").read_bytes()


def test_no_network(hub, forerun, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        status, out, err = forerun("generate", "Hi", "--model", "owner/tiny")
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert "cannot be reached" in err


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (None, "there is no model nobody/nothing"),
        (401, "there is no model nobody/nothing"),
        (403, "forbids nobody/nothing (403)"),
        (429, "too many requests"),
        (500, "fails to send nobody/nothing (500)"),
    ],
)
def test_each_refusal_has_its_own_cause(hub, forerun, status, cause):
    hub.status = status
    code, out, err = forerun("generate", "Hi", "--model", "nobody/nothing")
    assert (code, out, len(err.splitlines())) == (1, "", 1)
    assert cause in err


def test_a_revision_is_kept_apart_from_main_and_a_new_commit_is_taken(hub, forerun, target, sibling):
    hub.publish("owner/tiny", sibling, "v2")
    for _ in range(2):  # the second time from the cache of quantised weights
        assert reply("owner/tiny", revision="v2", quantize="int8") == reply(sibling, quantize="int8")
        assert reply("owner/tiny", quantize="int8") == reply(target, quantize="int8")
    flags = ["--revision", hub.commits["owner/tiny", "v2"][0], "--raw", "--max-tokens", 8, "--logprobs", 0, "--json"]
    out = forerun("generate", "Hi", "--model", "owner/tiny", *flags)[1]
    assert json.loads(out)["token_logprobs"] == reply(sibling) != reply(target)
    hub.publish("owner/tiny", sibling)
    assert reply("owner/tiny") == reply(sibling)


@pytest.mark.parametrize(("revision", "cause"), [("v3", "has no revision 'v3'"), ("", "must be"), (2, "must be")])
def test_a_wrong_revision_is_named(hub, target, revision, cause):
    with pytest.raises(ForerunError, match=cause):
        LLM("owner/tiny", revision=revision)
    with pytest.raises(ForerunError, match="is a folder"):
        LLM(target, revision="main")


def test_a_models_own_mtp_modules_come_from_its_revision(hub, tmp_path):
    config, tensors = heads.load(tiny.save(folder := tmp_path / "with"))
    last = {name.replace("layers.2.", "extra_heads.0."): tensor for name, tensor in tensors.items()}
    hub.publish("owner/tiny", heads.save(folder, config, tensors | last), "mtp")
    assert LLM("owner/tiny", "mtp", "2", revision="mtp").generate("Hi", heads.NARROW)[0].stats.drafted > 0


@pytest.mark.parametrize("shard_size", ["100kB", "1GB"])
def test_what_transformers_downloaded_starts_offline_unless_a_needed_file_is_gone(
    hub, tmp_path, monkeypatch, shard_size
):
    folder = Path(tiny.save(tmp_path / "model", shard_size=shard_size))
    for name in ("tokenizer.model.v3", "tokenizer_checklist.chk", "chat_template.md", "merges.txt"):
        (folder / name).write_text("unused")
    for name in ("chat_template.json", "vocab.json", "modules.json", "special_tokens_map.json", "added_tokens.json"):
        (folder / name).write_text("{}")
    name = hub.publish("owner/theirs", folder)
    AutoModelForCausalLM.from_pretrained(name)
    AutoTokenizer.from_pretrained(name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert reply(name) == reply(folder)
    [snapshot] = (tmp_path / "cache/models--owner--theirs/snapshots").iterdir()
    needed = [max(snapshot.glob("*.safetensors"))]
    if any(snapshot.parents[1].glob("trees/*")):  # the client has kept the repository's list of files
        needed += [snapshot / "generation_config.json", snapshot / "chat_template.jinja"]
    for path in needed:
        away = path.rename(path.with_name("away"))
        with pytest.raises(ForerunError, match=rf"not wholly downloaded \(it lacks {path.name}\)"):
            reply(name)
        away.rename(path)


POOLING = '[{"type": "sentence_transformers.models.Pooling"}]'


@pytest.mark.parametrize(
    ("config", "modules", "kind"),
    [
        ({"model_type": "bert", "architectures": ["BertModel"]}, None, "an embedding model"),
        ({"model_type": "nomic_bert", "architectures": ["NomicBertModel"]}, None, "an embedding model"),
        ({"architectures": ["LlamaForCausalLM"]}, POOLING, "an embedding model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, None, "a classifier"),
        ({"model_type": "roberta", "architectures": ["RobertaForMaskedLM"]}, None, "an encoder"),
    ],
)
def test_a_model_that_writes_no_text_is_named_as_such_before_its_download(hub, target, tmp_path, config, modules, kind):
    tiny.edit_json((folder := shutil.copytree(target, tmp_path / "model")) / "config.json", **config)
    if modules:
        (folder / "modules.json").write_text(modules)
    with pytest.raises(ForerunError, match=f"owner/other is {kind}"):
        LLM(hub.publish("owner/other", folder))
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("address", "revision"),
    [
        ("https://huggingface.co/owner/tiny", None),
        ("https://huggingface.co/owner/tiny/?library=transformers#use", None),
        ("http://hf.co/owner/tiny/tree/main", None),
        ("https://www.huggingface.co/owner/tiny/blob/v2/config.json", "v2"),
        ("hf://owner/tiny", None),
    ],
)
def test_the_address_of_a_page_names_its_model(hub, sibling, address, revision):
    hub.publish("owner/tiny", sibling, "v2")
    for files in (open_checkpoint(address).files, ModelFiles(address)):
        assert (files.name, files.folder.name) == ("owner/tiny", hub.commits["owner/tiny", revision or "main"][0])


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("https://example.invalid/owner/tiny", "is not a model's page"),
        ("https://huggingface.co/datasets/owner/tiny", "is not a model's page"),
        ("https://huggingface.co/owner/tiny/tree/main/original", "within a folder of owner/tiny"),
    ],
)
def test_another_address_is_refused_with_no_request(hub, address, cause):
    with pytest.raises(ForerunError, match=cause):
        LLM(address)
    assert not hub.requests
