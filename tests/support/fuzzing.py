"""Sends generated schemas and patterns to a real server, whose memory and time are capped."""

import collections
import json
import random
import signal
import time
from contextlib import contextmanager
from decimal import Decimal

import jsonschema
import psutil

from support import servers

MEMORY_TO_SPARE = 2 * 10**9
NAMES = ["a", "b", "next", "kind", "type", "$ref", "", 'q"\\', "é😀", "\n"]
ATOMS = ["a", "b?", r"\d", r"\w", ".", "[^a]", "é", r"\p{L}", "(ab|c)", "[a-c]*", r"\/", '"']
ODD_ATOMS = ["(?=a)", "(?<!b)", r"\b", r"\1", "(?i)", "^", "$", "[", ")", "\\", "/", "\n", r"[^\s\S]", "\0", "(?x) #"]
NUMBERS = [0, 1, -1, 2, 7, 0.1, 2.5, 1e-9, 20.0, 10**6, 2**31, 2**53, -(2**63), 1e308]
JUNK = [None, True, False, -1, 1.5, "", "x", [], {}, [[]], [{}], {"a": 1}, ["a", "a"], 2**70]


class Generator(random.Random):
    def __init__(self, seed, largest):
        super().__init__(seed)
        self.largest = largest

    def size(self):
        """Mostly small, and now and then as large as a request may be."""
        return int((self.largest if self.random() < 0.2 else 60) ** self.random()) + 1

    def pattern(self, depth=3):
        kind, size = self.randrange(9 if depth else 1), self.size() if depth == 3 else self.randint(1, 4)
        if kind < 2:
            return "".join(self.choice(ODD_ATOMS if self.random() < 0.04 else ATOMS) for _ in range(self.randint(1, 4)))
        inner, count = self.pattern(depth - 1), int(10 ** self.uniform(0, self.choice([1, 1, 3, 10])))
        return [
            f"({inner}){{{count}}}",
            f"({inner}){{{self.randint(0, count)},{count}}}",
            "(" * size + inner + self.choice([")", ")*", ")?", "|a)", "){2}"]) * size,
            "|".join(f"{inner}{number}" for number in range(size)),
            f"({inner})" * size,
            f".*({inner}).{{{size}}}",
            f"^{inner}{self.pattern(depth - 1)}$",
        ][kind - 2]

    def schema(self, depth=3):
        kind = self.choice(["string", "number", "constant", "ref"] + ["object", "object", "array", "union"] * depth)

        def inner():
            return self.random() < 0.5 if self.random() < 0.05 else self.schema(depth - 1)

        def names():
            return self.sample(NAMES, self.randint(0, 3))

        def count():
            return self.choice([0, 1, 2, 3, 3.0, 5, 300, 10**6, 2**40])

        given = {}
        if kind == "string":
            formats = ["date-time", "email", "uri", "uuid4", "path", "regex"]
            maybe = {"pattern": lambda: self.pattern(2), "format": lambda: self.choice(formats)}
            maybe |= {"minLength": count, "maxLength": count}
        elif kind == "number":
            kind = self.choice(["number", "integer"])
            maybe = dict.fromkeys(
                ["minimum", "maximum", "exclusiveMinimum", "multipleOf"], lambda: self.choice(NUMBERS)
            )
        elif kind == "object":
            given["properties"] = {name: inner() for name in names()}
            given["required"] = [name for name in given["properties"] if self.random() < 0.5]
            maybe = {"additionalProperties": inner, "required": names, "minProperties": count, "maxProperties": count}
            maybe["patternProperties"] = lambda: {self.choice(["^a$", "^(a|b)$", "^x", self.pattern(1)]): inner()}
            maybe["propertyNames"] = lambda: self.choice([{"type": "string"}, {"enum": names()}, self.schema(0)])
        elif kind == "array":
            given["items"] = inner()
            maybe = {"prefixItems": lambda: [inner(), inner()], "minItems": count, "maxItems": count}
            maybe["uniqueItems"] = lambda: self.random() < 0.5
        elif kind == "union":
            return {self.choice(["anyOf", "anyOf", "oneOf", "allOf"]): [inner() for _ in range(self.randint(1, 3))]}
        elif kind == "ref":
            return {"$ref": self.choice(["#", "#", "#/$defs/0", "#/$defs/0", "#/$defs/0", "#/properties/a", "#x"])}
        else:
            return self.choice([{"const": self.choice(JUNK[:-1])}, {"enum": self.sample(JUNK[:-1] + NAMES, 3)}])
        schema = {"type": [kind, "null"] if self.random() < 0.1 else kind} | given
        schema |= {keyword: make() for keyword, make in maybe.items() if self.random() < 0.15}
        if self.random() < 0.02:
            schema[self.choice([*maybe, "type", "$ref", "$id", "$anchor", "$schema", "not", "anyOf"])] = self.choice(
                JUNK
            )
        return schema

    def structure(self):
        """What a compiler recurses on, or multiplies out."""
        size, leaf = self.size(), self.choice([{"type": "null"}, {"type": "object"}, self.schema(1)])

        def linked(link):
            """Each definition refers to the next, and the last is a leaf or closes a cycle."""
            last = self.choice([leaf, leaf, {"$ref": "#/$defs/0"}, {"$ref": "#"}])
            definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(size)} | {str(size): last}
            return {"properties": {"a": {"$ref": "#/$defs/0"}}, "required": ["a"], "$defs": definitions}

        def tower(wrap):
            schema = leaf
            for _ in range(min(size, 40)):
                schema = wrap(schema)
            return schema

        def tagged(number):
            return {"type": "object", "properties": {"kind": {"const": number}, "a": leaf}}

        def narrowed(ref):
            return {"type": "object"} | ref

        def wide(make):
            return {self.choice(["anyOf", "oneOf", "allOf"]): list(map(make, range(size)))}

        names = [f"p{number}" for number in range(size)]
        return self.choice(
            [
                lambda: linked(lambda ref: ref),
                lambda: linked(lambda ref: {"type": "object", "properties": {"next": ref}}),
                lambda: linked(lambda ref: {"type": "object", "properties": {"next": ref}, "required": ["next"]}),
                lambda: linked(lambda ref: {"type": "array", "items": ref}),
                lambda: linked(lambda ref: {"allOf": [ref, ref]}),
                lambda: linked(lambda ref: {"anyOf": [ref, ref, {"type": "null"}]}),
                lambda: linked(lambda ref: {"properties": {"a": narrowed(ref), "b": narrowed(ref)}}),
                lambda: tower(lambda schema: {"allOf": [schema, {"anyOf": [{"minimum": 0}, {"maxLength": 5}]}]}),
                lambda: tower(lambda schema: {"items": schema, "minItems": 2}),
                lambda: wide(lambda number: {"const": number}),
                lambda: wide(lambda number: {"pattern": f"{number}"}),
                lambda: wide(tagged),
                lambda: {"properties": dict.fromkeys(names, leaf), "required": names[:: self.choice([1, 2, size])]},
                lambda: {"patternProperties": {f"^{name}$": leaf for name in names}, "required": names[:1]},
                lambda: {"properties": {"a": {"prefixItems": [leaf] * size}, "b": {"enum": names}}},
            ]
        )()

    def request(self):
        """The body, and the schema that a finished reply must fit, if there is one."""
        body = {"messages": servers.HELLO, "max_tokens": 24, "temperature": 1.5, "seed": self.getrandbits(32)}
        body["logit_bias"] = {str(ord(mark) - 33): 3 for mark in '"]}'}  # so that some replies end
        if self.random() < 0.25:
            return body | {"regex": self.pattern()}, None
        schema = self.structure() if self.random() < 0.35 else self.schema() | {"$defs": {"0": self.schema(2)}}
        strict = self.random() < 0.6
        if self.random() < 0.6:
            form = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
            return body | {"response_format": form}, schema if strict else None
        schema |= {"type": "object"}
        tool = {"function": {"name": "f", "parameters": schema, "strict": strict}}
        calling = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 80}
        return body | calling, schema if strict else None


