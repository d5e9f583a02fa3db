"""The examples in the docs run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

from forerun import LLM, SamplingParams

from support import tiny, vision

ROOT = Path(__file__).parent.parent


def run_examples(page, target=None, **names):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL))
    exec(
        re.sub('"HuggingFaceTB/Smol(LM2-1.7B|VLM-256M)-Instruct"', lambda _: repr(target), code).replace(
            '"cuda"', '"cpu"'
        ),
        names,
    )
    return names


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_the_library_examples(page, target, capsys):
    text = run_examples(page, target, model=tiny.model())["answer"].text
    assert len(text) > 5
    assert text in capsys.readouterr().out


def test_the_drop_in_example(target, capsys):
    assert "generate" not in vars(run_examples("docs/transformers.md", target)["model"])
    output = capsys.readouterr()
    assert "Once upon a time" in output.out
    assert "falls back" not in output.err


def test_the_example_of_a_picture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vision.picture().save("photo.jpg")
    assert len(run_examples("docs/vision.md", vision.saved("idefics3"))["answer"].prompt_token_ids) > 50


def test_the_index_examples():
    assert (names := run_examples("docs/indexes.md"))["draft"].match_len == 2
    assert names["matched"].tolist() == [2]


def test_the_example_drafter(plain):
    llm = plain.with_drafter(run_examples("docs/writing-a-drafter.md")["Echo"](4), "rows:5")
    assert llm.generate("aaaa", SamplingParams(max_tokens=21, logit_bias={64: 100}))[0].stats.tokens_per_pass == 5


def test_the_example_of_tools(tmp_path):
    names = run_examples("docs/tools.md", tiny.save(tmp_path, max_position_embeddings=1024), LLM=LLM)
    assert names["messages"][1]["tool_calls"][0]["function"] == {"name": "clock", "arguments": {}}
    assert "12:00" in names["llm"].tokenizer.decode(names["answer"].prompt_token_ids)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_has_its_page_and_its_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text("utf-8")):
            linked = page.parent / path if path else page
            if not linked.exists() or (anchor and anchor not in anchors(linked)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_manual_lists_every_page():
    listed = set(re.findall(r"\(([\w-]+\.md)\)", (ROOT / "docs/README.md").read_text("utf-8")))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")} - {"README.md"}
