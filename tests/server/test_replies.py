"""Reasoning and function calls, from a model through the server."""

import json

import pytest

from forerun import LLM, SamplingParams

from support import tiny
from support.servers import HELLO, TOOLS, in_thread


@pytest.mark.parametrize("markers", ["added", "special"])
def test_a_model_thinks_freely_and_then_fits_the_schema(tmp_path, markers):
    tokenizer = tiny.tokenizer(extra=["<end>"])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=markers == "special")
    tokenizer.chat_template += "{{ '<think></think>' if enable_thinking is false else '<think>\n' }}"
    schema = {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a"], "additionalProperties": False}
    options = {"temperature": 1, "seed": 1, "logit_bias": {"258": 4}, "logprobs": True, "max_tokens": 300}
    with in_thread(LLM(tiny.save(tmp_path, words=tokenizer), "suffix", "rows:8"), full_stats=True) as server:
        on, off = (
            server.chat(**options, extra_body={"json_schema": schema, "speculate": flag}) for flag in (True, False)
        )
        message = on.choices[0].message
        assert (on.choices, message.content) == (off.choices, '{"a": null}')
        assert on.stats[0]["accepted"] > 5
        assert message.reasoning == message.reasoning_content != ""
        tokens = [one.token for one in on.choices[0].logprobs.content]
        assert on.usage.completion_tokens_details.reasoning_tokens == tokens.index("</think>") + 1
        deltas = [
            chunk.choices[0].delta for chunk in server.chat(**options, stream=True, extra_body={"json_schema": schema})
        ]
        assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == message.reasoning
        direct = server.chat(**options, reasoning_effort="none", extra_body={"json_schema": schema}).choices[0].message
        assert direct.content == '{"a": null}'
        assert not hasattr(direct, "reasoning")


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_a_thought_that_the_model_ends_its_reply_in_is_its_answer_too(tmp_path, tools):
    tokenizer = tiny.tokenizer(extra=["<end>"])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.chat_template += "{{ tools | length if tools }}<think>"
    letters = dict.fromkeys(map(str, [*range(64, 90), tiny.END]), 50)
    options = {"temperature": 1, "seed": 1, "logit_bias": letters, "max_tokens": 300} | (
        {"tools": tools} if tools else {}
    )
    llm = LLM(tiny.save(tmp_path, words=tokenizer), "suffix", tool_call_format="hermes")
    with in_thread(llm) as server:
        [ended] = server.chat(**options).choices
        thought = ended.message.reasoning
        assert (ended.finish_reason, ended.message.content, len(thought) > 2) == ("stop", thought, True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in server.chat(**options, stream=True)) == thought
        for limit in (
            {"max_tokens": 2},
            {"stop": thought[1:]},
            {"extra_body": {"stop_token_ids": tokenizer.encode(thought[-1])}},
        ):
            [cut] = server.chat(**options | limit).choices
            assert (bool(cut.message.reasoning), bool(cut.message.content)) == (True, False)
    [got] = llm.chat(
        HELLO, SamplingParams(max_tokens=300, temperature=1, seed=1, logit_bias={int(key): 50 for key in letters})
    )
    assert got.content == got.reasoning == got.text != ""


TEMPLATES = {
    "parameters": """{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"""
    """{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}{% endfor %}{% endfor %}""",
    "arguments": """{% if tools %}{{ tools | length }} <tool_call>{"name": ...{% endif %}"""
    """{% for m in messages %}{{ m.content }}{% endfor %}""",
}


@pytest.mark.parametrize("key", TEMPLATES)
def test_the_form_of_a_call_comes_from_the_template(roomy, key):
    llm = LLM(roomy[0], "none")
    llm.tokenizer.chat_template = TEMPLATES[key]
    spaced = {str(token): 30 for token in llm.tokenizer.encode(" pn")}  # Llama 3 has other spellings too
    with in_thread(llm) as server:
        reply = server.chat(
            tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False, logprobs=True, logit_bias=spaced
        )
        [choice] = reply.choices
        assert f'"{key}": ' in "".join(one.token for one in choice.logprobs.content)
        assert list(json.loads(choice.message.tool_calls[0].function.arguments)) == ["utc"]
        later = server.chat([*HELLO, choice.message], tools=TOOLS[1:], max_tokens=1)
        assert later.usage.prompt_tokens == reply.usage.total_tokens - 1


def test_an_unknown_form_names_the_remedy(target):
    llm = LLM(target, "none")
    llm.tokenizer.chat_template = "{{ 'Use <function=NAME>' if tools }}{{ messages[0].content }}"
    with in_thread(llm) as server:
        response = server.ask("/v1/chat/completions", {"messages": HELLO, "tools": TOOLS})
        assert response.status == 400
        assert "--tool-call-format" in response.text


def test_a_reply_has_no_more_calls_than_its_template_takes_back(roomy):
    llm = LLM(roomy[0], "none")
    llm.tokenizer.chat_template = TEMPLATES["parameters"].replace(
        "{{ m.content }}", "{{ m.content }}{{ raise_exception('one call') if (m.tool_calls or []) | length > 1 }}"
    )
    with in_thread(llm) as server:
        reply = server.chat(tools=TOOLS, tool_choice="required", temperature=2, seed=1, n=8, max_tokens=200)
        assert {len(choice.message.tool_calls) for choice in reply.choices} == {1}
