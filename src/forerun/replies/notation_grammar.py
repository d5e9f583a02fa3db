"""Turns a schema into a grammar for arguments that are not JSON. Numbers and JSON's strings stay llguidance's."""

import re

from forerun.errors import OptionError
from forerun.replies.formats import FORMATS
from forerun.replies.lark import ANY, Lark
from forerun.replies.notation import AFTER_PYTHON_STRING, GEMMA_QUOTE, Notation
from forerun.structured.any_order import MOST_REQUIRED, in_any_order, repeated
from forerun.structured.grammar import Vocabulary, json_rule, regex_rule, text_rule
from forerun.structured.json_schema import Node, Schema, Subschema, applies_to
from forerun.structured.rules import schema_rule, whole_text_pattern
from forerun.structured.sandbox import Sandbox
from forerun.utils.log import notice_once

_PYTHON_STRING = (
    rf"'([^'\\]|\\(?s:.)|'+[^{re.escape(AFTER_PYTHON_STRING)}'\\])*'+"
    r'|"([^"\\]|\\(?s:.))*"'
)
# The keys that the reader can tell from what is around them, if they have no quotes.
_WITHIN_TAGS = r"[^<>\n]+"
_BEFORE_PUNCTUATION = r"[^\s:=,<>()\[\]{}'\x22][^\n:=,<>()\[\]{}]*"
_EVERYWHERE = {"type", "enum", "const", "format"}
_CAUSE = "this model's calls are not JSON"
_OWN_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern"},
}


class NotationGrammar:
    def __init__(self, what: str, schema: Schema, strict: bool, sandbox: Sandbox, vocabulary: Vocabulary) -> None:
        self._what, self._schema, self._strict, self._sandbox = what, schema, strict, sandbox
        self._lark = Lark(vocabulary)
        self._names: dict[tuple[int, Notation], str] = {}
        self._queue: list[tuple[str, Subschema, Notation]] = []

    def rule(self, notation: Notation) -> str:
        roots = (node for node in self._alternatives(self._schema.root) if "object" in node.possible_types)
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
        return self._schema.alternatives(part, self._give_up)

    def _either(self, part: Subschema, ways: list[str]) -> str:
        if not ways:
            place = part.place if isinstance(part, Node) else "a property"
            raise OptionError(f"{self._what} cannot be enforced: no value fits {place}")
        return " | ".join(dict.fromkeys(ways))

    def _ways(self, node: Node, notation: Notation) -> list[str]:
        values, types, ways = node.constants, node.possible_types, []
        if values is None:
            values = [True, False, None]
            if "string" in types:
                ways.append(self._string(node, notation))
                if notation.strings == "bare" and _is_free(node):
                    return ways  # any other value is some text too
            others = [self._object(node, notation.inner)] if "object" in types else []
            others += [self._array(node, notation.inner)] if "array" in types else []
            others += [self._json(node, kind) for kind in ("number", "integer") if kind in types][:1]
            ways += [f"{other} {self._lark.one_of(notation.after)}" for other in others]
        # A value and its end are one lexeme, so that a string which starts alike cannot hide it.
        texts = (
            text + after
            for value in filter(node.admits, values)
            for text in notation.spellings(value)
            for after in notation.after
        )
        return ways + list(map(self._lark.marker, texts))

    def _string(self, node: Node, notation: Notation) -> str:
        is_free = _is_free(node)
        if notation.strings == "json" or (notation.strings == "python" and not is_free):
            return self._json(node, "string")
        if "format" in node and node["format"] not in FORMATS:  # it asserts nothing, so even a strict function goes on
            notice_once(f"in {self._what}, format in {node.place} is not enforced: Forerun does not know it")
        if notation.strings == "python":
            return self._lark.terminal(f"/{_PYTHON_STRING}/")
        self._check_keywords(node, "string")
        texts, lark = [ANY], self._lark
        if node.keys() & {"minLength", "maxLength"}:
            texts.append(f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/")
        if node.get("format") in FORMATS:
            texts.append(regex_rule(FORMATS[node["format"]]))
        if pattern := node.get("pattern"):
            texts.append(regex_rule(whole_text_pattern(pattern)))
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
        return repeated(self._value(items, notation), _spaced(notation.separator, notation), node)

    def _object(self, node: Node, notation: Notation) -> str:
        self._check_keywords(node, "object")
        lark, other = self._lark, node.get("additionalProperties", True)
        required = dict.fromkeys(node.get("required", ()), other)
        if len(required) > MOST_REQUIRED:
            self._give_up(node, "required")
            required = {}
        properties = {key: part for key, part in (required | node.get("properties", {})).items() if part is not False}
        members, bare_key = [], _WITHIN_TAGS if notation.strings == "bare" else _BEFORE_PUNCTUATION
        betweens = [notation.between, *([notation.between.rstrip()] if notation.may_be_compact else [])]
        for key, part in properties.items():
            if not (notation.quotes_keys or re.fullmatch(bare_key, key)):
                raise OptionError(f"{self._what} has the property {key!r:.60}, which this model's calls cannot spell")
            spellings = notation.spellings(key) if notation.quotes_keys else [key]
            if other is False:
                start = lark.one_of(notation.before + one + between for one in spellings for between in betweens)
            else:  # in the same lexemes as a key that is not listed
                start = f"{lark.marker(notation.before)} {lark.one_of(spellings)} {lark.one_of(betweens)}"
            members.append(f"{start} {self._value(part, notation)}")
        free = None
        if other is not False:
            listed = [one for key in properties for one in (notation.spellings(key) if notation.quotes_keys else [key])]
            name = f"/{bare_key}/" if not notation.quotes_keys else r'/"[^"\\\x00-\x1f]*"/'
            name += r" | /'[^'\\]*'/" if notation.quotes_keys and notation.strings == "python" else ""
            name = lark.terminal(f"({name})" + "".join(f" & ~{text_rule(one)}" for one in listed))
            free = f"{lark.marker(notation.before)} {name} {lark.one_of(betweens)} {self._value(other, notation)}"
        punctuation = [_spaced(one, notation) for one in (*notation.braces, notation.separator)]
        name = f"object{len(lark.lines)}"
        return f"({in_any_order(name, members, free, len(required.keys() & properties), lark.lines, *punctuation)})"

    def _check_keywords(self, node: Node, kind: str) -> None:
        for keyword in node:
            if applies_to(keyword, kind) and keyword not in _EVERYWHERE | _OWN_KEYWORDS[kind]:
                self._give_up(node, keyword)

    def _give_up(self, node: Node, keyword: str) -> None:
        if self._strict:
            raise OptionError(f"{self._what} cannot be enforced, because of {keyword} in {node.place}: {_CAUSE}")
        notice_once(f"in {self._what}, {keyword} in {node.place} is not enforced: {_CAUSE}")


def _is_free(node: Node) -> bool:
    """Whether any string will do."""
    return not node.keys() & _OWN_KEYWORDS["string"] and node.get("format") not in FORMATS


def _spaced(mark: str, notation: Notation) -> str:
    return f"/{mark}?/" if notation.may_be_compact and mark.endswith(" ") else mark and text_rule(mark)
