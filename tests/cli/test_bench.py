import base64
import html
import json
import re
from xml.etree import ElementTree

import pytest

from forerun import Completion, ForerunError
from forerun.bench.prompts import Prompt, read_prompts
from forerun.bench.runs import run_interleaved, summarise
from forerun.sequence import Stats


def test_drafters_are_compared_with_plain_by_category(forerun, target, sibling, tmp_path):
    lines = [{"category": "[bold]a", "turns": ["one", "and then?"]}, {"category": "b\x1b[2J", "turns": ["two"]}]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--model", target, "--drafter", name := f"model:{sibling}", "--tree", "rows:4", "--prompts", path]
    flags += ["--max-tokens", 16, "--ignore-eos", "--turns", 2]

    status, out, _ = forerun("bench", *flags, "--json")
    report = json.loads(out)
    overall = {row["name"]: row for row in report["summary"] if row["scope"] == "all"}
    assert (status, overall[name]["replies"], overall[name]["same_text"]) == (0, 3, 3)
    assert overall["plain"]["tokens_per_pass"] == 1 < overall[name]["tokens_per_pass"]
    assert list(report["peak_memory_bytes"]) == ["plain", name]

    _, table, _ = forerun("bench", *flags, "--no-memory")
    assert all(text in table for text in ("[bold]a", r"b\x1b[2J", name, "First token"))


def test_runs_take_turns_and_loops_and_differences_are_set_apart():
    order = []

    def contender(name, seconds):
        def complete(messages):
            order.append(name)
            text = messages[-1]["content"]
            tokens = [1, 2] * 20 if text == "loop" else list(range(39 if (name, text) == ("fast", "cut") else 40))
            stats = Stats(target_passes=39, prefill_seconds=1, decode_seconds=seconds)
            extras = dict.fromkeys(("text", "token_logprobs", "top_logprobs", "finish_reason"))
            return Completion(token_ids=tokens, prompt_token_ids=[0], stats=stats, **extras)

        return complete

    prompts = [Prompt(text, "chat", (text,)) for text in ("fine", "loop", "cut")]
    rows = summarise(run_interleaved({"slow": contender("slow", 3), "fast": contender("fast", 1)}, prompts))
    assert order == ["slow", "fast", "fast", "slow", "slow", "fast"]
    figures = [
        (r["scope"], r["replies"], r["same_text"], r["speedup"], r["total_speedup"])
        for r in rows
        if r["name"] == "fast"
    ]
    assert figures == [("category", 2, 1, 3, 2), ("all", 2, 1, 3, 2), ("loops", 1, 1, 3, 2)]


def test_the_report_is_one_page_in_which_users_text_stays_text(forerun, target, sibling, tmp_path):
    category = "<script>$\\frac{$ 日本"
    (path := tmp_path / "prompts.jsonl").write_text(json.dumps({"category": category, "turns": ["one"]}))
    flags = ["--drafter", f"suffix+model:{sibling}", "--tree", "2x1", "--max-tokens", 30, "--ignore-eos", "--no-memory"]
    assert forerun("bench", "--model", target, "--prompts", path, "--report", tmp_path / "new/report", *flags)[0] == 0
    page = (tmp_path / "new/report/report.html").read_text("utf-8")
    assert html.escape(category) in page
    assert "<script" not in page
    assert "http:" not in page
    images = [ElementTree.fromstring(base64.b64decode(data)) for data in re.findall('base64,([^"]*)', page)]
    assert len(images) == 4
    assert category in images[0].itertext()
    report = json.loads((tmp_path / "new/report/report.json").read_text())
    [trace] = report["traces"].values()
    assert trace["commonest_tree"]["parents"] == [-1, 0, 0, 1, 2]
    assert sum(map(sum, trace["accepted_by_depth"].values())) == report["runs"][1]["accepted"] > 0


def test_raw_text_is_cut_as_sequoia_evaluates_it(forerun, target, tmp_path):
    (path := tmp_path / "prompts.txt").write_text(f"skipped\n{'long ' * 200}\nskipped")
    flags = [
        "--raw",
        "--prompt-tokens",
        128,
        "--start",
        1,
        "--end",
        2,
        "--temperature",
        0.6,
        "--top-p",
        0.9,
        "--no-memory",
    ]
    report = json.loads(forerun("bench", "--model", target, "--prompts", path, "--json", *flags)[1])
    assert [(run["prompt"], run["prompt_tokens"], run["same_text"]) for run in report["runs"]] == [("1", 128, True)] * 2
    assert report["params"]["seed"] == 17


def test_a_prompt_that_is_too_long_is_named_before_any_is_run(forerun, target, tmp_path):
    (path := tmp_path / "prompts.txt").write_text(f'["a", "b"] sort this\n\n{"long " * 200}')
    status, _, err = forerun("bench", "--model", target, "--prompts", path)
    assert status == 1
    assert "prompts.txt, line 3: the prompt has" in err
    assert "Measuring" not in err


