"""In a mixture of experts the first rows of a tree cost the most, since they read the most new weights."""

import pytest

from forerun import LLM
from forerun.draft import Draft
from forerun.planner import AutoPlanner, Load, PassCosts
from forerun.planner.experts import ExpertCosts

from support import tiny
from support.families import CASES
from support.loaded import GREEDY, TOKENS
from support.scripted import chain

ONE_ROW = Load(1, 0, 0)


def new_planner():
    costs = PassCosts({1: 1.0, 4: 1.0, 16: 1.6})
    costs.experts = ExpertCosts(total=32, chosen=8, seconds=0.09)
    return AutoPlanner(costs)


def kept(planner, scores):
    draft = Draft([1] * len(scores), chain(scores).parents, scores)
    return planner.choose([draft], [Draft()], [0], ONE_ROW)[0].draft


def test_a_likely_run_is_worth_its_experts_though_its_first_row_alone_is_not():
    planner = new_planner()
    assert (kept(planner, [0.6]), kept(planner, [0.6] * 12), kept(planner, [0.9, 0.1])) == (0, 12, 1)
    prices = planner.budget([0], ONE_ROW).prices
    assert list(prices) == sorted(prices)
    assert prices[0] < 0.6 < planner.budget([0], ONE_ROW).row_prices[0]


@pytest.mark.parametrize("read", [10, 17])
def test_the_price_follows_the_experts_that_passes_really_read(read):
    planner, seconds = new_planner(), 1 + 0.09 * (read - 8)
    for _ in range(100):
        planner.observe(Load(4, 0, 0, experts=read), seconds, 2, seconds)
    assert planner.costs(Load(4, 0, 0)) == pytest.approx(seconds, rel=0.01)
    assert planner.costs(ONE_ROW) == pytest.approx(1, rel=0.01)


def test_the_engine_tells_the_planner_what_each_pass_read(tmp_path, monkeypatch):
    llm, loads = LLM(tiny.save(tmp_path, **CASES["qwen3_moe"]), "suffix"), []
    monkeypatch.setattr(ExpertCosts, "learn", lambda _, load: loads.append(load))
    llm.generate([TOKENS], GREEDY)
    assert {load.experts for load in loads if load.rows == 1} == {3 * 3}
