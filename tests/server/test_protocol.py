"""OpenAI's protocol, by its own client, against a server process that speculates."""

import json
import math

import jsonschema
import openai
import pydantic
import pytest

from forerun import SamplingParams

from support import tiny
from support.servers import CHAT, COMPLETE, HELLO, TOOLS, in_process

SAMPLED = {"temperature": 0.9, "seed": 3, "max_tokens": 40}


def test_a_reply_is_that_of_plain_decoding(server, reference):
    options = SAMPLED | {"top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 0.3, "n": 2}
    extra = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.1, "min_tokens": 30}
    reply = server.chat(**options, logit_bias={"64": 2}, logprobs=True, top_logprobs=2, extra_body=extra)
    expected = reference.chat(HELLO, SamplingParams(**options, **extra, logit_bias={64: 2}, logprobs=2))
    for choice, plain, stats in zip(reply.choices, expected, reply.stats, strict=True):
        assert (choice.message.content, choice.finish_reason) == (plain.text, plain.finish_reason)
        assert [one.logprob for one in choice.logprobs.content] == plain.token_logprobs
        tops = [[top.logprob for top in one.top_logprobs] for one in choice.logprobs.content]
        assert tops == [list(top.values()) for top in plain.top_logprobs]
        data = bytes(byte for one in choice.logprobs.content if one.token != "<end>" for byte in one.bytes)
        assert data.decode(errors="replace") == plain.text
        assert stats["accepted"] > 5
    assert reply.usage.prompt_tokens == len(expected[0].prompt_token_ids)
    assert reply.usage.completion_tokens == sum(len(one.token_ids) for one in expected)


def test_speculation_can_be_switched_off(server):
    on, off = (server.chat(**SAMPLED, extra_body={"speculate": flag}) for flag in (True, False))
    assert on.choices == off.choices
    assert (off.stats[0]["drafter"], off.stats[0]["drafted"]) == ("none", 0)
    assert on.stats[0]["accepted"] > 0


def test_every_shape_of_request_means_the_same(server):
    def text(messages, **options):
        reply = server.ask(CHAT, {"messages": messages, "seed": 1, "temperature": 1} | options)
        return reply.json["choices"][0]["message"]["content"]

    usual = [{"role": "system", "content": "Be\nbrief"}, *HELLO]
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    expected = text(usual, max_tokens=30)
    nulls = dict.fromkeys(["stop", "n", "tools", "tool_choice", "stream", "logprobs", "audio", "response_format"])
    assert (
        text([{"role": "developer", "content": parts, "name": None}, *HELLO], max_completion_tokens=30.0, **nulls)
        == expected
    )
    stop = next(character for character in expected[5:] if character.isascii())
    assert text(usual, stop=stop) == text(usual, stop=["never", stop]) == expected[: expected.index(stop)]


