import itertools
import json
import pickle
import random

import pytest
import torch

from forerun import ForerunError, SamplingParams
from forerun.planner import parse_tree
from forerun.planner.sequoia import Search, fastest_tree
from forerun.planner.tree_files import read_acceptance, read_search_config, read_tree, write_tree
from forerun.tree import ROOT, children_of, depths

from support.scripted import results

SHAPE = [ROOT, ROOT, 0, 0, 1, 2, 5]
GROWMAP = {
    "roots": [[0], [1, 2], [3, 4, 5], [6], [7]],
    "branches": [[2], [2, 1], [1, 0, 0], [1], [0]],
    "Successors": [[1, 2], [3, 4], [5], [6], [], [], [7], []],
    "size": 8,
}


def worth(parents, acceptance):
    children, scores = children_of(parents), {ROOT: 1.0}
    for node, parent in enumerate(parents):
        rank = children[parent].index(node)
        scores[node] = scores[parent] * acceptance[rank] if rank < len(acceptance) else -1e9
    return sum(scores.values())


@pytest.mark.parametrize("seed", range(12))
def test_the_search_finds_the_best_of_all_trees(seed):
    """Measured vectors are not monotone and have zeros, which defeats a greedy search."""
    chance = random.Random(seed)
    acceptance = [chance.choice([0, chance.random() / 3]) for _ in range(chance.randint(1, 3))] + [0.25]
    search = Search(acceptance, rows=7, levels=7)
    trees = [tree for size in range(7) for tree in itertools.product(*(range(ROOT, node) for node in range(size)))]
    judged = [(worth(tree, acceptance), 1 + len(tree), 1 + max(depths(tree), default=0)) for tree in trees]
    for rows, levels in itertools.product(range(1, 8), repeat=2):
        parents, expected = search.tree(rows, levels)
        assert expected == pytest.approx(max(value for value, n, d in judged if n <= rows and d <= levels))
        assert worth(parents, acceptance) == pytest.approx(expected)
        assert len(parents) < rows
        assert max(depths(parents), default=0) < levels
        assert parents == sorted(parents)


def test_a_large_search_agrees_with_the_closed_form():
    assert Search([0.9], 512, 512).tree(512, 100).expected_tokens == pytest.approx((1 - 0.9**100) / 0.1)


@pytest.mark.parametrize(("level_seconds", "rows", "levels"), [(0, 8, 5), (3, 8, 3), (99, 1, 1)])
def test_size_and_depth_follow_the_costs(level_seconds, rows, levels):
    (parents, _), _ = fastest_tree([0.6, 0.2, 0.1], {1: 10, 4: 10, 8: 10.5, 32: 40}, level_seconds, levels=9)
    assert (1 + len(parents), 1 + max(depths(parents), default=0)) == (rows, levels)


def test_a_growmap_is_written_in_sequoias_layout(tmp_path):
    write_tree(tmp_path / "tree.pt", SHAPE, {})
    growmap = torch.load(tmp_path / "tree.pt", weights_only=True)
    mask, depth = growmap.pop("mask"), growmap.pop("depth")
    assert (growmap, depth.tolist(), mask.dtype, depth.dtype) == (
        GROWMAP,
        [0, 1, 1, 2, 2, 2, 3, 4],
        torch.int64,
        torch.int64,
    )
    assert mask[[5, 7]].tolist() == [[1, 0, 1, 0, 0, 1, 0, 0], [1, 1, 0, 1, 0, 0, 1, 1]]


def test_a_version_that_became_text_is_still_that_version(tmp_path):
    (path := tmp_path / "tree.json").write_text('{"version": "1", "parents": [-1, 0, 1]}')
    assert parse_tree(path) == parse_tree("1x1")


def test_version_1_of_a_tuned_tree_opens(tmp_path):
    """Every later release must pass this as it stands."""
    text = '{"format": "forerun-tree", "version": 1, "parents": [-1, 0, 0, 1, 1, 2, 3, 6], "acceptance": [0.5, 0.1]}'
    (path := tmp_path / "tree.json").write_text(text, "utf-8-sig")
    assert (read_tree(path), read_acceptance(path)) == (SHAPE, [0.5, 0.1])


def test_a_growmap_may_number_its_nodes_in_any_order(tmp_path):
    mask = torch.tensor([[1, 0, 0], [1, 1, 1], [1, 0, 1]])
    torch.save({"Successors": [[2], [], [1]], "depth": torch.tensor([0, 2, 1]), "mask": mask}, tmp_path / "tree.pt")
    assert read_tree(tmp_path / "tree.pt") == [ROOT, 0]


