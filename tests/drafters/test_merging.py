import random
import shutil
from dataclasses import replace

import pytest

from forerun import SamplingParams
from forerun.draft import ROOT, Draft
from forerun.drafters.merge.union import Union, UnionScorer

from support.scripted import Garbage, Oracle, result

PROMPT = "hello there"
PARAMS = SamplingParams(max_tokens=121, ignore_eos=True, temperature=1.5, seed=1)


def guess(token, chance):
    return Draft([token], [ROOT], [chance])


def scores(scorer, **drafts):
    merged = Union(drafts, scorer).draft
    return dict(zip(merged.tokens, merged.scores, strict=True))


def test_trees_are_laid_over_each_other_and_credit_the_surest_source():
    a, b = (
        Draft([1, 2, 3], [ROOT, 0, 1], [0.9, 0.3, 0.2]),
        Draft([5, 1, 2, 4], [ROOT, ROOT, 1, 2], [0.1, 0.5, 0.4, 0.3]),
    )
    merged = Union({"a": a, "b": b}, UnionScorer()).draft
    assert (merged.tokens, merged.parents, merged.sources) == ([1, 2, 3, 5, 4], [ROOT, 0, 1, ROOT, 1], list("ababb"))
    assert all(
        score <= merged.scores[parent]
        for score, parent in zip(merged.scores, merged.parents, strict=True)
        if parent != ROOT
    )


def test_agreement_raises_a_chance_and_a_rival_lowers_it():
    alone = scores(UnionScorer(), a=guess(1, 0.6))[1]
    assert (
        scores(UnionScorer(), a=guess(1, 0.6), b=guess(2, 0.5))[1]
        < alone
        < scores(UnionScorer(), a=guess(1, 0.6), b=guess(1, 0.5))[1]
    )
    assert sum(scores(UnionScorer(), a=guess(1, 0.99), b=guess(2, 0.99), c=guess(3, 0.99)).values()) <= 1 + 1e-9


def test_a_boastful_source_is_found_out_and_a_modest_one_believed():
    scorer, chance = UnionScorer(), random.Random(0)
    drafts = {"boastful": guess(1, 0.95), "modest": guess(2, 0.2)}
    for _ in range(1500):
        Union(drafts, scorer).learn(chance.choices([1, 2, 3], [0.1, 0.7, 0.2]))
    assert scores(scorer, **drafts) == pytest.approx({1: 0.1, 2: 0.7}, abs=0.12)


def test_the_rows_go_to_the_source_that_is_right(plain):
    [expected] = plain.generate(PROMPT, PARAMS)
    llm = plain.with_drafter(Garbage(), "rows:5")
    llm.session.engine.drafter.sources["right"] = Oracle([expected])
    [got] = llm.generate(PROMPT, PARAMS)
    assert result(got) == result(expected)
    assert got.stats.accepted_by_source["right"] > 80
    assert sum(got.stats.accepted_by_source.values()) == got.stats.accepted


def spy_on_model(llm):
    """The count of rows in each of the draft model's passes."""
    forward, passes = llm.session.engine.drafter.sources["model"]._forward, []
    run = forward.run
    forward.run = lambda spans: passes.append(len(spans[0].tokens)) or run(spans)
    return passes


def test_a_confident_copy_skips_the_draft_model_which_then_catches_up_in_one_pass(plain, target):
    llm = plain.with_drafter(f"suffix+model:{target}", "rows:8", drafter_options={"model": {"quantize": "none"}})
    llm.generate(PROMPT, replace(PARAMS, max_tokens=90))
    passes = spy_on_model(llm)
    [got] = llm.generate(PROMPT, PARAMS)
    assert result(got) == result(plain.generate(PROMPT, PARAMS)[0])
    assert sum(rows > 20 for rows in passes) == 1, "it is skipped for long, and reads all of that at once"
    assert got.stats.accepted_by_source["suffix"] > 40
    assert got.stats.accepted_by_source["model"] > 15, "it drafts well again after the copy ends"


@pytest.mark.parametrize(("threshold", "replaces"), [(4, True), (1000, False)])
def test_a_match_at_the_threshold_replaces_the_other_drafts(plain, sibling, threshold, replaces):
    params = replace(PARAMS, temperature=1000)  # the noise alone picks the reply, whatever the prompt
    prompt = [[*plain.generate(PROMPT, params)[0].token_ids, 1]]
    llm = plain.with_drafter(
        f"model:{sibling}+automaton", "chain:4", drafter_options={"automaton": {"threshold": threshold}}
    )
    sources = llm.generate(prompt, params)[0].stats.accepted_by_source
    assert sources.get("automaton", 0) > 80 > 12 > sources["model"] if replaces else list(sources) == ["model"]


def test_two_models_and_a_plus_in_a_folders_name(plain, sibling, tmp_path):
    other = shutil.copytree(sibling, tmp_path / "c++ model")
    stats = (
        plain.with_drafter(name := f"model:{other}+model:{sibling}+suffix", "rows:6").generate(PROMPT, PARAMS)[0].stats
    )
    assert stats.drafter == name
    assert stats.accepted_by_source[f"model:{other}"] > 30
