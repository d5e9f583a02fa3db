import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.draft import ROOT, Budget, Draft
from forerun.planner import AutoPlanner, ChainPlanner, Load, PassCosts, parse_tree
from forerun.tree import depths

from support.scripted import chain

FLAT_TO_SIX = {1: 0.1, 4: 0.1, 6: 0.1, 8: 0.13, 16: 0.25}


def load(rows, context=0):
    return Load(rows, context, rows * context)


def chosen(planner, drafts, contexts, load):
    return [kept.draft for kept in planner.choose(drafts, [Draft()] * len(drafts), contexts, load)]


def likely_chain(length, chance=0.8):
    return Draft(chain([1] * length).tokens, chain([1] * length).parents, [chance ** (n + 1) for n in range(length)])


def test_costs_ignore_a_slow_measurement_and_go_on_in_a_line():
    costs = PassCosts(FLAT_TO_SIX | {1: 0.15, 4: 0.2})
    assert [costs(load(rows)) for rows in (1, 4, 7, 32)] == pytest.approx([0.1, 0.1, 0.115, 0.49])


def settled_size(measured, draft, truth=None):
    costs, planner = PassCosts(truth or measured), AutoPlanner(PassCosts(measured))
    for step in range(900):
        offered = draft.select(range(step % 8)) if truth and step < 600 else draft  # as real drafts vary
        [count] = chosen(planner, [offered], [0], load(1))
        seconds = costs(load(1 + count))
        planner.observe(load(1 + count), seconds, 1 + sum(draft.scores[:count]), seconds)
    return count


@pytest.mark.parametrize("chance", [0.3, 0.8, 0.97])
@pytest.mark.parametrize("measured", [FLAT_TO_SIX, {1: 0.1, 4: 0.4}, {1: 0.1, 2: 0.11, 16: 0.3}])
def test_the_planner_settles_on_the_fastest_size(measured, chance):
    draft, costs = likely_chain(40, chance), PassCosts(measured)
    speeds = [(1 + sum(draft.scores[:count])) / costs(load(1 + count)) for count in range(41)]
    assert speeds[settled_size(measured, draft)] >= 0.99 * max(speeds)


def test_a_batchs_free_rows_go_to_the_likeliest_nodes():
    planner = AutoPlanner(PassCosts({1: 0.1, 6: 0.1, 8: 1.0}))
    assert chosen(planner, [likely_chain(9, 0.9), likely_chain(9, 0.75)], [0, 0], Load(2, 0, 0, 2)) == [3, 1]
    assert planner.budget([0] * 16, Load(16, 0, 0, 16)).rows == 1


def test_rows_cost_more_in_a_long_context():
    planner = AutoPlanner(PassCosts(FLAT_TO_SIX, per_pair=1e-5))
    short, long = (chosen(planner, [likely_chain(9, 0.6)], [context], load(1, context))[0] for context in (10, 4000))
    assert short == 5 > long > 0


def test_a_wrong_curve_is_corrected_as_it_runs():
    truth = {1: 0.2, 4: 0.2, 6: 0.32, 8: 0.44, 16: 0.92}  # twice as slow, and its knee comes sooner
    assert settled_size(FLAT_TO_SIX, likely_chain(40, 0.6), truth) == settled_size(truth, likely_chain(40, 0.6)) == 3


@pytest.mark.parametrize("error", [0.4, 2.5])
def test_a_long_text_corrects_the_cost_of_attention_and_spoils_no_short_one(error):
    truth = PassCosts(FLAT_TO_SIX, per_cached=8e-6, per_pair=2e-6)
    costs = PassCosts(FLAT_TO_SIX, truth.per_cached * error, truth.per_pair * error)
    for step in range(100):
        costs.correct(load(1 + step % 6, 16_000), truth(load(1 + step % 6, 16_000)))
    for rows, context, within in ((1, 16_000, 0.05), (6, 16_000, 0.05), (4, 32_000, 0.05), (4, 100, 0.15)):
        assert costs(load(rows, context)) == pytest.approx(truth(load(rows, context)), rel=within)


def test_a_drafter_may_save_more_where_a_pass_reads_a_long_text():
    planner = AutoPlanner(PassCosts(FLAT_TO_SIX, per_cached=8e-6, per_pair=2e-6))
    assert [planner.likely_saving(1, context) for context in (0, 10_000)] == pytest.approx([0.3 / 7, 0.2 - 0.22 / 1.75])


def test_a_k_config_keeps_each_nodes_best_children():
    assert parse_tree("4x2x2").rows == 29
    draft = Draft(list(range(7)), [ROOT, ROOT, ROOT, 1, 1, 0, 4], [0.1, 0.6, 0.2, 0.1, 0.3, 0.05, 0.2])
    assert draft.within(parse_tree("2x1")) == Draft([1, 4, 2], [ROOT, 0, ROOT], [0.6, 0.3, 0.2], ())


@given(st.data(), st.integers(1, 20), st.integers(0, 5), st.integers(1, 4))
def test_pruning_leaves_a_tree_within_budget_with_its_paths_intact(data, rows, depth, width):
    nodes = range(data.draw(st.integers(0, 25)))
    parents = [data.draw(st.integers(ROOT, node - 1)) for node in nodes]
    pruned = Draft(list(nodes), parents, [data.draw(st.floats(0, 1)) for _ in nodes]).within(Budget(rows, depth, width))
    assert len(pruned) < rows
    assert max(depths(pruned.parents), default=0) <= depth
    for node, parent in enumerate(pruned.parents):
        assert parent < node
        assert pruned.parents.count(parent) <= width
        assert parents[pruned.tokens[node]] == (ROOT if parent == ROOT else pruned.tokens[parent])


def test_a_model_that_runs_each_sequence_alone_is_planned_for_as_if_there_were_one():
    planner = ChainPlanner(AutoPlanner(PassCosts({1: 1.0, 5: 1.0, 25: 11.0})))
    alone, batch = planner.budget([0], Load(1, 0, 0)), planner.budget([0] * 12, Load(12, 0, 0, 12))
    assert (batch.prices, batch.rate, batch.pass_seconds) == (alone.prices, alone.rate, 12 * alone.pass_seconds)
    assert chosen(planner, [likely_chain(9, 0.9)] * 12, [0] * 12, Load(12, 0, 0, 12)) == [4] * 12
    assert planner.choose([likely_chain(9, 0.9)], [likely_chain(9, 0.9)], [0], Load(1, 0, 0)) == [(4, 0)]


def test_a_budget_prices_each_row_as_the_curve_does():
    costs = PassCosts({1: 4.0, 128: 4.0, 256: 4.1, 512: 5.0, 1024: 9.0})
    for sequences in (1, 3):
        budget = AutoPlanner(costs).budget([0] * sequences, Load(sequences, 0, 0, sequences))
        slopes = [costs.one_more_row(sequences * (1 + node), 0) for node in range(budget.rows - 1)]
        assert budget.rows == 1024 // sequences
        assert budget.prices == pytest.approx(
            [max(slope * budget.rate, 2e-4 * budget.rate, 0.02 / 256) for slope in slopes]
        )
