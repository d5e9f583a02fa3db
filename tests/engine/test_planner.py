import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.draft import ROOT, Budget, Draft
from forerun.planner import AutoPlanner, PassCosts
from forerun.tree import depths

from support.scripted import chain

FLAT_TO_SIX = {1: 0.1, 4: 0.1, 6: 0.1, 8: 0.13, 16: 0.25}


def likely_chain(length, chance=0.8):
    return Draft(chain([1] * length).tokens, chain([1] * length).parents, [chance ** (n + 1) for n in range(length)])


def test_costs_ignore_a_slow_measurement_and_go_on_in_a_line():
    costs = PassCosts(FLAT_TO_SIX | {1: 0.15, 4: 0.2})
    assert [costs(rows) for rows in (1, 4, 7, 32)] == pytest.approx([0.1, 0.1, 0.115, 0.49])


def settled_size(measured, draft):
    costs = PassCosts(measured)
    planner = AutoPlanner(costs)
    for _ in range(300):
        [count] = planner.choose([draft], 1)
        planner.observe(1 + count, costs(1 + count), 1 + sum(draft.scores[:count]), costs(1 + count))
    return count


@pytest.mark.parametrize("chance", [0.3, 0.8, 0.97])
@pytest.mark.parametrize("measured", [FLAT_TO_SIX, {1: 0.1, 4: 0.4}, {1: 0.1, 2: 0.11, 16: 0.3}])
def test_the_planner_settles_on_the_fastest_size(measured, chance):
    draft, costs = likely_chain(40, chance), PassCosts(measured)
    speeds = [(1 + sum(draft.scores[:count])) / costs(1 + count) for count in range(41)]
    assert speeds[settled_size(measured, draft)] >= 0.99 * max(speeds)


def test_a_batchs_free_rows_go_to_the_likeliest_nodes():
    planner = AutoPlanner(PassCosts({1: 0.1, 6: 0.1, 8: 1.0}))
    assert planner.choose([likely_chain(9, 0.9), likely_chain(9, 0.75)], rows=2) == [3, 1]
    assert planner.budget(drafting=16, rows=16).rows == 1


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
