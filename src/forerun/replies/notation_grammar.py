"""Turns a schema into a grammar for arguments that are not JSON. Numbers and JSON's strings stay llguidance's."""

import re
from typing import Any

from forerun.errors import OptionError
from forerun.replies.lark import ANY, Lark
from forerun.replies.notation import GEMMA_QUOTE, PYTHON_STRING, Notation
from forerun.structured.any_order import MOST_REQUIRED, in_any_order, repeated
from forerun.structured.grammar import Vocabulary, json_rule, regex_rule, text_rule
from forerun.structured.json_schema import TYPES, Node, Schema, Subschema, applies_to
from forerun.structured.rules import schema_rule
from forerun.structured.sandbox import Sandbox
from forerun.utils.log import notice_once

_FREE_KEY = r"[^\s:=,<>()\[\]{}'\x22]+"
_KEY = re.compile(r"[^\s:=,<>()\[\]{}'\"][^\n:=,<>()\[\]{}]*(?<!\s)")  # that the reader can tell from what is around it
_EVERYWHERE = {"type", "enum", "const", "format"}  # by default, JSON Schema asserts nothing by a format
_OWN_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern"},
}


def type_of(value: Any) -> str:
    return TYPES[type(value)]


def types_of(part: Subschema) -> set[str]:
    if not isinstance(part, Node):
        return set(TYPES.values()) if part else set()
    if (values := _values_of(part)) is not None:
        return set(map(type_of, values))
    types = set(part.types or TYPES.values())
    return types | {"integer"} if "number" in types else types


def _values_of(node: Node) -> list[Any] | None:
    return [node["const"]] if "const" in node else node.get("enum")