def test_no_length_means_the_whole_context(server):
    reply = server.complete("a" * 1700, max_tokens=None, extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (2048, "length")


def test_a_stream_is_framed_as_the_client_expects(server):
    options = SAMPLED | {"n": 2, "logprobs": True}
    whole = server.chat(**options)
    *chunks, last = server.chat(**options, stream=True, stream_options={"include_usage": True})
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    assert (last.choices, last.usage.completion_tokens) == ([], whole.usage.completion_tokens)
    assert all(chunk.usage is None for chunk in chunks)
    for choice in whole.choices:
        own = [entry for chunk in chunks for entry in chunk.choices if entry.index == choice.index]
        assert [entry.delta.role for entry in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [entry.finish_reason for entry in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert "".join(entry.delta.content or "" for entry in own) == choice.message.content
        assert [one for entry in own if entry.logprobs for one in entry.logprobs.content] == choice.logprobs.content
    assert "usage" not in server.events(CHAT, {"messages": HELLO, "max_tokens": 2})[-1]


def test_completions_take_every_form_of_prompt(server, reference):
    prompts = ["hello", "é and more"]
    expected = [one.text for one in reference.generate(prompts, SamplingParams(**SAMPLED, n=2))]
    ids = [reference.tokenizer.encode(prompt) for prompt in prompts]
    for prompt, count in ((prompts, 4), (ids, 4), (prompts[0], 2), (ids[0], 2)):
        assert [choice.text for choice in server.complete(prompt, **SAMPLED, n=2).choices] == expected[:count]
    streamed = ["", ""]
    for chunk in server.complete(prompts, **SAMPLED, stream=True, echo=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [prompts[0] + expected[0], prompts[1] + expected[2]]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_prompt_is_scored_as_it_was_generated(server, reference, max_tokens):
    [made] = reference.generate(
        [[9]], SamplingParams(max_tokens=300, temperature=1, seed=2, logprobs=0, ignore_eos=True)
    )
    prompt = [9, *made.token_ids]
    for _ in range(2):  # the second time, the cache has it
        reply = server.complete(prompt, echo=True, logprobs=2, max_tokens=max_tokens)
        scores = reply.choices[0].logprobs
        assert scores.token_logprobs[:301] == [None, *made.token_logprobs]
        assert {len(column) for column in scores.model_dump().values()} == {301 + max_tokens}
        assert (scores.top_logprobs[0], reply.usage.completion_tokens) == (None, max_tokens)
        for token, value, top in list(zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True))[1:]:
            assert top[token] == value
            assert math.isfinite(value)
            assert len(top) in (2, 3)


def test_offsets_point_at_their_tokens(server):
    [choice] = server.complete("aé<end>b", echo=True, logprobs=0, max_tokens=2, logit_bias={"257": 100}).choices
    assert choice.text == "aé<end>bhellohello"
    assert choice.logprobs.tokens == ["a", "bytes:\\xc3", "bytes:\\xa9", "<end>", "b", "hello", "hello"]
    assert choice.logprobs.text_offset == [0, 1, 1, 2, 7, 8, 13]


class Verdict(pydantic.BaseModel):
    guilty: bool
    years: list[bool] = pydantic.Field(max_length=3)


def test_structured_output(server):
    reply = server.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    assert reply.stats[0]["accepted_by_source"]["grammar"] > 10
    closing = {str(token): 30 for token in tiny.tokenizer().encode('}"')}
    text = server.chat(response_format={"type": "json_object"}, logit_bias=closing).choices[0].message.content
    assert isinstance(json.loads(text), dict)
    assert server.complete("a", extra_body={"regex": r"\d{3}"}).choices[0].text.isdecimal()
    assert server.chat(extra_body={"choice": ["yes", "no"]}).choices[0].message.content in ("yes", "no")


def two_calls(server):
    options = {"tools": TOOLS, "tool_choice": "required", "temperature": 2, "max_tokens": 400}
    for seed in range(40):
        choice = server.chat(**options, seed=seed).choices[0]
        if len(choice.message.tool_calls) == 2 and choice.finish_reason == "tool_calls":
            return options | {"seed": seed}, choice.message
    pytest.fail("no seed gave two calls")


def test_function_calls(server):
    options, message = two_calls(server)
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in TOOLS}
    for call in message.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])
    assert (message.content, len({call.id for call in message.tool_calls})) == (None, 2)

    with server.client.chat.completions.stream(model="tiny", messages=HELLO, **options) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert streamed.finish_reason == "tool_calls"
    assert [
        (call.index, call.id, call.function.name, call.function.arguments) for call in streamed.message.tool_calls
    ] == [
        (index, call.id, call.function.name, call.function.arguments) for index, call in enumerate(message.tool_calls)
    ]

    results = [{"role": "tool", "tool_call_id": call.id, "content": "fine"} for call in message.tool_calls]
    follow_up = server.chat([*HELLO, message, *results], tools=TOOLS, max_tokens=3)
    assert follow_up.usage.prompt_tokens_details.cached_tokens > server.chat(**options).usage.prompt_tokens + 100


