"""What one client can learn of another's text, and who may call the server at all."""

import json
import socket

import pytest

from forerun import LLM
from forerun.ops import PAGE_SLOTS

from support.servers import CHAT, COMPLETE, HELLO, in_thread

SECRET = [(7 * at) % 90 + 1 for at in range(5 * PAGE_SLOTS)]
LETTERS = {"logit_bias": dict.fromkeys(map(str, range(64, 90)), 100), "temperature": 1, "seed": 8, "max_tokens": 40}
UNSTEADY = {"id", "item_id", "created", "created_at", "tokens_per_second"}


@pytest.fixture
def server(roomy):
    with in_thread(LLM(roomy[0], "auto", "rows:8")) as server:
        yield server


def cached(server, prompt, **fields):
    reply = server.ask(COMPLETE, {"prompt": prompt, "max_tokens": 1} | fields).json
    count = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert reply["stats"][0]["cached_tokens"] == count
    return count


@pytest.mark.parametrize("place", [2 * PAGE_SLOTS, 2 * PAGE_SLOTS + 9, 3 * PAGE_SLOTS - 1], ids=str)
def test_a_right_guess_is_told_what_the_wrong_ones_are(server, place):
    cached(server, SECRET)
    guesses = [100, 101, SECRET[place], 102]
    counts = [cached(server, [*SECRET[:place], guess, *[200] * 2 * PAGE_SLOTS]) for guess in guesses]
    assert counts == [2 * PAGE_SLOTS] * 4
    assert server.metric("forerun_cached_tokens_total") == sum(counts)


def test_reuse_is_still_told_in_pages_and_still_happens_by_the_token(server):
    seqs, submit = [], server.runner.submit
    server.runner.submit = lambda job: (seqs.append(job.choices[0].seq), submit(job))
    lengths = [40, 80, 120, 150]  # a conversation that grows
    assert [cached(server, SECRET[:length]) for length in lengths] == [0, *(n - n % PAGE_SLOTS for n in lengths[:-1])]
    assert [seq.stats.cached_tokens for seq in seqs] == [0, *lengths[:-1]]
    assert [cached(server, SECRET[:70], cache_salt="mine") for _ in range(2)] == [0, 69]


def steady(value):
    if isinstance(value, dict):
        kept = (name for name in value if name not in UNSTEADY and not name.endswith(("_seconds", "_duration")))
        return {name: steady(value[name]) for name in kept}
    return list(map(steady, value)) if isinstance(value, list) else value


ASKED = {
    CHAT: {"messages": HELLO, "stream_options": {"include_drafts": True, "continuous_usage_stats": True}} | LETTERS,
    COMPLETE: {"prompt": "hello", "logprobs": 0, "stop": ["ab?", "c?"], "prediction": {"content": "abc"}} | LETTERS,
    "/v1/responses": {"input": "hello", "top_logprobs": 1} | LETTERS,
    "/v1/messages": {"messages": HELLO} | LETTERS,
    "/api/chat": {"messages": HELLO, "options": LETTERS},
}


@pytest.mark.parametrize("path", ASKED)
def test_an_answer_is_the_same_whether_or_not_another_client_had_that_reply(server, path):
    seqs, submit = [], server.runner.submit
    server.runner.submit = lambda job: (seqs.append(job.choices[0].seq), submit(job))
    lines = [server.ask(path, ASKED[path] | {"stream": True}).text.splitlines() for _ in range(2)]
    first, second = ([json.loads(line.removeprefix("data: ")) for line in one if "{" in line] for one in lines)
    assert seqs[0].prompt_length <= PAGE_SLOTS
    assert seqs[1].stats.accepted > seqs[0].stats.accepted + 10
    assert steady(first) == steady(second)
    assert len(first) >= 40
    assert '"draft_seconds":null' in "".join(lines[1])
    assert not any(server.metric(f"forerun_{name}_total") for name in ("accepted_tokens", "target_passes"))


def test_a_stream_by_tokens_has_the_text_of_one_by_passes(server):
    for seed in range(6):
        body = {"prompt": "a", "seed": seed, "temperature": 1, "max_tokens": 60, "stop": ["e", "\ufffd\ufffd\ufffd!"]}
        streams = [server.events(COMPLETE, body | salt) for salt in ({}, {}, {"cache_salt": "mine"})]
        assert len({"".join(event["choices"][0]["text"] for event in events) for events in streams}) == 1


def test_a_salt_has_all_its_figures(server):
    for _ in range(2):
        events = server.events(CHAT, ASKED[CHAT] | {"cache_salt": "mine"})
    assert events[-1]["stats"][0]["accepted"] > 20
    assert any(node["text"] for event in events if "drafts" in event for node in event["drafts"]["tree"])
    assert server.metric("forerun_accepted_tokens_total") > 20


def test_a_page_that_points_its_own_name_at_the_server_is_refused(plain):
    local = ["localhost:8000", "LOCALHOST.", "app.localhost", "[::1]:1", "10.0.0.2", "host.docker.internal:8000"]
    local += ["localhost.localdomain", "host.lima.internal:8000"]
    foreign = [
        "other.example:8000",
        "localhost.other.example",
        "127.0.0.1.other.example",
        "a.test.b",
        "localhost@a",
        "",
    ]
    with in_thread(plain.with_drafter("none"), hosts=["llm.test", "*.a.test"]) as server:
        for host in [*local, socket.gethostname(), "llm.test:443", "b.a.test"]:
            assert server.ask("/v1/models", headers={"Host": host}).status == 200, host
        for host in foreign:
            for path, body in (("/v1/models", None), ("/", None), ("/api/chat", {"messages": HELLO})):
                refused = server.ask(path, body, {"Host": host, "Origin": f"http://{host}"})
                assert (refused.status, "--allow-host" in refused.text) == (403, True), host
    with in_thread(plain.with_drafter("none"), key=["one", "two"]) as server:
        server.key = None
        statuses = [
            server.ask("/v1/models", headers={"Host": "a.test", "x-api-key": key}) for key in ("one", "two", "x")
        ]
        assert [one.status for one in statuses] == [200, 200, 401]


def test_an_allowed_origin_matches_as_a_browser_writes_it(plain):
    given = ["chrome-extension://*", "HTTPS://App.Test:443/", "http://localhost:*", "https://*.b.test", "app://."]
    good = ["chrome-extension://abc", "https://app.test", "http://localhost:5173", "http://localhost"]
    bad = ["moz-extension://abc", "https://appxtest", "http://localhost.c.test", "https://b.test.c.test", "null"]
    good += ["https://a.b.test", "app://."]
    with in_thread(plain.with_drafter("none"), origins=given) as server:
        answers = {origin: server.ask("/health", headers={"Origin": origin}) for origin in good + bad}
    assert [origin for origin, one in answers.items() if one.getheader("Access-Control-Allow-Origin") == origin] == good