def test_whole_numbers_may_have_a_point(tmp_path):
    (path := tmp_path / "tree.json").write_text('{"version": 1.0, "parents": [-1.0, 0.0, 1.0]}')
    assert read_tree(path) == [ROOT, 0]


@pytest.mark.parametrize("name", ["tree.json", "tree.pt"])
def test_a_saved_tree_is_the_one_that_runs(tmp_path, plain, sibling, name):
    write_tree(tmp_path / name, SHAPE, {})
    llm, drafts = plain.with_drafter(f"model:{sibling}", tmp_path / name), []
    llm.session.engine.listeners.append(lambda step: drafts.append(step.advances[0].draft))
    params = SamplingParams(max_tokens=30, logit_bias={256: -100})
    assert results(llm.generate("hello", params)) == results(plain.generate("hello", params))
    assert all(sorted(depths(draft.parents)) == depths(SHAPE) for draft in drafts[1:4])


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_no_code_in_a_file_runs(tmp_path):
    torch.save({"Successors": Payload(tmp_path / "ran")}, tmp_path / "zipped.pt")
    (tmp_path / "bare.pt").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    for name in ("zipped.pt", "bare.pt"):
        with pytest.raises(ForerunError, match="no code in it was run"):
            read_tree(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"Successors": [[1], [2], [1]]}, "reached twice"),
        ({"Successors": [[1], [], [3], [2]]}, "node 2 cannot be reached"),
        ({"Successors": [[1], [0]]}, "each successor"),
        ({"Successors": [[5]]}, "each successor"),
        ({"Successors": 3}, "must be a list"),
        (GROWMAP | {"size": 7}, "size does not agree"),
        (GROWMAP | {"mask": torch.eye(8)}, "mask does not agree"),
        (GROWMAP | {"mask": torch.eye(8).to_sparse()}, "mask does not agree"),
        ({"Successors": [[2, 1], [], []], "depth": torch.tensor([9, 9])}, "depth does not agree"),
        ({"parents": [-1], "format": "other"}, "format is 'other'"),
        ({"parents": [-1, 2, 0]}, "node 1's parent"),
        ({"parents": [0, 0]}, "start with -1"),
        ({"parents": [-1], "version": 2}, "upgrade"),
        ({"parents": [-1], "version": "one"}, "damaged"),
        ({"parents": [-1, *[0] * 1024]}, "1025 rows"),
        (torch.zeros(3), "neither"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_what_is_not_a_tree_is_refused(tmp_path, content, cause):
    torch.save(content, tmp_path / "tree.pt")
    with pytest.raises(ForerunError, match=cause):
        parse_tree(str(tmp_path / "tree.pt"))


@pytest.mark.parametrize(
    "vector", [[0.6, 0.1, 0.3], [0, 0.9, 0.9, 0], [0, float("nan"), 0], [0, 1], [[0, 0.5, 0.5]]], ids=str
)
def test_what_is_not_an_acceptance_vector_is_refused(tmp_path, vector):
    torch.save(torch.tensor(vector), tmp_path / "vector.pt")
    with pytest.raises(ForerunError, match="not an acceptance vector"):
        read_acceptance(tmp_path / "vector.pt")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"target_time": [1]}, "2 sizes"),
        ({"draft_time": "fast"}, "draft_time"),
        ({"valid_budget": [2, 2]}, "twice"),
        ({"dst": "a\0b"}, "must be paths"),
        ({"depth": 3}, "'depth'"),
        ({}, "cannot be read"),
    ],
)
def test_a_bad_search_config_is_refused(tmp_path, changes, cause):
    config = {"acceptance_rate_vector": "gone.pt", "max_depth": 3, "max_budget": 8, "draft_time": 1}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"valid_budget": [1, 2], "target_time": [1, 1]} | changes)
    )
    with pytest.raises(ForerunError, match=cause):
        read_search_config(tmp_path / "config.json")


def test_rank_paths_are_a_tree_in_any_order(tmp_path):
    for content in ([[0, 1], [1], [0], [0, 0], [1, 0]], {"medusa_choices": [[0], [1], [0, 0], [0, 1], [1, 0]]}):
        (tmp_path / "paths.json").write_text(json.dumps(content))
        assert parse_tree(tmp_path / "paths.json").shape == (-1, -1, 0, 0, 1)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([[0, 0]], r"needs \[0\]"),
        ([[0], [2]], r"needs \[1\]"),
        ([[0], [0]], "twice"),
        ([[]], "empty"),
        ([[0], [-1]], "each rank"),
    ],
)
def test_rank_paths_that_are_no_tree(tmp_path, paths, message):
    (tmp_path / "paths.json").write_text(json.dumps(paths))
    with pytest.raises(ForerunError, match=message):
        parse_tree(tmp_path / "paths.json")
