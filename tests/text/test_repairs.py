"""Conversations and tools that a template cannot take as they are. Each template here has a published one's habits."""

import pytest

from forerun import ForerunError
from forerun.replies.dialect import takes_several_calls
from forerun.replies.effort import apply_effort
from forerun.text.conversations import render_conversation
from forerun.text.repairs import NO_RESULT

from support import sessions
from support.sessions import AGENTS, CHATS, TOOLS, conversation, model_with, prompt, prompts, tool
from support.work import lines_run

LISTED = "{{ tools | map(attribute='function.name') | join if tools }}"
CALLS = "{% for call in m.tool_calls or [] %}{{ call.function.name }}({{ call.function.arguments.x }}){% endfor %}"
FIRST_SYSTEM_ONLY = "{{ raise_exception('late') if m.role == 'system' and not loop.first }}"


def each(body, before=""):
    return LISTED + before + "{% for m in messages %}" + body + "{% endfor %}"


TEMPLATES = {
    # Reasoning is written only after the last question.
    "forgetful": each(
        FIRST_SYSTEM_ONLY + "[{{ m.role }}:{{ m.reasoning if loop.index0 > at.user }}{{ m.content }}" + CALLS + "]",
        "{% set at = namespace(user=0) %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% set at.user = loop.index0 %}{% endif %}{% endfor %}",
    ),
    "hoisting": each(
        "{% if m.role != 'system' %}[{{ m.role }}:{{ m.content }}" + CALLS + "]{% endif %}",
        "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join }}",
    ),
    "alternating": each(
        FIRST_SYSTEM_ONLY + "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
        "{{ raise_exception('alternate') if m.role == turn.last or (m.role == 'assistant' and not m.content) }}"
        "{% set turn.last = m.role %}{% endif %}[{{ m.role }}:{{ m.content }}" + CALLS + "]",
        "{% set turn = namespace(last='assistant') %}",
    ),
    "one call": each(
        "{{ raise_exception('one') if m.tool_calls and m.tool_calls[1] }}[{{ m.role }}:{{ m.content }}" + CALLS + "]"
    ),
    # Results come within the model's turn, and before its words, which end that turn.
    "one turn": each(
        "{% if m.role != 'tool' %}{% set at = loop.index %}"
        "{{ '<' + m.role + '>' if not turn.last == m.role == 'assistant' }}"
        + CALLS
        + "{% set results = namespace(on=m.tool_calls) %}"
        "{% for n in messages[at:] %}{% if n.role != 'tool' %}{% set results.on = false %}"
        "{% elif results.on %}={{ n.content }}{% endif %}{% endfor %}"
        "{{ m.content + '</turn>' if m.content or not m.tool_calls }}"
        "{% set turn.last = m.role %}{% set turn.calls = m.tool_calls %}{% endif %}",
        "{% set turn = namespace() %}",
    )
    + "{{ '<assistant>' if add_generation_prompt and not turn.calls }}",
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_clients_send_is_taken_and_each_prompt_extends_the_last(name):
    model = model_with(TEMPLATES[name])
    for shape in (*CHATS.values(), *AGENTS.values()):
        texts = prompts(model, shape, TOOLS)
        sessions.assert_all_is_said(shape, texts[-1])
        assert sessions.each_extends_the_last(texts), (shape, texts)


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("forgetful", "UCTSCT", "[user:0][assistant:Thought1.run(1)][tool:2\n\n3][assistant:Thought4.run(4)][tool:5]"),
        ("hoisting", "SUCTSAU", "0[user:1][assistant:run(2)][tool:3][user:4][assistant:5][user:6]"),
        ("hoisting", "UASU", "[user:0][assistant:1][user:2\n\n3]"),
        ("alternating", "AU", "[user:][assistant:0][user:1]"),
        ("alternating", "UAAU", "[user:0][assistant:1\n\n2][user:3]"),
        ("alternating", "UaU", "[user:0][assistant: ][user:2]"),
        ("alternating", "UCU", f"[user:0][assistant:run(1)][tool:{NO_RESULT}][assistant: ][user:2]"),
        ("one call", "UMTT", "[user:0][assistant:run(1)][tool:2][assistant:run(1)][tool:3]"),
        ("one turn", "UWT", "<user>0</turn><assistant>run(1)=21</turn><assistant>"),
        ("one turn", "UWTCT", "<user>0</turn><assistant>run(1)=21</turn><assistant>run(3)=4"),
        ("one turn", "UC", f"<user>0</turn><assistant>run(1)={NO_RESULT}"),
    ],
)
def test_each_repair(name, shape, expected, notices):
    text = prompt(model_with(TEMPLATES[name]), conversation(shape, thinks=True))
    assert sessions.numbers_only(text) == expected


