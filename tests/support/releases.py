"""Describes what this Forerun offers, in the form in which tests/release keeps what each release offered."""

import contextlib
import dataclasses
import inspect
import io
import json
import pkgutil
import re
from pathlib import Path
from unittest import mock

import pytest
import typer

from forerun import LLM, SamplingParams
from forerun.cli import app, main

from support import heads, servers, tiny

RELEASES = sorted(path.parent for path in (Path(__file__).parent.parent / "release").glob("*/interface.json"))
PUBLIC_NAMES = Path(__file__).parents[2] / "docs/public-names.md"
TARGET = "forerun/counter"  # stored files name their target, and an id is the same on every machine
HEADS = ("medusa", "eagle", "eagle3", "mtp", "mtp-parallel", "dspark")
PAGE_CHATS, PAGE_REPLY = [["é <b>"], ["One", "Two"]], "**ok** ok ok ok"
UNFINISHED_RUN = ("medusa", "--model", TARGET, "--raw", "--depth", 1, "--draft-vocabulary", 32, "--minutes", 2)
COUNTING = SamplingParams(max_tokens=30, ignore_eos=True)


def that_stored(name):
    """Runs a test for each release whose folder has this."""
    folders = [folder for folder in RELEASES if (folder / name).exists()]
    assert folders
    return pytest.mark.parametrize("release", folders, ids=lambda folder: folder.name, indirect=True)


def run(*arguments):
    """Returns what the command printed."""
    no_input = mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    with no_input, contextlib.redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit) as exit_:
        main(list(map(str, arguments)))
    assert exit_.value.code == 0, arguments
    return out.getvalue()


def names():
    """Each name that the docs call public, with its arguments if it may be called."""
    found = {}
    for owner, members in re.findall(r"^\| `(forerun.*?)` \|(.*)\|$", PUBLIC_NAMES.read_text(), re.MULTILINE):
        value, listed = pkgutil.resolve_name(name := owner.removesuffix("()")), re.findall(r"`(\w+)(\(\))?`", members)
        arguments = _arguments(value) if name != owner else []
        if dataclasses.is_dataclass(value) and listed:  # its other fields are not public
            arguments = [one for one in arguments if one.partition("=")[0] in dict(listed)]
        found[name] = arguments
        for member, is_called in listed:
            assert hasattr(value, member) or member in _attributes(value), f"{name} has no {member}"
            found[f"{name}.{member}"] = _arguments(getattr(value, member)) if is_called else []
    return found


def _attributes(kind):
    """That an instance gets as it is made."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return kind.__init__.__code__.co_names


def _arguments(value):
    marks = {"KEYWORD_ONLY": "*, ", "POSITIONAL_ONLY": "/, ", "VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
    return [
        marks.get(one.kind.name, "") + one.name + ("" if one.default is one.empty else f"={one.default!r}")
        for one in inspect.signature(value).parameters.values()
    ]


def flags():
    """Each flag and argument of each command, with how it is given."""
    root, found = typer.main.get_command(app), {}
    for name, command in {"forerun": root, **root.commands}.items():
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        for one in command.params:
            how = "required" if one.required else f"default {one.default!r}"
            how += ", takes no value" * getattr(one, "is_flag", False) + ", repeatable" * one.multiple
            spellings = [f"argument {arguments.index(one) + 1}"] if one in arguments else one.opts + one.secondary_opts
            found |= {f"{name} {spelling}": how for spelling in spellings}
    return found


def json_keys(scratch):
    model, short = ("--model", TARGET), ("--max-tokens", 12, "--ignore-eos", "--end", 1, "--raw")
    drafter = ("--drafter", f"model:{TARGET}")
    (prompts := scratch / "prompts.txt").write_text("!")
    tiny.imagegpt(scratch / "imagegpt")
    commands = {
        "generate": ("generate", "!", *model, "--max-tokens", 4, "--logprobs", 0, "--drafter", "none"),
        "generate --n": ("generate", "!", *model, "--max-tokens", 4, "--n", 2, "--drafter", "none"),
        "bench": ("bench", *model, *short, *drafter, "--tree", "2x1", "--prompts", prompts, "--no-memory"),
        "check": ("check", *model, *short, *drafter, "--tree", "2x1", "--prompts", prompts),
        "tune": ("tune", *model, *short, *drafter, "--prompts", prompts, "--rows", 4, "--out", scratch / "tree.json"),
        "corpus": ("corpus", scratch / "corpus", prompts, *model),
        "image": ("image", "--model", scratch / "imagegpt", "--out", scratch / "a.png", "--drafter", "none"),
        "train data": ("train", "data", *model, "--raw", "--out", scratch / "data", "--minutes", 0.2),
        "train": ("train", "medusa", *model, "--data", scratch / "data", "--out", scratch / "head", "--minutes", 0.1),
    }
    with heads.ticking_clock():
        return {name: _keys(json.loads(run(*arguments, "--json"))) for name, arguments in commands.items()}


def routes():
    """Each route with the keys of its answer, and the fields that requests may have."""
    chat = {"messages": servers.HELLO, "max_tokens": 2, "logprobs": True, "top_logprobs": 1}
    completion = {"prompt": "!", "max_tokens": 2, "logprobs": 0}
    with servers.in_thread(LLM(TARGET, "none")) as server:
        found = {}
        for path, body in {servers.CHAT: chat, servers.COMPLETE: completion}.items():
            found[f"POST {path}"] = _keys(server.ask(path, body).json)
            events = server.events(path, body | {"stream_options": {"include_usage": True}})
            found[f"POST {path}, streamed"] = _keys(events)
        for path in ("/", "/health", "/v1/models", "/v1/models/tiny"):
            answer = server.ask(path)
            found[f"GET {path}"] = [f"status {answer.status}", *_keys(answer.json)]
        found["an error"] = _keys(server.ask(servers.CHAT, {}).json)
        lines = server.ask("/metrics").text.splitlines()
        found["GET /metrics"] = sorted(line.split()[2] for line in lines if line.startswith("# TYPE forerun_"))
        api = server.ask("/openapi.json").json
    for path in (servers.CHAT, servers.COMPLETE):
        body = api["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        found[f"POST {path}, fields"] = sorted(set(_fields(body, api["components"]["schemas"])))
    return found


def _fields(schema, definitions, path=""):
    schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    for name, part in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _fields(part, definitions, f"{path}.{name}")
    for part in [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *filter(None, [schema.get("items")])]:
        yield from _fields(part, definitions, path)


def _keys(value, path=""):
    """The path of every key, but for those that are data, such as token ids."""
    if isinstance(value, list):
        return sorted({key for item in value for key in _keys(item, f"{path}[]")})
    is_data = path.endswith(("_by_source", "_by_depth")) or (path.endswith("top_logprobs[]") and "content" not in path)
    if not isinstance(value, dict) or is_data:
        return []
    items = {f"{path}.{name}": item for name, item in value.items() if name.isidentifier()}
    return sorted({*items, *(key for name, item in items.items() for key in _keys(item, name))})
