"""Reads a JSON Schema into one plain form: no annotations, and every reference to a name in the root's `$defs`."""

import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from forerun.errors import OptionError

REFERENCE = "#/$defs/"
_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}

# The keywords that constrain a value, by what they hold: one schema, a list of them, a map of them, or none.
_ONE = {"items", "additionalItems", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"}
_ONE |= {"unevaluatedItems", "unevaluatedProperties"}
_LIST = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_MAP = {"properties", "patternProperties", "dependentSchemas"}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_PLAIN = {"type", "const", "enum", "required", "pattern", "format", "uniqueItems", "multipleOf", "minimum", "maximum"}
_PLAIN |= {"exclusiveMinimum", "exclusiveMaximum", "dependencies", "dependentRequired", "$dynamicRef", "$recursiveRef"}
# The types that a keyword speaks of. Beside any other it means nothing, as `"required": true` does in a string.
_TYPES = {
    keyword: set(types.split())
    for types, keywords in {
        "string": "minLength maxLength pattern format",
        "array": "items prefixItems additionalItems minItems maxItems uniqueItems contains",
        "object": "properties patternProperties additionalProperties propertyNames required "
        "minProperties maxProperties",
        "number integer": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    }.items()
    for keyword in keywords.split()
}
_STEPS = {"items": ["[]"], "prefixItems": ["[]"], "additionalProperties": [".*"]}  # in the name of a place
_STEPS_NAMED = 8
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_BRANCHES = ("$ref", "anyOf", "oneOf", "allOf")


class Node(dict[str, Any]):
    """A subschema, which knows where in a reply its value stands."""

    def __init__(self, keywords: Any = (), path: tuple[str, ...] = ()) -> None:
        super().__init__(keywords)
        self.path = path[-_STEPS_NAMED:]

    @property
    def place(self) -> str:
        return f"the property {''.join(self.path).removeprefix('.')!r}" if self.path else "the root"

    @property
    def types(self) -> list[Any]:
        """Empty if it does not say."""
        kind = self.get("type", [])
        return kind if isinstance(kind, list) else [kind]

    @property
    def constants(self) -> list[Any] | None:
        """None if it does not list its values."""
        return [self["const"]] if "const" in self else self.get("enum")

    @property
    def possible_types(self) -> set[str]:
        if self.constants is not None:
            return {_TYPE_NAMES[type(value)] for value in self.constants}
        types = set(self.types or _TYPE_NAMES.values())
        return types | {"integer"} if "number" in types else types

    def admits(self, value: Any) -> bool:
        """By its type, its constants and its range. It does not look into arrays or objects."""
        kind = _TYPE_NAMES[type(value)]
        bounds = {keyword: self[keyword] for keyword in _BOUNDS if type(self.get(keyword)) in (int, float)}
        is_within = kind not in ("integer", "number") or all(_BOUNDS[key](value, one) for key, one in bounds.items())
        return kind in self.possible_types and is_within and (self.constants is None or value in self.constants)

    def children(self) -> Iterator["Node"]:
        for keyword, value in self.items():
            parts = value.values() if keyword in _MAP else value if isinstance(value, list) else [value]
            yield from (part for part in parts if isinstance(part, Node))


Subschema = Node | bool
Keyword = tuple[int, str]  # the id of a node, and one of its keys


class Schema(NamedTuple):
    root: Subschema
    definitions: dict[str, Subschema]  # by the reference that names each

    def resolved(self, part: Subschema) -> Subschema:
        """What it refers to, if it does nothing else."""
        return self.definitions[part["$ref"]] if isinstance(part, Node) and part.keys() == {"$ref"} else part

    def nodes(self, starts: Iterable[Subschema] | None = None, follows: bool = True) -> Iterator[Node]:
        """Each that is reached from the root or from `starts`, once. A node may be changed when it is yielded."""
        queue, seen = list([self.root] if starts is None else starts), set()
        for node in queue:  # it grows as it is walked
            if isinstance(node, Node) and id(node) not in seen:
                seen.add(id(node))
                yield node
                queue += node.children()
                if follows and "$ref" in node:
                    queue.append(self.definitions[node["$ref"]])

    def alternatives(self, part: Subschema, on_loss: Callable[[Node, str], None] = lambda *_: None) -> list[Node]:
        """With references followed and unions opened. `on_loss` is told of each keyword that this leaves out."""
        found, queue, seen = list[Node](), [part], set()
        for node in queue:  # it grows as it is walked
            if id(node) in seen:
                continue
            seen.add(id(node))
            branch = next((key for key in _BRANCHES if key in node), None) if isinstance(node, Node) else None
            if not (branch and isinstance(node, Node)):
                found += [node] if isinstance(node, Node) else [Node()] * node
                continue
            own = Node({key: value for key, value in node.items() if key not in _BRANCHES}, node.path)
            is_opened = own.keys() <= {"type"} and (branch != "allOf" or len(node[branch]) == 1)
            for keyword in _BRANCHES:
                if keyword in node and not (is_opened and keyword == branch):
                    on_loss(node, keyword)
            if is_opened:
                queue += [self.definitions[node[branch]]] if branch == "$ref" else node[branch]
            else:
                found.append(own)
        return found

    def standalone(self, part: Subschema) -> dict[str, Any]:
        """With the definitions that it needs."""
        if not isinstance(part, Node):
            return {"allOf": [part]}
        used = (node["$ref"] for node in self.nodes([part]) if "$ref" in node)
        definitions = {name.removeprefix(REFERENCE): self.definitions[name] for name in used}
        return {**part, "$defs": definitions} if definitions else dict(part)

    def without(self, keywords: Collection[Keyword]) -> "Schema":
        """A copy. Without its claim that just one branch fits, oneOf is anyOf."""

        def copy(value: Any) -> Any:
            if isinstance(value, Node):
                kept = Node({key: copy(one) for key, one in value.items() if (id(value), key) not in keywords})
                if (id(value), "oneOf") in keywords:
                    add_any_of(kept, copy(value["oneOf"]))
                kept.path = value.path
                return kept
            if isinstance(value, dict):
                return {key: copy(one) for key, one in value.items()}
            return list(map(copy, value)) if isinstance(value, list) else value

        return Schema(copy(self.root), copy(self.definitions))


def applies_to(keyword: str, kind: str) -> bool:
    return kind in _TYPES.get(keyword, [kind])


def add_any_of(node: Node, branches: list[Subschema]) -> None:
    if "anyOf" in node:
        node["allOf"] = [*node.get("allOf", ()), Node({"anyOf": branches}, node.path)]
    else:
        node["anyOf"] = branches


def read_schema(what: str, schema: dict[str, Any]) -> Schema:
    """References are looked up within the schema alone. Nothing is fetched."""
    from referencing import Registry
    from referencing.jsonschema import DRAFT202012, specification_with

    draft = specification_with(str(schema.get("$schema")), default=DRAFT202012)
    names: dict[int, str] = {}  # by the id of what is referred to
    queue: list[tuple[Any, Any, tuple[str, ...]]] = []

    def read(value: Any, resolver: Any, path: tuple[str, ...], is_entered: bool = False) -> Subschema:
        if isinstance(value, bool):
            return value
        node = Node(path=path)
        if not isinstance(value, dict):
            raise OptionError(f"{what} is not a JSON Schema: {node.place} is {value!r:.60}, and not an object")
        try:
            resolver = resolver if is_entered else resolver.in_subresource(draft.create_resource(value))
            found = resolver.lookup(value["$ref"]) if "$ref" in value else None
        except Exception:  # a malformed schema can raise anything there
            cause = f"refers to {value['$ref']!r:.100}, which is not within it" if "$ref" in value else "has a bad id"
            raise OptionError(f"{what} cannot be enforced: {node.place} {cause}") from None
        types = set(map(str, Node(value).types))
        for keyword, item in value.items():
            if types and not types & _TYPES.get(keyword, types):
                continue
            step = (*node.path, *_STEPS.get(keyword, ()))
            if found and keyword == "$ref":
                if id(found.contents) not in names:
                    names[id(found.contents)] = f"{REFERENCE}{len(names)}"
                    queue.append((found.contents, found.resolver, node.path))
                node[keyword] = names[id(found.contents)]
            elif keyword in _LIST and isinstance(item, list):
                node[keyword] = [read(one, resolver, step) for one in item]
            elif keyword in _MAP and isinstance(item, dict):
                node[keyword] = {name: read(one, resolver, (*step, f".{name:.60}")) for name, one in item.items()}
            elif keyword in _ONE:
                node[keyword] = read(item, resolver, step)
            elif keyword in _LIST or keyword in _MAP or not _is_well_formed(keyword, item):
                raise OptionError(f"{what} is not a JSON Schema: {node.place} has {keyword}: {item!r:.60}")
            elif keyword in _COUNTS:
                node[keyword] = int(item)
            elif keyword in _PLAIN:
                node[keyword] = item
        return node

    registry = Registry().with_resource("", draft.create_resource(schema))
    with suppress(Exception):  # then each lookup by anchor or id fails, and says so
        registry = registry.crawl()
    root = read(schema, registry.resolver(), ())
    # The queue grows as it is read, so a chain of references takes no stack.
    definitions = {names[id(one)]: read(one, resolver, path, is_entered=True) for one, resolver, path in queue}
    return Schema(root, definitions)


def _is_well_formed(keyword: str, value: Any) -> bool:
    """For those that Forerun looks into. llguidance judges the others."""
    if keyword in _COUNTS:
        return type(value) in (int, float) and value >= 0 and value == int(value)
    if keyword == "required" or (keyword == "type" and isinstance(value, list)):
        return isinstance(value, list) and all(isinstance(one, str) for one in value)
    return isinstance(value, {"type": str, "pattern": str, "format": str, "enum": list}.get(keyword, object))
