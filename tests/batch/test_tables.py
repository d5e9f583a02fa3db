"""`forerun batch`, on tables of prompts."""

import csv
import datetime
import decimal
import io
import json
import os
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

from forerun import SamplingParams
from forerun.batch.worker import Worker
from forerun.engine import Engine
from forerun.suffix.logs import read_replies

PARAMS = SamplingParams(max_tokens=9)
SCHEMA = {
    "type": "object",
    "properties": {
        "mood": {"enum": ["=bad", "@good"]},
        "stars": {"type": "integer", "minimum": -5, "maximum": -1},
        "error": {"type": "boolean"},
        "tags": {"type": "array", "items": {"const": "é"}, "minItems": 1, "maxItems": 1},
    },
    "required": ["mood", "stars", "error", "tags"],
    "additionalProperties": False,
}


@pytest.fixture
def batch(forerun, target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def batch(name, content, out, *flags, **more):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        limit = () if "--json-schema" in flags else ("--max-tokens", 9)
        return forerun("batch", name, out, "-m", target, *limit, *flags, **more)

    return batch


def said(llm, text, system=None, params=PARAMS):
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
    return llm.chat(messages, params)[0].text


def records(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def cells(path, separator=","):
    return list(csv.reader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline=""), delimiter=separator))


def test_lines_of_text_get_the_librarys_answers(batch, plain, tmp_path):
    flags = "--system", "Be brief.", "--temperature", 0.9, "--seed", 4
    status, _, log = batch("in.txt", 'one\r\n\r\n{"two": 2}\r\n', "out.jsonl", *flags)
    params = SamplingParams(max_tokens=9, temperature=0.9, seed=4)
    assert records(tmp_path / "out.jsonl") == [
        {"text": text, "answer": said(plain, text, "Be brief.", params), "finish_reason": "length", "error": None}
        for text in ("one", '{"two": 2}')
    ]
    assert (status, "2 of 2 requests succeeded" in log) == (0, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.txt", "out.jsonl"]


def test_a_pipe_in_and_out_and_raw_prompts(target, plain):
    command = [sys.executable, "-m", "forerun", "batch", "-", "-", "-m", target, "--raw", "--max-tokens", "9"]
    row = json.loads(subprocess.check_output(command, input=b'{"id": 7, "prompt": "one"}\n'))
    assert (row["id"], row["answer"]) == (7, plain.generate("one", PARAMS)[0].text)


def test_a_template_takes_columns_and_leaves_all_other_braces(batch, plain, tmp_path):
    (tmp_path / "t.txt").write_text('{Product name}: {{ review }} {"a": {"b": 1}} \\{x}\n')
    batch("in.csv", "product name,Review\nkettle,not {review} at all\n", "out.jsonl", "--template", "t.txt")
    prompt = 'kettle: not {review} at all {"a": {"b": 1}} {x}'
    assert records(tmp_path / "out.jsonl")[0]["answer"] == said(plain, prompt)


@pytest.mark.parametrize(
    ("separator", "encoding", "above", "flags"),
    [
        (";", "utf-8-sig", "sep=;\r\n", ()),
        (",", "utf-8", "", ()),
        ("\t", "utf-16", "", ()),
        (";", "cp1252", "Reviews\r\n\r\n", ("--encoding", "cp1252")),
    ],
)
def test_a_spreadsheet_keeps_its_cells(batch, plain, tmp_path, separator, encoding, above, flags):
    rows = [["", "Prompt", "answer", "n", "n"], ["007", 'café; "so",\nso', " 1,5 ", "=1+1", ""], ["8", "b", "", "", ""]]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    assert batch("in.csv", (above + text.getvalue()).encode(encoding), "out.csv", *flags)[0] == 0
    header, *written = cells(tmp_path / "out.csv", separator)
    assert header == [*rows[0], "answer_2", "finish_reason", "error"]
    assert [row[:5] for row in written] == rows[1:]
    assert [row[5].removeprefix("'") for row in written] == [said(plain, row[1]).removeprefix("'") for row in rows[1:]]
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf") == (encoding != "utf-8")


def test_a_schemas_fields_are_columns_and_formulas_stay_text(batch, tmp_path):
    for out in ("out.jsonl", "out.csv", "out.parquet"):
        assert batch("in.jsonl", '{"text": "=A1"}\n"b"', out, "--json-schema", json.dumps(SCHEMA))[0] == 0
    [first, _], [header, row, _] = records(tmp_path / "out.jsonl"), cells(tmp_path / "out.csv")
    answer = json.loads(first["answer"])
    assert header == [*first] == ["text", "answer", "mood", "stars", "error_2", "tags", "finish_reason", "error"]
    assert [*first.values()][2:] == [*answer.values(), "stop", None]
    flag = json.dumps(answer["error"])
    assert row == ["'=A1", first["answer"], f"'{answer['mood']}", str(answer["stars"]), flag, '["é"]', "stop", ""]
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()[0] == first | {"tags": '["é"]'}


def test_json_that_is_cut_off_is_an_error(batch, tmp_path):
    assert batch("in.txt", "a", "out.jsonl", "--json-schema", json.dumps(SCHEMA), "--max-tokens", 4)[0] == 1
    assert records(tmp_path / "out.jsonl")[0]["error"] == 'the JSON was cut off after 4 tokens: {"mo'


def test_parquet_keeps_its_types(batch, plain, tmp_path):
    count = 1030  # more than are written at once
    own = {
        "question": ["a", None, *["b"] * (count - 2)],
        "when": pyarrow.array(range(count), pyarrow.timestamp("us")),
        "price": [decimal.Decimal("1.10")] * count,
        "day": [datetime.date(2026, 1, 2)] * count,
        "score": [float("inf")] * count,
    }
    pyarrow.parquet.write_table(table := pyarrow.table(own), tmp_path / "in.parquet")
    assert batch("in.parquet", None, "out.parquet", "--max-tokens", 1)[0] == 1
    written = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert written.select(list(own)) == table
    answers = [said(plain, text, params=SamplingParams(max_tokens=1)) for text in "ab"]
    assert written["answer"].to_pylist() == [answers[0], None, *[answers[1]] * (count - 2)]
    assert written["error"][1].as_py() == "the row's question is empty"


@pytest.mark.parametrize(
    ("name", "content", "causes"),
    [
        ("in.csv", b'n,text\n1,a\n2,"open\n3,a\n4,"a"\n', [None, "expected", None, None]),
        ("in.csv", b"n,text\n1,a\n2,b,c\n3,\n4,caf\xe9\n5,a", [None, "more cells", "empty", "--encoding", None]),
        ("in.jsonl", b'{"text": "a"}\n{"text": \n[1]\n{"n": 1}\n"a"', [None, "valid JSON", "object", "no text", None]),
        ("in.txt", b"a\n" + b"long " * 5000 + b"\na", [None, "leaves no room", None]),
    ],
    ids=["a quote", "cells", "JSON", "length"],
)
def test_a_bad_row_fails_alone(batch, plain, tmp_path, name, content, causes):
    assert batch(name, content, "out.jsonl")[0] == 1
    for row, cause in zip(records(tmp_path / "out.jsonl"), causes, strict=True):
        assert cause in row["error"] if cause else (row["error"], row["answer"]) == (None, said(plain, "a"))


def test_a_row_may_be_a_conversation(batch, plain, tmp_path):
    messages = [{"role": "system", "content": "Own."}, {"role": "user", "content": "a"}]
    batch(
        "in.jsonl",
        "\n".join(json.dumps({"messages": one}) for one in (messages, messages[1:])),
        "o.jsonl",
        "--system",
        "S",
    )
    assert [row["answer"] for row in records(tmp_path / "o.jsonl")] == [said(plain, "a", one) for one in ("Own.", "S")]


@pytest.mark.parametrize("out", ["out.csv", "out.parquet"])
def test_an_interrupted_table_resumes_and_a_mended_row_is_run(batch, tmp_path, monkeypatch, out):
    text, answer, added, add = "n,text\n" + "".join(f"{n},row {n}\n" for n in range(9)), Worker.answer, [], Engine.add
    batch("in.csv", text, whole := "whole" + out)

    def interrupted(worker, lines):
        yield from [one for one in answer(worker, lines) if one[0] in (0, 1, 3, 7)]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Worker, "answer", interrupted)
        assert batch("in.csv", text.replace("row 3", ""), out)[0] == 130
    assert out != "out.csv" or len(cells(tmp_path / out)) == 3
    assert "no result of these requests" in batch("in.csv", text, out, "--system", "Other.")[2]
    monkeypatch.setattr(Engine, "add", lambda engine, seqs: added.append(seqs) or add(engine, seqs))
    status, _, log = batch("in.csv", text, out)
    assert (status, len(added), "3 of 9 requests have their results" in log) == (0, 6, True)
    assert (tmp_path / out).read_bytes() == (tmp_path / whole).read_bytes()
    assert not list(tmp_path.glob("*.unfinished"))