@pytest.mark.parametrize(
    ("ids", "expected"),
    [(["b", "x"], "[g:2][f:3]"), ([None, None], "[f:2][g:3]"), (["a", "b", "x"], "[f:2][g:3][unknown:4]")],
)
def test_a_result_that_names_no_call_is_taken_by_a_template_that_looks_calls_up(ids, expected):
    looks_up = each(
        "{% if m.role == 'tool' %}{% set call = last.calls | selectattr('id', 'eq', m.tool_call_id) | first %}"
        "[{{ call.function.name if call else m.name + '' }}:{{ m.content }}]"
        "{% else %}{% set last.calls = m.tool_calls %}{{ m.content }}" + CALLS + "{% endif %}",
        "{% set last = namespace() %}",
    )
    calls = [{"id": id_, "function": {"name": name, "arguments": {"x": 1}}} for id_, name in ("af", "bg")]
    results = [{"role": "tool", "content": str(at), "tool_call_id": id_} for at, id_ in enumerate(ids, 2)]
    messages = [*conversation("U"), {"role": "assistant", "tool_calls": calls}, *results]
    assert prompt(model_with(looks_up), messages, TOOLS).endswith(f"f(1)g(1){expected}")


def test_results_follow_their_calls_by_id():
    model, messages = model_with(TEMPLATES["one call"]), conversation("UMTT")
    assert not takes_several_calls(model)
    text = prompt(model, [*messages[:2], messages[3], messages[2]])
    assert text.index("Said2.") < text.index("Said3.")


@pytest.mark.parametrize("shape", ["UU", "UA", "CT", "TS", "AA", "MTT"])
def test_the_work_grows_as_the_conversation_does(shape):
    model = model_with(TEMPLATES["alternating"])
    prompt(model, conversation("U" + shape * 2))
    small, large = (lines_run(lambda n=n: prompt(model, conversation("U" + shape * n))) for n in (100, 400))
    assert large < 4.5 * small


# It knows a property's type and description, skips those that are named like keywords, and wants text for a default.
TERSE = (
    "{% for tool in tools or [] %}{{ tool.function.name + ': ' + tool.function.description }}"
    "{% for name, part in tool.function.parameters.properties.items() if name not in ('type', 'description') %}"
    "({{ name }} {{ part.type }} {{ part.description }}"
    "{{ '=' + part.default if 'default' in part }}){% endfor %}{% endfor %}"
    "{{ messages[0].content }}"
)


@pytest.mark.parametrize("name", sessions.SCHEMAS)
def test_the_model_is_shown_every_parameter(name):
    assert sessions.hidden_from(model_with(TERSE), name) == []


def test_a_tool_that_the_template_shows_whole_is_left_as_it_is(notices):
    text = {"type": "string", "description": "Text."}
    tools = [tool("a", "A.", type=text), tool("b", "B.", x=text | {"default": 1}), tool("c", "C.", x=text)]
    shown = prompt(model_with(TERSE), conversation("U"), tools)
    assert shown.startswith("a: A.(type string Text.)b: B. Its parameters, as a JSON Schema: {")
    assert shown.endswith('["x"]}(x string Text.)c: C.(x string Text.)Said0.')
    assert [one for one in notices if "the tool b" in one] == notices != []


def test_a_tool_that_is_left_out_is_refused_by_name():
    with pytest.raises(ForerunError, match="leaves out the tool b"):
        prompt(model_with("{{ tools[0] if tools }}{{ messages }}"), conversation("U"), [tool("a"), tool("b")])


def test_the_shared_start_has_the_tools_as_the_prompt_does():
    tools = [tool(type={"type": "string"}, x={"default": 1})]
    rendered = render_conversation(model_with(TERSE), conversation("U"), {}, tools)
    assert rendered.text == rendered.preamble + "Said0."


CHECKED = "{{ raise_exception('no') if reasoning_effort is defined and reasoning_effort not in LEVELS }}"
EFFORT = "{{ reasoning_effort or USUAL }}{# <think> #}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHECKED.replace("LEVELS", "['low', 'medium', 'xhigh']"), "low low low medium xhigh xhigh xhigh usual"),
        (CHECKED.replace("LEVELS", "['none', 'high']"), "none high high high high high high usual"),
        ("", "low low low medium high high high usual"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(template, expected):
    model = model_with(template + EFFORT.replace("USUAL", "'usual'") + "{{ messages[0].content }}")
    efforts = ("none", "minimal", "low", "medium", "high", "xhigh", "max", "default")
    settings = [apply_effort(model, effort, {}) for effort in efforts]
    assert [
        prompt(model, conversation("U"), **kwargs).removesuffix("Said0.") for kwargs, _ in settings
    ] == expected.split()
    assert [budget for _, budget in settings] == [0] + [-1] * 7
    assert apply_effort(model, "low", {"reasoning_effort": "high"})[0]["reasoning_effort"] == "high"


def test_switching_reasoning_on_overrides_a_default_of_none():
    model = model_with(CHECKED.replace("LEVELS", "['no_think', 'high']") + EFFORT.replace("USUAL", "'no_think'"))
    assert [apply_effort(model, one, {})[0]["reasoning_effort"] for one in ("default", "none")] == ["high", "no_think"]
