"""Each form of call and of reasoning: what it writes is legal and reads back, and what is legal fits the schema."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest

from forerun import ForerunError
from forerun.replies.forms import CALL_FORMS, REASONING_FORMS
from forerun.replies.history import for_template
from forerun.replies.reply_format import ReplyFormat
from forerun.replies.reply_grammar import lark_of
from forerun.structured.grammar import allows

from support import tiny
from support.replies import (
    CALLS,
    MARKINGS,
    SCHEMAS,
    assert_reads_back,
    format_of,
    legal_length,
    message_of,
    read,
    round_trips,
    vocabulary_of,
    words,
)

NOT_JSON = ["qwen3_xml", "glm47", "gemma4", "lfm2"]
HARMONY = {"reasoning": REASONING_FORMS["harmony"], "thinking": "may"}
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
PATH = [("edit", {"path": "a"})]


@pytest.mark.parametrize("marking", ["spelled", "special"])
@pytest.mark.parametrize("name", CALL_FORMS)
def test_a_written_call_reads_back(name, marking):
    form, tokenizer = CALL_FORMS[name], words(marking)
    reply_format = format_of(form, tokenizer)
    for calls in CALLS:
        remark = "Sure." * bool(form.openers[0])
        assert_reads_back(reply_format, tokenizer, remark + form.write(calls, "abcDEF123"), ("", remark, calls))


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("llama3", '{"type": "function", "name": "edit", "parameters": {"path": "a"}}', ""),
        ("llama3", '{"name":"edit","parameters":{"path":"a"}}', ""),
        ("llama3", '<|python_tag|>{"type":"function","name":"edit","arguments":{"path":"a"}}', ""),
        ("qwen3_xml", "<tool_call>\n<function=edit>\n<parameter=path>\na</parameter>\n</function>\n</tool_call>", ""),
        ("mistral_v3", 'So\n[TOOL_CALLS] [{"name": "edit", "arguments": {"path": "a"}}]', "So"),
        ("lfm2", "<|tool_call_start|>[edit(path='a')]<|tool_call_end|>", ""),
        ("granite", '<tool_call>[{"name": "edit", "arguments": {"path": "a"}}]', ""),
        ("harmony", '<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{"path":"a"}', ""),
        (
            "harmony",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.edit json<|message|>{"path":"a"}',
            "Wait.",
        ),
    ],
)
def test_the_spellings_that_models_use_beside_their_templates(name, text, said):
    thinks, tokenizer = name == "harmony", words("special")
    reply_format = format_of(CALL_FORMS[name], tokenizer, **HARMONY if thinks else {})
    assert_reads_back(reply_format, tokenizer, THOUGHT * thinks + text, ("Hm." * thinks, said, PATH))


@pytest.mark.parametrize("name", NOT_JSON)
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"line": 0},
        {"line": 1.5},
        {"force": "maybe"},
        {"mode": "other"},
        {"other": 1},
        {"tags": [1]},
        {"steps": [{}]},
    ],
    ids=str,
)
def test_arguments_that_break_the_schema_are_not_legal(name, arguments):
    form, tokenizer = CALL_FORMS[name], words("special")
    text = form.write([("edit", {"path": "a"} | arguments if arguments else {})])
    assert legal_length(format_of(form, tokenizer), tokenizer, [text]) is not None


@pytest.mark.parametrize("name", CALL_FORMS)
def test_whatever_the_grammar_lets_through_reads_as_calls_that_fit_the_schema(name):
    tokenizer, chance = words("special"), random.Random(1)
    loose = {"properties": {"any": {}, "id": {"type": "string", "pattern": "^[a-c]{2}$"}}, "additionalProperties": True}
    schemas = SCHEMAS | {"loose": loose}
    reply_format, vocabulary = (
        format_of(CALL_FORMS[name], tokenizer, schemas, calls="required"),
        vocabulary_of(tokenizer),
    )
    closers = {tiny.END, *tokenizer.encode("\"'}]),"), *tokenizer.get_added_vocab().values()}
    endings = [tokenizer.encode(end) for end in ("\n</parameter>\n", "</function>")]
    finished = 0
    for grammar in vocabulary.compile(lark_of(reply_format, vocabulary), 12):
        tokens, planned = [], []
        while tokens[-1:] != [tiny.END] and len(tokens) < 500:
            mask = grammar.allowed()
            legal = [token for token in range(len(tokenizer)) if allows(mask, token)]
            planned = planned or (list(chance.choice(endings)) if chance.random() < 0.1 else [])
            ends = [token for token in legal if token in closers]
            if planned and planned[0] in legal:
                tokens.append(planned.pop(0))
            else:
                planned = []
                tokens.append(chance.choice(ends if ends and chance.random() < 0.3 else legal))
            grammar.commit(tokens[-1])
        text = tokenizer.decode(tokens).removesuffix("<end>")
        parts = read(reply_format, [text])
        assert read(reply_format, text) == parts
        if tokens[-1] == tiny.END:
            _, content, calls = message_of(parts)
            assert (content, bool(calls)) == ("", True), text
            for function, arguments in calls:
                jsonschema.validate(arguments, schemas[function])
            finished += 1
    assert finished >= 4


@pytest.mark.parametrize("name", NOT_JSON)
def test_a_string_is_held_to_its_length_and_its_pattern(name):
    form, tokenizer = CALL_FORMS[name], words("special")
    schemas = {"f": {"properties": {"a": {"type": "string", "pattern": "^x", "maxLength": 3}}}}
    reply_format = format_of(form, tokenizer, schemas, strict=True)
    texts = [form.write([("f", {"a": value})]) for value in ("xab", "xabc", "yx")]
    assert [legal_length(reply_format, tokenizer, [text]) is None for text in texts] == [True, False, False]


FORMATTED = {
    "date": ("2024-02-29", "2100-02-29"),
    "time": ("23:59:01.5+02:00", "24:00:00Z"),
    "date-time": ("2000-02-29T01:02:03Z", "2023-04-31T01:02:03Z"),
    "duration": ("P1DT2H", "P1H"),
    "email": ("a.b+c@example.org", "a..b@example.org"),
    "hostname": ("a-b.example", "-a.example"),
    "ipv4": ("10.0.255.1", "10.0.256.1"),
    "ipv6": ("fe80::1:2", "1::2::3"),
    "uri": ("https://example.org/a%20b?c=d#e", "no scheme"),
    "uuid": ("123e4567-e89b-12d3-a456-426614174000", "123e4567"),
}


@pytest.mark.parametrize("name", NOT_JSON)
def test_a_string_is_held_to_its_format(name):
    form, tokenizer = CALL_FORMS[name], words("special")
    schemas = {"f": {"properties": {kind: {"type": "string", "format": kind} for kind in FORMATTED}}}
    reply_format, right = format_of(form, tokenizer, schemas), {kind: pair[0] for kind, pair in FORMATTED.items()}
    assert legal_length(reply_format, tokenizer, [form.write([("f", right)])]) is None
    for kind, (_, wrong) in FORMATTED.items() if name == "qwen3_xml" else [("uuid", FORMATTED["uuid"])]:
        assert legal_length(reply_format, tokenizer, [form.write([("f", {kind: wrong})])]) is not None, kind


def test_a_strict_function_is_refused_if_two_branches_of_one_of_could_fit():
    def schemas(*types):
        return {"f": {"properties": {"a": {"oneOf": [{"type": one} for one in types]}}}}

    assert format_of(CALL_FORMS["gemma4"], words("special"), schemas("string", "number"), strict=True).functions
    with pytest.raises(ForerunError, match="oneOf"):
        format_of(CALL_FORMS["gemma4"], words("special"), schemas("integer", "number"), strict=True)


@pytest.mark.parametrize("name", NOT_JSON)
def test_only_a_strict_function_is_refused_for_what_a_notation_cannot_enforce(name, notices):
    form, tokenizer = CALL_FORMS[name], words("special")
    schemas = {"f": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    text = form.write([("f", {"a": [1, 1]})])
    assert legal_length(format_of(form, tokenizer, schemas), tokenizer, [text]) is None
    assert notices == [
        "in the tool f, uniqueItems in the property 'a' is not enforced: this model's calls are not JSON"
    ]
    with pytest.raises(ForerunError, match="because of uniqueItems in the property 'a'"):
        format_of(form, tokenizer, schemas, strict=True)


@pytest.mark.parametrize("name", NOT_JSON)
def test_a_long_string_is_given_out_while_it_is_written(name):
    form, tokenizer = CALL_FORMS[name], words("special")
    text = form.write([("edit", {"path": 'a "long" one'})]).partition(" one")[0]
    assert read(format_of(form, tokenizer), [text])[1] == ("arguments", json.dumps({"path": 'a "long"'})[:-2])


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        ({"additionalProperties": {"type": "string"}}, {"PORT": 8080}, {"PORT": "8080"}),
        ({"properties": {"a": {"enum": ["1", 2]}}}, {"a": 1}, {"a": "1"}),
        (
            {"properties": {"a": {"anyOf": [{"type": "integer", "minimum": 10}, {"type": "string"}]}}},
            {"a": 5},
            {"a": "5"},
        ),
        ({"properties": {"a": {"anyOf": [{"type": "integer"}, {"type": "string"}]}}}, {"a": 5}, {"a": 5}),
        ({"properties": {"a": {"type": "array"}}}, {"a": '["x",{"y":1}]'}, {"a": ["x", {"y": 1}]}),
        ({"properties": {"dc:a[0]": {"type": "string", "pattern": r"^a|\$"}}}, {"dc:a[0]": "1$x"}, {"dc:a[0]": "1$x"}),
    ],
)
def test_a_value_without_quotes_has_the_type_that_its_schema_allows(schema, written, meant):
    form, tokenizer = CALL_FORMS["qwen3_xml"], words("special")
    reply_format = format_of(form, tokenizer, {"f": schema}, strict=True)
    assert_reads_back(reply_format, tokenizer, form.write([("f", written)]), ("", "", [("f", meant)]))


def test_pythons_escapes_are_read_as_python_reads_them():
    form, tokenizer = CALL_FORMS["lfm2"], words("special")
    text = r"""<|tool_call_start|>[edit(path='\x41\u00e9\n\\\'\d\xg "it's" dogs'')]<|tool_call_end|>"""
    meant = {"path": "Aé\n\\'\\d\\xg \"it's\" dogs'"}
    assert_reads_back(format_of(form, tokenizer), tokenizer, text, ("", "", [("edit", meant)]))


@pytest.mark.parametrize("marking", MARKINGS)
@pytest.mark.parametrize("thinking", ["may", "begun"])
@pytest.mark.parametrize("name", REASONING_FORMS)
def test_a_model_may_stop_within_or_after_its_thought_unless_more_is_required(name, thinking, marking):
    reasoning, tokenizer = REASONING_FORMS[name], words(marking)
    free = format_of(
        CALL_FORMS[name if name == "harmony" else "hermes"], tokenizer, reasoning=reasoning, thinking=thinking
    )
    within = reasoning.start * (thinking == "may") + "It is 17."
    for text in (within, within + reasoning.end + "".join(reasoning.answer_starts[:1])):
        assert legal_length(free, tokenizer, [text]) is None
        assert legal_length(replace(free, calls="required"), tokenizer, [text]).startswith(within)
        assert legal_length(replace(free, answer='"17"'), tokenizer, [text]).startswith(within)


def test_a_second_thought_of_gpt_oss_is_reasoning_too():
    text = f"{THOUGHT}{THOUGHT}<|channel|>final<|message|>Yes."
    assert read(ReplyFormat(**HARMONY), text) == [("reasoning", "Hm.Hm."), ("content", "Yes.")]


@pytest.mark.real
def test_smollm3s_own_template(smollm3_words):
    assert round_trips(smollm3_words.tokenizer.chat_template, "added") == ("hermes", "think thought")


@pytest.mark.real
def test_smollm3_is_shown_its_call_with_the_thought_before_it_and_the_result(smollm3_words):
    call = {"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    results = [{"role": "tool", "content": text} for text in ("{1}", "<tool_response>\n{1}\n</tool_response>")]
    assert [one["content"] for one in for_template(smollm3_words, [call, *results], CALL_FORMS["hermes"])] == [
        '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>',
        *[results[1]["content"]] * 2,
    ]
    for may_think in (True, False):
        [shown] = for_template(smollm3_words, [call | {"reasoning": None}], CALL_FORMS["hermes"], may_think)
        assert shown["content"].startswith("<think>\n\n</think>\n\n" * may_think + "<tool_call>")
