"""The whole engine on an injected clock, which only passes and drafters advance."""

import json
import time
from dataclasses import replace

import pytest

import forerun.planner.measure
from forerun import LLM, SamplingParams
from forerun.cli import main
from forerun.draft import ROOT, Draft
from forerun.planner.throttle import Throttle

from support import tiny
from support.scripted import Oracle, results

PARAMS = SamplingParams(max_tokens=250, ignore_eos=True, temperature=0.6, seed=1)
PROMPTS = [[token] * 20 for token in range(16)]


def speedup(machine, target, drafter, tree="auto", batch=1, requests=4):
    """Over plain, prefill included; and the share of the time that drafting took."""
    times, replies = [], []
    for llm in (LLM(target, "none"), LLM(target, drafter, tree)):
        began = machine.now
        replies.append([llm.generate(PROMPTS[at : at + batch], PARAMS) for at in range(0, requests, batch)])
        times.append(machine.now - began)
    assert list(map(results, replies[0])) == list(map(results, replies[1]))
    return times[0] / times[1], sum(completions[0].stats.draft_seconds for completions in replies[1]) / times[1]


@pytest.mark.slow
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


def test_a_full_batch_is_not_held_against_the_drafter(machine, target, sibling, notices):
    LLM(target, f"model:{sibling}").generate(PROMPTS * 2, replace(PARAMS, max_tokens=30))
    assert not any("; try the drafter" in message for message in notices)


@pytest.mark.parametrize(("cost", "reply"), [(1, 1), (1, 2), (0.25, 8)])
def test_long_prompts_are_not_read_for_short_replies(machine, target, sibling, cost, reply):
    machine.draft_cost, times = cost, []
    for llm in (LLM(target, "none"), LLM(target, f"model:{sibling}")):
        began = machine.now
        for token in range(30):
            llm.generate([[token] * 400], replace(PARAMS, max_tokens=reply))
        times.append(machine.now - began)
    assert times[0] / times[1] >= 0.97


def test_nor_for_replies_that_turn_out_short(machine, target, sibling):
    machine.draft_cost = 0.25
    llm, ends_soon = LLM(target, f"model:{sibling}"), SamplingParams(min_tokens=3, logit_bias={tiny.END: 100})
    seconds = [llm.generate([[token] * 200], ends_soon)[0].stats.draft_seconds for token in range(20)]
    assert seconds[0] > 5 > 10 * seconds[-1]
    assert llm.generate([[30] * 200], PARAMS)[0].stats.accepted > 80  # a long reply still gets its drafts


def test_the_first_token_does_not_wait_for_the_draft_model(machine, target, sibling):
    machine.draft_cost = 0.1
    [plain], [drafted] = (LLM(target, one).generate([[1] * 260], PARAMS) for one in ("none", f"model:{sibling}"))
    assert drafted.stats.prefill_seconds == pytest.approx(plain.stats.prefill_seconds)
    assert drafted.stats.accepted > 80


def test_a_text_too_long_to_read_is_drafted_from_its_end(machine, tmp_path):
    folder = tiny.save(tmp_path / "long", max_position_embeddings=2048)
    llm, params = LLM(folder, f"model:{folder}"), replace(PARAMS, max_tokens=20, temperature=4)
    llm.generate([[1] * 100], params)  # which shows how dear reading is
    drafter, spans = llm.session.engine.drafter.sources["model"], []
    run = drafter._forward.run
    drafter._forward.run = lambda given: spans.extend(given) or run(given)
    assert llm.generate([[2] * 1900], params)[0].stats.accepted > 10
    assert 256 <= max(span.start for span in spans) < 450


def test_a_cached_history_does_not_count_as_unread(machine, target, sibling):
    machine.draft_cost = 0.1
    llm = LLM(target, f"model:{sibling}")
    llm.generate([[1] * 240], PARAMS)
    assert llm.generate([[1] * 240 + [2]], replace(PARAMS, max_tokens=8))[0].stats.drafted > 0


def test_one_pause_does_not_end_drafting(machine, target, sibling):
    llm = LLM(target, f"model:{sibling}")
    before = llm.generate(PROMPTS[:1], PARAMS)[0].stats.accepted
    machine.pause = 200
    after = [llm.generate([prompt], PARAMS)[0].stats.accepted for prompt in PROMPTS[1:3]]
    assert machine.pause == 0
    assert min(after) > 0.7 * before > 70


