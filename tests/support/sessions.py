"""Conversations that agents send, and what must hold for their prompts under any template."""

import itertools
import re
from types import SimpleNamespace

from forerun.loader.tokenizer.native import NativeTokenizer
from forerun.replies.dialect import call_form_of
from forerun.replies.history import for_template
from forerun.text.conversations import render_conversation
from forerun.text.special_tokens import MARK

from support import tiny

# A letter for each message: system, developer, user, answer, empty answer, call, words and a call, two calls, result.
CHATS = {
    "plain": "SUAUAU",
    "reminders": "SUSAUSASUAUD",
    "several systems": "SSDUAU",
    "a greeting": "SAUAU",
    "a greeting alone": "AUAU",
    "two replies": "SUAAUAU",
    "an empty reply": "SUaUAU",
    "two questions": "SUUAUU",
}
AGENTS = {
    "calls": "SUCTCTAUCT",
    "reminders after results": "SUSCTSCTSCTCTSCTS",
    "a reminder before a result": "SUCSTCT",
    "words beside calls": "SUWTWTCTWT",
    "words before a call": "SUACTAU",
    "two calls": "SUMTTMTTAU",
    "one result of two": "SUMTAUCT",
    "no result": "SUCUCTAU",
    "words after a result": "SUCTUCTAU",
    "a result alone": "SUATAU",
    "a call first": "SCTAU",
}
_ROLES = {"S": "system", "D": "developer", "U": "user", "T": "tool"}
_WORDS = re.compile(r"Said\d+\.")


def tool(name="run", description="Runs.", /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [tool(x={"type": "integer", "description": "X."})]
_TEXT = {"type": "string"}
# Schemas that real clients send. Each name and choice that ends in Q must reach the model.
SCHEMAS = {
    "keywords": {
        name: {"type": "string", "description": f"{name}Q"}
        for name in ("description", "type", "properties", "required", "nullable", "items", "name", "title")
    },
    "nested keywords": {"a": {"type": "object", "properties": {"type": _TEXT | {"enum": ["oneQ"]}, "keyQ": _TEXT}}},
    "numbered choices": {"levelQ": {"type": "integer", "enum": [1, 2], "default": 1}},
    "no choice by default": {"modeQ": {"type": ["string", "null"], "enum": ["fastQ", None], "default": None}},
    "either": {"aQ": {"oneOf": [_TEXT, {"type": "number"}], "default": 0}},
    "optional": {"aQ": {"anyOf": [{"type": "object", "properties": {"innerQ": _TEXT}}, {"type": "null"}]}},
    "anything": {"aQ": {}, "bQ": True, "cQ": {"type": "array"}, "dQ": {"type": "object", "additionalProperties": True}},
    "a list of objects": {
        "todosQ": {"type": "array", "items": {"type": "object", "properties": {"contentQ": _TEXT, "statusQ": _TEXT}}}
    },
    "a choice with a default": {"aQ": {"type": "string", "enum": ["bQ", "cQ"], "default": "bQ"}},
    "a tuple": {"pairQ": {"type": "array", "items": [_TEXT, _TEXT]}},
    "a reference": {"stepQ": {"$ref": "#/$defs/step"}},
}


def model_with(template):
    tokenizer = NativeTokenizer(
        tiny.tokenizer(extra=["<end>"]).backend_tokenizer, {"bos_token": "<s>", "eos_token": "<end>"}, template
    )
    return SimpleNamespace(name="it", tokenizer=tokenizer, vision=None, parse_special=False, is_gguf=False)


def conversation(shape, thinks=False):
    messages, waiting = [], []
    for at, letter in enumerate(shape):
        message = {"role": _ROLES.get(letter, "assistant"), "content": "" if letter in "aCM" else f"Said{at}."}
        if letter in "CWM":
            waiting = [f"call_{at}_{number}" for number in range(1 + (letter == "M"))]
            function = {"name": "run", "arguments": f'{{"x": {at}}}'}
            message["tool_calls"] = [{"id": one, "type": "function", "function": function} for one in waiting]
            message |= {"reasoning": f"Thought{at}."} if thinks else {}
        if letter == "T":
            message["tool_call_id"] = waiting.pop(0) if waiting else "call_lost"
        messages.append(message)
    return messages


def prompt(model, messages, tools=None, **arguments):
    form = call_form_of(model) if tools else None
    return render_conversation(model, for_template(model, messages, form), arguments, tools).text.replace(MARK, "")


def prompts(model, shape, tools=None, thinks=False):
    """One for each time that the model is asked."""
    asked = [found.end() for found in re.finditer(r"[UT][UTSD]*(?=[AaCWM]|$)", shape)]
    return [prompt(model, conversation(shape[:end], thinks), tools) for end in asked]


def each_extends_the_last(texts):
    """Up to its last message's words. What follows those is the template's own affair."""
    return all(
        later.startswith(text[: [*_WORDS.finditer(text)][-1].end()]) for text, later in itertools.pairwise(texts)
    )


def assert_all_is_said(shape, text):
    """But for words beside a call, which some templates leave out or move."""
    wanted = [f"Said{at}." for at, letter in enumerate(shape) if letter not in "aCMW"]
    assert [words for words in wanted if words not in text] == [], text


def hidden_from(model, name):
    """What the model is not shown of one of the schemas."""
    given = tool(**SCHEMAS[name])
    if name == "a reference":
        given["function"]["parameters"]["$defs"] = {"step": {"type": "object", "properties": {"doQ": _TEXT}}}
    text = prompt(model, conversation("U"), [given, {"type": "function", "function": {"name": "bareQ"}}])
    return [word for word in [*re.findall(r"\w+Q", str(given)), "bareQ"] if word not in text]


def numbers_only(text):
    return _WORDS.sub(lambda found: found[0][len("Said") : -1], text)