def fuzz(model, seeds, largest):
    """Returns the seeds by what became of them, and the longest that a request took."""
    outcomes, slowest = collections.defaultdict(list), 0.0
    template = "{{ tools | length if tools }} <tool_call>{'name' {{ messages[0].content }}"  # a large tool fits
    (path := model / "short.jinja").write_text(template)
    with servers.in_process(model, "--chat-template", path, "--tree", "rows:4", "--threads", 1) as server:
        process = psutil.Process(server.process.pid)
        if hasattr(process, "rlimit"):
            process.rlimit(psutil.RLIMIT_AS, [process.memory_info().vms + MEMORY_TO_SPARE] * 2)
        for seed in seeds:
            body, schema = Generator(seed, largest).request()
            began = time.monotonic()
            try:
                response = server.ask(servers.CHAT, body)
            except OSError as error:
                raise AssertionError(f"seed {seed} got no answer; the status is {server.process.poll()}") from error
            slowest = max(slowest, time.monotonic() - began)
            outcomes[_outcome(response, schema)].append(seed)
    return dict(outcomes), slowest


def _outcome(response, schema):
    if response.status != 200:
        message = response.json["error"]["message"]
        if response.status != 400 or any(word in message for word in ("coerce_one_of", "lenient", "NoExtension")):
            return f"wrong: {response.status} {message}"
        return f"refused while decoding: {message}" if "any further" in message else "refused"
    [choice] = response.json["choices"]
    if schema is None or choice["finish_reason"] == "length":
        return "answered"
    calls = choice["message"].get("tool_calls")
    try:
        text = calls[0]["function"]["arguments"] if calls else choice["message"]["content"]
        with _within(seconds=1):  # only as decimals is 0.3 a multiple of 0.1
            return "answered and valid" if any(_fits(text, schema, kind) for kind in (float, Decimal)) else "invalid"
    except json.JSONDecodeError:
        return "wrong: not JSON"
    except Exception:  # jsonschema recurses too, can take exponential time, and has Python's patterns
        return "answered"


def _fits(text, schema, number):
    value, schema = (json.loads(one, parse_float=number) for one in (text, json.dumps(schema)))
    return jsonschema.Draft202012Validator(schema).is_valid(value)


@contextmanager
def _within(seconds):
    def give_up(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