def test_no_table_of_the_users_is_written_over(batch, tmp_path):
    batch("in.txt", "a", "done.csv")
    batch("in.csv", "n,text\n1,", "edited.csv")
    os.utime(tmp_path / "edited.csv.unfinished", (0, 0))
    for name, cause in (("done.csv", "is no unfinished run"), ("edited.csv", "was saved after")):
        (tmp_path / name).write_text("Mine")
        status, _, log = batch("in.txt", "a", name)
        assert (status, cause in log, (tmp_path / name).read_text()) == (1, True, "Mine")


@pytest.mark.parametrize(
    ("name", "content", "flags", "cause"),
    [
        ("in.jsonl", '{"a": 1, "b": 2}', (), "has the columns a, b; name the prompt's with --column"),
        ("in.csv", "a,b\n1,2", (), "it begins 'a,b'; name one of its columns with --column"),
        ("in.csv", "a,b\n1,2", ("--template", "{a} {c}"), "has the columns a, b, and not c"),
        ("in.csv", "a,b\n1,2", ("--template", "Say hi"), "has no {COLUMN}"),
        ("in.csv", "a,b\n1,2", ("--template", "{a}", "--column", "b"), "not both"),
        ("in.csv", "text\n", (), "has no rows"),
        ("in.txt", "a", ("--encoding", "runes"), "no encoding 'runes'"),
        ("in.txt", "a", ("--regex", "("), "cannot be enforced"),
        ("in.txt", "a", ("--raw", "--system", "S"), "leave out --system"),
        ("in.xlsx", b"PK\3\4\0\0", (), "is binary"),
        ("in.parquet", "a", (), "cannot be read as Parquet"),
        ("in.jsonl", '{"custom_id": "a", "url": "/", "body": {}}', (), "--max-tokens is for a table"),
        ("s3://key:se/cret@bucket/in.csv", None, (), " s3://bucket/in.csv is no file"),
        ("in.json", '["a", "b"]', (), "is a JSON array"),
    ],
)
def test_a_mistake_in_the_command_is_one_error_and_writes_nothing(batch, tmp_path, name, content, flags, cause):
    status, _, log = batch(name, content, "out.csv", *flags)
    assert (status, cause in log, log.count("error:"), list(tmp_path.glob("out*"))) == (1, True, 1, [])


