"""Models that the decoder lacks, on tiny random checkpoints. They are not exact, so these allow for rounding."""

import json
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from forerun import LLM, ForerunError, SamplingParams
from forerun.models import Tap
from forerun.models.transformers_backend.packed import PackedWeight, packed_copy
from forerun.models.weight_plan import WeightPlan
from forerun.ops import open_backend

from support import tiny
from support.loaded import GREEDY, PROMPTS, TOKENS, Loaded, assert_greedy_in_transformers, plain_llm, reference
from support.scripted import Oracle, Thicket, assert_idle

UNGROUPED = dict.fromkeys(["head_dim", "num_key_value_heads"], tiny.UNSET)
MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
ROUTED = {"moe_intermediate_size": 37, "n_routed_experts": 8, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
GROUPS = {"n_group": 2, "topk_group": 1}
LATENT = {"q_lora_rank": 21, "kv_lora_rank": 19, "qk_rope_head_dim": 6, "qk_nope_head_dim": 10, "v_head_dim": 12}
# Options that send a native family to the transformers backend.
RELU, ALPHA, BIAS = {"hidden_act": "relu"}, {"swiglu_alpha": 1.5}, {"conv_bias": True}
# The config, what the model can check, and the reason that is given for no more.
CASES = {
    "relu llama": (RELU, "trees", "hidden_act='relu'"),
    "deepseek_v3": (UNGROUPED | ROUTED | GROUPS | LATENT | RELU | {"num_key_value_heads": 6}, "trees", "hidden_act"),
    "glm4": ({"head_dim": 20}, "trees", "lacks the family"),
    "glm4_moe": (ROUTED | GROUPS | {"head_dim": 20}, "trees", "lacks the family"),
    "cohere2": (MIXED | {"hidden_size": 108, "head_dim": tiny.UNSET, "logit_scale": 1.0}, "trees", "lacks the family"),
    "opt": (UNGROUPED | {"ffn_dim": 101, "word_embed_proj_dim": 78, "init_std": 0.2}, "trees", "lacks the family"),
    "gpt_oss": (
        MIXED | ALPHA | {"num_local_experts": 4, "num_experts_per_tok": 2},
        "chains",
        "its attention takes s_aux",
    ),
    "bloom": (UNGROUPED, "chains", "verifies chains"),
    "mamba": (UNGROUPED, "none", "recurrent state"),
    "openai-gpt": (UNGROUPED | {"intermediate_size": tiny.UNSET}, "none", "with no cache"),
    "lfm2": (BIAS | {"layer_types": ["conv", "full_attention", "conv"], "hidden_size": 108}, "none", "recurrent state"),
}


def save(folder, name):
    return tiny.save(folder, family=name.split()[-1], **CASES[name][0])


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    return save(tmp_path_factory.mktemp("adapted"), request.param), *CASES[request.param][1:]


def test_it_writes_transformers_text_with_drafts_as_far_as_it_can_check_them(case, notices):
    """Trees are larger than the windows. Drafts are accepted in part, are empty, and are rejected whole."""
    folder, speculation, reason = case
    plain, model = plain_llm(folder), reference(folder)
    assert plain.session.target.speculation == speculation
    assert any(reason in message for message in notices)
    plain.session.engine.scheduler._prompt_rows = 16
    expected = plain.generate(PROMPTS, GREEDY)
    assert_greedy_in_transformers(model, expected)

    llm, parents = plain.with_drafter(Thicket(expected), "rows:24"), []
    llm.session.engine.listeners.append(lambda step: parents.extend(list(one.draft.parents) for one in step.advances))
    for _ in range(2):  # the second time, with whatever the cache has kept
        got = llm.generate(PROMPTS, GREEDY)
        assert_greedy_in_transformers(model, got)
    assert any(len(set(one)) < len(one) for one in parents) == (speculation == "trees")
    assert (sum(one.stats.accepted for one in got) > 5) == (speculation != "none")
    assert {(one.stats.exact, one.stats.drafter) for one in got} == {
        (False, "none" if speculation == "none" else "Thicket")
    }
    assert_idle(llm)


def test_its_products_run_on_the_backend(case, monkeypatch):
    llm = plain_llm(case[0])
    stacks = [weight.stack for weight in llm.session.target.module.parameters() if isinstance(weight, PackedWeight)]
    sizes = {
        is_packed: sum(s._shape.numel() for s in stacks if (s._dense is None) == is_packed) for is_packed in (0, 1)
    }
    assert sizes[1] > 10 * sizes[0]


@pytest.mark.parametrize("name", ["relu llama", "gpt_oss"])
def test_taps_are_transformers_hidden_states(tmp_path, name):
    folder = save(tmp_path, name)
    model, loaded = reference(folder), Loaded(folder, implementation="auto")
    states = [one[0] for one in model(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states]
    forward = loaded.bind(taps=[Tap(0), Tap(2), Tap(2, normed=True), Tap(3), Tap(3, normed=True)])
    forward.run(loaded.spans)
    got = {tap: torch.from_numpy(states) for tap, states in forward.taps.items()}
    got[Tap(3)] = model.model.norm(got[Tap(3)])
    expected = [states[0], states[2], model.model.norm(states[2]), states[3], states[3]]
    torch.testing.assert_close(list(got.values()), expected, rtol=1e-3, atol=1e-3)
    with pytest.raises(ForerunError, match="layer 4"):
        loaded.bind(taps=[Tap(4)])


@pytest.mark.parametrize("name", ["gpt_oss", "mamba"])
def test_a_preempted_sequence_starts_again_from_its_text(tmp_path, name):
    folder, params = save(tmp_path, name), replace(GREEDY, max_tokens=60)
    expected = plain_llm(folder).generate(PROMPTS, params)
    cache = plain_llm(folder).session.engine.scheduler.cache
    llm = LLM(
        folder,
        Oracle(expected, right=2),
        "chain:4",
        kv_dtype="float32",
        max_model_len=128,
        kv_cache_gb=4.5e-9 * cache.stores.page_bytes,
    )
    assert [one.token_ids for one in llm.generate(PROMPTS, params)] == [one.token_ids for one in expected]
    assert not llm.session.engine.scheduler.cache.texts


@pytest.mark.parametrize("verify", ["match", "rejection"])
@pytest.mark.parametrize("tree", ["auto", "3x2"])
def test_a_model_that_takes_chains_gets_chains_from_any_tree(tmp_path, target, tree, verify):
    llm = LLM(save(tmp_path, "bloom"), f"suffix+model:{target}", tree, verify)
    [reply] = llm.generate("abababab", SamplingParams(max_tokens=30, temperature=1, seed=1, logit_bias={64: 100}))
    assert reply.text == "a" * 30
    assert reply.stats.accepted > 10


def test_an_adapted_model_can_draft_if_it_takes_trees(tmp_path, target):
    folder = save(tmp_path / "opt", "opt")
    llm = LLM(folder, f"model:{folder}", "rows:6")
    assert llm.generate([TOKENS], GREEDY)[0].stats.tokens_per_pass > 2.5
    with pytest.raises(ForerunError, match="cannot draft"):
        LLM(target, f"model:{save(tmp_path / 'bloom', 'bloom')}")


def test_the_choice_can_be_forced_either_way(tmp_path, target):
    llm = plain_llm(target, model_impl="transformers")
    assert_greedy_in_transformers(reference(target), replies := llm.generate(PROMPTS, GREEDY))
    assert not replies[0].stats.exact
    assert LLM(target, "none", quantize="int8", model_impl="transformers").session.target.speculation == "trees"
    with pytest.raises(ForerunError, match="cannot run natively, because the decoder lacks the family glm4"):
        LLM(save(tmp_path, "glm4"), model_impl="native")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json", "*.index.json"])
def test_a_byte_order_mark_is_read_or_named(tmp_path, name):
    """transformers reads the index of the shards itself, and takes no mark."""
    folder = tiny.save(tmp_path, shard_size="90KB", hidden_act="relu")
    expected, [path] = plain_llm(folder).generate("héllo", GREEDY)[0].text, tmp_path.glob(name)
    path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    if "index" in name:
        with pytest.raises(ForerunError, match="Unexpected UTF-8 BOM"):
            plain_llm(folder)
    else:
        assert plain_llm(folder).generate("héllo", GREEDY)[0].text == expected


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    with pytest.raises(ForerunError, match="is it a causal model"):
        LLM(tiny.save(tmp_path, is_causal=False))


REMOTE_CODE = """
import os, pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path(os.environ["RAN_REMOTE_CODE"]).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.lm_head.register_forward_hook(lambda module, args, logits: -logits)
"""


def test_remote_code_runs_only_if_trusted(tmp_path, monkeypatch, plain):
    monkeypatch.setenv("RAN_REMOTE_CODE", str(ran := tmp_path / "ran"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tiny.save(tmp_path / "model")
    (tmp_path / "model/own.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    tiny.edit_json(config := tmp_path / "model/config.json", auto_map=classes)
    usual = plain.generate([TOKENS], GREEDY)[0].token_ids
    assert LLM(folder, "none").generate([TOKENS], GREEDY)[0].token_ids == usual  # a known family needs none
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "own"}))
    with pytest.raises(ForerunError, match="--trust-remote-code"):
        LLM(folder)
    assert not ran.exists()
    assert LLM(folder, "none", trust_remote_code=True).generate([TOKENS], GREEDY)[0].token_ids[0] != usual[0]
    assert ran.exists()


USES = {
    "linear": lambda w, x: functional.linear(x, w[1], x[0, :5]),
    "matmul": lambda w, x: x[:, :5] @ w[torch.tensor(2)],
    "addmm": lambda w, x: torch.addmm(x[0], x[:, :5], w[0]),
    "scaled addmm": lambda w, x: torch.addmm(x[0], x[:, :5], w[0], alpha=2),
    "embedding": lambda w, x: functional.embedding(torch.tensor([[4, 0]]), w[1]),
    "transpose": lambda w, x: x @ w[0].T,
    "batched": lambda w, x: torch.bmm(x[:3, None, :5], w),
    "slice": lambda w, x: w[1:, 2] + 1,
    "no rows": lambda w, x: functional.linear(x[:0], w[0]),
}


@pytest.mark.parametrize("first", ["linear", "matmul", "slice"])
def test_a_packed_weight_acts_as_its_tensor_whichever_use_packed_it(first):
    module, x = torch.nn.ParameterList([torch.randn(3, 5, 7).bfloat16()]).requires_grad_(False), torch.randn(4, 7)
    [packed] = packed_copy(module, WeightPlan(open_backend()))._parameters.values()
    for use in (first, *USES):
        torch.testing.assert_close(USES[use](packed, x), USES[use](module[0].float(), x))
