"""Chats that outgrow the context."""

import random

import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.frontend.chat import ChatJob, Function, call_message

from support import tiny
from support.scripted import results
from support.servers import CHAT, TOOLS, in_thread

SYSTEM = {"role": "system", "content": "Keep me."}
LETTERS = dict.fromkeys(range(64, 90), 100)
CONTEXT = 2048


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return LLM(
        tiny.save(tmp_path_factory.mktemp("long"), max_position_embeddings=CONTEXT), chat_template="chatml-tools"
    )


def user(text):
    return {"role": "user", "content": text}


def turns(count, length=60):
    roles = ["user", "assistant"] * count
    return [{"role": role, "content": f"{at}".ljust(length, ".")} for at, role in enumerate(roles)]


def prompt_of(llm, messages, **more):
    return llm.session.chats.prompt(ChatJob(messages, SamplingParams(), truncates=True, **more))


def test_a_long_chat_goes_on_and_its_prefix_stays_cached(llm):
    llm, messages, computed, drops = llm.with_drafter("auto", "rows:4"), [SYSTEM], 0, []
    params, accepted = SamplingParams(max_tokens=20, logit_bias=LETTERS), 0
    for number in range(200):
        messages.append(user(f"Question {number}: " + "what? " * (number % 7)))
        [reply] = llm.chat(messages, params, truncation="auto")
        messages.append({"role": "assistant", "content": reply.text})
        computed += len(reply.prompt_token_ids) - reply.stats.cached_tokens + len(reply.token_ids)
        drops.append(reply.stats.dropped_messages)
        accepted += reply.stats.accepted
        assert len(reply.token_ids) == 20
    whole = llm.session.chats.prompt(ChatJob(messages, params))
    assert (drops == sorted(drops), computed / len(whole.tokens) < 3, accepted > 100) == (True, True, True)
    kept = [SYSTEM, *messages[1 + drops[-1] : -1]]
    assert (len(kept) > 10, results([reply])) == (True, results(llm.with_drafter("none").chat(kept, params)))


@pytest.mark.parametrize("seed", range(5))
def test_what_stays(llm, seed):
    chooser, messages, tools = random.Random(seed), [SYSTEM], [Function.of(TOOLS[1])]

    def words(role):
        return {"role": role, "content": f"{len(messages)}".ljust(chooser.choice([5, 30, 150]), ".")}

    def check():
        prompt = prompt_of(llm, messages, tools=tools)
        kept = prompt.chat.messages
        calls = [call["id"] for one in kept for call in one.get("tool_calls", ())]
        assert calls == [one["tool_call_id"] for one in kept if one["role"] == "tool"]
        assert [one for one in kept if one["role"] == "system"] == [one for one in messages if one["role"] == "system"]
        assert (question in kept, kept[-1], "Runs clock." in prompt.chat.text) == (True, messages[-1], True)
        assert next(one["role"] for one in kept if one["role"] != "system") == "user"
        assert (len(kept) + prompt.chat.dropped, len(prompt.tokens) < CONTEXT) == (len(messages), True)

    for number in range(12):
        messages += [{"role": "system", "content": "Later."}] * (number == 3)
        messages.append(question := words("user"))
        check()
        for _ in range(chooser.choice([0, 1, 9])):
            names = [f"{len(messages)}-{at}" for at in range(chooser.choice([1, 2]))]
            messages.append(
                {"role": "assistant", "content": "", "tool_calls": [call_message(one, "clock", {}) for one in names]}
            )
            messages += [words("tool") | {"tool_call_id": one} for one in names]
            check()
        messages.append(words("assistant"))
    assert prompt_of(llm, [*messages, user("?")], tools=tools).chat.dropped > 10


def test_a_pasted_document_stays_while_it_can_and_takes_no_later_turn_with_it(llm):
    messages = [*turns(9), document := user("d" * 1000), {"role": "assistant", "content": "Read."}]
    assert prompt_of(llm, [*messages, user("And?")]).chat.messages[0] == document
    later = [*turns(4), user("And?")]
    assert prompt_of(llm, [*messages, *later]).chat.messages == later


def test_little_is_forgotten_to_gain_little(llm):
    short = [user("I am Al."), {"role": "assistant", "content": "Hi."}, user("Who am I?")]
    assert prompt_of(llm, [SYSTEM | {"content": "s" * 1550}, *short]).chat.dropped == 0
    assert prompt_of(llm, [user("d" * 1500), *short[1:]]).chat.dropped == 0


def test_a_chat_that_fits_is_whole_and_a_question_that_cannot_fit_is_refused(llm):
    assert prompt_of(llm, [SYSTEM, *turns(3), user("?")]).chat.dropped == 0
    assert prompt_of(llm, [*turns(3), user("?" * 1900)]).chat.dropped == 6
    for messages, options in [([*turns(3), user("?" * 3000)], {"truncation": "auto"}), ([*turns(30), user("?")], {})]:
        with pytest.raises(ForerunError, match="leaves no room"):
            llm.chat(messages, **options)
    with pytest.raises(ForerunError, match="truncation must be"):
        llm.chat([user("?")], truncation=True)


@pytest.mark.parametrize("count", [30, 2000])
def test_each_protocol_has_its_default_and_says_what_it_dropped(llm, count):
    messages = [SYSTEM, *turns(count), user("?")]
    dropped = prompt_of(llm, messages).chat.dropped
    with in_thread(llm) as server:
        ollamas, auto = {"messages": messages, "stream": False, "options": {"num_predict": 600}}, {"truncation": "auto"}
        assert server.ask("/api/chat", ollamas).json["stats"]["dropped_messages"] == dropped > 0
        assert server.ask("/v1/responses", {"input": messages} | auto).json["stats"]["dropped_messages"] == dropped
        assert server.ask(CHAT, {"messages": messages} | auto).json["stats"][0]["dropped_messages"] == dropped
        for path, body in [
            ("/api/chat", ollamas | {"truncate": False}),
            ("/api/chat", ollamas | {"messages": [*messages, user("?" * 100_000)]}),
            ("/v1/responses", {"input": messages}),
            (CHAT, {"messages": messages}),
        ]:
            assert "maximum context length" in server.ask(path, body).text


def test_the_context_of_generate_goes_on_too(llm):
    with in_thread(llm) as server:
        body, lengths = {"prompt": "中" * 100, "stream": False, "options": {"num_predict": 50}, "context": []}, []
        for _ in range(12):
            answer = server.ask("/api/generate", body).json
            kept = body["context"][answer["dropped_tokens"] :]
            assert answer["context"][: len(kept)] == kept
            lengths.append(len(answer["context"]))
            body["context"] = answer["context"]
        assert lengths != sorted(lengths)


def test_the_command_says_what_it_dropped(forerun, target):
    flags = ["--model", target, "--max-tokens", 5, "--min-tokens", 5]
    status, _, errors = forerun("chat", *flags, stdin=b"a fairly long question\n" * 20)
    assert (status, errors.count("5 tokens, the first")) == (0, 20)
    assert 1 <= errors.count("no longer sees its first") <= 5
