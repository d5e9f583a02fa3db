"""What the server prefills between a chat's turns. All of it is judged by counting."""

import json
import threading
from contextlib import contextmanager

import pytest

from forerun import LLM
from forerun.ops import PAGE_SLOTS
from forerun.text.templates import read_template
from forerun.tree import common_length

from support import heads, tiny
from support.families import CASES, MIXED
from support.scripted import Scripted, assert_idle
from support.servers import CHAT, COMPLETE, TOOLS, in_thread, wait_until

ROOMY = {"max_position_embeddings": 2048}
WINDOWS = {"family": "ministral", "head_dim": 32, "sliding_window": 40, "layer_types": MIXED["layer_types"]}
KINDS = {"dense": {}, "recurrent": CASES["qwen3_5_text"], "windows": WINDOWS}
# The generation prompt differs from a finished turn's header, so that no reply is cached as the next prompt has it.
REWRITING = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant, now: {% endif %}"
)
THINKING = (
    "{% for message in messages %}{{ message.role }}: {% if KEEPS and message.reasoning_content %}"
    "<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant, now: <think>{% endif %}"
)
LETTERS = {"logit_bias": dict.fromkeys(map(str, range(64, 90)), 100), "temperature": 1, "seed": 8, "max_tokens": 90}
QUESTION = [{"role": "user", "content": "Tell me a long story about the sea, and take your time over it."}]
MORE = {"role": "user", "content": "@ Go on."}  # no other text has its first character


@contextmanager
def serving(folder, drafter="auto", template=REWRITING, **options):
    llm = LLM(folder, drafter, threads=1, **options)
    llm.tokenizer.chat_template = template
    with in_thread(llm) as server:
        server.llm, server.engine, server.seqs, submit = llm, llm.session.engine, [], server.runner.submit
        server.runner.submit = lambda job: (server.seqs.append(job.choices[0].seq), submit(job))
        server.passes = []  # the sequence of each, and its rows
        server.engine.listeners.append(
            lambda step: server.passes.extend((one.seq, len(one.kept)) for one in step.advances)
        )
        yield server
    assert_idle(llm)


def post(server, path, body, rests=True):
    response = server.ask(path, body)
    assert response.status == 200, response.text
    if rests:
        wait_until(lambda: server.runner.idle.is_done)
    return response.json


def chat(server, messages, rests=True, **fields):
    return post(server, CHAT, {"messages": messages, "logprobs": True} | LETTERS | fields, rests)["choices"][0]


def idle_rows(server):
    return [rows for seq, rows in server.passes if not seq.generates]


def sure_and_cached(server):
    """Of the last request: the tokens before the client's new words, less one that is left to it, and those reused."""
    seq, [mark] = server.seqs[-1], server.llm.tokenizer.encode("@")
    return seq.prompt_length - seq.tokens[: seq.prompt_length][::-1].index(mark) - 2, seq.stats.cached_tokens


def two_turns(server, **fields):
    first = chat(server, QUESTION, **fields)
    return first, chat(server, [*QUESTION, first["message"], MORE], **fields)


@pytest.mark.parametrize("kind", KINDS)
def test_the_next_turn_is_cached_and_no_bit_changes(kind, tmp_path, notices):
    folder = tiny.save(tmp_path, **KINDS[kind] | ROOMY)
    with serving(folder) as server:
        server.runner.idle.stop()
        expected, (sure, without) = two_turns(server), sure_and_cached(server)
        assert without < sure - 90
    with serving(folder) as server:
        assert two_turns(server) == expected
        assert sure_and_cached(server) == (sure, sure - sure % PAGE_SLOTS * (kind == "recurrent"))
        assert max(idle_rows(server)) == 4
    assert not any("failed" in notice for notice in notices)


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses", "/api/chat"])
def test_each_protocol_has_it(roomy, path):
    def ask(messages):
        if path == "/api/chat":
            return [post(server, path, {"messages": messages, "options": LETTERS, "stream": False})["message"]]
        if path == "/v1/responses":
            return post(server, path, {"input": messages} | LETTERS)["output"]
        return [{"role": "assistant", "content": post(server, path, {"messages": messages} | LETTERS)["content"]}]

    with serving(roomy[0]) as server:
        ask([*QUESTION, *ask(QUESTION), MORE])
        sure, cached = sure_and_cached(server)
        assert cached == sure > 150


def test_a_call_is_written_as_the_template_writes_it_and_then_the_start_of_its_result(roomy):
    asked = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
    with serving(roomy[0], template=read_template("chatml-tools")) as server:
        message = chat(server, QUESTION, **asked)["message"]
        [call] = message["tool_calls"]
        call["function"]["arguments"] = json.dumps(json.loads(call["function"]["arguments"]), indent=3)
        chat(server, [*QUESTION, message, {"role": "tool", "tool_call_id": call["id"], "content": "@"}], **asked)
        sure, cached = sure_and_cached(server)
        assert cached == sure
        assert server.llm.tokenizer.decode(server.seqs[-1].tokens[:cached]).endswith("<tool_response>")


