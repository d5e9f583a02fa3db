import json
import re

import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.bench.check import _advice
from forerun.engine import loop

from support import tiny

FLAGS = ["--max-tokens", 40, "--ignore-eos", "--end", 3]


def test_tune_from_a_vector_prints_and_saves_nothing(forerun, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(torch.tensor([0, 0.5, 0.375, 0.125]), "vector.pt")
    status, out, _ = forerun("tune", "--acceptance", "vector.pt", "--rows", 4, "--levels", 3, "--json")
    assert (status, json.loads(out)["parents"], json.loads(out)["expected_tokens"]) == (0, [-1, 0, 0, 1], 2.125)
    assert [path.name for path in tmp_path.iterdir()] == ["vector.pt"]


def test_tune_from_sequoias_config_writes_its_growmap(forerun, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "copied").mkdir()
    torch.save(torch.tensor([0, 0.8, 0.1, 0.1]), "copied/vector.pt")
    config = {
        "acceptance_rate_vector": "vector.pt",
        "max_depth": 9,
        "max_budget": 4,
        "draft_time": 0.5,
        "dst": "out.pt",
    }
    (tmp_path / "copied/config.json").write_text(
        json.dumps(config | {"valid_budget": [1, 3, 8], "target_time": [10, 11, 11]})
    )
    result = json.loads(forerun("tune", "--config", "copied/config.json", "--json")[1])
    assert result["predicted_speedup"] == pytest.approx(10 / ((11 + 3 * 0.5) / 2.44))
    assert torch.load("out.pt", weights_only=True)["Successors"] == [[1], [2], []]

    def speedup(**changes):
        (tmp_path / "copied/config.json").write_text(json.dumps(config | {"target_time": [10, 11]} | changes))
        return json.loads(forerun("tune", "--config", "copied/config.json", "--json")[1]).get("predicted_speedup")

    assert speedup(valid_budget=[1, 3], draft_time=100) == 1
    assert speedup(valid_budget=[2, 3]) is None


def test_tune_measures_acceptance_by_rank_and_saves_a_tree_that_runs(forerun, target, sibling, tmp_path):
    status, out, _ = forerun(
        "tune",
        "--model",
        target,
        "--drafter",
        f"model:{sibling}",
        "--out",
        path := tmp_path / "t.json",
        "--json",
        *FLAGS,
    )
    saved = json.loads(path.read_text())
    assert (status, saved["parents"], len(saved["acceptance"])) == (0, json.loads(out)["parents"], 8)
    assert 0.25 < saved["acceptance"][0] < sum(saved["acceptance"]) - 0.1 <= 0.9
    assert LLM(target, f"model:{sibling}", path).generate("a", SamplingParams(max_tokens=3))[0].token_ids


def test_tune_leaves_another_file_of_its_default_name_alone(forerun, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tree.json").write_text('{"family": []}')
    assert "tree.json exists, and is not a tree" in forerun("tune")[2]
    assert (tmp_path / "tree.json").read_text() == '{"family": []}'


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--acceptance", "a.pt"], "needs --rows"),
        (["--acceptance", "a.pt", "--rows", 4, "--temperature", 1], "--temperature has no effect"),
        (["--config", "c.json", "--rows", 4], "--rows has no effect"),
        (["--acceptance", "gone.pt", "--rows", 4], "cannot be read"),
        (["--tree", "chain:3"], "--tree has no effect"),
        (["--out", "no/such/tree.json"], "folder that exists"),
        (["--drafter", "none"], "no tree to tune"),
    ],
)
def test_tune_refuses_what_it_cannot_honour(forerun, flags, cause):
    status, _, err = forerun("tune", *flags)
    assert (status, len(err.splitlines())) == (1, 1)
    assert cause in err


@pytest.mark.parametrize(
    "more", [[], ["--verify", "rejection", "--temperature", 1], ["--device", "torch", "--max-tokens", 12]], ids=str
)
def test_check_passes_a_good_drafter(forerun, target, sibling, more):
    status, out, _ = forerun(
        "check", "--model", target, "--drafter", f"model:{sibling}", "--tree", "chain:2", *FLAGS, *more
    )
    assert status == 0
    assert all(words in out for words in ("drafts for", "identical to plain", "depth 2:", "predicted", "--tree auto"))


def test_check_judges_the_drafter_that_auto_chose_first(forerun, target, monkeypatch):
    sizes = iter([1e6])  # the first copy takes the memory that a second would have been granted
    monkeypatch.setattr("forerun.drafters.auto.ranking._own_copy_bytes", lambda target: next(sizes, None))
    result = json.loads(forerun("check", "--model", target, "--json", *FLAGS)[1])
    assert result["accepted_by_depth"]["model"][0] > 0


def test_check_fails_a_drafter_that_accepts_nothing(forerun, target):
    status, out, _ = forerun("check", "--model", target, "--drafter", "prediction", "--json", *FLAGS)
    result = json.loads(out)
    assert (status, result["accepted"], result["differences"]) == (1, 0, [])
    assert "Nothing was accepted" in result["advice"][0]


@pytest.mark.parametrize(
    ("own", "rival", "named"),
    [
        (2.34, 1.11, []),
        (1.11, 2.34, ["rival"]),
        (1.5, 1.52, []),
        (0.7, 0.9, ["none"]),
        (2.34, None, ["auto"]),
        (0.9, None, ["untried", "auto"]),
    ],
)
def test_advice_follows_the_table(own, rival, named):
    ranking = [{"drafter": "own", "speedup": own}, {"drafter": "rival", "speedup": rival}] if rival else []
    result = {"accepted": 9, "accepted_by_depth": {"model": [3]}, "offered_by_depth": [10], "draft_share": 0.6}
    result |= {"speedup": own, "differences": [], "compared_greedily": False}
    result["ranking"] = sorted(ranking, key=lambda one: -one["speedup"])
    advice = _advice(result, {"tree": "auto", "device": "auto", "verify": "match"}, "untried")
    assert re.findall(r"--drafter (\w+)", " ".join(advice)) == named


def test_check_fails_a_drafter_that_does_not_fit(forerun, target, tmp_path):
    status, _, err = forerun("check", "--model", target, "--drafter", f"model:{tiny.save(tmp_path, pard_token=999)}")
    assert status == 1
    assert "pard_token=999" in err


@pytest.mark.parametrize(("device", "fault"), [("cpu", 1e-4), ("torch", 3.0)])
def test_check_fails_different_output_and_shows_where(forerun, target, sibling, monkeypatch, device, fault):
    """On an exact backend the least change is a fault. On another, a change that no rounding could explain."""
    verify = loop.verify

    def faulty(backend, seq, draft, logits, picks):
        logits[1:, ::2] += fault
        return verify(backend, seq, draft, logits, picks)

    monkeypatch.setattr(loop, "verify", faulty)
    flags = ["--drafter", f"model:{sibling}", "--tree", "chain:2", "--device", device]
    status, out, _ = forerun("check", "--model", target, *flags, *FLAGS)
    assert status == 1
    assert "DIFFERENT, at token" in out
    assert "logit gap" in out


def test_tune_names_another_drafter_when_nothing_is_accepted(forerun, target, tmp_path):
    flags = "--drafter", "prediction", "--end", 1, "--max-tokens", 8, "--out", tmp_path / "tree.json"
    assert "try --drafter suffix+recycle, or more" in forerun("tune", "--model", target, *flags)[2]
