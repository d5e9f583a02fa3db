"""The whole engine on an injected clock, which only passes and drafters advance."""

import functools
import json
import time

import pytest

import forerun.llm
from forerun import LLM, SamplingParams
from forerun.engine import MAX_PASS_ROWS
from forerun.models import ForwardPass

from support import tiny
from support.scripted import Oracle, results

PARAMS = SamplingParams(max_tokens=250, ignore_eos=True, temperature=0.6, seed=1)
PROMPTS = [[token] * 20 for token in range(16)]


class Machine:
    """A pass takes 1 for up to 6 rows, and 0.15 for each row beyond. The draft model is `draft_cost` as dear."""

    def __init__(self):
        self.now, self.draft_cost, self.slowness, self.target_passes = 0.0, 0.05, 1.0, 0

    def spend(self, forward, rows):
        is_target = forward.max_rows == MAX_PASS_ROWS
        self.target_passes += is_target
        self.now += self.slowness * (1 if is_target else self.draft_cost) * (1 + 0.15 * max(rows - 6, 0))


@pytest.fixture
def machine(monkeypatch, tmp_path):
    machine, run = Machine(), ForwardPass.run

    def timed(forward, spans):
        machine.spend(forward, sum(len(span.tokens) for span in spans))
        return run(forward, spans)

    monkeypatch.setenv("FORERUN_CACHE_DIR", str(tmp_path / "costs"))
    monkeypatch.setattr(ForwardPass, "run", timed)
    monkeypatch.setattr(forerun.llm, "assemble", functools.partial(forerun.llm.assemble, clock=lambda: machine.now))
    return machine


def speedup(machine, target, drafter, tree="auto", batch=1, requests=4):
    """Over plain, prefill included; and the share of the time that drafting took."""
    times, replies = [], []
    for llm in (LLM(target, "none"), LLM(target, drafter, tree)):
        began = machine.now
        replies.append([llm.generate(PROMPTS[at : at + batch], PARAMS) for at in range(0, requests, batch)])
        times.append(machine.now - began)
    assert list(map(results, replies[0])) == list(map(results, replies[1]))
    return times[0] / times[1], sum(completions[0].stats.draft_seconds for completions in replies[1]) / times[1]


def test_auto_matches_the_best_fixed_tree(machine, target, sibling):
    fixed = [
        speedup(machine, target, f"model:{sibling}", tree)[0]
        for tree in ("chain:2", "chain:5", "rows:6", "rows:8", "2x1x1")
    ]
    assert speedup(machine, target, f"model:{sibling}")[0] >= 0.99 * max(fixed) > 1.4


def test_a_useless_model_costs_little(machine, target, tmp_path):
    useless = f"model:{tiny.save(tmp_path / 'useless', seed=9)}"
    gain, drafting = speedup(machine, target, useless)
    assert gain >= 0.97 > 0.9 > speedup(machine, target, useless, "chain:5")[0]
    assert drafting < 0.03


@pytest.mark.parametrize("cost", [1, 3])
def test_a_draft_as_dear_as_the_target_costs_little(machine, target, sibling, cost):
    machine.draft_cost = cost
    assert speedup(machine, target, f"model:{sibling}", requests=16)[0] >= (0.97 if cost == 1 else 0.95)


def test_a_full_batch_costs_little(machine, target, sibling):
    assert speedup(machine, target, f"suffix+model:{sibling}", batch=16, requests=16)[0] >= 0.97


def test_a_slow_boastful_drafter_is_rested_and_comes_back_when_it_is_right(machine, target):
    expected = LLM(target, "none").generate(PROMPTS[:6], PARAMS)

    class Slow(Oracle):
        def propose(self, seqs, budgets):
            machine.now += 0.2
            return super().propose(seqs, budgets)

    llm = LLM(target, drafter := Slow(expected, right=0))
    seconds = [llm.generate([prompt], PARAMS)[0].stats.decode_seconds for prompt in PROMPTS[:3]]
    assert sum(seconds) < 3 * 249 / 0.97
    drafter._right = 1000
    seconds = [llm.generate([prompt], PARAMS)[0].stats.decode_seconds for prompt in PROMPTS[3:6]]
    assert seconds[-1] < 249 / 3


class TestCostCache:
    def passes_to_load(self, machine, target, **options):
        before = machine.target_passes
        LLM(target, "suffix", **options)
        return machine.target_passes - before

    def test_it_is_kept_by_model_and_settings(self, machine, target):
        assert self.passes_to_load(machine, target, threads=1) > 20
        assert self.passes_to_load(machine, target, threads=1) == 2
        for other in ({"threads": 3}, {"quantize": "int8", "threads": 1}, {"kv_dtype": "float32", "threads": 1}):
            assert self.passes_to_load(machine, target, **other) > 20

    @pytest.mark.parametrize(
        "damage",
        [
            b"",
            b"\xff{",
            b"[]",
            {"version": 0},
            {"time": time.time() - 10**7},
            {"seconds_by_rows": {"1": -1}},
            {"per_pair": "NaN"},
            None,
        ],
        ids=lambda damage: str(damage)[:12],
    )
    def test_a_stale_or_damaged_one_is_rebuilt(self, machine, target, tmp_path, damage):
        self.passes_to_load(machine, target)
        [path] = (tmp_path / "costs").iterdir()
        if damage is None:
            machine.slowness = 3
        else:
            path.write_bytes(
                damage if isinstance(damage, bytes) else json.dumps(json.loads(path.read_text()) | damage).encode()
            )
        assert self.passes_to_load(machine, target) > 20
        assert self.passes_to_load(machine, target) == 2

    def test_a_folder_that_cannot_be_written_gets_a_notice(self, machine, target, tmp_path, notices):
        (tmp_path / "costs").write_text("a file")
        assert self.passes_to_load(machine, target) > 20
        assert "FORERUN_CACHE_DIR" in notices[0]
