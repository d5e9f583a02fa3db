"""Conversations for comparing two chat templates, or two models' prompts."""

import json
from types import SimpleNamespace

from forerun.errors import PromptError
from forerun.loader.gguf.chat_templates import own_template
from forerun.loader.gguf.metadata import Keys
from forerun.loader.gguf.ollama_store import ChatFormat
from forerun.replies.dialect import call_form_of
from forerun.replies.history import for_template
from forerun.text import encode_chat, render_conversation

from support import replies

_PROPERTIES = {
    "city": {"type": "string", "description": "Where, such as Zürich."},
    "Unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
    "days": {"type": "integer", "default": 3},
    "hours": {"type": "array", "items": {"type": "number"}, "nullable": True},
    "area": {"type": "object", "properties": {"x": {"type": "number"}, "y": {"type": "boolean"}}, "required": ["x"]},
    "stops": {
        "type": "array",
        "items": {"type": "object", "properties": {"at": {"type": "string"}}, "required": ["at"]},
    },
    "either": {"oneOf": [{"type": "string", "description": "A name"}, {"type": "integer", "default": 1}]},
    "note": {"type": ["string", "null"]},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Gives the {name}.", "parameters": schema}}
    for name, schema in {
        "weather": {"type": "object", "properties": _PROPERTIES, "required": ["city", "days"]},
        "time": {"type": "object", "properties": {}},
    }.items()
]
_ARGUMENTS = {"weather": {"city": "Zürich <b>", "days": 2, "hours": [1.5, 2], "area": {"x": 1}}, "time": {}}
_SYSTEM, _USER = {"role": "system", "content": "Be brief. "}, {"role": "user", "content": "Hi, 世界\n"}
_REPLY, _NEXT = {"role": "assistant", "content": "Hello."}, {"role": "user", "content": " And tomorrow?"}


def _round(*names, **message):
    ids = [f"call{name:x<5}"[:9] for name in names]
    calls = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": json.dumps(_ARGUMENTS[name])}}
        for id_, name in zip(ids, names, strict=True)
    ]
    results = [{"role": "tool", "tool_call_id": id_, "content": '3 "degrees"'} for id_ in ids]
    return [{"role": "assistant", "content": "", "tool_calls": calls} | message, *results]


PLAIN = {
    "a question": [_USER],
    "a system message": [_SYSTEM, _USER],
    "two turns": [_SYSTEM, _USER, _REPLY, _NEXT],
    "an earlier thought": [_SYSTEM, _USER, _REPLY | {"reasoning_content": "A greeting."}, _NEXT],
}
WITH_TOOLS = {
    "tools": [_USER],
    "tools and a system message": [_SYSTEM, _USER],
    "a call": [_SYSTEM, _USER, *_round("weather")],
    "a thought and a call": [_SYSTEM, _USER, *_round("weather", reasoning_content="I should look.")],
    "words and a call": [_SYSTEM, _USER, *_round("weather", content="I will look.")],
    "two calls": [_SYSTEM, _USER, *_round("weather", "time")],
    "two rounds": [_SYSTEM, _USER, *_round("time", reasoning_content="First."), *_round("weather")],
    "a finished round": [_SYSTEM, _USER, *_round("weather", reasoning_content="I should look."), _REPLY, _NEXT],
}
SWITCHES = [{}, {"enable_thinking": True}, {"enable_thinking": False}]


def prompts(model, takes_tools=True, needs_system=False):
    """The ids of each chat, as `LLM.chat` and the server make them."""
    found, form = {}, call_form_of(model)
    for name, chat in (PLAIN | (WITH_TOOLS if takes_tools else {})).items():
        for switches in SWITCHES if chat[0] is _SYSTEM or not needs_system else []:
            messages, tools = for_template(model, chat, form), TOOLS if name in WITH_TOOLS else None
            try:
                found[name, *switches.values()] = chat_prompt(model, messages, switches, tools).tokens
            except PromptError:
                assert name == "two calls"  # some templates take only one
    return found


def assert_same_prompts(ours, theirs, **options):
    """As text first, which is easier to read."""
    got, expected = prompts(ours, **options), prompts(theirs, **options)
    for name, ids in expected.items():
        assert ours.tokenizer.decode(got[name]) == theirs.tokenizer.decode(ids), name
    assert got == expected


# An architecture with its keys, the added tokens of which the first ends a turn, and Ollama's renderer or template.
OWN_TEMPLATES = {
    "gemma2": ("gemma2", {}, [], ""),
    "gemma3": ("gemma3", {}, [], ""),
    "gemma4 small": ("gemma4", {"embedding_length_per_layer_input": 256}, [], "gemma4"),
    "gemma4 large": ("gemma4", {"embedding_length_per_layer_input": 0}, [], "gemma4"),
    "qwen3-vl": ("qwen3vl", {}, [], "qwen3-vl-instruct"),
    "qwen3-vl thinking": ("qwen3vlmoe", {}, [], "qwen3-vl-thinking"),
    "qwen3.5": ("qwen35moe", {"block_count": 40}, [], "qwen3.5"),
    "qwen3.5 small": ("qwen35", {"block_count": 24}, [], "qwen3.5"),
    "qwen3.8": ("qwen35", {"block_count": 64}, [], "qwen3.8"),
    "lfm2": ("lfm2moe", {}, [], "lfm2"),
    "gpt-oss": ("gptoss", {}, [], ""),
    "ministral3": ("mistral3", {"rope.scaling_beta": 0.1}, [], ""),
    "mistral small 3.1": ("mistral3", {}, [], ""),
    "mistral small 3.2": ("mistral3", {}, ["[CALL_ID]"], ""),
    "glm": ("glm4moelite", {}, [], "glm-4.7"),
    "deepseek": ("deepseek2", {}, ["<\uff5cAssistant\uff5c>"], "deepseek3.1"),
    "llama3": ("llama", {}, ["<|eot_id|>"], ""),
    "llama3.1": ("llama", {}, ["<|eot_id|>", "<|python_tag|>"], ""),
    "qwen2": ("qwen2", {}, ["<|im_end|>", "<tool_call>"], ""),
    "chatml": ("llama", {}, ["<|im_end|>"], ""),
    "a fine-tune in chatml": ("gemma2", {}, [], "<|im_start|>user {{ .Prompt }}<|im_end|>"),
    "llama2": ("llama", {}, [], "[INST] <<SYS>>{{ .System }}<</SYS>> {{ .Prompt }} [/INST]"),
    "mistral": ("llama", {}, [], "[INST] {{ .Prompt }} [/INST]"),
    "phi3": ("phi3", {}, ["<|end|>", "<|assistant|>"], ""),
    "phi4": ("phi3", {}, ["<|im_end|>", "<|im_sep|>"], ""),
    "phi4-mini": ("phi3", {}, ["<|end|>", "<|assistant|>", "<|tool_call|>"], ""),
}


def own_template_of(name):
    architecture, keys, added, setting = OWN_TEMPLATES[name]
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    chats = ChatFormat(template=setting) if "{{" in setting else ChatFormat(setting)
    return own_template(Keys(name, metadata, f"{architecture}."), added, added[:1], chats)


def model_with(template):
    tokenizer = replies.words("special")
    tokenizer.chat_template, tokenizer.bos_token = template, "<end>"
    return SimpleNamespace(name="it", tokenizer=tokenizer, vision=None, parse_special=False)


def chat_prompt(model, messages, template_kwargs, tools=None):
    return encode_chat(model, render_conversation(model, messages, template_kwargs, tools))