def test_a_call_cut_by_the_cap(server):
    forced = {"type": "function", "function": {"name": "clock"}}
    whole = server.chat(tools=TOOLS, tool_choice=forced).choices[0]
    assert ([call.function.name for call in whole.message.tool_calls], whole.finish_reason) == (["clock"], "tool_calls")
    cut = server.chat(tools=TOOLS, tool_choice=forced, max_tokens=49).choices[0]
    assert (cut.finish_reason, cut.message.tool_calls[0].function.arguments) == ("length", '{"utc"')
    assert server.chat([*HELLO, cut.message, *HELLO], tools=TOOLS, max_tokens=1).choices


def test_parallel_calls_can_be_refused(server):
    options, _ = two_calls(server)
    assert len(server.chat(**options, parallel_tool_calls=False).choices[0].message.tool_calls) == 1


def test_prediction_tokens_are_counted(server):
    options = {"logit_bias": dict.fromkeys(map(str, range(64, 90)), 100), "max_tokens": 60, "seed": 8, "temperature": 1}
    text = server.chat(**options).choices[0].message.content
    for prediction, is_right in ((text, True), ([{"type": "text", "text": text[:2] + "0123456789"}], False)):
        predicted = {"type": "content", "content": prediction}
        reply = server.chat(**options, prediction=predicted, extra_body={"cache_salt": str(is_right)})
        details = reply.usage.completion_tokens_details
        assert reply.choices[0].message.content == text
        assert (details.accepted_prediction_tokens > 30, details.rejected_prediction_tokens > 0) == (
            is_right,
            not is_right,
        )


def test_models_health_and_metrics(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]
    assert server.ask("/health").json == {"status": "ok"}
    names = ("forerun_generated_tokens_total", "forerun_accepted_tokens_total", "forerun_first_token_seconds_count")
    before = list(map(server.metric, names))
    reply = server.chat(**SAMPLED)
    gained = [server.metric(name) - was for name, was in zip(names, before, strict=True)]
    assert gained == [reply.usage.completion_tokens, reply.stats[0]["accepted"], 1]


def test_a_stream_can_show_its_guesses(server):
    body = {"messages": HELLO, "stream_options": {"include_drafts": True}} | SAMPLED
    drafts = [event["drafts"] for event in server.events(CHAT, body) if "drafts" in event]
    assert {node["accepted"] for one in drafts for node in one["tree"] if node["text"]} == {True, False}
    text = "".join(piece["text"] for one in drafts for piece in one["pieces"])
    assert text == server.chat(**SAMPLED).choices[0].message.content


@pytest.mark.parametrize("size", [3000, 1_000_000])
def test_an_oversized_prompt_is_refused_before_the_stream_starts(server, size):
    for ask in (
        lambda: server.complete("a" * size, stream=True),
        lambda: server.chat([{"role": "user", "content": "a" * size}], stream=True),
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            ask()
        assert caught.value.code == "context_length_exceeded"


def test_an_unknown_model(server):
    with pytest.raises(openai.NotFoundError, match="has the model tiny") as caught:
        server.chat(model="gpt-4o")
    assert caught.value.code == "model_not_found"
    assert server.ask(COMPLETE, {"model": "other", "prompt": "a"}).status == 404


@pytest.mark.real
@pytest.mark.slow
def test_a_real_model_calls_a_function_and_fits_a_schema(smollm2):
    flags = ["--chat-template", "chatml-tools", "--drafter", "suffix", "--tree", "rows:8", "--full-stats"]
    with in_process(smollm2, *flags) as server:
        question = [{"role": "user", "content": "What is the weather in Paris?"}]
        options = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
        on, off = (server.chat(question, **options, extra_body={"speculate": flag}) for flag in (True, False))
        for reply in (on, off):
            assert reply.choices[0].message.tool_calls[0].function.arguments == '{"city": "Paris"}'
        assert on.stats[0]["tokens_per_pass"] > 3
        reply = server.client.chat.completions.parse(model="tiny", messages=question, response_format=Verdict)
        assert isinstance(reply.choices[0].message.parsed, Verdict)
