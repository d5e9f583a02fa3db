"""What a chat template writes for a reply, checked against the grammar and read back."""

import itertools
import json
from types import SimpleNamespace

from forerun.replies.arguments import arguments_of
from forerun.replies.dialect import call_form_of, reasoning_form_of, takes_several_calls, thinking_after
from forerun.replies.forms import CALL_FORMS, ID, REASONING_FORMS
from forerun.replies.history import for_template
from forerun.replies.lark import MARKUP
from forerun.replies.notation import GEMMA_QUOTE
from forerun.replies.parser import ReplyParser
from forerun.replies.reply_format import ReplyFormat
from forerun.replies.reply_grammar import lark_of
from forerun.structured.grammar import Vocabulary, allows
from forerun.structured.sandbox import Sandbox
from forerun.text.conversations import render_conversation
from forerun.text.special_tokens import MARK

from support import tiny

MARKINGS = ["spelled", "added", "special"]
# Every token of every form.
MARKERS = sorted(
    {GEMMA_QUOTE, "<arg_value>"}
    | {
        marker
        for form in CALL_FORMS.values()
        for reasoning in REASONING_FORMS.values()
        for marker in ReplyFormat(reasoning, "may", form=form).markers | {form.end_token}
        if marker
        and marker != ID
        and MARKUP.fullmatch(marker)
        and "function" not in marker
        and "parameter" not in marker
    }
)
SCHEMAS = {
    "edit": {
        "type": "object",
        "properties": {
            "path": {"type": "string", "description": "Where."},
            "text": {"type": "string"},
            "line": {"type": "integer", "minimum": 1},
            "ratio": {"type": "number"},
            "force": {"type": "boolean"},
            "mode": {"type": "string", "enum": ["add", "add more", "1"]},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "tags": {"type": "array", "items": {"type": "string"}},
            "span": {"type": "object", "properties": {"from": {"type": "integer"}, "open": {"type": "boolean"}}},
            "steps": {"type": "array", "items": {"$ref": "#/$defs/step"}},
        },
        "required": ["path"],
        "$defs": {"step": {"type": "object", "properties": {"do": {"type": "string"}}, "required": ["do"]}},
    },
    "edit_all": {"type": "object", "properties": {}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
HARD = {
    "text": '  if a < b: say("é 日本 🙂", {1: [2]})\n\nit\'s done\n',
    "path": "123",
    "line": 7,
    "ratio": -0.5,
    "force": False,
    "mode": "1",
    "note": None,
    "tags": ["true", "", "a, b"],
    "span": {"from": 3, "open": True},
    "steps": [{"do": "x"}, {"do": "}]"}],
}
CALLS = [[("edit", HARD)], [("edit_all", {})], [("edit", {"path": "", "note": "so"}), ("edit_all", {})]]


def words(marking):
    tokenizer = tiny.tokenizer(extra=["<end>"])
    if marking != "spelled":
        tokenizer.add_tokens(MARKERS, special_tokens=marking == "special")
    return tokenizer


def vocabulary_of(tokenizer):
    return Vocabulary(tokenizer, len(tokenizer), {tiny.END})


def format_of(form, tokenizer, schemas=SCHEMAS, strict=False, **fields):
    functions = {
        name: arguments_of(name, schema, strict, Sandbox(), form.arguments, vocabulary_of(tokenizer))
        for name, schema in schemas.items()
    }
    return ReplyFormat(**{"form": form, "functions": functions, "calls": "auto"} | fields)


def legal_length(reply_format, tokenizer, pieces):
    """None if the grammar takes all of it and then the end, and otherwise the text that it took."""
    vocabulary = vocabulary_of(tokenizer)
    [grammar] = vocabulary.compile(lark_of(reply_format, vocabulary), 1)
    tokens = [*itertools.chain(*map(tokenizer.encode, pieces)), tiny.END]
    for at, token in enumerate(tokens):
        if not allows(grammar.allowed(), token):
            return tokenizer.decode(tokens[:at])
        grammar.commit(token)
    return None


def read(reply_format, pieces):
    reader = ReplyParser(reply_format)
    parts = [part for piece in pieces for part in reader.feed(piece)] + reader.feed("", is_final=True)
    runs = itertools.groupby(parts, lambda part: part.field)
    return [(field, "".join(part.text for part in run)) for field, run in runs]


def message_of(parts):
    texts = {field: "".join(text for own, text in parts if own == field) for field in ("reasoning", "content")}
    calls = [(name, json.loads(parts[at + 1][1])) for at, (field, name) in enumerate(parts) if field == "name"]
    return texts["reasoning"], texts["content"], calls


def assert_reads_back(reply_format, tokenizer, text, expected):
    """Cut at every character, and so at every boundary of any tokenizer's tokens."""
    assert legal_length(reply_format, tokenizer, [text]) is None, text
    whole = read(reply_format, [text])
    assert json.dumps(message_of(whole), sort_keys=True) == json.dumps(expected, sort_keys=True), text
    assert read(reply_format, text) == whole
    for at in range(len(text)):
        assert read(reply_format, [text[:at], text[at:]]) == whole


def round_trips(template, marking):
    """Returns the names of the template's forms, and whether it wrote reasoning. Each reply must read back the same."""
    tokenizer = words(marking)
    tokenizer.chat_template, tokenizer.bos_token = template, "<end>"
    model = SimpleNamespace(name="it", tokenizer=tokenizer, vision=None, parse_special=False, is_gguf=False)
    form, reasoning, has_thought = call_form_of(model), reasoning_form_of(model), False
    if form is None:
        return None, None
    tools = TOOLS if "tools" in template.replace("tool_calls", "") else None
    question = [{"role": "user", "content": "Go."}]

    def render(messages, **options):
        options = {"enable_thinking": True} | options
        return render_conversation(model, for_template(model, messages, form), options, tools).text.replace(MARK, "")

    replies = [("", calls) for calls in CALLS if len(calls) == 1 or takes_several_calls(model)] + [("Done.\nAll.", [])]
    for (content, calls), thought in itertools.product(replies, ["So: a < b.\nYes.", ""] if reasoning else [""]):
        listed = [
            {"id": f"call_{at}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for at, (name, arguments) in enumerate(calls)
        ]
        message = {"role": "assistant", "content": content, "reasoning": thought, "tool_calls": listed}
        whole = render([*question, message], add_generation_prompt=False)
        prompts = [render(question), render(question, enable_thinking=False)]
        # DeepSeek-R1's template starts a thought in a prompt, and writes none in an earlier reply.
        prompt = next(filter(whole.startswith, prompts), prompts[0].partition("<think>")[0])
        text = _before_the_end(whole.removeprefix(prompt))
        has_thought |= (is_kept := bool(thought) and thought in text)
        state = thinking_after(reasoning, prompt)
        for mode in ["auto"] + ["required"] * bool(calls):
            reply_format = format_of(form, tokenizer, reasoning=reasoning, thinking=state, calls=mode)
            assert_reads_back(reply_format, tokenizer, text, (thought * is_kept, content, calls))
    names = {
        form: name for name, form in (CALL_FORMS | {f"{k} thought": v for k, v in REASONING_FORMS.items()}).items()
    }
    return names[form], names[reasoning] if has_thought else None


def _before_the_end(text):
    ends = ["<end>", "<|im_end|>", "<|eot_id|>", "<|call|>", "<|return|>", "<|tool_response>", "<turn|>"]
    ends += ["<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"]
    return text[: min((text.index(end) for end in ends if end in text), default=len(text))]
