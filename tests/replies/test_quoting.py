"""A marker that the model shows or speaks of is text, and one that it uses starts a call wherever it stands."""

import random
from dataclasses import replace

import pytest

from forerun.replies.forms import CALL_FORMS, REASONING_FORMS
from forerun.replies.parser import ReplyParser
from forerun.replies.reply_format import ReplyFormat
from forerun.replies.reply_grammar import lark_of
from forerun.structured.grammar import allows

from support import tiny
from support.replies import assert_reads_back, format_of, legal_length, read, vocabulary_of, words

THINK, XML = REASONING_FORMS["think"], CALL_FORMS["qwen3_xml"]
SCHEMAS = {"shell": {"properties": {"line": {"type": "string"}}, "required": ["line"]}}
CALL = [("shell", {"line": "ls"})]
BARE = "<function=shell>\n<parameter=line>\nls\n</parameter>\n</function>"
QUOTABLE = [name for name, form in CALL_FORMS.items() if form.is_quotable]
SHOWN = [
    "So:\n```xml\nCALL\n```\nIt is not run.",
    "1. So:\n   ~~~\n   CALL\n   ~~~",
    "````md\n```\nCALL\n```\nCALL\n````",
    "So: ```json\nCALL\n```",
    "So: ```\nCALL\n```",
    "```markdown\n```sh\nls\n```\nCALL\n```xml\nCALL\n```\n```",
    "Use `OPENER`, or ``a `OPENER` b``.",
    "Write `CALL` for it.",
    'The OPENER tag, or "OPENER".',
]
BEFORE_A_CALL = ["`a`", "```\na\n```", "```\n`\n```\n", "It`s so.\n", "Use ``` for code.\n", "```a``` b ", "~5 ~~a~~ "]
BEFORE_A_CALL += ["So: ```\nls\n```\n", "```md\n# A\n```sh\nls\n```\n```\nSo.\n", "```py\ns.strip('```json')\n```\n"]


def written(form):
    return ("" if form.openers[0] else form.openers[1]) + form.write(CALL, "abcDEF123")


@pytest.mark.parametrize(
    ("name", "marking"), [*((name, "special") for name in QUOTABLE), ("hermes", "spelled"), ("qwen3_xml", "spelled")]
)
def test_a_call_in_code_is_text_and_one_after_code_is_a_call(name, marking):
    form, tokenizer = CALL_FORMS[name], words(marking)
    reply_format, call = format_of(form, tokenizer, SCHEMAS), written(form)
    shown = "\n".join(SHOWN).replace("CALL", call).replace("OPENER", next(filter(None, form.openers)))
    if "`" in call:  # DeepSeek's has a fence of its own
        shown = f"````\n{call}\n````"
    assert legal_length(reply_format, tokenizer, [shown]) is None
    assert read(reply_format, [shown]) == read(reply_format, shown) == [("content", shown)]
    assert legal_length(replace(reply_format, calls="none"), tokenizer, [shown]) is None
    for before in BEFORE_A_CALL if name == "hermes" else [f"{shown}\n"]:
        assert legal_length(reply_format, tokenizer, [before + call]) is None
        assert read(reply_format, before + call)[:2] == [("content", before.rstrip("\n")), ("name", "shell")]


@pytest.mark.parametrize("calls", ["auto", "required"])
@pytest.mark.parametrize(
    ("name", "thought"), [("hermes", "think"), ("qwen3_xml", "think"), ("gemma4", "gemma4"), ("mistral", "mistral")]
)
def test_an_opener_ends_a_thought(name, thought, calls):
    form, tokenizer, reasoning = CALL_FORMS[name], words("special"), REASONING_FORMS[thought]
    reply_format = format_of(form, tokenizer, SCHEMAS, reasoning=reasoning, thinking="may", calls=calls)
    said = f"Within {form.openers[0]}{form.closer} tags, or `{form.openers[0]}`." if form.closer else "Hm."
    assert_reads_back(reply_format, tokenizer, f"{reasoning.start}{said}\n{written(form)}", (said, "", CALL))
    assert legal_length(reply_format, tokenizer, [reasoning.start + form.write([("shell", {"other": "1"})])])


