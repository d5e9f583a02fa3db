"""`forerun batch`."""

import json

import pytest

from forerun import SamplingParams
from forerun.server.runner import Runner

from support.servers import CHAT, COMPLETE, HELLO


def request(name, url=CHAT, **body):
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": url, "body": {"max_tokens": 9} | (body or {"messages": HELLO})}
    )


@pytest.fixture
def batch(forerun, target, tmp_path):
    def batch(lines, *flags, encoding="utf-8", newline="\n"):
        (tmp_path / "in.jsonl").write_text("\n".join(lines), encoding, newline=newline)
        done = forerun(
            "batch",
            tmp_path / "in.jsonl",
            tmp_path / "out.jsonl",
            "-m",
            target,
            "--drafter",
            "suffix",
            "--tree",
            "rows:4",
            *flags,
        )
        return done, (tmp_path / "out.jsonl").read_text().splitlines()

    return batch


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_each_line_gets_its_result_or_its_error(batch, plain, encoding, newline):
    lines = [
        request("chat", messages=HELLO, model="gpt-4o", stream=True),
        "",
        '{"custom_id": "cut',
        request("text", COMPLETE, prompt="é\u2028").replace("\\u2028", "\u2028"),
        request("chat"),
        request("hot", messages=HELLO, temperature="hot"),
        request("where", "/v1/embeddings"),
        "[]",
        request("response", "/v1/responses", input="hello"),
    ]
    (status, _, log), written = batch(lines, encoding=encoding, newline=newline)
    results = list(map(json.loads, written))
    bodies = [one["response"]["body"] for one in results if one["response"]]
    said = plain.chat(HELLO, params := SamplingParams(max_tokens=9))[0].text
    assert bodies[0]["choices"][0]["message"]["content"] == bodies[2]["output"][0]["content"][0]["text"] == said
    assert bodies[1]["choices"][0]["text"] == plain.generate("é\u2028", params)[0].text
    assert [one["custom_id"] for one in results] == ["chat", None, "text", "chat", "hot", "where", None, "response"]
    errors = {one["error"]["line"]: one["error"]["message"] for one in results if one["error"]}
    causes = {3: "not valid JSON", 5: "line 1 has the same", 6: "temperature", 7: "url must be", 8: "JSON object"}
    assert {line: cause for line, cause in causes.items() if cause in errors.pop(line)} == causes
    assert (status, errors, "3 of 8 requests succeeded" in log, "line 6: temperature" in log) == (1, {}, True, True)


def test_a_run_resumes_with_what_is_missing_or_failed(batch, tmp_path, monkeypatch):
    lines = [request(name) for name in "abcd"]
    _, first = batch([*lines[:3], "{"])
    (tmp_path / "out.jsonl").write_text("\n".join([first[1], first[3], first[0], first[2][:50]]))
    jobs, submit = [], Runner.submit
    monkeypatch.setattr(Runner, "submit", lambda runner, job: jobs.append(job) or submit(runner, job))
    (status, _, log), second = batch(lines)
    assert (status, len(jobs), second[:2], "2 of 4 requests have their results" in log) == (0, 2, first[:2], True)
    assert [json.loads(one)["custom_id"] for one in second] == list("abcd")
    assert (batch(lines)[1], len(jobs)) == (second, 2)


def test_a_file_of_other_results_is_left_alone(batch, forerun, target, tmp_path):
    _, first = batch([request("a")])
    for lines, flags in (([request("a", prompt="other")], ()), ([request("a")], ("--quantize", "int8"))):
        (status, _, log), second = batch(lines, *flags)
        assert (status, second, "line 1, is no result of these requests" in log) == (1, first, True)
    for other in ("My notes", '{"id": "batch_req_1", "response": null, "error": {"code": "expired"}}'):
        (tmp_path / "out.jsonl").write_text(other)
        assert batch([request("a")])[1] == [other]
    assert "would replace the requests" in forerun("batch", *[tmp_path / "in.jsonl"] * 2, "-m", target)[2]
    assert "has no requests" in batch(["", " "])[0][2]
