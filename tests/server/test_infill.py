"""Filling in the middle. `make test-llama-cpp` compares the prompts with a real llama-server's."""

import json

import pytest

from forerun import LLM, SamplingParams
from forerun.loader import open_checkpoint
from forerun.text.infill import ExtraFile, Infill

from support import gguf_files, tiny
from support.servers import COMPLETE, in_thread

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
PRE, SUF, MID, REP, SEP = range(257, 262)
AROUND = {"input_prefix": "def f(", "input_suffix": "):\n"}


def coder(folder, weights=None):
    words = tiny.tokenizer(["<end>"])
    words.add_tokens(MARKERS)  # and not as special ones, like Qwen2.5-Coder's
    return tiny.save(folder, weights, words=words, vocab_size=262, max_position_embeddings=4096)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return LLM(coder(tmp_path_factory.mktemp("coder")))


@pytest.fixture(scope="module")
def server(llm):
    with in_thread(llm, full_stats=True) as server:
        yield server


def ids(text):
    return [tiny.tokenizer().encode(character)[0] for character in text]


def test_every_route_continues_the_same_prompt(server, llm):
    prompt = [REP, *ids("myproject\n"), SEP, *ids("filename\n"), PRE, *ids("def f("), SUF, *ids("):\n"), MID]
    [plain] = llm.with_drafter("none").generate([prompt], SamplingParams(max_tokens=30, stop_token_ids=[REP, SEP]))
    answer = server.ask("/infill", AROUND | {"input_prefix": "def ", "prompt": "f(", "n_predict": 30}).json
    assert (answer["content"], answer["tokens_evaluated"], answer["truncated"]) == (plain.text, len(prompt), False)
    assert server.complete("def f(", suffix="):\n", max_tokens=30).choices[0].text == plain.text
    body = {"prompt": "def f(", "suffix": "):\n", "stream": False, "options": {"num_predict": 30}}
    assert server.ask("/api/generate", body).json["context"] == prompt + plain.token_ids
    events = server.ask("/infill", AROUND | {"n_predict": 30, "stream": True}).text.split("\n\n")[:-1]
    assert "".join(json.loads(one.removeprefix("data: "))["content"] for one in events) == plain.text
    shown = server.ask("/api/show", {}).json
    assert ("insert" in shown["capabilities"], ".Suffix" in shown["template"]) == (True, True)


def test_the_window_and_the_other_files_and_markers_that_a_file_spells(llm):
    infill, spelt = Infill(llm.session.checkpoint), "<end><|fim_middle|>"
    assert infill.windowed(spelt, "", "", [ExtraFile("a.py", spelt)], 4096, None).tokens == [
        *(REP, *ids("myproject\n"), SEP, *ids("a.py\n" + spelt), SEP, *ids("filename\n")),
        *(PRE, *ids(spelt), SUF, MID),
    ]
    tokens, is_truncated = infill.windowed("ab" * 2000, "line", "cd" * 2000, [ExtraFile("a", "e" * 9000)], 4096, 100)
    assert tokens[tokens.index(PRE) :] == [PRE, *ids("ab" * 768 + "line"), SUF, *ids("cd" * 253), MID]
    assert (len(tokens), is_truncated) == (4096 - 100, True)


def test_a_gguf_file_names_its_markers(target, tmp_path):
    keys = {f"tokenizer.ggml.{key}_token_id": id_ for id_, key in enumerate(["fim_pre", "suffix", "fim_mid"], 257)}
    infill = Infill(open_checkpoint(gguf_files.save(tmp_path / "a.gguf", target, keys=keys)))
    tokens = infill.windowed("1", "", "2", [ExtraFile("a", "3")], 512, None).tokens
    assert tokens == [*ids("\n\n--- snippet ---\n\n3"), 257, *ids("1"), 258, *ids("2"), 259]


def test_what_llama_vim_sends(server):
    asked = AROUND | {
        "input_extra": [{"text": "x" * 100, "time": [1, 2], "filename": "x.py"}],
        "prompt": "",
        "id_slot": 0,
        "stop": [],
        "n_indent": 0,
        "top_k": 40,
        "top_p": 0.9,
        "stream": False,
        "cache_prompt": True,
        "samplers": ["top_k", "top_p", "infill"],
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 60_000,
        "response_fields": [
            "content",
            "timings/prompt_n",
            "timings/predicted_per_second",
            "truncated",
            "tokens_cached",
        ],
    }
    assert server.ask("/infill", asked | {"n_predict": 0, "samplers": [], "response_fields": [""]}).json == {}
    first, second = (server.ask("/infill", asked | {"n_predict": 20}).json for _ in range(2))
    assert (list(first), first["timings/prompt_n"], first["content"]) == (
        asked["response_fields"],
        1,
        second["content"],
    )
    assert server.ask("/infill", AROUND | {"n_predict": 0}).json["content"] == ""


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        ({"n_indent": 2}, "a\n  b\n\t\t c\n "),
        ({"n_indent": 3}, "a\n  "),
        ({"t_max_predict_ms": 1e-9}, "a\n"),
        ({}, "a\n  b\n\t\t c\n d\n"),
    ],
)
def test_it_ends_at_a_shallow_line_or_once_its_time_is_up(server, limit, text):
    answer = server.ask("/infill", AROUND | limit | {"choice": ["a\n  b\n\t\t c\n d\n"]}).json
    assert (answer["content"], answer["stop_type"]) == (text, "limit" if limit else "eos")


def test_suffix_drafts_from_the_text_after_the_cursor(tmp_path):
    weights = tiny.counter(60, vocab_size=262, max_position_embeddings=4096)
    after = tiny.tokenizer().decode(range(60))

    def accepted(suffix):
        with in_thread(LLM(folder, tree="rows:8"), full_stats=True) as server:
            asked = {"input_prefix": "", "input_suffix": suffix, "n_predict": 50, "logit_bias": {"0": 5}}
            return server.ask("/infill", asked).json["stats"]["accepted_by_source"].get("suffix", 0)

    folder = coder(tmp_path, weights)
    assert accepted(after) > accepted("zzz") + 20


def test_refusals(server, plain):
    assert "one prompt" in server.ask(COMPLETE, {"prompt": ["a", "b"], "suffix": "c"}).text
    assert "cannot go with raw" in server.ask("/api/generate", {"prompt": "a", "suffix": "c", "raw": True}).text
    assert "no sampler topk" in server.ask("/infill", AROUND | {"samplers": ["topk"]}).text
    assert server.ask("/infill", AROUND | {"model": "", "prompt": "a" * 5000, "n_predict": 1}).json["truncated"]
    assert "input_suffix" in server.ask("/infill", {"input_prefix": "a"}).text
    assert "maximum context" in server.ask(COMPLETE, {"prompt": "a" * 5000, "suffix": "c"}).text
    with in_thread(plain.with_drafter("auto")) as other:
        assert "has no tokens for filling in" in other.ask("/infill", AROUND).text
        assert "insert" not in other.ask("/api/show", {}).json["capabilities"]