@pytest.mark.parametrize("marking", ["spelled", "special"])
def test_a_head_that_names_a_tool_needs_no_opener(marking):
    tokenizer = words(marking)
    reply_format = format_of(XML, tokenizer, SCHEMAS)
    for ending in ("", "\n", "\n</tool_call>"):
        assert_reads_back(reply_format, tokenizer, f"So.\n{BARE}{ending}", ("", "So.", CALL))
    assert_reads_back(reply_format, tokenizer, f"{BARE}\n{BARE}\n</tool_call>\n{written(XML)}", ("", "", CALL * 3))
    thinking = replace(reply_format, reasoning=THINK, thinking="begun")
    assert_reads_back(thinking, tokenizer, f"Hm.\n{BARE}", ("Hm.", "", CALL))
    for text in (BARE.replace("shell", "shells"), BARE.replace("shell", "she"), f"```\n{BARE}\n```"):
        assert_reads_back(reply_format, tokenizer, text, ("", text, []))
    assert_reads_back(replace(reply_format, calls="none"), tokenizer, BARE, ("", BARE, []))
    assert legal_length(reply_format, tokenizer, [BARE.replace("line", "other")]) is not None


@pytest.mark.parametrize("marking", ["spelled", "special"])
@pytest.mark.parametrize("thinking", ["done", "begun"])
def test_the_grammar_and_the_reader_agree_on_what_is_a_call(thinking, marking):
    """Each call here is broken, so the grammar must take just the texts in which the reader finds none."""
    tokenizer, chance = words(marking), random.Random(2)
    reply_format = format_of(XML, tokenizer, SCHEMAS, reasoning=THINK, thinking=thinking)
    vocabulary, verdicts = vocabulary_of(tokenizer), []
    pieces = [
        *"`````~~\n\n\n   a.-(<",
        "```",
        "```",
        "~~~",
        "```a\n",
        "<tool_call>",
        "<function=shell>",
        "<function=",
        written(XML),
    ]
    for grammar in vocabulary.compile(lark_of(reply_format, vocabulary), 400):
        parts = chance.choices(pieces, k=chance.randint(1, 12))
        parts.insert(chance.randint(0, len(parts)), "</think>" * (thinking == "begun"))
        text = "".join(parts).replace("</tool_call>", "").replace("=line", "=other")
        for token in [*tokenizer.encode(text), tiny.END]:
            if not (is_legal := allows(grammar.allowed(), token)):
                break
            grammar.commit(token)
        reader = ReplyParser(reply_format)
        has_call = any(part.field == "name" for part in reader.feed(text, is_final=True))
        assert is_legal != (has_call or reader.is_in_call), text
        assert read(reply_format, text) == read(reply_format, [text])
        verdicts.append(is_legal)
    assert 100 < sum(verdicts) < 300


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("a</think>\n\n<think>\nb\n</think>\n\nc", [("reasoning", "ab"), ("content", "c")]),
        ("a</think>b<think>c</think>d", [("reasoning", "a"), ("content", "b"), ("reasoning", "c"), ("content", "d")]),
        ("a</think>b\n</think>\n\nc", [("reasoning", "a"), ("content", "b\nc")]),
        ("a</think>The <think> tag, `</think>`", [("reasoning", "a"), ("content", "The <think> tag, `</think>`")]),
    ],
)
def test_the_markers_of_a_further_thought_never_reach_the_content(text, parts):
    reply_format = ReplyFormat(THINK, "begun")
    assert read(reply_format, text) == read(reply_format, [text]) == parts


@pytest.mark.parametrize("marking", ["spelled", "special"])
def test_with_tools_no_further_thought_can_begin(marking):
    tokenizer = words(marking)
    reply_format = format_of(XML, tokenizer, SCHEMAS, reasoning=THINK, thinking="begun")
    texts = ["a</think><think>b", "a</think>b</think>", "a</think>`<think>`"]
    assert [legal_length(reply_format, tokenizer, [text]) is None for text in texts] == [False, False, True]
