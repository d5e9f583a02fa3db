"""Compares what Forerun reads by itself with what transformers makes of the same files."""

import copy
import dataclasses

import numpy as np
import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.utils.chat_template_utils import render_jinja_template

from forerun.loader.families import FAMILIES, decoder_spec, text_config
from forerun.loader.families.config import model_spec
from forerun.loader.tokenizer.chat_template import render

# Options for training, for other tasks or for generation.
_HARMLESS_ENDINGS = ("dropout", "_pdrop", "_token_id")
_HARMLESS = {
    *(field.name for field in dataclasses.fields(PreTrainedConfig)),
    *("initializer_range", "use_cache", "pretraining_tp", "reorder_and_upcast_attn"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "num_mtp_layers"),
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
}

CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich <b>"}}}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": CITY}}]
_USER, _SYSTEM = {"role": "user", "content": " Hi, 世界\n"}, {"role": "system", "content": "Be brief."}
_REPLY = {"role": "assistant", "content": "Hello", "reasoning_content": "A greeting."}
_CALLS = [
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "3"},
]
IS_OLDEST = transformers.__version__.startswith("5.17.")
# Each is a conversation, and arguments of apply_chat_template.
CONVERSATIONS = [
    ([_USER], {}),
    ([_USER], {"add_generation_prompt": True}),
    ([_SYSTEM, _USER, _REPLY, _USER], {"add_generation_prompt": True, "enable_thinking": False}),
    ([_USER, *_CALLS], {"add_generation_prompt": True, "tools": TOOLS}),
    ([_USER], {"documents": [{"title": "A", "text": "B"}]}),
    ([_USER, {"role": "assistant", "content": "It is "}], {"continue_final_message": True}),
]


def assert_config_agrees(fields):
    """Every option that transformers declares is read alike. RoPE differs only as PyTorch's pow rounds."""
    ours, theirs = text_config(fields), AutoConfig.for_model(**copy.deepcopy(fields)).get_text_config(decoder=True)
    declared = {field.name for field in dataclasses.fields(theirs)} - _HARMLESS
    declared = {name for name in declared if not name.endswith(_HARMLESS_ENDINGS)}
    assert declared - FAMILIES[ours.model_type].defaults.keys() == set()
    for name in declared - {"rope_parameters", "head_dim", "mlp_only_layers"}:
        assert getattr(ours, name) == getattr(_of_layer(theirs, 0), name), name
    assert model_spec("", ours) == model_spec("", theirs)
    for length in (ours.max_position_embeddings, 20):
        spec = decoder_spec(fields, length)
        for number, layer in enumerate(spec.each_layer):
            own, dim = (
                _of_layer(theirs, number),
                spec.latent.rope_dim if spec.latent else spec.of_layer(number).head_dim,
            )
            assert dim == (getattr(own, "head_dim", None) or own.hidden_size // own.num_attention_heads)
            if layer.rope:
                kind = None if "rope_type" in theirs.rope_parameters else theirs.layer_types[number]
                frequencies, scale = _their_rope(own, dim, length, kind)
                np.testing.assert_array_max_ulp(np.float32(layer.rope.frequencies), np.float32(frequencies), 3)
                assert layer.rope.scale == scale


def _of_layer(config, number):
    return config.per_layer_config[number] if config.model_type.startswith("gemma4") else config


def _their_rope(config, head_dim, length, layer_type):
    given = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if given["rope_type"] != "default":
        frequencies, scale = ROPE_INIT_FUNCTIONS[given["rope_type"]](config, seq_len=length, layer_type=layer_type)
        return tuple(frequencies.tolist()), scale
    is_partial = config.model_type.startswith(("phi3", "qwen3_5"))
    dim = int(head_dim * given["partial_rotary_factor"]) if is_partial else head_dim
    return tuple((1 / given["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)).tolist()), 1


def outcome(call):
    try:
        return call()
    except Exception:
        return None


def rendered_alike(source):
    """How many of the conversations it renders. Both must refuse the others."""
    count, tokens = 0, {"bos_token": "<s>", "eos_token": "</s>"}
    for messages, given in CONVERSATIONS:
        arguments = {"tools": None, "documents": None, "add_generation_prompt": False} | tokens | given
        theirs = outcome(lambda: render_jinja_template([messages], chat_template=source, **arguments)[0][0])  # noqa: B023
        continued = arguments.pop("continue_final_message", False)
        assert outcome(lambda: render(source, messages, continued, **arguments)) == theirs  # noqa: B023
        count += theirs is not None
    return count
