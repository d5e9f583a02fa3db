"""Forerun's templates for Ollama's files, against the published ones in llama.cpp's source: `make test-ollama`.

FORERUN_TEMPLATES may name a folder with more of them, from TRL's chat_templates and Ollama's renderers/testdata.
"""

import os
from pathlib import Path

import pytest

from forerun.errors import PromptError
from forerun.replies.dialect import call_form_of, reasoning_form_of
from forerun.replies.history import for_template
from forerun.text.conversations import render_conversation

from support import chats, replies
from support.chats import model_with
from support.vocabularies import LLAMA_CPP

EVERY = chats.PLAIN | chats.WITH_TOOLS
OWN_SYSTEM = ("a question", "tools")  # that template has a system message for a chat without one
# Ours, the published one, and the chats in which they differ.
PAIRS = [
    ("gemma2", "google-gemma-2-2b-it", chats.WITH_TOOLS),
    ("gemma3", "gemma3", chats.WITH_TOOLS),
    ("gemma4 large", "google-gemma-4-31B-it", ()),
    ("gemma4 small", "gemma4_e2b_chat_template", chats.WITH_TOOLS.keys() - {"tools", "a finished round"}),
    ("qwen3-vl", "Qwen-Qwen2.5-7B-Instruct", OWN_SYSTEM),
    ("qwen3-vl", "qwen3_vl", ()),
    ("qwen3.5", "Qwen3.5-4B", ()),
    ("qwen3.5", "qwen3_6", ()),
    ("qwen3.5 small", "qwen3_5_nothink", ()),
    ("qwen3.8", "qwen38_chat_template", ()),
    ("lfm2", "LFM2.5-8B-A1B", ()),
    ("lfm2", "lfm2_2_5", ()),
    ("gpt-oss", "openai-gpt-oss-120b", ()),
    ("ministral3", "mistralai-Ministral-3-14B-Reasoning-2512", OWN_SYSTEM),
    ("mistral small 3.2", "Mistral-Small-3.2-24B-Instruct-2506", OWN_SYSTEM),
    ("glm", "GLM-4.7-Flash", ()),
    ("deepseek", "deepseek-ai-DeepSeek-V3.1", chats.WITH_TOOLS),  # that one lists no tools
    ("llama3", "llama3", chats.WITH_TOOLS),
    ("llama3.1", "meta-llama-Llama-3.1-8B-Instruct", ()),
    ("phi3", "microsoft-Phi-3.5-mini-instruct", chats.WITH_TOOLS),
]


def published(name):
    folders = [LLAMA_CPP / "models/templates", *map(Path, filter(None, [os.environ.get("FORERUN_TEMPLATES")]))]
    found = [path for folder in folders for path in folder.glob(f"{name}.jinja*")]
    assert (LLAMA_CPP / "models/templates").is_dir()
    return found[0].read_text() if found else pytest.skip("llama.cpp lacks it; set FORERUN_TEMPLATES")


def rendered(model, name, **switches):
    messages = for_template(model, EVERY[name], call_form_of(model))
    try:
        return render_conversation(model, messages, switches, chats.TOOLS if name in chats.WITH_TOOLS else None).text
    except PromptError:
        assert name == "two calls"  # some templates take only one


@pytest.mark.parametrize(("own", "name", "differing"), PAIRS, ids=[f"{own}-{name}" for own, name, _ in PAIRS])
def test_a_template_renders_as_the_published_one(own, name, differing):
    ours, theirs = model_with(chats.own_template_of(own)), model_with(published(name))
    for chat in EVERY.keys() - set(differing):
        for switches in (*chats.SWITCHES, {"reasoning_effort": "low"}):
            assert rendered(ours, chat, **switches) == rendered(theirs, chat, **switches), (chat, switches)
    if "tools" not in differing or differing is OWN_SYSTEM:
        assert call_form_of(ours) == call_form_of(theirs)
    assert reasoning_form_of(theirs) in (None, reasoning_form_of(ours))


def test_qwen3_vl_thinking_is_qwen3_with_its_thought_begun():
    ours, theirs = model_with(chats.own_template_of("qwen3-vl thinking")), model_with(published("Qwen-Qwen3-0.6B"))
    for chat in EVERY:
        assert rendered(ours, chat) == rendered(theirs, chat) + "<think>\n"


@pytest.mark.parametrize("name", chats.OWN_TEMPLATES)
def test_what_a_template_writes_reads_back(name):
    template = chats.own_template_of(name)
    assert bool(replies.round_trips(template, "special")[0]) == ("tool_calls" in template)
