"""Tiny models with real vocabularies and published templates, in the layouts that their makers publish."""

import copy
import json
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from support import chats, families, heads, own_drafters, tiny, vocabularies
from support.families import CASES


class Original(NamedTuple):
    family: str
    words: Callable  # saves the tokenizer, and gives the embedding's size
    options: dict
    template: str | None  # one of llama.cpp's, or None for the tokenizer's own
    outer: str = ""  # the model type of a checkpoint with towers
    edit: Callable | None = None  # changes its config and its tensors in place
    chats: dict = {}  # noqa: RUF012
    renderer: str = ""  # for its Modelfile
    by_ollama: bool = True
    by_llama_cpp: bool = False  # its converter knows only real vocabularies


def with_old_rope(config, tensors):
    """As before transformers 5."""
    text = config.get("text_config", config)
    rope = text.pop("rope_parameters")
    if "sliding_attention" in rope:
        text["rope_local_base_freq"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
    text["rope_theta"] = rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        text["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    if rope["rope_type"] != "default":
        text["rope_scaling"] = rope | {"type": rope["rope_type"]}


def _as_gpt_oss(config, tensors):
    with_old_rope(config, tensors)
    config |= {"experts_per_token": config["num_experts_per_tok"], "initial_context_length": 16}


def _as_gpt_oss_in_mxfp4(config, tensors):
    _as_gpt_oss(config, tensors)
    config["quantization_config"] = {"quant_method": "mxfp4"}
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(122, 126, (experts, outputs, inputs // 32), dtype=torch.uint8)


def with_global_sizes(config):
    text = config["text_config"]
    full = text.pop("per_layer_config").popitem()[1]
    text |= {"global_head_dim": full["head_dim"], "num_global_key_value_heads": full.get("num_key_value_heads")}


def _as_gemma4(config, tensors):
    with_global_sizes(config)
    for tower in ("vision_tower.encoder.layers.0.mlp.up_proj", "audio_tower.output_proj", "vision_tower.unheard_of"):
        tensors[f"model.{tower}.weight"] = torch.ones(8, 8)


def as_qwen3_vl(config, tensors):
    with_old_rope(config, tensors)
    if "num_local_experts" in (text := config["text_config"]):
        text["num_experts"] = text.pop("num_local_experts")
    hidden = text["hidden_size"]
    for name, tensor in tensors.items():  # they are published as [experts, inputs, outputs]
        if ".experts." in name and (tensor.shape[2] == hidden) == ("gate_up" in name):
            tensors[name] = tensor.mT


def with_module(config, tensors):
    """Its experts are published one by one."""
    text = config["text_config"]
    model = tiny.model(**CASES[text["model_type"]]).to(torch.float32)
    for name, tensor in own_drafters.mtp_module(model).state_dict().items():
        for theirs, published in own_drafters._MTP_NAMES.items():
            if name.startswith(theirs):
                tensors[name.replace(theirs, published)] = tensor.bfloat16()
    root = "mtp.layers.0.mlp.experts"
    for number, matrix in enumerate(tensors.pop(f"{root}.gate_up_proj", [])):
        tensors[f"{root}.{number}.gate_proj.weight"], tensors[f"{root}.{number}.up_proj.weight"] = matrix.chunk(2)
    for number, matrix in enumerate(tensors.pop(f"{root}.down_proj", [])):
        tensors[f"{root}.{number}.down_proj.weight"] = matrix
    text["mtp_num_hidden_layers"] = 1
    text["rope_parameters"] |= {"mrope_section": [2, 2, 1], "mrope_interleaved": True}


def _as_deepseek(config, tensors):
    with_old_rope(config, tensors)
    config |= {"scoring_func": "sigmoid", "first_k_dense_replace": 1}


def _rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5} | parameters}


_TRAINED = {"original_max_position_embeddings": 64}
_LLAMA3 = _rope(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_TRAINED)
_LONG = _rope(rope_type="longrope", long_factor=[1.5 + n for n in range(7)], short_factor=[1.25] * 7, **_TRAINED)
_GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 18}
GEMMA3 = _GEMMA | {"num_hidden_layers": 7, "max_position_embeddings": 131072}
GEMMA3["rope_parameters"] = families.GEMMA3_ROPE | {"sliding_attention": _rope(rope_theta=1e4)["rope_parameters"]}
_GPT_OSS = CASES["gpt_oss"] | {"hidden_size": 96, "intermediate_size": 64}
_ONE_GROUP = {"n_group": 1, "topk_group": 1}  # Ollama's converter does not record groups
_PLAIN, _NO_DEFAULT = {"takes_tools": False}, {"needs_system": True}  # that template has a system message of its own
_LLAMA31, _QWEN, _GEMMA2 = "meta-llama-Llama-3.1-8B-Instruct", "Qwen-Qwen2.5-7B-Instruct", "google-gemma-2-2b-it"
_PHI, _GEMMA4, _OSS = "microsoft-Phi-3.5-mini-instruct", "google-gemma-4-31B-it", "openai-gpt-oss-120b"
_MINISTRAL, _SMALL = "mistralai-Ministral-3-14B-Reasoning-2512", "Mistral-Small-3.2-24B-Instruct-2506"
_INST = "{{ bos_token }}{% for m in messages %}{{ '[INST] ' ~ m.content ~ ' [/INST]' ~ eos_token }}{% endfor %}"
_OLD, _BOTH = {"edit": with_old_rope}, {"edit": with_old_rope, "by_llama_cpp": True}
_ONLY_LLAMA_CPP = {"by_ollama": False, "by_llama_cpp": True}
ORIGINALS = {
    "llama3": Original("llama", vocabularies.llama3, families.NO_HEAD_DIM | _LLAMA3, _LLAMA31, **_BOTH),
    "smollm2": Original("llama", vocabularies.smollm2, _rope() | {"attention_bias": True}, None, chats=_PLAIN, **_BOTH),
    "llama2": Original("llama", vocabularies.llama2, {}, _INST, chats=_PLAIN, **_BOTH),
    "llama2-saved-again": Original("llama", vocabularies.llama2_saved_again, {}, _INST, chats=_PLAIN, **_OLD),
    "mixtral": Original("mixtral", vocabularies.llama2, {"num_local_experts": 11}, _INST, chats=_PLAIN, **_BOTH),
    "mistral": Original(
        "mistral", vocabularies.llama2, {"sliding_window": None}, _INST, chats=_PLAIN, **_ONLY_LLAMA_CPP
    ),
    "mistral-small": Original(
        "mistral",
        vocabularies.tekken_of_small,
        {"sliding_window": None},
        _SMALL,
        "mistral3",
        chats=_NO_DEFAULT,
        **_OLD,
    ),
    "ministral3": Original(
        "ministral3", vocabularies.tekken, CASES["ministral3"], _MINISTRAL, "mistral3", chats=_NO_DEFAULT
    ),
    "ministral3-text": Original("ministral3", vocabularies.tekken, CASES["ministral3"], _MINISTRAL, chats=_NO_DEFAULT),
    "phi3": Original("phi3", vocabularies.phi3, CASES["phi3"], _PHI, chats=_PLAIN, **_BOTH),
    "phi4-mini": Original(
        "phi3", vocabularies.phi3, CASES["phi3, partial rope"] | _LONG | _TRAINED, _PHI, chats=_PLAIN, **_OLD
    ),
    "qwen2": Original("qwen2", vocabularies.qwen, families.NO_HEAD_DIM, _QWEN, chats=_NO_DEFAULT, **_BOTH),
    "qwen3": Original("qwen3", vocabularies.qwen, {}, "Qwen-Qwen3-0.6B", **_ONLY_LLAMA_CPP),
    "qwen3-vl": Original(
        "qwen3_vl_text", vocabularies.qwen, {}, _QWEN, "qwen3_vl", as_qwen3_vl, _NO_DEFAULT, "qwen3-vl-instruct"
    ),
    "qwen3-vl-moe": Original(
        "qwen3_vl_moe_text", vocabularies.qwen, families.EXPERTS, _QWEN, "qwen3_vl_moe", as_qwen3_vl, _NO_DEFAULT
    ),
    "qwen3.5": Original(
        "qwen3_5_text", vocabularies.qwen3_5, CASES["qwen3_5_text"], "Qwen3.5-4B", "qwen3_5", with_module
    ),
    "qwen3.5-moe": Original(
        "qwen3_5_moe_text", vocabularies.qwen3_5, CASES["qwen3_5_moe_text"], "Qwen3.5-4B", "qwen3_5_moe", with_module
    ),
    "gemma2": Original("gemma2", vocabularies.gemma2, _GEMMA, _GEMMA2, chats=_PLAIN, **_BOTH),
    "gemma3-text": Original("gemma3_text", vocabularies.gemma3, GEMMA3, _GEMMA2, chats=_PLAIN, **_BOTH),
    "gemma3": Original("gemma3_text", vocabularies.gemma3, GEMMA3, _GEMMA2, "gemma3", chats=_PLAIN, **_OLD),
    "gemma4-e2b": Original(
        "gemma4_text", vocabularies.gemma4, CASES["gemma4_text"], _GEMMA4, "gemma4", _as_gemma4, renderer="gemma4-large"
    ),
    "gemma4-31b": Original(
        "gemma4_text",
        vocabularies.gemma4,
        CASES["gemma4_text, experts"],
        _GEMMA4,
        "gemma4",
        _as_gemma4,
        by_llama_cpp=True,
    ),
    "gpt-oss": Original("gpt_oss", vocabularies.harmony, _GPT_OSS, _OSS, edit=_as_gpt_oss_in_mxfp4),
    "gpt-oss-bf16": Original("gpt_oss", vocabularies.harmony, _GPT_OSS, _OSS, edit=_as_gpt_oss),
    "lfm2": Original("lfm2", vocabularies.lfm2, CASES["lfm2"], "LFM2.5-8B-A1B"),
    "lfm2-moe": Original("lfm2_moe", vocabularies.lfm2, CASES["lfm2_moe"], "LFM2.5-8B-A1B"),
    "deepseek-v3": Original(
        "deepseek_v3",
        vocabularies.deepseek,
        CASES["deepseek_v3"] | _ONE_GROUP,
        "deepseek-ai-DeepSeek-V3.1",
        edit=_as_deepseek,
        chats=_PLAIN,  # that template lists no tools
    ),
    "glm-4.7-flash": Original(
        "glm4_moe_lite", vocabularies.glm, CASES["glm4_moe_lite"], "GLM-4.7-Flash", edit=_as_deepseek
    ),
    "granite": Original(
        "granitemoe",
        vocabularies.from_hub("ibm-granite/granite-3.1-1b-a400m-instruct", 49155),
        CASES["granitemoe"],
        None,
        chats=_PLAIN,
        **_ONLY_LLAMA_CPP,
    ),
}


def _with_towers(outer, family, options):
    tower = families.BESIDE_A_TOWER[outer][1]
    text = {name: value for name, value in (tiny.SIZES | options).items() if name != "family"}
    torch.manual_seed(0)
    config = AutoConfig.for_model(outer, text_config=text | {"model_type": family}, vision_config=tower)
    model = AutoModelForImageTextToText.from_config(config, experts_implementation="eager").requires_grad_(False)
    for tensor in model.state_dict().values():  # norms and scalars start as constants, which would hide a mix-up
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor += 0.2 * torch.randn_like(tensor)
    return model


def save(case, folder):
    """A published template is in chat_template.jinja, which Ollama's converter does not read."""
    one = ORIGINALS[case]
    folder.mkdir()
    sizes = dict.fromkeys(["vocab_size", *one.options.keys() & {"vocab_size_per_layer_input"}], one.words(folder))
    options = one.options | sizes | {"family": one.family}
    options = {name: copy.deepcopy(value) if isinstance(value, dict) else value for name, value in options.items()}
    generation = (folder / "generation_config.json").read_text()
    model = _with_towers(one.outer, one.family, options) if one.outer else tiny.model(**options)
    model.to(torch.bfloat16).save_pretrained(folder)
    config, tensors = heads.load(folder)
    config.get("text_config", config)["eos_token_id"] = json.loads(generation)["eos_token_id"]
    if one.edit:
        one.edit(config, tensors)
    heads.save(folder, config, tensors)
    (folder / "generation_config.json").write_text(generation)
    (folder / "preprocessor_config.json").write_text("{}")
    if one.template is _INST:
        tiny.edit_json(folder / "tokenizer_config.json", chat_template=_INST)
    elif one.template:
        (folder / "chat_template.jinja").write_text(vocabularies.published_template(one.template))


def assert_same_words(case, ours, theirs, without=()):
    """The ids of texts and of chats, the text of those ids, and the end tokens."""
    special = next(token.content for token in theirs.tokenizer.added_tokens_decoder.values() if token.special)
    for text in [*vocabularies.hard_texts(), f"{special}user\n{theirs.tokenizer.eos_token} Hi"]:
        if any(part in text for part in without):
            continue
        ids = theirs.tokenizer.encode(text)
        assert ours.tokenizer.encode(text) == ids, repr(text)
        for skips in (False, True):
            texts = (one.tokenizer.decode(ids, skip_special_tokens=skips) for one in (ours, theirs))
            assert next(texts) == next(texts)
    assert set(ours.end_tokens) >= set(theirs.end_tokens)
    chats.assert_same_prompts(ours, theirs, **ORIGINALS[case].chats)
