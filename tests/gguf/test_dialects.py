"""A model in Ollama's dialect, with keys that do nothing or without those that have defaults, is the same model.

Each is compared with the file that llama.cpp's converter writes. check_ollama.py runs Ollama's converter itself.
"""

import math
import re

import numpy as np
import pytest

from forerun import ForerunError
from forerun.loader import open_checkpoint
from forerun.loader.families import decoder_spec

from support import families, gguf_files, heads, tiny
from support.loaded import Loaded
from support.operators import same_bits

WORDS = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": sorted(vocabulary := tiny.tokenizer().get_vocab(), key=vocabulary.get),
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.eos_token_id": tiny.END,
}
SIZES = WORDS | {
    "block_count": 3,
    "context_length": 512,
    "embedding_length": 78,
    "feed_forward_length": 101,
    "attention.head_count": 6,
    "attention.head_count_kv": 2,
    "attention.key_length": 18,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 5e5,
}
OLLAMAS = {"tokenizer.ggml.scores": [0.0] * 261, "general.file_type": 1, "tokenizer.ggml.add_padding_token": False}
TOWERS = {name: np.ones(8, np.float32) for name in ("v.post_ln.weight", "mm.0.weight", "model.vision_tower.std_bias")}
EXPERTS = {"expert_count": 7, "expert_used_count": 3, "expert_feed_forward_length": 37}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 16}
QWEN3_5 = SIZES | {
    "block_count": 5,
    "nextn_predict_layers": 1,
    "attention.key_length": 20,
    "rope.dimension_count": 10,
    "attention.recurrent_layers": [1, 1, 0, 1, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 19,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 222,
}
LATENT = SIZES | EXPERTS | {"expert_count": 12, "expert_shared_count": 1, "leading_dense_block_count": 1}
LATENT |= {"attention.q_lora_rank": 29, "attention.kv_lora_rank": 35, "rope.dimension_count": 10}
LATENT |= {"attention.head_count_kv": 1, "attention.key_length": 45, "attention.value_length": 35}
LATENT |= {"attention.key_length_mla": 23, "attention.value_length_mla": 17, "expert_gating_func": 2}


def tensors_of(family, **options):
    config = {name: value for name, value in (tiny.SIZES | options).items() if value is not tiny.UNSET}
    return gguf_files.random_tensors(config | {"model_type": family, "tie_word_embeddings": False})


def renamed(tensors, *pairs):
    for old, new in pairs:
        tensors = {re.sub(old, new, name): one for name, one in tensors.items()}
    return tensors


@pytest.fixture
def write(tmp_path):
    def written(architecture, keys, tensors):
        path = tmp_path / f"{len(list(tmp_path.glob('*.gguf')))}.gguf"
        return gguf_files.write(path, gguf_files.with_prefix(architecture, keys), tensors)

    return written


def assert_same(*files):
    first, *others = (Loaded(file).logits() for file in files)
    assert first.isfinite().all()
    assert all(same_bits(first, other) for other in others)


@pytest.mark.parametrize(
    "keys",
    [
        {"tensor_data_layout": "Meta AI original pth", "use_parallel_residual": True, "attention.head_dim": 18},
        {"expert_count": 0, "expert_used_count": 0, "expert_shared_feed_forward_length": 0, "expert_gating_func": 2},
        {"attention.layer_norm_epsilon": 1e-5, "attention.max_alibi_bias": 0.0, "attention.rope_pattern": [True] * 3},
        {"rope.scaling.type": "none", "rope.scaling.yarn_beta_fast": 32.0, "rope.freq_base_swa": 1e4},
        {"vision.block_count": 2, "image_token_id": 9, "source_fp8_tensors": ["a"], "split.count": 1},
        {"tokenizer.ggml.padding_token_id": -1, "tokenizer.ggml.normalizer.lowercase": False},
        {"tokenizer.ggml.add_cls_token": False, "tokenizer.ggml.padding_token_ids": [1]},
        {"feed_forward_length": None, "attention.value_length": None},
    ],
)
def test_a_key_that_changes_nothing_is_passed_over(write, keys):
    tensors = tensors_of("llama")
    assert_same(write("llama", SIZES, tensors), write("llama", SIZES | keys, tensors))


@pytest.mark.parametrize(
    ("architecture", "keys", "cause"),
    [
        ("llama", {"attention.max_alibi_bias": 8.0}, "max_alibi_bias' is 8.0"),
        ("llama", {"attention.rope_pattern": [True, False, True]}, "rope_pattern"),
        ("llama", {"expert_count": 4}, "the file has no experts"),
        ("qwen2", {"rope.freq_base": 0.0}, "put rope_theta in config.json"),
    ],
)
def test_a_key_that_changes_the_model_is_not(write, architecture, keys, cause):
    with pytest.raises(ForerunError, match=cause):
        open_checkpoint(write(architecture, SIZES | keys, tensors_of(architecture)))


def test_a_window_is_refused_only_if_it_is_narrower_than_the_context(write):
    tensors = tensors_of("qwen2")
    plain, wide, narrow = (write("qwen2", SIZES | {"attention.sliding_window": one}, tensors) for one in (0, 512, 511))
    assert_same(plain, wide)
    with pytest.raises(ForerunError, match="sliding_window' is 511"):
        open_checkpoint(narrow)


def test_yarns_attention_scale_is_that_of_the_safetensors(write):
    file = write("qwen3", SIZES | YARN | {"rope.scaling.yarn_attn_factor": 0.878}, tensors_of("qwen3"))
    assert decoder_spec(open_checkpoint(file).config).each_layer[0].rope.scale == 0.1 * math.log(4) + 1


def test_a_dense_granite_4_has_keys_for_layers_that_it_lacks(write):
    keys, tensors = SIZES | {"logit_scale": 2.0, "attention.scale": 0.11}, tensors_of("granite")
    hybrid = {"ssm.conv_kernel": 4, "ssm.inner_size": 156, "expert_count": 0, "expert_used_count": 0}
    hybrid |= {"feed_forward_length": 8, "expert_shared_feed_forward_length": 101, "attention.head_count_kv": [2] * 3}
    assert_same(write("granite", keys, tensors), write("granite", keys | hybrid, tensors))


def test_ollamas_llama_keeps_its_biases_in_the_originals_order(write):
    tensors = tensors_of("llama", attention_bias=True)
    biases = {name: one for name, one in tensors.items() if re.search(r"attn_[qk]\.bias", name)}
    in_halves = {name: one.reshape(-1, 9, 2).swapaxes(1, 2).ravel() for name, one in biases.items()}
    dialect = OLLAMAS | {"rope.dimension_count": 13, "attention.head_dim": 18}
    assert_same(write("llama", SIZES, tensors), write("llama", SIZES | dialect, tensors | in_halves))


def test_ollamas_llama_says_if_it_lacks_the_rope_base(write, notices):
    open_checkpoint(write("llama", SIZES | OLLAMAS | {"rope.freq_base": None}, tensors_of("llama")))
    assert any("has no RoPE base" in message for message in notices)


def test_mixtrals_experts_may_be_swapped_or_apart(write):
    keys, tensors = SIZES | {"expert_count": 5, "expert_used_count": 2}, tensors_of("mixtral", num_local_experts=5)
    swapped = renamed(tensors, ("up_exps", "other"), ("down_exps", "up_exps"), ("other", "down_exps"))
    apart = {name: one for name, one in tensors.items() if "_exps" not in name}
    for name in tensors.keys() - apart.keys():
        apart |= {name.replace("_exps", f".{number}"): one for number, one in enumerate(tensors[name])}
    assert_same(write("llama", keys, tensors), write("llama", keys | OLLAMAS, swapped), write("llama", keys, apart))


def test_ollamas_phi3_has_empty_factors_and_a_whole_head_that_turns(write):
    keys = SIZES | {"embedding_length": 120, "attention.key_length": None}
    tensors = tensors_of("phi3", head_dim=tiny.UNSET, hidden_size=120)

    def factors(count):
        return {f"rope_factors_{name}.weight": np.full(count, 1.5, np.float32) for name in ("long", "short")}

    assert_same(write("phi3", keys, tensors), write("phi3", keys | OLLAMAS, tensors | factors(0)))
    assert_same(
        write("phi3", keys | {"rope.dimension_count": 14}, tensors | factors(7)),
        write("phi3", keys | OLLAMAS | {"rope.dimension_count": 20}, tensors | factors(7)),
    )


def test_ollamas_gemma_3(write):
    keys = SIZES | {"context_length": 131072, "attention.sliding_window": 8, "attention.sliding_window_pattern": 2}
    local, tensors = {"rope.local.freq_base": 100.0}, tensors_of("gemma3_text")
    early = local | {"rope.freq_base": None, "rope.global.freq_base": 5e5, "final_logit_softcapping": 30.0}
    beside_tower = local | {"attention.layer_norm_rms_epsilon": None, "vision.block_count": 1}
    beside_tower |= {"attention.head_count": 0, "attention.head_count_kv": 0}
    beside_tower["tokenizer.ggml.tokens"] = [*WORDS["tokenizer.ggml.tokens"], "<image_soft_token>"]
    assert_same(
        write("gemma3", keys | {"rope.freq_base_swa": 100.0, "rope.scaling.factor": 8.0}, tensors),
        *(write("gemma3", keys | dialect, tensors | TOWERS) for dialect in (local, early, beside_tower)),
    )


def test_ollamas_gemma_4(write):
    options = families.CASES["gemma4_text, experts"]
    keys = SIZES | EXPERTS | {"block_count": 5, "attention.key_length": 40, "attention.key_length_swa": 18}
    keys |= {"attention.sliding_window": 8, "attention.sliding_window_pattern": [True, False, True, True, False]}
    keys |= {"attention.head_count_kv": [2, 1, 2, 2, 1]}
    tensors = tensors_of("gemma4_text", **{name: one for name, one in options.items() if name != "family"})
    theirs = renamed(tensors, (r"ffn_down_exps\.scale", "ffn_gate_inp.per_expert_scale")) | TOWERS
    dialect = OLLAMAS | {"audio.block_count": 1, "vision.block_count": 1}
    assert_same(write("gemma4", keys, tensors), write("gemma4", keys | dialect, theirs))


@pytest.mark.parametrize("experts", ["apart", "fused", "transposed"])
def test_ollamas_gpt_oss(write, experts):
    keys = SIZES | YARN | {"expert_count": 7, "expert_used_count": 4, "attention.sliding_window": 8}
    theirs = renamed(tensors := tensors_of("gpt_oss", num_local_experts=7), ("attn_output", "attn_out"))
    theirs = renamed(theirs, (r"attn_sinks\.weight", "attn_sinks"))
    for layer in range(3 * (experts != "apart")):
        for ending in ("weight", "bias") if experts == "fused" else ("weight",):
            pair = np.stack([theirs.pop(f"blk.{layer}.ffn_{part}_exps.{ending}") for part in ("gate", "up")], 2)
            theirs[f"blk.{layer}.ffn_gate_up_exps.{ending}"] = pair.reshape(7, 202, *pair.shape[3:])
        for part in ("gate_up", "down") * (experts == "transposed"):
            turned = theirs.pop(f"blk.{layer}.ffn_{part}_exps.weight").swapaxes(1, 2)
            theirs[f"blk.{layer}.mlp.experts.{part}_proj"] = np.ascontiguousarray(turned)
    dialect = {"rope.scaling.type": None, "tokenizer.ggml.eos_token_ids": [199999, 200002, 200012]}
    usual = renamed(tensors, ("ffn_norm", "post_attention_norm"))
    assert_same(
        write("gpt-oss", keys | {"expert_feed_forward_length": 101}, usual), write("gptoss", keys | dialect, theirs)
    )


def test_ollamas_mistral_3(write):
    tensors, scaling = tensors_of("mistral"), "rope.scaling"
    usual = {f"{scaling}.yarn_beta_fast": 2.0, f"{scaling}.yarn_beta_slow": 0.5, f"{scaling}.yarn_log_multiplier": 1.0}
    dialect = {f"{scaling}.beta_fast": 2.0, f"{scaling}.beta_slow": 0.5, f"{scaling}.mscale_all_dim": 1.0}
    dialect |= {f"{scaling}.mscale": 1.0, f"{scaling}_beta": 0.3, "image_token_index": 10, "spatial_merge_size": 2}
    assert_same(
        write("mistral3", SIZES | YARN | usual | {"attention.temperature_scale": 0.3}, tensors),
        write("mistral3", SIZES | YARN | dialect | {"mm.projector_bias": False}, tensors | TOWERS),
    )
    unscaled = {f"{scaling}.factor": 0.0, f"{scaling}.beta_fast": 0.0, f"{scaling}.type": "default"}
    assert_same(write("mistral3", SIZES, tensors), write("mistral3", SIZES | unscaled, tensors))


def test_ollamas_glm_and_deepseek(write):
    tensors = tensors_of("glm4_moe_lite", **families.LATENT)
    of_heads = {"attention.head_count_kv": 6, "attention.key_length": 23, "attention.value_length": 17}
    of_latent = {"attention.key_length_mla": 45, "attention.value_length_mla": 35}
    joined = dict(tensors)
    for layer in range(3):
        keys, values = (joined.pop(f"blk.{layer}.attn_{part}_b.weight") for part in "kv")
        joined[f"blk.{layer}.attn_kv_b.weight"] = np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(-1, 35)
    assert_same(
        write("deepseek2", LATENT | {"expert_group_count": 1, "expert_group_used_count": 1}, tensors),
        write("glm4moelite", LATENT | of_heads | of_latent, tensors),
        write("deepseek2", LATENT | of_heads | dict.fromkeys(of_latent) | {"expert_gating_func": 0}, joined),
    )


def test_deepseek_v3_has_its_groups_without_their_keys(write):
    small = {"hidden_size": 4, "moe_intermediate_size": 2, "n_routed_experts": 256, "num_hidden_layers": 61}
    tensors = tensors_of("deepseek_v3", **families.LATENT | small | {"first_k_dense_replace": 60})
    keys = {"embedding_length": 4, "expert_feed_forward_length": 2, "expert_count": 256, "block_count": 61}
    config = open_checkpoint(write("deepseek2", LATENT | keys | {"leading_dense_block_count": 60}, tensors)).config
    assert (config["n_group"], config["topk_group"]) == (8, 4)


def test_ollamas_qwen3_vl_with_experts(write):
    tensors = tensors_of("qwen3_moe", **families.EXPERTS)
    dialect = {"expert_feed_forward_length": None, "norm_top_k_prob": False, "rope.mrope_section": [3, 3, 3]}
    assert_same(
        write("qwen3vlmoe", SIZES | EXPERTS, tensors), write("qwen3vlmoe", SIZES | EXPERTS | dialect, tensors | TOWERS)
    )


def test_ollamas_lfm2(write):
    keys = SIZES | {"attention.head_count_kv": [0, 2, 0], "shortconv.l_cache": 3}
    tensors = tensors_of("lfm2", layer_types=["conv", "full_attention", "conv"], block_auto_adjust_ff_dim=False)
    dialect = OLLAMAS | {"feed_forward_length": 150, "attention.head_count_kv": [2, 2, 2]}
    usual = renamed(tensors, ("output_norm", "token_embd_norm"))
    assert_same(write("lfm2", keys, usual), write("lfm2", keys | dialect, tensors))


@pytest.mark.parametrize("adds_one", [True, False])
@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_ollamas_qwen3_5_and_its_module(write, architecture, adds_one):
    options = dict(families.CASES["qwen3_5_moe_text" if "moe" in architecture else "qwen3_5_text"])
    keys = QWEN3_5 | (EXPERTS | {"expert_shared_feed_forward_length": 41} if "moe" in architecture else {})
    stored = tensors_of(options.pop("family"), **options, num_nextn_predict_layers=1)
    tensors = {name: one + np.float32("norm" in name and "ssm" not in name) for name, one in stored.items()}
    theirs = tensors | {name: one for name, one in stored.items() if ("nextn" if adds_one else "blk.4") in name}
    for name in [name for name in theirs if re.match(r"blk\.4\.ffn_\w+_exps", name)]:
        part = name.split("_")[1]
        theirs |= {f"blk.4.mlp.experts.{at}.{part}_proj.weight": one for at, one in enumerate(theirs.pop(name))}
    shared = {
        "eh_proj": "fc",
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "shared_head_norm": "norm",
    }
    theirs = renamed(theirs, *((rf"blk\.4\.nextn\.{old}", f"mtp.{new}") for old, new in shared.items()))
    theirs = renamed(theirs, (r"blk\.4", "mtp.layers.0"), (r"ssm_dt\.bias", "ssm_dt")) | TOWERS
    dialect = {"block_count": 4, "nextn_predict_layers": None, "attention.recurrent_layers": None}
    dialect |= {"attention.head_count_kv": [0, 0, 2, 0], "ssm.v_head_reordered": True, "image_token_id": 9}
    dialect |= {"mrope_sections": [2, 2, 1], "rope.mrope_interleaved": True, "vision_end_token_id": 8}
    usual, file = write(architecture, keys, tensors), write(architecture, keys | dialect, theirs)
    assert_same(usual, file)
    heads.assert_same(heads.drafts(file, "mtp"), heads.drafts(usual, "mtp"))
