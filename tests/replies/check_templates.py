"""Published chat templates, from the source of llama.cpp: `make test-llama-cpp`.

FORERUN_TEMPLATES may name a folder of more. Each of those that has a known form of call must read back too.
"""

import os
import re
from pathlib import Path

import pytest

from forerun import ForerunError
from forerun.replies.effort import BUDGETS, apply_effort

from support import sessions
from support.replies import MARKINGS, round_trips
from support.sessions import AGENTS, CHATS, TOOLS, conversation, prompt, prompts

PUBLISHED = Path(__file__).parents[2] / "build/peers/llama.cpp/models/templates"
FORMS = {
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", None),
    "Qwen-Qwen3-0.6B": ("hermes", "think thought"),
    "Qwen3-Coder": ("qwen3_xml", None),
    "Qwen3.5-4B": ("qwen3_xml", "think thought"),
    "GLM-4.6": ("glm45", "think thought"),
    "GLM-4.7-Flash": ("glm47", "think thought"),
    "google-gemma-4-31B-it": ("gemma4", "gemma4 thought"),
    "openai-gpt-oss-120b": ("harmony", "harmony thought"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "mistral thought"),
    "unsloth-mistral-Devstral-Small-2507": ("mistral", None),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral_v11", None),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral_v3", None),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3", None),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama3", None),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek_v31", None),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek_v3", None),
    "LFM2-8B-A1B": ("lfm2", None),
    "LFM2.5-Instruct": ("lfm2", "think thought"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", "think thought"),
    "ibm-granite-granite-4.0": ("hermes", None),
}
MORE = sorted(Path(os.environ["FORERUN_TEMPLATES"]).glob("*.jinja")) if "FORERUN_TEMPLATES" in os.environ else []


@pytest.mark.parametrize("marking", MARKINGS)
@pytest.mark.parametrize("name", FORMS)
def test_what_a_template_writes_reads_back(name, marking):
    assert round_trips((PUBLISHED / f"{name}.jinja").read_text(), marking) == FORMS[name]


@pytest.mark.parametrize("marking", MARKINGS)
@pytest.mark.parametrize("path", MORE, ids=lambda path: path.stem)
def test_more_templates(path, marking):
    form, reasoning = round_trips(path.read_text(), marking)
    print(path.stem, form, reasoning)
    if not form:
        pytest.skip("it has no known form of call")


EVERY = pytest.mark.parametrize("path", [*sorted(PUBLISHED.glob("*.jinja")), *MORE], ids=lambda path: path.stem)


def taking(path, shape, tools=None):
    model = sessions.model_with(path.read_text())
    try:
        sessions.assert_all_is_said(shape, prompt(model, conversation(shape), tools))
    except ForerunError as error:
        pytest.skip(str(error))
    return model


def published(name):
    return sessions.model_with((PUBLISHED / f"{name}.jinja").read_text())


@EVERY
@pytest.mark.parametrize(("shapes", "tools"), [(CHATS, None), (AGENTS, TOOLS)], ids=["chats", "agents"])
def test_what_clients_send_is_taken_and_each_prompt_extends_the_last(path, shapes, tools):
    usual = next(iter(shapes.values()))
    model = taking(path, usual, tools)
    extends = sessions.each_extends_the_last(prompts(model, usual, tools))
    for name, shape in shapes.items():
        texts = prompts(model, shape, tools)
        sessions.assert_all_is_said(shape, texts[-1])
        assert sessions.each_extends_the_last(texts) or not extends, (name, texts)


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "openai-gpt-oss-120b", "mistralai-Ministral-3-14B-Reasoning-2512"])
def test_a_reminder_costs_no_earlier_reasoning(name):
    texts = prompts(published(name), AGENTS["reminders after results"], TOOLS, thinks=True)
    assert sessions.each_extends_the_last(texts)
    assert len(re.findall("Thought", texts[-1])) == 5


def test_gemma_4_has_an_open_turn_whenever_it_is_asked():
    model = published("google-gemma-4-31B-it")
    for shape in [*AGENTS.values(), "UC", "UW", "UWTAUAAUWT"]:
        for text in [*prompts(model, shape, TOOLS), prompt(model, conversation(shape), TOOLS)]:
            assert text.rfind("<|turn>model\n") > text.rfind("<turn|>"), text
            assert not re.search(r"<turn\|>\n(?!<\|turn>)|<\|tool_response>(?!response)", text), text


@EVERY
def test_the_model_is_shown_every_parameter(path):
    model = taking(path, "U", TOOLS)
    assert {name: hidden for name in sessions.SCHEMAS if (hidden := sessions.hidden_from(model, name))} == {}


@EVERY
def test_every_effort_is_taken(path):
    model = taking(path, "U")
    for effort in BUDGETS:
        text = prompt(model, conversation("U"), **apply_effort(model, effort, {})[0])
        assert "Said0." in text
        if "gpt-oss" in path.stem:
            assert re.search(r"Reasoning: (low|medium|high)\n", text)


@pytest.mark.parametrize("name", FORMS)
def test_the_longest_conversation_that_a_server_takes_is_within_the_bounds(name):
    model = published(name)
    tools = TOOLS if "tools" in model.tokenizer.chat_template.replace("tool_calls", "") else None
    assert "Said9998." in prompt(model, conversation("U" + "CT" * 4999), tools)


@EVERY
def test_a_long_conversation_is_within_the_bounds_of_any_template(path):
    assert "Said800." in prompt(taking(path, "UCT", TOOLS), conversation("U" + "CT" * 400), TOOLS)