def test_nor_does_an_unlucky_start(machine, target, sibling):
    """A tiny first request, in which the model pushes out right guesses."""
    [expected] = LLM(target, "none").generate([[0]], replace(PARAMS, max_tokens=6))
    llm = LLM(target, f"model:{sibling}")
    model = llm.session.engine.drafter.sources["model"]
    llm.session.engine.drafter.sources["oracle"] = modest = Oracle([expected], right=1)
    modest.draft = lambda seq, budget: Draft(modest.future(seq, 1), [ROOT], [0.05])
    model.propose = lambda seqs, budgets: [Draft([1, 1, 1, 1, 1, 1], range(ROOT, 5), [0.99] * 6)]
    assert llm.generate([[0]], replace(PARAMS, max_tokens=6))[0].stats.drafted >= 9
    del model.propose, llm.session.engine.drafter.sources["oracle"]
    assert llm.generate(PROMPTS[1:2], PARAMS)[0].stats.accepted > 100


@pytest.mark.parametrize(("good_steps", "bad_steps"), [(0, 3), (4, 10), (30, 32), (1000, 52)])
def test_drafters_that_have_won_more_may_lose_for_longer(good_steps, bad_steps):
    throttle = Throttle()
    for _ in range(good_steps):
        throttle.record(0.8, 0, 0)
    for _ in range(bad_steps):
        assert throttle.is_on
        throttle.record(-0.5, 0, 0)
    assert not throttle.is_on


def test_check_judges_a_drafter_that_auto_rests(machine, target, sibling, capsys):
    machine.draft_cost = 1
    with pytest.raises(SystemExit, match="0"):
        main(["check", "--model", target, "--drafter", f"model:{sibling}", "--ignore-eos", "--end", "2", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["offered_by_depth"][0] >= result["passes"] - 2
    assert result["speedup"] < 1.05
    assert "of the time. Try --drafter suffix+recycle." in " ".join(result["advice"])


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


@pytest.mark.parametrize("drafter", ["suffix+recycle", "automaton"])
def test_a_long_match_is_used_while_the_text_drafters_rest(machine, tmp_path, drafter):
    counter = tiny.save(tmp_path / "counter", tiny.counter(200))
    llm = LLM(counter, drafter)
    throttle = llm.session.engine.drafter._policy._lookups
    throttle.is_on, throttle._credit, throttle._savings = False, -20, -20  # as a busy machine leaves it
    params = SamplingParams(max_tokens=48)
    assert llm.generate([[100]], params)[0].stats.drafted == 0
    [copy] = llm.generate([[*range(60), 0]], params)
    assert copy.token_ids == list(range(1, 49))
    assert copy.stats.tokens_per_pass > 3.5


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
            {"time": 10**400},
            {"seconds_by_rows": [[1, 1.0]]},
            {"per_pair": -0.5},
            {"seconds_by_rows": [[1, 1.0], [4, "NaN"]]},
            "slower",
            "older",
        ],
        ids=lambda damage: str(damage)[:12],
    )
    def test_a_stale_or_damaged_one_is_rebuilt(self, machine, target, tmp_path, monkeypatch, damage):
        self.passes_to_load(machine, target)
        [path] = (tmp_path / "costs").iterdir()
        if damage == "slower":
            machine.slowness = 3
        elif damage == "older":
            later = time.time() + 10**7
            monkeypatch.setattr(time, "time", lambda: later)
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


def test_where_a_pass_is_slow_and_flat_the_tree_has_hundreds_of_rows(machine, target, sibling, monkeypatch):
    """As with offloading: a pass takes 5 seconds for up to 512 rows, and a draft step a thirtieth of a second."""

    def spend(is_target, rows):
        machine.now += 5 * max(rows / 512, 1) if is_target else 0.03

    machine.spend = spend
    monkeypatch.setattr("forerun.planner.measure._SIZES", forerun.planner.measure._LARGE_SIZES)
    params = replace(PARAMS, max_tokens=100)
    [wide], [narrow] = (
        LLM(target, f"model:{sibling}", tree).generate(PROMPTS[:1], params) for tree in ("auto", "rows:64")
    )
    assert wide.token_ids == narrow.token_ids
    assert 200 < wide.stats.drafted / wide.stats.target_passes < 600
    assert wide.stats.decode_seconds < narrow.stats.decode_seconds