def test_a_prompt_that_will_be_cut_is_checked_too(forerun, target, tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text('{"turns": ["a"]}\n{"turns": ["b\\ud800"]}')
    status, _, err = forerun("bench", "--model", target, "--prompts", path, "--raw", "--prompt-tokens", 1)
    assert status == 1
    assert "line 2" in err
    assert "Measuring" not in err


def test_a_tree_without_a_drafter_is_refused(forerun, target):
    assert "--tree has no effect" in forerun("bench", "--model", target, "--drafter", "none", "--tree", "4x2")[2]


def test_the_built_in_prompts_cover_five_kinds_of_work():
    assert {prompt.category for prompt in read_prompts(None)} == {"chat", "code", "edits", "summary", "maths"}


TEXTS = ["Café?", "a\u2028b"]
FORMS = {
    "spec-bench.jsonl": "\n".join(json.dumps({"turns": [text]}, ensure_ascii=False) for text in TEXTS),
    "openai.jsonl": "\n".join(json.dumps({"messages": [{"role": "user", "content": text}]}) for text in TEXTS),
    "indented.jsonl": "\n".join(json.dumps({"prompt": text}, indent=2) for text in TEXTS),
    "array.json": json.dumps(TEXTS, indent=1),
    "objects.JSON": json.dumps([{"turns": [text]} for text in TEXTS]),
    "lines.txt": "\n\n".join(TEXTS),
    "commas.csv": f'Notes,Prompt\n"one, two",{TEXTS[0]}\n,\n"a\nb","{TEXTS[1]}"',
    "semicolons.csv": f"question;answer\n{TEXTS[0]};1,5\n{TEXTS[1]};",
    "tabs.tsv": f"text\n{TEXTS[0]}\t\n{TEXTS[1]}",
    "title.csv": f"Our prompts;\n\nn;Prompt\n1;{TEXTS[0]}\n2;{TEXTS[1]}",
    "prose_title.csv": f"Prompts, March 2026\nn,prompt\n1,{TEXTS[0]}\n2,{TEXTS[1]}",
    "wide_title.csv": f"Exported:,2026-03-01\nBy:,us\n,\nn,prompt\n1,{TEXTS[0]}\n2,{TEXTS[1]}",
    "column_in_title.csv": f"Question, answer pairs\nn,prompt\n1,{TEXTS[0]}\n2,{TEXTS[1]}",
    "column_as_title.csv": f"Text,\n\nn,prompt\n1,{TEXTS[0]}\n2,{TEXTS[1]}",
    "column_in_row.csv": f"prompt,kind\n\n{TEXTS[0]},text\n{TEXTS[1]},text",
    "excel.csv": f"sep=:\nn:prompt\n1:{TEXTS[0]}\n2:{TEXTS[1]}",
    "joined.csv": f"prompt\n{TEXTS[0]}\n\ufeffprompt\n{TEXTS[1]}",
    "fenced.csv": f"```csv\nprompt\n{TEXTS[0]}\n{TEXTS[1]}\n```",
    "joined.txt": f"{TEXTS[0]}\n\ufeff{TEXTS[1]}",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("form", FORMS)
def test_prompt_files_as_people_save_them(tmp_path, form, newline, encoding):
    (tmp_path / form).write_bytes(f"\n{FORMS[form]}\n \n".replace("\n", newline).encode(encoding))
    assert read_prompts(tmp_path / form) == [Prompt(str(i), "general", (text,)) for i, text in enumerate(TEXTS)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a,b\n1,2", "names no column prompt"),
        ("prompt\nWhy, then?", "line 2: it has more"),
        ('prompt\na\n"b', "line 3"),
        ("Title\n\nprompt\nWhy, then?", "line 4: it has more"),
        ("Why?,maths\nHow?,text\nWho?,chat", "names no column prompt"),
        ("Why?, maths\nHow?, text\nWho?, chat", "names no column prompt"),
        ("Why?,maths\n\nHow?,text\n\nWho?,chat", "names no column prompt"),
        ("n,prompt\n1,a\n2,", "line 3: the row has no prompt"),
        ("prompt,Prompt\na,b", "two columns are named prompt"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, content, cause):
    (path := tmp_path / "prompts.csv").write_text(content)
    with pytest.raises(ForerunError, match=cause):
        read_prompts(path)


@pytest.mark.parametrize("name", ["prompts.txt", "prompts"])
@pytest.mark.parametrize(
    "lines",
    [
        ["Question, please", "What is red, really?", "Name a fish, any fish"],
        ["text;more", "a;b"],
        ['{"prompt": "a"}', '{"role": "user"'],
        ["[1, 2]", "sep=,"],
    ],
)
def test_each_line_of_a_text_file_is_a_prompt_whatever_it_looks_like(tmp_path, notices, name, lines):
    (path := tmp_path / name).write_text("\n".join(lines))
    assert [prompt.turns for prompt in read_prompts(path)] == [(line,) for line in lines]
    assert len(notices) == (name == "prompts")


def test_an_instruction_keeps_its_input(tmp_path):
    (path := tmp_path / "alpaca.csv").write_text("instruction,input,output\nSort,b a,a b\nGreet,,Hi")
    assert [prompt.turns for prompt in read_prompts(path)] == [("Sort\n\nb a",), ("Greet",)]


def test_a_logged_conversation_keeps_its_history_and_drops_the_last_reply(tmp_path):
    messages = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user", "assistant")]
    (path := tmp_path / "log.jsonl").write_text(json.dumps({"messages": messages}))
    assert read_prompts(path) == [Prompt("0", "general", ("user",), tuple(messages[:3]))]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"turns": ["a"]}\n\n{"turns": ["b"]\n{"turns": ["c"]}', "line 3: this is not valid JSON"),
        (b'{"turns": ["a"]}\n{"question": "b"}', "line 2: a prompt is"),
        (b'// mine\n"a"', "line 1: this is not valid JSON .* at '// mine'"),
        (b'{"turns": [""]}', "line 1: each turn"),
        (b'{"messages": [{"role": "system", "content": "a"}]}', "no message from the user"),
        (b'["a", 3]', "item 2"),
        (b'{"turns": ["a"]}\n{"turns": ["caf\xe9"]}', "line 2: this is not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b"\n", "no prompts"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named(tmp_path, content, cause):
    (path := tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(ForerunError, match=cause):
        read_prompts(path)
