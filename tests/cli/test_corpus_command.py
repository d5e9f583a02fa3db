import json

import pytest

from forerun import ForerunError
from forerun.bench.prompts import read_prompts
from forerun.suffix.logs import read_replies

FLAGS = ["--temperature", 3, "--seed", 1, "--max-tokens", 60, "--tree", "chain:7", "--json"]
FLAGS += [part for token in range(64, 90) for part in ("--logit-bias", f"{token}=100")]


def test_a_corpus_filled_from_a_log_and_a_predicted_file_both_draft(forerun, target, tmp_path):
    def generate(*flags):
        return json.loads(forerun("generate", "Hi", "--model", target, *FLAGS, *flags)[1])

    text, path = generate()["text"], tmp_path / "corpus"
    (tmp_path / "log.jsonl").write_text(json.dumps({"prompt": "Hi", "response": text}))
    (tmp_path / "old.txt").write_text(text)
    status, out, _ = forerun("corpus", path, tmp_path / "log.jsonl", "--model", target, "--json")
    assert (status, json.loads(out)) == (0, {"texts": 1, "tokens": 60})
    assert generate("--corpus", path)["stats"]["accepted_by_source"]["suffix"] > 40
    assert generate("--prediction-file", tmp_path / "old.txt")["stats"]["accepted_by_source"]["prediction"] > 40
    generate("--corpus", path, "--seed", 2)
    assert "2 texts of 120 tokens" in forerun("corpus", path, "--model", target)[1]


def test_one_bad_file_adds_nothing(forerun, target, tmp_path):
    (tmp_path / "good.txt").write_text("text")
    status, _, err = forerun(
        "corpus", tmp_path / "corpus", tmp_path / "good.txt", tmp_path / "gone.txt", "--model", target
    )
    assert (status, len(err.splitlines())) == (1, 1)
    assert not (tmp_path / "corpus").exists()


def test_a_benchmark_keeps_cold_and_warm_apart_and_never_writes_the_corpus(forerun, target, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("same\nsame\n")
    forerun("corpus", path := tmp_path / "corpus", prompts, "--model", target)
    before = path.read_bytes()

    def repeated_run(*flags):
        command = ["bench", "--model", target, "--drafter", "suffix", "--prompts", prompts, "--no-memory"]
        _, out, err = forerun(*command, *FLAGS, *flags)
        return json.loads(out)["index"], json.loads(out)["runs"][-1], err

    index, run, _ = repeated_run()
    assert (index, run["cached_tokens"]) == ("cold", 0)
    assert run["tokens_per_pass"] < 1.5
    index, run, err = repeated_run("--warm", "--corpus", path)
    assert index == "warm"
    assert run["cached_tokens"] > 0
    assert run["tokens_per_pass"] > 5
    assert "1 prompts are repeats" in err
    assert path.read_bytes() == before


def part(kind, text):
    return [{"type": kind, "text": text}]


def turns(kind="text"):
    return [
        {"role": "user", "content": "secret"},
        {"role": "assistant", "content": part(kind.replace("input", "output"), "earlier")},
        {"role": "user", "content": part(kind, "Hi")},
    ]


LETTERS = {"logit_bias": {"64": 100}, "max_tokens": 4}
REQUESTS = {
    "/v1/chat/completions": {"messages": [{"role": "system", "content": "Sys"}, *turns()], **LETTERS},
    "/v1/completions": {"prompt": ["Hi", "Ho"], **LETTERS},
    "/v1/responses": {"instructions": "Sys", "input": turns("input_text"), "max_output_tokens": 16},
    "/v1/messages": {"system": part("text", "Sys"), "messages": turns(), "max_tokens": 8},
    "/api/chat": {"messages": [{"role": "user", "content": "Hi"}], "options": {"num_predict": 8}, "stream": False},
    "/api/generate": {"prompt": "Hi", "system": "Sys", "options": {"num_predict": 8}, "stream": False},
    "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": "Hi"}]},
    "/no/such/route": {"prompt": "Hi"},
}


def test_the_files_of_a_batch_give_prompts_and_replies(forerun, target, tmp_path, notices):
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = ({"custom_id": url, "url": url, "body": {"model": target, **body}} for url, body in REQUESTS.items())
    requests.write_text("\n".join(map(json.dumps, lines)))
    forerun("batch", requests, results, "--model", target)
    bodies = [(json.loads(line)["response"] or {}).get("body") for line in results.read_text().splitlines()]
    assert read_replies(results) == [
        *["aaaa"] * 3,
        bodies[2]["output"][0]["content"][0]["text"],
        bodies[3]["content"][0]["text"],
        bodies[4]["message"]["content"],
        bodies[5]["response"],
    ]
    assert "1 of the 8 results" in notices[-1]
    assert read_replies(requests) == ["earlier"] * 3

    prompts = read_prompts(requests)
    whole = ["Sys", "secret", "earlier", "Hi"]
    found = [[*(message["content"] for message in one.history), *one.turns] for one in prompts]
    assert found == [whole, ["Hi"], ["Ho"], whole, whole, ["Hi"], ["Sys", "Hi"], ["Hi"], ["Hi"]]
    assert [one.id for one in prompts[:2]] == ["/v1/chat/completions", "/v1/completions.0"]
    assert "give the file of requests" in forerun("bench", "--prompts", results)[2]

    requests.write_text(json.dumps({"custom_id": 1, "body": {"prompt": "secret"}}))
    assert "give its file of results" in forerun("corpus", tmp_path / "corpus", requests)[2]
    assert forerun("corpus", tmp_path / "corpus", requests, results, "--model", target)[0] == 0


@pytest.mark.parametrize(
    "content",
    [
        "prompt,response\nsecret,one\nsecret,two",
        "sep=;\nOur chats\nUser;Assistant\nsecret;one\nsecret;\nsecret;two",
        "role,content\nuser,secret\nAssistant,one\nsystem,secret\nbot,two",
        "text\none\ntwo",
    ],
)
def test_a_table_gives_only_its_replies(tmp_path, content):
    (path := tmp_path / "log.csv").write_text(content)
    assert read_replies(path) == ["one", "two"]


@pytest.mark.parametrize("content", ["prompt\nsecret", "user,message\nann,secret", "role,text\n,secret"])
def test_a_table_whose_replies_cannot_be_told_is_refused(tmp_path, content):
    (path := tmp_path / "log.csv").write_text(content)
    with pytest.raises(ForerunError, match=r"log\.csv"):
        read_replies(path)