@pytest.mark.parametrize(
    ("name", "content", "flags", "prompts"),
    [
        ("in.csv", '"Customer\nID",text\n1,a\n', (), ["a"]),
        ("in.csv", "n, text\n1, a ", (), ["a"]),
        ("in.csv", "text\nText\ntext\n", (), ["Text"]),
        ("in.csv", '\ufeff"text","id"\na,1', ("--encoding", "utf-8"), ["a"]),
        ("in.csv", "Q1: why's that,n\na,1", ("--template", "<{Q1: why's that}>"), ["<a>"]),
        ("in.csv", 'messages\n"[{""role"": ""user"", ""content"": ""a""}]"', (), ["a"]),
        ("in.tsv", 'n\ttext\n1\t"Great" phone\n2\t"Never\n3\tb\n4\t5"\n', (), ['"Great" phone', None, "b", '5"']),
        ("in.jsonl", '{"instruction": "a"}\n' * 21 + '{"instruction": "a", "input": "b"}', (), ["a"] * 21 + ["a\n\nb"]),
        ("in.jsonl", '{"messages": []}', ("--system", "S"), [None]),
    ],
    ids=["wrapped", "spaces", "header's word", "mark", "survey", "conversation", "quotes", "late input", "no messages"],
)
def test_odd_tables_give_the_right_prompts(batch, plain, tmp_path, name, content, flags, prompts):
    assert "Traceback" not in batch(name, content, "out.jsonl", *flags)[2]
    assert [row["answer"] for row in records(tmp_path / "out.jsonl")] == [one and said(plain, one) for one in prompts]


def test_times_that_python_cannot_hold_become_text(batch, tmp_path):
    own = {"text": ["a"], "when": pyarrow.array([1], pyarrow.timestamp("ns")), "data": [b"\xff"]}
    pyarrow.parquet.write_table(pyarrow.table(own), tmp_path / "in.parquet")
    batch("in.parquet", None, "out.jsonl")
    assert [*records(tmp_path / "out.jsonl")[0].values()][1:3] == ["1970-01-01 00:00:00.000000001", "/w=="]


@pytest.mark.parametrize("name", ["in.txt", "out.csv"])
def test_a_file_that_is_saved_during_the_run_stops_it_and_no_answer_is_lost(batch, tmp_path, monkeypatch, name):
    start = Worker._start
    with monkeypatch.context() as patch:
        patch.setattr(Worker, "_start", lambda *both: (tmp_path / name).write_text("Mine " * 99) and start(*both))
        status, _, log = batch("in.txt", "a\nb", "out.csv")
    assert (status, "during the run" in log) == (1, True)
    assert len(records(tmp_path / "out.csv.unfinished")) == 2 * (name == "out.csv")
    batch("in.txt", None, "out.csv")
    assert "Mine" in (tmp_path / name).read_text("utf-8")


def test_failed_rows_may_be_deleted_and_a_corpus_takes_only_the_answers(batch, plain, tmp_path):
    assert batch("in.jsonl", '""\n"a"\n"a"', "out.jsonl")[0] == 1
    assert read_replies(tmp_path / "out.jsonl") == [said(plain, "a")] * 2
    status, _, log = batch("in.jsonl", '"b"\n"a"\n"a"\n"a"', "out.jsonl")
    assert (status, "2 of 4 requests have their results" in log) == (0, True)


def test_a_stop_string_within_the_json_is_an_error(batch, tmp_path):
    assert batch("in.txt", "a", "out.jsonl", "--json-schema", json.dumps(SCHEMA), "--stop", ",")[0] == 1
    assert "cut off" in records(tmp_path / "out.jsonl")[0]["error"]
