import math
import random
import shutil

import pytest
import torch

from forerun import LLM, SamplingParams
from forerun._native import RankCalibration
from forerun.drafters.model.window import choose_start
from forerun.drafters.search.calibration import SIBLING

from support import tiny
from support.scripted import assert_idle, result

PROMPT = [list(range(40))]
GREEDY = SamplingParams(max_tokens=61, ignore_eos=True, logprobs=0)
SAMPLED = SamplingParams(max_tokens=61, ignore_eos=True, temperature=1.5, top_p=0.9, frequency_penalty=1, seed=2)
UNQUANTISED = {"model": {"quantize": "none"}}


@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_the_target_as_its_own_draft_is_always_right(plain, target, params):
    """Which holds only if the draft's cache, penalties and noise all follow the target's."""
    stats = (
        plain.with_drafter(f"model:{target}", "chain:5", drafter_options=UNQUANTISED).generate(PROMPT, params)[0].stats
    )
    assert (stats.target_passes, stats.drafted, stats.accepted) == (10, 50, 50)


def test_the_drafts_cache_is_right_after_paths_through_later_children(plain, sibling):
    llm = plain.with_drafter(f"model:{sibling}", "rows:16", drafter_options=UNQUANTISED)
    alone, drafter = LLM(sibling, "none"), llm.session.engine.drafter.sources["model"]
    propose, checked = drafter.propose, []

    def checking(seqs, budgets):
        drafts = propose(seqs, budgets)
        [fresh] = alone.generate([seqs[0].tokens], SamplingParams(max_tokens=1, logprobs=8))
        checked.append(drafter._searches[seqs[0]].rankings[-1].tokens == list(fresh.top_logprobs[0]))
        return drafts

    drafter.propose = checking
    llm.generate(PROMPT, SamplingParams(max_tokens=150, ignore_eos=True))
    assert len(checked) > 20
    assert all(checked)


def test_a_tree_wins_more_than_a_chain_of_as_many_rows(plain, sibling):
    prompts = [[token] * 5 for token in range(12)]
    passes = {
        tree: sum(c.stats.target_passes for c in plain.with_drafter(f"model:{sibling}", tree).generate(prompts, GREEDY))
        for tree in ("rows:16", "chain:15")
    }
    assert passes["rows:16"] < 0.9 * passes["chain:15"]


def test_calibration_learns_how_often_the_first_choice_is_right():
    for truth in (0.1, 0.6, 0.95):
        calibration, chance, scores = RankCalibration(*SIBLING.start), random.Random(0), [0.0, -2, -3]
        late = []
        for _ in range(3000):
            calibration.learn(scores, 0 if chance.random() < truth else None)
            late.append(calibration.chances(scores)[0])
        assert sum(late[-1000:]) / 1000 == pytest.approx(truth, abs=0.05)


@pytest.mark.parametrize("prompt_length", [5, 100])
def test_a_draft_with_fewer_positions_uses_a_window(tmp_path, plain, notices, prompt_length):
    llm = plain.with_drafter(f"model:{tiny.save(tmp_path, max_position_embeddings=48)}", "rows:8")
    prompt, params = (
        [list(range(prompt_length))],
        SamplingParams(max_tokens=120, temperature=4, seed=1, ignore_eos=True),
    )
    [got] = llm.generate(prompt, params)
    assert result(got) == result(plain.generate(prompt, params)[0])
    assert got.stats.accepted > 50
    assert sum("48 positions" in message for message in notices) == 1


def test_a_chosen_window_bounds_the_context_and_the_next_turn_reuses_it(target, plain, notices):
    llm = plain.with_drafter(f"model:{target}", "chain:2", drafter_options={"model": {"window": 128}})
    drafter, spans = llm.session.engine.drafter.sources["model"], []
    run = drafter._forward.run
    drafter._forward.run = lambda given: spans.extend(given) or run(given)
    params = SamplingParams(max_tokens=9, temperature=4, seed=1, ignore_eos=True)
    [first] = llm.generate([list(range(230))], params)
    assert result(first) == result(plain.generate([list(range(230))], params)[0])
    assert first.stats.accepted > 2
    assert 64 <= max(span.start + len(span.tokens) for span in spans) <= 128
    spans.clear()
    llm.generate([[*range(230), *first.token_ids, 1, 2]], params)
    assert sum(len(span.tokens) for span in spans) < 30
    assert not notices


def test_the_targets_own_copy_has_four_bits_unless_a_folder_has_that_name(plain, sibling, tmp_path, monkeypatch):
    def draft():
        return plain.with_drafter("model:self").session.engine.drafter.sources["model"]._model

    assert (draft().checkpoint, draft().weight_format) == (plain.session.target.checkpoint, "int4")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(sibling, tmp_path / "self")
    assert (draft().checkpoint.name, draft().weight_format) == ("self", "int8")