class NotationGrammar:
    def __init__(self, what: str, schema: Schema, strict: bool, sandbox: Sandbox, vocabulary: Vocabulary) -> None:
        self._what, self._schema, self._strict, self._sandbox = what, schema, strict, sandbox
        self._lark = Lark(vocabulary)
        self._names: dict[tuple[int, Notation], str] = {}
        self._queue: list[tuple[str, Subschema, Notation]] = []

    def rule(self, notation: Notation) -> str:
        roots = (node for node in self._alternatives(self._schema.root) if "object" in types_of(node))
        start = self._either(self._schema.root, [self._object(node, notation) for node in roots])
        for name, part, own in self._queue:  # it grows as it is read
            self._sandbox.seconds_left()
            ways = [way for node in self._alternatives(part) for way in self._ways(node, own)]
            self._lark.lines.append(f"{name}: {self._either(part, ways)}")
        return "%lark {\n" + "\n".join([f"start: {start}", *self._lark.lines]) + "\n}"

    def _value(self, part: Subschema, notation: Notation) -> str:
        """With what follows it in a member."""
        if (key := (id(part), notation)) not in self._names:
            self._names[key] = f"value{len(self._names)}"
            self._queue.append((self._names[key], part, notation))
        return self._names[key]

    def _alternatives(self, part: Subschema) -> list[Node]:
        nodes = self._schema.alternatives(part, self._give_up)
        return [node if isinstance(node, Node) else Node() for node in nodes if node is not False]

    def _either(self, part: Subschema, ways: list[str]) -> str:
        if not ways:
            place = part.place if isinstance(part, Node) else "a property"
            raise OptionError(f"{self._what} cannot be enforced: no value fits {place}")
        return " | ".join(dict.fromkeys(ways))

    def _ways(self, node: Node, notation: Notation) -> list[str]:
        values, types, ways = _values_of(node), types_of(node), []
        if values is None:
            values = [value for value in (True, False, None) if type_of(value) in types]
            if "string" in types:
                ways.append(self._string(node, notation))
                if notation.strings == "bare" and not node.keys() & _OWN_KEYWORDS["string"]:
                    return ways  # any other value is some text too
            others = [self._object(node, notation.inner)] if "object" in types else []
            others += [self._array(node, notation.inner)] if "array" in types else []
            others += [self._json(node, kind) for kind in ("number", "integer") if kind in types][:1]
            ways += [f"{other} {self._lark.one_of(notation.after)}" for other in others]
        # A value and its end are one lexeme, so that a string which starts alike cannot hide it.
        texts = (text + after for value in values for text in notation.spellings(value) for after in notation.after)
        return ways + list(map(self._lark.marker, texts))

    def _string(self, node: Node, notation: Notation) -> str:
        is_free = not node.keys() & _OWN_KEYWORDS["string"]
        if notation.strings == "json" or (notation.strings == "python" and not is_free):
            return self._json(node, "string")
        if notation.strings == "python":
            return self._lark.terminal(f"/{PYTHON_STRING}/")
        self._check_keywords(node, "string")
        texts, lark = [ANY], self._lark
        if node.keys() & {"minLength", "maxLength"}:
            texts.append(f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/")
        if pattern := node.get("pattern"):
            start, end = "(?s:.*)" * (pattern[0] != "^"), "(?s:.*)" * (pattern[-1] != "$")
            texts.append(regex_rule(f"{start}(?:{pattern.removeprefix('^').removesuffix('$')}){end}"))
            if self._sandbox.fault_of_rule(texts[-1]):
                self._give_up(node, "pattern")
                texts.pop()
        if notation.strings == "gemma":
            text = lark.without([GEMMA_QUOTE], " & ".join(texts))
            return f"{lark.marker(GEMMA_QUOTE)} {lark.until(text, GEMMA_QUOTE)}"
        end = notation.after[-1]
        text = lark.without([end.rstrip()], " & ".join(texts))
        return lark.until(text, end if is_free else notation.after[0])

    def _json(self, node: Node, kind: str) -> str:
        own = {keyword: value for keyword, value in node.items() if applies_to(keyword, kind) and keyword != "type"}
        if not own:
            return self._lark.rule(json_rule({"type": kind}))
        whole = self._schema.standalone(Node(own | {"type": kind}))
        return self._lark.rule(schema_rule(f"{node.place} of {self._what}", whole, self._sandbox, strict=self._strict))

    def _array(self, node: Node, notation: Notation) -> str:
        self._check_keywords(node, "array")
        items = node.get("items", True)
        if isinstance(items, list) or "prefixItems" in node:
            self._give_up(node, "items")
            items = True
        if items is False:
            return '"[" "]"'
        return repeated(self._value(items, notation), text_rule(notation.separator), node)

    def _object(self, node: Node, notation: Notation) -> str:
        self._check_keywords(node, "object")
        lark, other = self._lark, node.get("additionalProperties", True)
        required = dict.fromkeys(node.get("required", ()), other)
        if len(required) > MOST_REQUIRED:
            self._give_up(node, "required")
            required = {}
        properties = {key: part for key, part in (required | node.get("properties", {})).items() if part is not False}
        members = []
        for key, part in properties.items():
            if not (notation.quotes_keys or _KEY.fullmatch(key)):
                raise OptionError(f"{self._what} has the property {key!r:.60}, which this model's calls cannot spell")
            spellings = notation.spellings(key) if notation.quotes_keys else [key]
            if other is False:
                start = lark.one_of(notation.before + one + notation.between for one in spellings)
            else:  # in the same lexemes as a key that is not listed
                start = f"{lark.marker(notation.before)} {lark.one_of(spellings)} {lark.marker(notation.between)}"
            members.append(f"{start} {self._value(part, notation)}")
        free = None
        if other is not False:
            listed = [one for key in properties for one in (notation.spellings(key) if notation.quotes_keys else [key])]
            name = f"/{_FREE_KEY}/" if not notation.quotes_keys else r'/"[^"\\\x00-\x1f]*"/'
            name += r" | /'[^'\\]*'/" * (notation.quotes_keys and notation.strings == "python")
            name = lark.terminal(f"({name})" + "".join(f" & ~{text_rule(one)}" for one in listed))
            free = (
                f"{lark.marker(notation.before)} {name} {lark.marker(notation.between)} {self._value(other, notation)}"
            )
        punctuation = [text_rule(one) if one else "" for one in (*notation.braces, notation.separator)]
        name = f"object{len(lark.lines)}"
        return f"({in_any_order(name, members, free, len(required.keys() & properties), lark.lines, *punctuation)})"

    def _check_keywords(self, node: Node, kind: str) -> None:
        for keyword in node:
            if applies_to(keyword, kind) and keyword not in _EVERYWHERE | _OWN_KEYWORDS[kind]:
                self._give_up(node, keyword)

    def _give_up(self, node: Node, keyword: str) -> None:
        cause = "this model's calls are not JSON"
        if self._strict:
            raise OptionError(f"{self._what} cannot be enforced, because of {keyword} in {node.place}: {cause}")
        notice_once(f"in {self._what}, {keyword} in {node.place} is not enforced: {cause}")
