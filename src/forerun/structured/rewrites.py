"""Says the same as a schema, or a little less, in the keywords that llguidance has. What fits the result fits both."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from forerun.errors import OptionError
from forerun.structured.json_schema import Node, Schema, Subschema, add_any_of

Fits = Callable[[dict[str, Any]], bool]  # whether any reply fits this schema

KNOWN_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
# Pydantic's and OpenAPI's formats that any string has.
_IDLE_FORMATS = {"path", "file-path", "directory-path", "password", "binary"}
_UUID_VERSIONS = {f"uuid{version}": f"^.{{14}}{version}.{{4}}[89abAB]" for version in range(1, 9)}


def rewrite(what: str, schema: Schema, fits: Fits, check_time: Callable[[], object]) -> None:
    for node in schema.nodes():
        check_time()
        _drop_idle_keywords(schema, node)
        _spell_out_names(schema, node)
        _fold_spent_patterns(node, fits)
    for node in schema.nodes():
        check_time()
        _require_tags(schema, node)
    _cut_endless_branches(what, schema, check_time)


def _drop_idle_keywords(schema: Schema, node: Node) -> None:
    target = schema.definitions.get(node.get("$ref", ""))
    if isinstance(target, Node) and "$ref" not in target and node.types == target.types:
        node.pop("type", None)
    name = node.get("format")
    if name in _UUID_VERSIONS and "pattern" not in node:
        node.update(format="uuid", pattern=_UUID_VERSIONS[name])
    elif name in _IDLE_FORMATS or (name and name not in KNOWN_FORMATS and "pattern" in node):
        del node["format"]  # Zod gives each format of its own as a pattern too
    if node.get("uniqueItems") is False or node.get("maxItems", 2) < 2:
        node.pop("uniqueItems", None)
    if node.get("not") in (True, {}):  # Zod's "never"
        node.clear()
        node["enum"] = []


def _spell_out_names(schema: Schema, node: Node) -> None:
    """propertyNames, as Zod and Pydantic write it for a map."""
    names = schema.resolved(node.get("propertyNames", False))
    if names is False or (isinstance(names, Node) and names.types not in ([], ["string"])):
        return
    limits = {} if names is True else {key: value for key, value in names.items() if key != "type"}
    if limits:
        if node.keys() & {"properties", "patternProperties"}:
            return
        value = node.get("additionalProperties", True)
        if limits.keys() == {"enum"}:
            node["properties"] = {name: value for name in limits["enum"] if isinstance(name, str)}
        elif limits.keys() == {"pattern"}:
            node["patternProperties"] = {limits["pattern"]: value}
        elif limits.keys() <= {"minLength", "maxLength"}:
            node["patternProperties"] = {f"^.{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}}$": value}
        else:
            return
        node["additionalProperties"] = False
    del node["propertyNames"]


def _fold_spent_patterns(node: Node, fits: Fits) -> None:
    """llguidance would offer a further property for a pattern that only listed names match, and then be stuck."""
    names = dict.fromkeys([*node.get("properties", ()), *node.get("required", ())], False)
    for pattern, value in list(node.get("patternProperties", {}).items()) if names else ():
        further = {"type": "object", "properties": names, "patternProperties": {pattern: {"type": "null"}}}
        if fits(further | {"additionalProperties": False, "minProperties": 1}):
            continue
        if matched := [name for name in names if fits({"const": name, "pattern": pattern})]:
            properties = node.setdefault("properties", {})
            for name in matched:
                properties[name] = Node({"allOf": [properties.get(name, True), value]}, (*node.path, f".{name:.60}"))
            del node["patternProperties"][pattern]


def _require_tags(schema: Schema, node: Node) -> None:
    """oneOf is anyOf where no value can fit two branches. For objects, that takes a tag which is always written."""
    if "oneOf" not in node:
        return
    branches = [schema.resolved(branch) for branch in node["oneOf"]]
    if not all(isinstance(branch, Node) and len(branch.types) == 1 for branch in branches):
        return
    objects = [branch for branch in branches if isinstance(branch, Node) and branch.types == ["object"]]
    others = [
        x.types[0].replace("integer", "number") for x in branches if isinstance(x, Node) and x.types != ["object"]
    ]
    names = objects[0].get("properties", ()) if len(objects) > 1 else ()
    tags = [name for name in names if _tells_apart(schema, objects, name)]
    if len(set(others)) < len(others) or (len(objects) > 1 and not tags):
        return
    tag = max(tags, key=lambda name: sum(name in one.get("required", ()) for one in objects), default=None)

    def tagged(given: Any, branch: Any) -> Subschema:
        if tag is None or branch.types != ["object"] or tag in branch.get("required", ()):
            return Node(given, given.path)
        required = Node(branch | {"required": [*branch.get("required", ()), tag]}, branch.path)
        if given is branch:
            return required
        # Elsewhere the tag may stay optional, so this is a definition of its own.
        name = f"{given['$ref']}-{list(branch['properties']).index(tag)}"
        schema.definitions.setdefault(name, required)
        return Node({"$ref": name}, given.path)

    add_any_of(node, list(map(tagged, node["oneOf"], branches)))
    del node["oneOf"]


def _tells_apart(schema: Schema, objects: list[Node], name: str) -> bool:
    seen: set[Any] = set()
    for branch in objects:
        tag = schema.resolved(branch.get("properties", {}).get(name, True))
        values = ([tag["const"]] if "const" in tag else tag.get("enum")) if isinstance(tag, Node) else None
        if not values or any(isinstance(value, list | dict) for value in values):
            return False
        keys = {value if type(value) in (int, float) else json.dumps(value) for value in values}  # 1 is 1.0, not true
        if keys & seen:
            return False
        seen |= keys
    return True


def _cut_endless_branches(what: str, schema: Schema, check_time: Callable[[], object]) -> None:
    """A definition that must contain itself has no value. A reply that entered it could never end."""
    users = defaultdict(set)
    for name, definition in schema.definitions.items():
        for node in schema.nodes([definition], follows=False):
            users[node.get("$ref")].add(name)
    ending: set[str] = set()
    unsure = set(schema.definitions)
    while found := {name for name in unsure - ending if _can_end(schema.definitions[name], ending)}:
        check_time()
        ending |= found
        unsure = set().union(*(users[name] for name in found))
    endless = [node for node in schema.nodes() if "$ref" in node and node["$ref"] not in ending]
    if endless and not _can_end(schema.root, ending):
        raise OptionError(f"{what} cannot be enforced: {endless[0].place} has no value, or must contain itself")
    for node in endless:
        node.clear()
        node["enum"] = []


def has_no_value(part: Subschema) -> bool:
    return part is False or (isinstance(part, Node) and part.get("enum") == [])


def _can_end(node: Subschema, ending: Collection[str]) -> bool:
    if not isinstance(node, Node) or has_no_value(node):
        return node is True
    if "$ref" in node and node["$ref"] not in ending:
        return False
    for keyword, combine in (("allOf", all), ("anyOf", any), ("oneOf", any)):
        if keyword in node and not combine(_can_end(branch, ending) for branch in node[keyword]):
            return False
    items, least = node.get("items", True), node.get("minItems", 0)
    first, rest = (items, node.get("additionalItems", True)) if isinstance(items, list) else ([], items)
    needed = {
        "object": [node.get("properties", {}).get(name, True) for name in node.get("required", ())],
        "array": [*node.get("prefixItems", first), rest][:least],
    }
    return any(all(_can_end(part, ending) for part in needed.get(kind, ())) for kind in set(node.types) or ["any"])