def test_a_draft_too_large_for_the_cache_has_five_bits_where_its_rows_are_whole_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.drafters.model.build._CACHED_PARAMETERS", 1000)
    folder = tiny.save(tmp_path, hidden_size=96)
    plain = LLM(folder, "none", device="cpu")
    [expected] = plain.generate(PROMPT, GREEDY)
    for _ in ("quantised", "from the weight cache"):
        llm = plain.with_drafter(f"model:{folder}", "chain:2")
        weights = llm.session.engine.drafter.sources["model"]._model.weights
        matrices = weights.layers[0].matrices
        assert weights.head.format.name == "int8"  # in five bits, distilgpt2's changes four guesses in ten
        assert {one.inputs: one.format.name for one in matrices} == {96: "Q5_0", 108: "int8", 101: "int8"}
        [got] = llm.generate(PROMPT, GREEDY)
        assert result(got) == result(expected)
        assert got.stats.tokens_per_pass > 1.4  # a random model is sensitive to rounding
        monkeypatch.setattr("forerun.ops.cpu.to_blocks", None)


@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_the_targets_own_copy_reads_no_prompt_and_sees_all_of_it(plain, params):
    llm = plain.with_drafter("model:self", "chain:5", drafter_options=UNQUANTISED)
    drafter, spans = llm.session.engine.drafter.sources["model"], []
    run = drafter._forward.run
    drafter._forward.run = lambda given: spans.extend(given) or run(given)
    stats = llm.generate(PROMPT, params)[0].stats
    assert (stats.target_passes, stats.drafted, stats.accepted) == (10, 50, 50)
    assert [len(span.tokens) for span in spans] == [1] * 50
    assert_idle(llm)


def test_with_a_window_the_own_copy_has_a_cache_of_its_own(plain):
    llm = plain.with_drafter("model:self", "chain:2", drafter_options={"model": {"window": 128}})
    assert llm.session.engine.drafter.sources["model"]._cache is not llm.session.engine.scheduler.cache
    assert llm.generate(PROMPT, GREEDY)[0].stats.accepted > 2


@pytest.mark.parametrize(
    ("length", "new_from", "affordable", "cached_at", "start"),
    [
        (100, 0, 0, None, 0),  # no shorter tail is worth having
        (1000, 0, 1000, None, 0),
        (1000, 0, 999, None, 640),
        (1000, 0, 10, 0, 0),
        (4000, 0, math.inf, None, 3072),  # half a window at most
        (4000, 0, 1800, None, 3712),
        (4000, 0, 9000, None, 3456),
        (4000, 3100, 1000, None, 3072),  # all of the new turn
        (4000, 3900, 1800, 2048, 2048),
        (4000, 3900, 1800, 1920, 3712),  # that cache is beyond the window
    ],
)
def test_where_reading_starts(length, new_from, affordable, cached_at, start):
    def unread(start):
        return 5 if start == cached_at else length - start

    assert choose_start(length, 0, 2048, new_from, affordable, unread) == start


def test_a_cached_history_is_kept_if_it_costs_no_more_than_the_new_turn():
    assert choose_start(1800, 0, 2048, 1500, 600, lambda start: 1800 - start if start else 300) == 0


@pytest.mark.parametrize(("unread", "start"), [(30, 0), (300, 896)])
def test_a_cached_history_needs_no_room_for_the_reply(unread, start):
    assert choose_start(1830, 6000, 2048, 1800, math.inf, lambda at: 1830 - at if at else unread) == start


@pytest.mark.parametrize(("length", "to_come", "start"), [(2040, 8, 0), (2040, 9, 1024), (1792, 9000, 0)])
def test_reading_leaves_room_for_the_reply(length, to_come, start):
    assert choose_start(length, to_come, 2048, 0, math.inf, lambda start: length - start) == start


@pytest.mark.parametrize("size", [200, 300])
@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_output_sizes_may_differ_either_way(tmp_path, plain, size, params):
    weights = tiny.model()
    weights.resize_token_embeddings(size, mean_resizing=False)
    weights.lm_head.weight[tiny.VOCABULARY :] *= 50  # padding that would win, if it were allowed to
    llm, prompt = plain.with_drafter(f"model:{tiny.save(tmp_path, weights)}", "rows:8"), [[*range(40), 260]]
    [got] = llm.generate(prompt, params)
    assert result(got) == result(plain.generate(prompt, params)[0])
    assert got.stats.accepted > (8 if size == 200 else 35)


def test_a_draft_with_broken_weights_guesses_nothing(tmp_path, plain):
    weights = tiny.model()
    weights.model.norm.weight[0] = torch.nan
    [got] = plain.with_drafter(f"model:{tiny.save(tmp_path, weights)}", "rows:4").generate(PROMPT, GREEDY)
    assert result(got) == result(plain.generate(PROMPT, GREEDY)[0])
    assert got.stats.drafted == 0
