"""What a release stored opens whole. The model of these files counts from 0 to 31, over and over."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from forerun import LLM

from support import heads, releases
from support.releases import COUNTING, HEADS, RELEASES, TARGET, that_stored
from support.scripted import Scripted


@that_stored("replies.corpus")
def test_a_corpus_is_drafted_from_and_added_to(release, tmp_path):
    corpus = shutil.copy(release / "replies.corpus", tmp_path)
    llm = LLM(TARGET, "suffix", "rows:8", corpus=corpus)
    [reply] = llm.generate([[1]], COUNTING)
    assert reply.token_ids == list(range(2, 32))
    assert reply.stats.target_passes <= 5  # with nothing to draft from, it takes 29
    llm.save_corpus()
    assert json.loads(releases.run("corpus", corpus, "--model", TARGET, "--json")) == {"texts": 2, "tokens": 60}


@that_stored("tree.json")
def test_a_tuned_tree_keeps_its_shape(release):
    budgets = []

    class Spy(Scripted):
        def draft(self, seq, budget):
            budgets.append(budget)
            return super().draft(seq, budget)

    LLM(TARGET, Spy(), release / "tree.json").generate("!", COUNTING)
    stored = json.loads((release / "tree.json").read_text())["parents"]
    assert [parent + 1 for parent in budgets[0].shape] == stored[1:]


@pytest.mark.parametrize(
    ("release", "kind"),
    [(folder, kind) for kind in HEADS for folder in RELEASES if (folder / kind).exists()],
    ids=lambda value: getattr(value, "name", value),
    indirect=["release"],
)
def test_a_trained_head_guesses_as_well_as_it_did(release, kind):
    method = {"eagle3": "eagle", "mtp-parallel": "mtp", "dspark": "dflash"}.get(kind, kind)
    [reply] = LLM(TARGET, f"{method}:{release / kind}", "chain:2").generate([[0, 1]], COUNTING)
    assert (reply.token_ids, reply.stats.target_passes) == (list(range(2, 32)), 10)


@that_stored("samples")
def test_samples_are_learnt_from(release, tmp_path):
    flags = "--model", TARGET, "--data", release / "samples", "--out", tmp_path, "--minutes", 0.6, "--depth", 1
    result = heads.train("medusa", *flags)
    assert result["tokens"] == sum(len(load_file(path)["tokens"]) for path in (release / "samples").iterdir())
    assert result["curve"][-1]["acceptance"][0] > 0.7


@that_stored("run")
def test_an_unfinished_run_goes_on_from_where_it_was(release, tmp_path):
    out = shutil.copytree(release / "run", tmp_path / "run")
    stored = torch.load(out / "unfinished/checkpoint.pt")["state"]["curve"]
    result = heads.train(*releases.UNFINISHED_RUN, "--out", out)
    before, again, last = stored[-1], result["curve"][len(stored)], result["curve"][-1]
    assert result["curve"][: len(stored)] == stored
    assert (again["steps"], again["acceptance"]) == (before["steps"], before["acceptance"])
    assert last["steps"] > before["steps"]
    assert last["loss"] < before["loss"]
    assert LLM(TARGET, result["drafter"], "chain:1").generate([[0, 1]], COUNTING)[0].stats.accepted >= 12


@that_stored("batch")
def test_a_half_finished_batch_is_resumed(release, tmp_path, forerun):
    folder = shutil.copytree(release / "batch", tmp_path / "batch")
    stored = (folder / "results.jsonl").read_text().splitlines()
    status, _, log = forerun("batch", folder / "requests.jsonl", folder / "results.jsonl", "--model", TARGET)
    lines = (folder / "results.jsonl").read_text().splitlines()
    assert (status, "2 of 5 requests have their results" in log, lines[0], lines[2]) == (1, True, stored[0], stored[2])
    texts = [one["response"] and one["response"]["body"]["choices"][0]["text"] for one in map(json.loads, lines)]
    assert texts == ['"#$%', None, "$%&'", "%&'(", "&'()"]
