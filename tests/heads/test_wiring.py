"""A miswired head changes no text, so its logits are compared with those of its training and of transformers."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, modeling_layers

from forerun import LLM, SamplingParams
from forerun.errors import DrafterError
from forerun.tree import depths

from support import heads, tiny
from support.scripted import assert_idle, results

NETWORKS = {
    "medusa": ("medusa", 3, 100),
    "eagle": ("eagle", 3),
    "eagle3": ("eagle3", 3, 100),
    "dspark": ("dspark", 3, 100),
    "one module": ("mtp", 1),
    "three modules": ("mtp", 3),
    "parallel heads": ("mtp-parallel", 3),
}


@pytest.fixture(scope="module")
def model():
    return tiny.model(num_hidden_layers=8)


@pytest.fixture(scope="module")
def deep(model, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("deep"), model, torch.float32)


@pytest.fixture(params=NETWORKS)
def head(request, deep, tmp_path):
    method, *sizes = NETWORKS[request.param]
    network = heads.random_network(method, deep, *sizes)
    return network, f"{network.drafter}:{heads.save(tmp_path, *network.export())}"


def text(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def assert_as_in_training(seen, network, model, count=25):
    assert {len(branch) for _, branch, _ in seen} == {0, 1, 2}
    for tokens, branch, logits in random.Random(0).sample(seen, min(count, len(seen))):
        torch.testing.assert_close(logits, heads.training_logits(network, model, tokens, branch), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("how", [{}, {"device": "torch"}, {"model_impl": "transformers"}], ids=str)
def test_logits_are_those_of_training_at_each_depth_and_after_rejections(head, deep, model, how):
    llm, seen = heads.watched(deep, head[1], **how)
    llm.session.engine.scheduler._prompt_rows = 50
    paths = []
    llm.session.engine.listeners.append(lambda step: paths.extend(one.path for one in step.advances if one.draft))
    llm.generate([text(1), text(2), text(33), text(290, seed=1)], heads.NARROW)  # the last outgrows the head's window
    assert {0, 3} <= set(map(len, paths)), "some trees must fail at once, and some must be followed to the end"
    assert_as_in_training(seen, head[0], model)


def test_a_head_reuses_a_prefix_with_the_target_and_is_rewound_with_it(head, deep, model):
    llm, seen = heads.watched(deep, head[1])
    [first] = llm.generate([text(100)], heads.NARROW)
    for prompt, shared in ((text(100) + first.token_ids + [9] * 9, 113), (text(70) + [9] * 9, 70), (text(64), 63)):
        seen.clear()
        [turn] = llm.generate([prompt], heads.NARROW)
        assert shared - 3 <= turn.stats.cached_tokens <= shared
        assert_as_in_training(seen, head[0], model, count=8)
    llm.reset()
    assert all(
        stage.cache.pages_in_use == 0 for stage in llm.session.engine.drafter.sources[head[0].drafter]._head.stages
    )


def test_a_long_prefix_that_the_head_never_saw_is_not_computed_again(head, deep):
    llm, seen = heads.watched(deep, head[1])
    [plain] = llm.generate([text(200)], SamplingParams(max_tokens=1, speculate=False))
    [turn] = llm.generate([[*text(200), 1, 2, 3, 4]], heads.NARROW)
    assert (plain.stats.drafted, turn.stats.cached_tokens) == (0, 200)
    assert turn.stats.accepted > 0
    assert all(logits.max().isfinite() for *_, logits in seen)


@pytest.mark.parametrize("tree", ["auto", "rows:9"])
@pytest.mark.usefixtures("machine")
def test_a_head_whose_cache_is_too_small_says_so_and_drafts_on(deep, tmp_path, notices, tree):
    drafter = f"eagle:{heads.save(tmp_path, *heads.random_network('eagle3', deep).export())}"
    llm = LLM(deep, drafter, tree, max_model_len=320, kv_cache_gb=0.00076)
    params = SamplingParams(max_tokens=250, logit_bias=heads.NARROW.logit_bias)
    got = llm.generate([text(50)], params)
    assert results(got) == results(LLM(deep, "none").generate([text(50)], params))
    assert any("the head's cache is full" in message for message in notices)
    assert any(got[0].stats.accepted_by_source.values())
    assert_idle(llm)


def checked_drafts(llm, prompt):
    drafts = []
    llm.session.engine.listeners.append(lambda step: drafts.extend(one.draft for one in step.advances if one.draft))
    llm.generate([prompt], SamplingParams(max_tokens=20, ignore_eos=True))
    return drafts


def test_eagle_2_expands_the_best_of_each_level_and_keeps_the_best_of_all(deep, model, tmp_path):
    network = heads.random_network("eagle", deep)
    llm, _ = heads.watched(
        deep, f"eagle:{heads.save(tmp_path, *network.export())}", "rows:12", {"top_k": 3, "depth": 2}
    )
    draft = checked_drafts(llm, text(9))[0]
    start = text(9) + LLM(deep, "none").generate([text(9)], SamplingParams(max_tokens=1))[0].token_ids
    level, scores = [()], {(): 1.0}
    for _ in range(3):
        children = {}
        for branch in level:
            best = heads.training_logits(network, model, start, list(branch)).softmax(0).topk(3)
            children |= {(*branch, int(token)): scores[branch] * float(p) for p, token in zip(*best, strict=True)}
        scores, level = scores | children, sorted(children, key=children.get)[-3:]
    expected = sorted(scores, key=scores.get, reverse=True)[1:12]
    assert list(draft.tokens) == [branch[-1] for branch in expected]
    assert list(draft.scores) == pytest.approx([scores[branch] for branch in expected], rel=0.01)


@pytest.mark.parametrize(
    ("method", "tree", "levels"), [("eagle", "eagle-25", [4, 8, 8, 3, 2]), ("medusa", "medusa-63", [10, 28, 23, 2])]
)
def test_the_published_trees_are_filled(deep, tmp_path, method, tree, levels):
    folder = heads.save(tmp_path, *heads.random_network(method, deep, 4).export())
    found = depths(checked_drafts(LLM(deep, f"{method}:{folder}", tree), text(9))[0].parents)
    assert [found.count(depth) for depth in range(1, 1 + max(found))] == levels


def test_a_long_match_of_the_automaton_replaces_the_modules_draft(deep, tmp_path):
    folder = heads.save(tmp_path, *heads.random_network("mtp", deep, 1).export())
    llm = LLM(deep, f"mtp:{folder}+automaton", "chain:3", drafter_options={"automaton": {"threshold": 4}})
    sources = []
    llm.session.engine.listeners.append(lambda step: sources.extend(set(one.draft.sources) for one in step.advances))
    llm.generate([text(9)], SamplingParams(max_tokens=40, logit_bias={4: 100}))
    assert (sources[1], sources[-2], max(map(len, sources))) == ({"mtp"}, {"automaton"}, 1)


EXPERTS = {"moe_intermediate_size": 20, "num_experts_per_tok": 2}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_rope_head_dim": 6, "qk_nope_head_dim": 8, "v_head_dim": 10}
FAMILIES = {
    "deepseek_v3": (2, ROUTED | LATENT | {"num_key_value_heads": 6, "head_dim": tiny.UNSET}),
    "glm4_moe": (1, ROUTED | {"head_dim": 16}),
}
needs_mtp = pytest.mark.skipif(
    not hasattr(getattr(modeling_layers, "MtpModel", None), "forward_layer"),
    reason="this transformers lacks MTP layers",
)


def save_with_modules(folder, family):
    count, sizes = FAMILIES[family]
    tiny.save(folder, dtype=torch.float32, family=family, num_hidden_layers=3 + count, **sizes)
    heads.add_numbered_modules(folder, count)
    return count


@needs_mtp
@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
@pytest.mark.parametrize("family", FAMILIES)
def test_modules_in_the_targets_own_files_give_the_logits_of_use_mtp(tmp_path, monkeypatch, family, model_impl):
    count = save_with_modules(tmp_path, family)
    llm, seen = heads.watched(tmp_path, "mtp", f"chain:{count}", model_impl=model_impl)
    [ours] = llm.generate([text(9)], SamplingParams(max_tokens=24, logit_bias={4: 100, 8: 100}, ignore_eos=True))
    assert 0 < ours.stats.accepted < ours.stats.drafted

    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{3 + number}\." for number in range(count)]
    forward, theirs = modeling_layers.MtpModel.forward, {}

    def spy(self, **arguments):
        tokens, logits, _ = result = forward(self, **arguments)
        for depth in range(count):
            theirs[*arguments["full_input_ids"][0].tolist(), None, *tokens[0, :depth].tolist()] = logits[
                0, depth
            ].clone()
        return result

    monkeypatch.setattr(modeling_layers.MtpModel, "forward", spy)
    biases = [[[4], 100.0], [[8], 100.0]]
    output = model.generate(torch.tensor([text(9)]), use_mtp=True, max_new_tokens=24, sequence_bias=biases)
    assert output[0, 9:].tolist() == ours.token_ids
    assert len(seen) > 8
    for tokens, branch, logits in seen:
        logits[[4, 8]] += 100
        torch.testing.assert_close(logits, theirs[*tokens, None, *branch], atol=1e-3, rtol=1e-3)


@needs_mtp
def test_modules_beside_the_target_are_found_and_a_missing_tensor_is_named(tmp_path):
    save_with_modules(whole := tmp_path / "whole", "glm4_moe")
    config, tensors = heads.load(whole)
    modules = {name: tensor for name, tensor in tensors.items() if name.startswith("model.layers.3.")}
    beside = heads.save(tmp_path / "beside", config, modules)
    expected = heads.drafts(whole, "mtp")
    heads.save(whole, config, tensors | dict.fromkeys(modules))
    heads.assert_same(heads.drafts(whole, f"mtp:{beside}"), expected)
    with pytest.raises(DrafterError, match=r"lacks the tensor.*eh_proj"):
        LLM(whole, "mtp")


@needs_mtp
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma2"])
@pytest.mark.parametrize("layout", ["numbered", "apart"])
def test_native_modules_give_the_logits_of_transformers_modules(tmp_path, family, layout):
    sizes = {"qwen3_moe": EXPERTS | {"num_experts": 4}, "gemma2": {"final_logit_softcapping": None}}.get(family, {})
    tiny.save(tmp_path, dtype=torch.float32, family=family, **sizes)
    config, tensors = heads.load(tmp_path)
    layer = {name.split(".", 3)[3]: one.flip(0) for name, one in tensors.items() if name.startswith("model.layers.1.")}
    parts = [*(1 + 0.2 * torch.randn(78) for _ in range(3)), 0.1 * torch.randn(78, 156)]
    own = ["enorm", "hnorm", "shared_head.norm", "eh_proj"]
    prefix, names = {
        "numbered": ("model.layers.3.", [f"model.layers.3.{name}" for name in own]),
        "apart": ("mtp.layers.0.", ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc"]),
    }[layout]
    tensors |= {prefix + name: one for name, one in layer.items()}
    heads.save(tmp_path, config, tensors | {f"{name}.weight": one for name, one in zip(names, parts, strict=True)})
    seen = heads.drafts(tmp_path, "mtp", tree="2")

    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, getattr(model.config, "layer_types", [None])[-1:]
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3\.", r"^mtp\."]
    modules = modeling_layers.MtpModel.from_pretrained(model).eval()
    for tokens, _, logits in seen[::4]:
        ids = torch.tensor([tokens])
        with torch.no_grad():
            states = model(ids[:, :-1], output_hidden_states=True).hidden_states[-1]
            theirs = modules(ids[:, 1:], states, None, torch.arange(1, len(tokens))[None], None)[1]
        torch.testing.assert_close(logits, theirs[0, 0], atol=2e-3, rtol=2e-3)
