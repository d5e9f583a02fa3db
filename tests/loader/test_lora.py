"""peft writes each adapter, and is the oracle for what it means."""

import json
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from forerun import LLM, ForerunError, SamplingParams

from support import hub as hubs
from support import tiny
from support.systems import load_file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's advice on training

PROMPT = [5, 9, 200, 31, 7, 7, 64]
PARAMS = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=5)
GPT2 = {"family": "gpt2", **dict.fromkeys(["head_dim", "num_key_value_heads", "intermediate_size"], tiny.UNSET)}
TIED = {"tie_word_embeddings": True}
EXPERTS = {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 33}


def adapted(base, folder, config=None, seed=1, tokens=None, **options):
    """Returns peft's model, with every trainable weight moved as training would."""
    model = AutoModelForCausalLM.from_pretrained(base, dtype="auto", experts_implementation="eager")
    torch.manual_seed(seed)
    if tokens:
        model.resize_token_embeddings(tokens)
    model = get_peft_model(model, config or LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += weight.requires_grad * 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def result(model, **arguments):
    [done] = LLM(model, "none", **arguments).generate([PROMPT], PARAMS)
    return done.token_ids, done.top_logprobs


def assert_like(theirs, model, **arguments):
    tokens, tops = result(model, kv_dtype="float32", **arguments)
    expected = theirs(torch.tensor([PROMPT + tokens[:-1]])).logits[0, len(PROMPT) - 1 :].log_softmax(1)
    assert tokens == expected.argmax(1).tolist()
    for top, row in zip(tops, expected, strict=True):
        assert list(top.values()) == pytest.approx(row[list(top)].tolist(), abs=2e-3)


@pytest.mark.parametrize("implementation", ["native", "transformers"])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {}),
        ({}, {"rank_pattern": {"q_proj": 2, r"layers\.1\.mlp\..*": 7}, "alpha_pattern": {"^model.layers.0.*": 50}}),
        ({}, {"use_rslora": True, "rank_pattern": {"v_proj": 9}, "lora_alpha": 5.5}),
        ({}, {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
        ({}, {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
        ({}, {"target_modules": ["up_proj"], "layers_to_transform": [1]}),
        ({}, {"tokens": 270}),
        ({"attention_bias": True}, {"bias": "all"}),
        ({"attention_bias": True}, {"target_modules": ["k_proj"], "lora_bias": True}),
        (TIED, {"modules_to_save": ["lm_head"]}),
        (TIED, {"modules_to_save": ["embed_tokens"]}),
        (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (TIED, {"target_modules": ["embed_tokens"]}),
        (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (TIED, {"tokens": 270}),
        (GPT2, {"target_modules": ["c_attn", "c_proj", "lm_head", "wpe"]}),
        ({"family": "phi3"}, {}),
        ({"family": "gemma3_text"}, {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["k_norm"]}),
        (EXPERTS, {"target_modules": ["q_proj", "v_proj"]}),
    ],
    ids=lambda value: " ".join(map(str, value.items()))[:60],
)
def test_logits_are_pefts(tmp_path, model, options, implementation):
    base = tiny.save(tmp_path / "base", dtype=torch.float32, **model)
    assert_like(adapted(base, tmp_path / "lora", **options), base, lora=tmp_path / "lora", model_impl=implementation)


@pytest.fixture(scope="module")
def saved(target, tmp_path_factory):
    """An adapter for the usual target, and the model that peft makes by merging it."""
    folder = tmp_path_factory.mktemp("lora")
    return folder, tiny.save(tmp_path_factory.mktemp("merged"), adapted(target, folder).merge_and_unload())


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_the_bits_are_those_of_pefts_merge(target, saved, quantize):
    lora, merged = saved
    assert result(target, lora=lora, quantize=quantize) == result(merged, quantize=quantize) != result(target)


def test_an_adapter_needs_no_flag_beside_the_weights_or_alone(forerun, target, saved, tmp_path, notices):
    lora, merged = saved
    beside = shutil.copytree(lora, shutil.copytree(target, tmp_path / "beside"), dirs_exist_ok=True)
    with_config = shutil.copytree(lora, tmp_path / "with config")
    shutil.copy(beside / "config.json", with_config)
    assert result(beside) == result(lora) == result(with_config) == result(beside, lora=beside) == result(merged)
    assert f"the LoRA adapter {lora} is merged into {target}" in notices
    assert result(beside, lora=lora) == result(merged)  # a copy is not merged again
    assert result(beside, lora="none") == result(target)
    assert result(beside, model_impl="transformers") == result(merged, model_impl="transformers")
    outputs = [
        forerun("generate", "Hi", "--max-tokens", 9, "--model", *one)[1] for one in ([target, "--lora", lora], [merged])
    ]
    assert outputs[0] == outputs[1] != forerun("generate", "Hi", "--max-tokens", 9, "--model", target)[1]


def test_adapters_and_their_bases_come_from_the_hub(target, sibling, saved, tmp_path):
    lora, merged = shutil.copytree(saved[0], tmp_path / "lora"), saved[1]
    tiny.edit_json(lora / "adapter_config.json", base_model_name_or_path="owner/base", revision="v1")
    with hubs.running(tmp_path / "cache") as hub:
        hub.publish("owner/base", sibling)
        hub.publish("owner/base", target, "v1")
        hub.publish("owner/lora", lora)
        both = shutil.copytree(lora, tiny.save(tmp_path / "both", shard_size="100kB"), dirs_exist_ok=True)
        hub.publish("owner/both", both)
        assert result("owner/both", model_impl="transformers") == result(merged, model_impl="transformers")
        assert result("owner/lora") == result(target, lora="owner/lora") == result("owner/both") == result(merged)


def test_the_weight_cache_tells_adapters_apart(target, saved, tmp_path, monkeypatch):
    def cached_and_fresh(**arguments):
        cached = result(target, quantize="int8", **arguments)
        with monkeypatch.context() as patch:
            patch.setenv("FORERUN_WEIGHT_CACHE_GB", "0")
            assert cached == result(target, quantize="int8", **arguments)
        return repr(cached)

    monkeypatch.setenv("FORERUN_CACHE_DIR", str(tmp_path / "cache"))
    lora = shutil.copytree(saved[0], tmp_path / "lora")
    seen = {cached_and_fresh(), cached_and_fresh(lora=lora)}
    tiny.edit_json(lora / "adapter_config.json", lora_alpha=30)
    seen.add(cached_and_fresh(lora=lora))
    adapted(target, lora, seed=2, lora_alpha=30)
    seen |= {cached_and_fresh(lora=lora), cached_and_fresh()}
    assert (len(seen), len(list((tmp_path / "cache").glob("weights-*")))) == (4, 2)


def test_a_models_own_copy_drafts_with_the_adapter_too(target, saved):
    params, options = SamplingParams(max_tokens=41, ignore_eos=True), {"model": {"quantize": "none"}}
    llm = LLM(target, "model:self", "chain:3", lora=saved[0], drafter_options=options)
    assert llm.generate([PROMPT], params)[0].stats.tokens_per_pass == 4


def test_an_adapters_own_tokenizer_and_defaults_come_first(target, saved, tmp_path):
    lora, words = shutil.copytree(saved[0], tmp_path / "lora"), tiny.tokenizer()
    words.chat_template = "[{{ messages[0].content }}]"
    words.save_pretrained(lora)
    (lora / "generation_config.json").write_text('{"max_new_tokens": 2}')
    [done] = LLM(target, "none", lora=lora).chat([{"role": "user", "content": "a"}])
    assert (words.decode(done.prompt_token_ids), len(done.token_ids)) == ("[a]", 2)


def test_the_template_is_the_first_that_was_saved(target, saved, tmp_path, plain):
    def prompt(lora):
        [done] = LLM(target, "none", lora=lora).chat(messages, SamplingParams(max_tokens=1))
        return done.prompt_token_ids

    messages, words = [{"role": "user", "content": "a"}], tiny.tokenizer()
    (shutil.copytree(saved[0], tmp_path / "template") / "chat_template.jinja").write_text("[{{ messages[0].content }}]")
    words.chat_template = None
    words.save_pretrained(shutil.copytree(saved[0], tmp_path / "tokenizer"))
    assert words.decode(prompt(tmp_path / "template")) == "[a]"
    assert prompt(tmp_path / "tokenizer") == plain.chat(messages, SamplingParams(max_tokens=1))[0].prompt_token_ids


def test_an_adapter_as_windows_and_an_old_peft_save_it(target, saved, tmp_path):
    config = json.loads((saved[0] / "adapter_config.json").read_text()) | {"r": 4.0, "merge_weights": False}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    torch.save(load_file(saved[0] / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    assert result(tmp_path) == result(saved[1])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LoraConfig(use_dora=True), "is DoRA"),
        (LoraConfig(init_lora_weights="pissa"), "started with 'pissa'"),
        (LoraConfig(trainable_token_indices=[1]), "sets trainable_token_indices"),
        (LoraConfig(layer_replication=[(0, 2), (1, 3)]), "sets layer_replication"),
        (LoraConfig(alora_invocation_tokens=[1], task_type="CAUSAL_LM"), "is an activated LoRA"),
        (IA3Config(), "type 'IA3'"),
        (PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "type 'PROMPT_TUNING'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_are_refused_by_name(target, tmp_path, config, cause):
    adapted(target, tmp_path, config)
    with pytest.raises(ForerunError, match=cause):
        LLM(tmp_path)


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize("implementation", ["native", "transformers"])
@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"base_model_name_or_path": None}, {}, "names no base"),
        ({"base_model_name_or_path": "/gone"}, {}, "adapter for /gone, and there is no folder"),
        ({"base_model_name_or_path": "x" * 5000}, {}, "adapter for x+, and .* too long"),
        ({"use_rslora": "false"}, {}, "neither true nor false"),
        ({"task_type": "SEQ_CLS"}, {}, "task 'SEQ_CLS'"),
        ({"a_later_option": True}, {}, "sets a_later_option"),
        ({"r": 8}, {}, "matrices of rank 8"),
        ({"lora_alpha": "16"}, {}, "no rank and alpha"),
        ({"rank_pattern": {"(": 1}}, {}, "no rank and alpha"),
        ({}, {f"{Q}.lora_B.weight": None}, "lacks the two matrices"),
        ({}, {f"{Q}.lora_B.weight": torch.ones(9, 4)}, r"makes .*q_proj.weight \[9, 78\]"),
        ({}, {f"{Q}.lora_B.weight": torch.full([108, 4], torch.nan)}, "not finite"),
        ({}, {f"{Q}.lora_magnitude_vector": torch.ones(3)}, "has the tensor .*lora_magnitude_vector"),
        ({}, {f"{Q}.lora_B.bias": torch.ones(108)}, r"changes .*q_proj.bias, which .* lacks"),
        ({}, {Q.replace("0", "7") + ".lora_A.weight": torch.ones(4, 78)}, "changes layers.7"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(saved, tmp_path, config, tensors, cause, implementation):
    lora = shutil.copytree(saved[0], tmp_path / "lora")
    tiny.edit_json(lora / "adapter_config.json", **config)
    tensors = load_file(path := lora / "adapter_model.safetensors") | tensors
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)
    with pytest.raises(ForerunError, match=cause):
        LLM(lora, "none", model_impl=implementation)


@pytest.mark.parametrize(
    ("kept", "cause"), [("adapter_config.json", "no adapter_model"), ("adapter_model.safetensors", "no adapter_config")]
)
def test_half_an_adapter_beside_the_weights_is_not_passed_over(target, saved, tmp_path, kept, cause):
    shutil.copy(saved[0] / kept, folder := shutil.copytree(target, tmp_path / "model"))
    with pytest.raises(ForerunError, match=cause):
        LLM(folder)


def test_a_lora_that_is_none_or_has_a_quantised_base_is_refused(target, saved, tmp_path):
    for lora, cause in ((target, "has no adapter_config.json"), ("", "lora is"), (3, "lora is")):
        with pytest.raises(ForerunError, match=cause):
            LLM(target, lora=lora)
    with pytest.raises(ForerunError, match="folder that holds adapter_config"):
        LLM(target, lora=saved[0] / "adapter_model.safetensors")
    with pytest.raises(ForerunError, match="is an adapter alone"):
        LLM(saved[0], lora="none")
    folder = shutil.copytree(target, tmp_path / "awq")
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(ForerunError, match="give its 16-bit checkpoint"):
        LLM(folder, lora=saved[0])
