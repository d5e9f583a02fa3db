"""`forerun batch`, on requests in OpenAI's format."""

import gc
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from forerun import SamplingParams
from forerun.engine import Engine

from support import gguf_files, tiny
from support.servers import CHAT, COMPLETE, HELLO
from support.systems import posix_only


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
    jobs, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda engine, seqs: jobs.append(seqs) or add(engine, seqs))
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


@pytest.mark.parametrize("change", ["weights", "config", "tokenizer", "chat template", "--parse-special", None])
def test_a_run_does_not_resume_with_a_model_that_has_changed(batch, target, sibling, tmp_path, change):
    folder = shutil.copytree(target, tmp_path / "model")
    (template := tmp_path / "mine.jinja").write_text(tiny.TEMPLATE)
    flags = ["-m", folder, "--chat-template", template]
    _, first = batch([request("a")], *flags)
    gc.collect()  # Windows keeps the files of a model that is loaded
    shutil.rmtree(folder)
    shutil.copytree(sibling if change == "weights" else target, folder, copy_function=shutil.copy)
    if change == "config":
        tiny.edit_json(folder / "generation_config.json", repetition_penalty=2.0)
    elif change == "tokenizer":
        tiny.tokenizer(reverse=True).save_pretrained(folder)
    elif change == "chat template":
        template.write_text("Hello. " + tiny.TEMPLATE)
    elif change == "--parse-special":
        flags.append(change)
    for lines in ([request("a")], [request("a"), request("b")]):
        (status, _, log), second = batch(lines, *flags)
        assert (status, len(second), second[0]) == ((1, 1, first[0]) if change else (0, len(lines), first[0]))
        assert (f"in its {change};" if change else "have their results already") in log


@pytest.mark.parametrize(("name", "change"), [("modeling_mine.py", "code"), ("vocab.txt", "tokenizer")])
def test_nor_with_a_change_in_what_only_transformers_reads(batch, target, tmp_path, name, change):
    folder = shutil.copytree(target, tmp_path / "model")
    for text in ("first", "second"):
        (folder / name).write_text(f"# {text}")
        (status, _, log), _ = batch([request("a")], "-m", folder, "--trust-remote-code")
    assert (status, f"in its {change};" in log) == (1, True)


def test_nor_with_another_gguf_file_of_the_same_name(batch, target, sibling, tmp_path):
    batch([request("a")], "-m", gguf_files.save(tmp_path / "m.gguf", target))
    (status, _, log), _ = batch([request("a")], "-m", gguf_files.save(tmp_path / "m.gguf", sibling))
    assert (status, "in its weights" in log) == (1, True)


@pytest.mark.slow
@posix_only("/dev/fd")
def test_the_results_can_go_to_standard_output_or_another_descriptor(target, tmp_path):
    (source := tmp_path / "in.jsonl").write_text("\n".join([request("a", messages=HELLO, max_tokens=50), request("b")]))
    command = f"{sys.executable} -m forerun batch {source}"
    ways = ["/dev/stdout >> out", "- | cat >> out", "/dev/fd/3 3>> out"]
    subprocess.run("; ".join(f"{command} -m {target} {way}" for way in ways), shell=True, cwd=tmp_path, check=True)
    assert [json.loads(line)["custom_id"] for line in Path(tmp_path, "out").read_text().splitlines()] == list("ababab")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out"]


def test_a_line_that_is_not_utf_8_fails_alone(batch):
    lines = [request("a"), request("b", COMPLETE, prompt="café").replace("\\u00e9", "é"), request("c")]
    (status, _, log), written = batch(lines, encoding="latin-1")
    assert [(one["custom_id"], bool(one["response"])) for one in map(json.loads, written)] == [
        ("a", True),
        ("b", False),
        ("c", True),
    ]
    assert (status, "line 2: the line is not UTF-8" in log) == (1, True)


@pytest.mark.parametrize("indent", [None, 2])
def test_json_that_is_not_in_lines_gets_one_error_that_says_so(forerun, tmp_path, indent):
    requests = [json.loads(request(name)) for name in "ab"]
    for content, cause in ((requests, "is a JSON array"), (requests[0], "objects of several lines"))[: indent or 1]:
        (tmp_path / "in.json").write_text(json.dumps(content, indent=indent))
        status, _, log = forerun("batch", tmp_path / "in.json", tmp_path / "out.jsonl")
        assert (status, cause in log, len(log.splitlines())) == (1, True, 1)


@pytest.mark.parametrize("url", ["/chat/completions", "/chat/completions?api-version=1", "v1/chat/completions/"])
def test_azures_urls_are_taken(batch, url):
    (status, *_), written = batch([request("a", url), request("b")])
    first, second = (json.loads(line)["response"]["body"]["choices"] for line in written)
    assert (status, first[0]["message"]) == (0, second[0]["message"])


def test_a_second_run_on_one_output_stops(batch, tmp_path):
    _, first = batch([request("a")])
    assert not (tmp_path / "out.jsonl.lock").exists()
    with FileLock(tmp_path / "out.jsonl.lock"):
        (status, _, log), second = batch([request("a"), request("b")])
    assert (status, second, "another run is writing" in log) == (1, first, True)