@pytest.mark.parametrize(("keeps", "sends"), [(False, True), (True, True), (True, False)])
def test_reasoning_is_left_out_if_the_template_or_the_client_drops_it(roomy, keeps, sends):
    with serving(roomy[0], template=THINKING.replace("KEEPS", str(keeps).lower())) as server:
        messages = list(QUESTION)
        for turn in range(3):
            message = chat(server, messages, thinking_token_budget=30)["message"]
            assert message["reasoning"]
            assert message["content"]
            if turn:
                sure, cached = sure_and_cached(server)
                # Until the client has shown its habit, nothing after the turn's header is sure.
                assert cached < sure - 40 if keeps and turn == 1 else cached == sure
            messages += [message if sends else {"role": "assistant", "content": message["content"]}, MORE]


def test_a_continued_message_is_one_turn(roomy):
    with serving(roomy[0]) as server:
        start = {"role": "assistant", "content": "Once"}
        rest = chat(server, [*QUESTION, start], continue_final_message=True)["message"]["content"]
        chat(server, [*QUESTION, start | {"content": "Once" + rest}, MORE])
        sure, cached = sure_and_cached(server)
        assert cached == sure


@pytest.mark.parametrize("draft", ["sibling", "other tokenizer", "recurrent"])
def test_the_draft_model_catches_up_in_small_reads(roomy, tmp_path, draft):
    make = tiny.save_renumbered if draft == "other tokenizer" else tiny.save
    folder = make(tmp_path, **ROOMY | (KINDS["recurrent"] if draft == "recurrent" else {}))
    with serving(roomy[0], f"suffix+model:{folder}", tree="chain:3") as server:
        forward, reads = server.engine.drafter.sources["model"]._forward, []
        run = forward.run

        def counted(spans):
            reads.append((threading.current_thread().name, len(spans[0].tokens)))
            return run(spans)

        forward.run = counted
        first = chat(server, QUESTION)
        idle = [rows for thread, rows in reads if thread == "forerun-idle"]
        reads.clear()
        chat(server, [*QUESTION, first["message"], MORE], max_tokens=3)
        new = server.seqs[-1].prompt_length - sure_and_cached(server)[0]
        assert max(idle) == 8
        assert draft == "other tokenizer" or sum(idle) > 90  # that one has its own template
        assert (
            0
            < sum(rows for thread, rows in reads if thread != "forerun-idle")
            <= new + 8 + (PAGE_SLOTS * (draft == "recurrent"))
        )


@pytest.mark.parametrize("kind", ["draft model", pytest.param("head", marks=pytest.mark.slow)])
def test_a_drafter_that_read_along_guesses_as_well_as_one_that_starts_cold(target, kind):
    drafter = heads.trained("eagle3") if kind == "head" else f"model:{target}"
    with serving(target, drafter, tree="chain:3") as server:
        messages = [*QUESTION, chat(server, QUESTION)["message"], MORE]
        greedy = {"temperature": 0, "logit_bias": {}, "max_tokens": 60, "ignore_eos": True}
        got = chat(server, messages, **greedy)
        sure, cached = sure_and_cached(server)
        assert cached == sure
        assert chat(server, messages, cache_salt="cold", **greedy) == got
        warm, cold = (seq.stats for seq in server.seqs[1:])
        assert warm.accepted == cold.accepted >= (2 if kind == "head" else 25)


@pytest.mark.parametrize("caches_prefixes", [False, True])
def test_a_users_drafter_hears_of_it_only_if_it_asks(roomy, caches_prefixes):
    drafter, reads = Scripted(), []
    drafter.caches_prefixes = caches_prefixes
    drafter.catch_up_seconds = lambda seqs, spare: 0.0 if drafter.attached >= set(seqs) else 1 / 0
    drafter.read_prompts = lambda seqs: not seqs[0].generates and (reads.append(seqs) or len(reads) < 3)
    with serving(roomy[0], drafter, tree="chain:3") as server:
        chat(server, QUESTION)
        assert not server.runner.idle._is_stopped
        assert (drafter.attachments, len(reads)) == ((2, 3) if caches_prefixes else (1, 0))


def hold_after(server, passes):
    """Holds the engine within that idle pass. Returns the events of getting there, and of going on."""
    reached, go_on = threading.Event(), threading.Event()

    def hold(step):
        if len(idle_rows(server)) == passes and not reached.is_set():
            reached.set()
            assert go_on.wait(120)

    server.engine.listeners.append(hold)
    return reached, go_on


@pytest.mark.parametrize("kind", KINDS)
def test_a_request_is_in_the_very_next_pass_and_has_what_was_computed(kind, tmp_path):
    with serving(tiny.save(tmp_path, **KINDS[kind] | ROOMY)) as server:
        reached, go_on = hold_after(server, 15)
        messages = [*QUESTION, chat(server, QUESTION, rests=False)["message"], MORE]
        assert reached.wait(120)
        [(idle, slots)] = server.engine.scheduler.running.items()
        computed, before = slots.length, len(server.passes)
        assert not any(server.metric(f"forerun_{n}") for n in ("running_replies", "waiting_replies", "kv_pages_in_use"))
        connection = server.send(CHAT, {"messages": messages, "logprobs": True} | LETTERS)
        wait_until(lambda: len(server.seqs) == 2)
        go_on.set()
        got = json.load(connection.getresponse())["choices"][0]
        connection.close()
        wait_until(lambda: server.runner.idle.is_done)
        assert server.passes[before][0] is server.seqs[1]
        assert idle.finish_reason == "cancelled"
        assert server.seqs[1].stats.cached_tokens == computed - computed % PAGE_SLOTS * (kind == "recurrent")
        assert chat(server, messages, cache_salt="cold") == got


