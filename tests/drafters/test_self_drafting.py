"""Lookahead, LayerSkip and Jacobi: the target drafts for itself."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from forerun import LLM, ForerunError, SamplingParams
from forerun.draft import ROOT, Draft
from forerun.drafters.selfdraft.lookahead import LookaheadDrafter
from forerun.models.decoder import DecoderPass
from forerun.planner import AutoPlanner, Load, PassCosts
from forerun.tree import branch, depths

from support import heads, tiny
from support.scripted import EveryOutcome, Oracle, assert_idle, results

PARAMS = SamplingParams(max_tokens=40, ignore_eos=True, logprobs=1)
PROMPTS = [[1, 2, 3], list(range(40))]


def advances(llm, prompts=PROMPTS[:1], params=PARAMS):
    """With the text before each, and copies of the logits."""
    seen = []

    def note(step):
        for one in step.advances:
            root = one.start + len(one.kept) - len(one.path)
            seen.append(
                (
                    one.seq.tokens[:root],
                    one._replace(logits=torch.tensor(one.logits), probe_logits=torch.tensor(one.probe_logits)),
                )
            )

    llm.session.engine.listeners[:] = [note]
    return llm.generate(prompts, params), seen[1:]


class RightProbe(Oracle):
    """Its probe spells out the true text, and its guess is one token of it."""

    def draft(self, seq, budget):
        right = super().draft(seq, replace(budget, depth=5))
        return replace(right.select([0]), probe=right)


@pytest.mark.parametrize("tree", ["rows:9", "rows:4", "chain:1"])
def test_probe_rows_reach_neither_the_output_nor_the_cache(plain, tree):
    expected = plain.generate(PROMPTS[:1], PARAMS)
    llm = plain.with_drafter(RightProbe(expected), tree)
    got, seen = advances(llm)
    assert results(got) == results(expected)
    assert max(len(one.kept) for _, one in seen[:30]) == (1 if tree == "rows:4" else 2)
    assert max(one.draft.rows for _, one in seen) == (3 if tree == "rows:4" else 6)
    assert got[0].stats.drafted <= got[0].stats.target_passes
    for text, one in seen[:5]:
        assert (
            one.probe_logits.argmax(1).tolist()
            == (PROMPTS[0] + got[0].token_ids)[len(text) + 1 :][: len(one.draft.probe)]
        )
    again = [PROMPTS[0] + got[0].token_ids]
    assert results(llm.generate(again, PARAMS)) == results(
        LLM(plain.session.checkpoint.name, "none").generate(again, PARAMS)
    )
    assert_idle(llm)


def test_the_planner_gives_a_probe_the_rows_that_it_is_worth():
    planner = AutoPlanner(PassCosts({1: 1.0, 5: 1.0, 25: 3.0}))
    guesses = Draft([1, 2], [ROOT, 0], [0.9, 0.8])
    for worth, rows in ((0.01, 0), (0.1, 2), (0.5, 9)):
        assert planner.choose([guesses], [Draft([0] * 9, [ROOT] * 9, [worth] * 9)], [0], Load(1, 0, 0)) == [(2, rows)]


def test_the_window_is_the_papers_grid_and_moves_up_a_row_each_pass(plain):
    llm = plain.with_drafter("lookahead", "rows:56")
    (_, first), (_, second), *_ = seen = advances(llm)[1]
    probe = first.draft.probe
    assert depths(probe.parents) == [row + column for column in range(7) for row in range(4)][1:]
    columns = [branch(probe.tokens, probe.parents, 4 * column + 2) for column in range(7)]
    for column, path in enumerate(columns):
        assert path[:column] == [probe.tokens[4 * earlier - 1] for earlier in range(1, column + 1)]
        assert list(second.draft.probe.tokens[4 * column : 4 * column + 3]) == [
            *path[-2:],
            int(first.probe_logits[4 * column + 2].argmax()),
        ]
    assert all(one.draft.rows < 56 for _, one in seen)


@pytest.mark.parametrize("options", [{}, {"ngram": 2, "window": 3}, {"guesses": 1}])
@pytest.mark.parametrize("temperature", [0, 0.3])
def test_the_windows_ngrams_are_accepted(plain, monkeypatch, options, temperature):
    pool = LookaheadDrafter._pool  # without the text's own n-grams, which would hide a broken window
    monkeypatch.setattr(LookaheadDrafter, "_pool", lambda *call, is_text: is_text or pool(*call, is_text))
    params = replace(heads.NARROW, max_tokens=150, temperature=temperature, seed=0)
    got = plain.with_drafter("lookahead", "rows:56", drafter_options={"lookahead": options}).generate(PROMPTS, params)
    assert results(got) == results(plain.generate(PROMPTS, params))
    assert all(one.stats.tokens_per_pass > 1.3 for one in got)


def test_the_pool_can_be_filled_from_the_prompt(plain):
    params = SamplingParams(max_tokens=5, logit_bias={7: 100})
    wins = [
        plain.with_drafter("lookahead", "rows:56", drafter_options={"lookahead": {"prompt": fills}})
        .generate([[7] * 9 + [1]], params)[0]
        .stats.accepted
        for fills in (False, True)
    ]
    assert wins[0] < wins[1] == 3


def test_auto_narrows_the_window_as_rows_get_dearer(plain):
    llm = plain.with_drafter("lookahead")
    widths = []
    for slope in (0.0, 0.1, 0.9):
        llm.session.engine._planner = AutoPlanner(PassCosts({1: 1e3, 65: 1e3 * (1 + 64 * slope)}))
        llm.reset()
        llm.session.engine.drafter.sources["lookahead"]._gains.unsalted.tokens = 5.0  # it has been winning
        widths.append(len(advances(llm, params=replace(PARAMS, max_tokens=20))[1][0][1].probe_logits))
    assert widths[0] > widths[1] == widths[2] == 0


def test_greedy_jacobi_is_plain_jacobi_iteration(plain):
    seen, checked = advances(plain.with_drafter("jacobi", "chain:6"))[1], 0
    for (_, before), (_, after) in itertools.pairwise(seen[:20]):
        picks = before.logits.argmax(1).tolist()[1 + len(before.path) :]
        assert list(after.draft.tokens) == picks + [(picks or after.seq.tokens[: after.start + 1])[-1]] * (
            6 - len(picks)
        )
        checked += len(picks)
    assert checked > 50


@pytest.fixture(scope="module")
def forgetful(tmp_path_factory):
    """Its odds are nearly flat and hardly depend on the text, as in a noisy part of a picture."""
    return tiny.save(tmp_path_factory.mktemp("forgetful"), initializer_range=0.02)


@pytest.mark.parametrize("verify", ["match", "rejection"])
def test_jacobi_iterations_agree_where_the_odds_do_not_move(forgetful, verify):
    [got] = LLM(forgetful, "jacobi", "chain:15", verify).generate(
        "a", replace(PARAMS, max_tokens=100, temperature=1, seed=1)
    )
    assert got.stats.tokens_per_pass > 3


@pytest.mark.parametrize("drafter", ["jacobi", "layerskip:1"])
def test_the_pq_rule_gives_the_targets_law_through_the_engine(target, drafter):
    """Every outcome of every random choice, for a reply of five tokens, each one of two."""
    params = SamplingParams(max_tokens=5, temperature=3, logit_bias={4: 100, 8: 100}, top_k=2)
    llm, law, scripts, drew = LLM(target, drafter, "chain:3", "rejection", threads=1), Counter(), [[]], []
    llm.session.engine.listeners.append(lambda step: drew.extend(len(one.draft.q) for one in step.advances))
    source = llm.session.engine.drafter.sources[drafter.partition(":")[0]]
    while scripts:
        [choice] = llm.session.requests([[1, 2]], params)
        choice.seq.sampler.rng = rng = EveryOutcome(scripts.pop(), scripts)
        getattr(source, "_odds", Counter()).clear()  # so that a script meets the same shapes each time
        list(llm.session.run([choice]))
        law[tuple(choice.seq.tokens[2:])] += rng.chance
    assert max(drew) >= 2
    plain = llm.with_drafter("none")
    assert sum(abs(law[text] - chance_of(plain, text, params)) for text in itertools.product((4, 8), repeat=5)) < 1e-12


def chance_of(plain, text, params):
    chances = []
    for at, token in enumerate(text):
        [choice] = plain.session.requests([[1, 2, *text[:at]]], replace(params, max_tokens=1))
        rule = choice.seq.sampler.rule()
        plain.session.engine.listeners[:] = [
            lambda step, rule=rule, token=token: chances.append(
                plain.session.target.backend.distribution(step.advances[0].logits[0], rule)[token]
            )
        ]
        list(plain.session.run([choice]))
    return np.prod(chances)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_layerskip_drafts_from_transformers_early_exit_logits(tmp_path, family):
    sizes = {"num_key_value_heads": tiny.UNSET, "head_dim": tiny.UNSET} if family == "gpt2" else {}
    model = tiny.model(family=family, **sizes)
    folder = tiny.save(tmp_path, model, torch.float32)
    llm = LLM(folder, "layerskip:2", "chain:3", kv_dtype="float32")
    seen = heads.watch(llm.session.engine.drafter.sources["layerskip"])
    got = llm.generate(PROMPTS, heads.NARROW)
    assert results(got) == results(llm.with_drafter("none").generate(PROMPTS, heads.NARROW))
    # transformers' early exit leaves out the later layers in the same way.
    early = type(model).from_pretrained(
        folder, num_hidden_layers=2, **({"layer_types": model.config.layer_types[:2]} if family == "gemma2" else {})
    )
    assert {len(path) for _, path, _ in seen} == {0, 1, 2}
    for text, path, logits in seen[::3]:
        torch.testing.assert_close(
            logits, early(torch.tensor([text + path])).logits[0, -1].detach(), atol=2e-3, rtol=2e-3
        )


@pytest.mark.parametrize("tree", ["chain:3", "2x1"])
def test_early_layers_run_once_for_each_row(plain, monkeypatch, tree):
    llm, run, early = plain.with_drafter("layerskip:2", tree), DecoderPass.run, []

    def counted(self, spans, states=None):
        early.extend(token for span in spans for token in span.tokens if states is None)
        return run(self, spans, states)

    monkeypatch.setattr(DecoderPass, "run", counted)
    [got] = llm.generate(PROMPTS[:1], PARAMS)
    assert got.stats.accepted > 0
    assert len(early) == 3 + got.stats.target_passes + got.stats.drafted


def test_the_layer_is_chosen_by_measurement_and_an_untrained_model_is_called_so(plain, tmp_path, notices):
    plain.with_drafter("layerskip", "2")
    assert "needs a model trained for early exit" in notices.pop()
    model = tiny.model(num_hidden_layers=10)
    for layer in model.model.layers[3:]:
        layer.self_attn.o_proj.weight *= 0
        layer.mlp.down_proj.weight *= 0
    [got] = LLM(tiny.save(tmp_path, model), "layerskip", "chain:3").generate("a", replace(PARAMS, max_tokens=41))
    assert notices.pop().startswith("drafting with layerskip:3;")
    assert got.stats.tokens_per_pass == 4


def test_a_drafter_that_taps_the_early_layers_has_them_run_again(plain, notices):
    got = plain.with_drafter(f"layerskip:2+{heads.trained('eagle3')}", "rows:6").generate(PROMPTS, PARAMS)
    assert results(got) == results(plain.generate(PROMPTS, PARAMS))
    assert any("run again" in message for message in notices)


@pytest.mark.parametrize(
    ("drafter", "options", "message"),
    [
        ("layerskip:0", {}, "from 1 to 2, not '0'"),
        ("layerskip:3", {}, "from 1 to 2"),
        ("layerskip:half", {}, "from 1 to 2"),
        ("lookahead:7", {}, "takes nothing after a colon"),
        ("lookahead", {"ngram": 1}, "lookahead.ngram must be"),
        ("jacobi", {"init": "above"}, "needs jacobi.row_width"),
        ("jacobi", {"window": 1}, "jacobi.window must be"),
    ],
)
def test_refusals(plain, drafter, options, message):
    with pytest.raises(ForerunError, match=message):
        plain.with_drafter(drafter, drafter_options={drafter: options} if options else {})


def priced(llm, row_cost):
    """Under auto, on a machine where each row adds this share of a pass, and drafting takes no time."""
    llm.session.engine._planner = planner = AutoPlanner(PassCosts({1: 1e3, 65: 1e3 * (1 + 64 * row_cost)}))
    observe = planner.observe
    planner.observe = lambda load, _, tokens, __: observe(load, planner.costs(load), tokens, planner.costs(load))
    return llm


@pytest.mark.parametrize("verify", ["match", "rejection"])
def test_auto_keeps_jacobis_window_open_where_only_its_iterations_are_right(forgetful, verify):
    params = replace(PARAMS, max_tokens=300, temperature=1, seed=1)
    [got] = priced(LLM(forgetful, "jacobi", verify=verify), 0.05).generate("a", params)
    assert got.stats.tokens_per_pass > 3


@pytest.mark.parametrize(("window", "batch"), [(20, 1), (7, 36)])
def test_a_wide_window_does_not_push_out_better_guesses(plain, window, batch):
    llm = priced(plain.with_drafter("suffix+lookahead", drafter_options={"lookahead": {"window": window}}), 0.001)
    got = llm.generate([[7] * 9] * batch, SamplingParams(max_tokens=60, logit_bias={7: 100}))
    assert all(one.stats.tokens_per_pass > 4 for one in got)


def test_a_fixed_tree_is_filled_or_its_user_is_told(plain, notices):
    assert len(advances(plain.with_drafter("jacobi", "chain:31"))[1][0][1].draft) == 31
    plain.with_drafter("layerskip:2", "2x2").generate("a", PARAMS)
    assert any("fills only part of this tree" in message for message in notices)