def test_it_goes_on_after_another_clients_request(roomy):
    with serving(roomy[0]) as server:
        reached, go_on = hold_after(server, 3)
        message = chat(server, QUESTION, rests=False)["message"]
        assert reached.wait(120)
        connection = server.send(COMPLETE, {"prompt": "other", "max_tokens": 2})
        wait_until(lambda: len(server.seqs) == 2)
        go_on.set()
        connection.getresponse().read()
        connection.close()
        wait_until(lambda: server.runner.idle.is_done)
        chat(server, [*QUESTION, message, MORE])
        sure, cached = sure_and_cached(server)
        assert cached == sure


def test_a_shutdown_ends_it_after_the_pass_in_hand(roomy):
    with serving(roomy[0]) as server:
        reached, go_on = hold_after(server, 2)
        chat(server, QUESTION, rests=False)
        assert reached.wait(120)
        server.web.should_exit = True
        server.thread.join()
        go_on.set()
        server.runner.stop()
        assert len(idle_rows(server)) == 2


def test_it_stays_within_its_salt_and_is_no_request(roomy, tmp_path):
    with serving(roomy[0], corpus=tmp_path / "corpus") as server:
        messages = [*QUESTION, chat(server, QUESTION, cache_salt="mine")["message"], MORE]
        for salt in (None, "theirs"):
            chat(server, messages, cache_salt=salt)
            assert server.seqs[-1].stats.cached_tokens == 0
        chat(server, messages, cache_salt="mine")
        sure, cached = sure_and_cached(server)
        assert cached == sure
        assert server.metric("forerun_replies_total") == server.metric("forerun_first_token_seconds_count") == 4
        assert server.metric("forerun_prompt_tokens_total") == sum(seq.prompt_length for seq in server.seqs)
        indexes = server.engine.drafter.sources["suffix"]._caches
        assert [len(one.cached_requests) for one in (indexes.unsalted, *indexes.salted.values())] == [1, 1, 2]


def test_a_client_with_no_salt_is_told_whole_pages(roomy):
    with serving(roomy[0]) as server:
        body = {"messages": [*QUESTION, chat(server, QUESTION)["message"], MORE], "max_tokens": 1}
        told = post(server, CHAT, body)["usage"]["prompt_tokens_details"]["cached_tokens"]
        sure, cached = sure_and_cached(server)
        assert cached == sure > told
        assert told % PAGE_SLOTS == 0


@pytest.mark.parametrize(("pages", "fits"), [(16, False), (22, True)])
def test_it_pushes_no_recent_text_out_of_the_cache(roomy, pages, fits):
    page_bytes = LLM(roomy[0], "none").session.engine.scheduler.cache.stores.page_bytes
    other = {"prompt": [7] * 9 * PAGE_SLOTS, "max_tokens": 1}
    with serving(roomy[0], kv_cache_gb=(pages + 0.5) * page_bytes / 1e9, max_model_len=400) as server:
        post(server, COMPLETE, other)
        chat(server, QUESTION)
        assert bool(idle_rows(server)) == fits
        post(server, COMPLETE, other)
        assert server.seqs[-1].stats.cached_tokens == 9 * PAGE_SLOTS - 1


@pytest.mark.parametrize(("kind", "where"), [("dense", "target"), ("recurrent", "target"), ("recurrent", "drafter")])
def test_a_failure_harms_no_request(kind, where, tmp_path, notices):
    with serving(tiny.save(tmp_path, **KINDS[kind] | ROOMY)) as server:
        owner, name = (server.engine._runner, "run") if where == "target" else (server.engine.drafter, "read_prompts")
        usual = getattr(owner, name)

        def broken(*arguments):
            result = usual(*arguments)
            if threading.current_thread().name == "forerun-idle" and len(idle_rows(server)) >= 10:
                raise MemoryError
            return result

        setattr(owner, name, broken)
        got = two_turns(server)
        assert sum("next turn failed" in notice for notice in notices) == 1
        if (kind, where) != ("recurrent", "target"):
            assert server.seqs[1].stats.cached_tokens >= common_length(*(seq.tokens for seq in server.seqs))
        assert two_turns(server, cache_salt="cold") == got


def test_nothing_is_prefilled_where_no_next_turn_is_sure(roomy):
    with serving(roomy[0], max_model_len=200) as server:
        chat(server, QUESTION, n=2)
        chat(server, QUESTION, max_tokens=200)  # the context is full
        post(server, COMPLETE, {"prompt": "hello"} | LETTERS)
        post(server, "/api/generate", {"prompt": "hello", "options": LETTERS, "stream": False})
        assert not idle_rows(server)
