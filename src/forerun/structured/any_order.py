"""A grammar for JSON in which an object's properties may come in any order.

llguidance's own keeps them in the schema's order, so a model that writes a later property first loses an earlier,
optional one. Objects, and the arrays and unions around them, are therefore written out here. All else is llguidance's.
"""

from collections.abc import Callable
from typing import Any

from forerun.structured.grammar import LOOSE_LAYOUT, json_rule, text_rule
from forerun.structured.json_schema import Node, Schema, Subschema
from forerun.structured.rewrites import has_no_value

MOST_REQUIRED = 64  # the bits in a rule's parameter, which records the properties written so far
_MOST_REPEATS = 2**31 - 1  # that Lark can count
_OWN_KEYWORDS = {
    "object": {"type", "properties", "required", "additionalProperties"},
    "array": {"type", "items", "minItems", "maxItems"},
}
_ANY_NAME = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'


def any_order_rule(schema: Schema, check_time: Callable[[], object], loose: bool = False) -> str:
    colon, comma = (f"/{mark} ?/" if loose else f'"{mark} "' for mark in ":,")
    rules: dict[Any, str] = {}  # by the id of a node, or the text of one that is left to llguidance
    lines: list[str] = []
    queue: list[tuple[str, Node]] = []

    def rule_for(part: Subschema) -> str:
        check_time()
        if isinstance(part, Node) and _is_written_out(part):
            if id(part) not in rules:
                rules[id(part)] = f"value{len(rules)}"
                queue.append((rules[id(part)], part))
            return rules[id(part)]
        if (text := json_rule(schema.standalone(part), **LOOSE_LAYOUT if loose else {})) not in rules:
            rules[text] = f"value{len(rules)}"
            lines.append(f"{rules[text]}: {text}")
        return rules[text]

    lines.append(f"start: {rule_for(schema.root)}")
    for name, node in queue:  # it grows as it is read
        parts = [schema.definitions[node["$ref"]]] if "$ref" in node else node.get("anyOf") or node.get("allOf", [])
        forms = [rule_for(part) for part in parts if not has_no_value(part)]
        for kind in dict.fromkeys(node.types):
            if kind == "object":
                forms.append(_object(name, node, rule_for, lines, colon, comma))
            else:
                forms.append(repeated(rule_for(node["items"]), comma, node) if kind == "array" else '"null"')
        lines.append(f"{name}: {' | '.join(forms)}")
    return "%lark {\n" + "\n".join(lines) + "\n}"


def _is_written_out(node: Node) -> bool:
    if node.keys() == {"$ref"} or (node.keys() == {"allOf"} and len(node["allOf"]) == 1):
        return not any(map(has_no_value, node.get("allOf", ())))
    if node.keys() == {"anyOf"}:  # a union of scalars is one lexeme to llguidance
        return any(isinstance(one, Node) and "enum" not in one and _is_written_out(one) for one in node["anyOf"])
    kinds = set(node.types) - {"null"}
    if len(kinds) != 1 or not node.keys() <= _OWN_KEYWORDS.get(kind := kinds.pop(), set()):
        return False
    if kind == "array":
        least, most = node.get("minItems", 0), node.get("maxItems", _MOST_REPEATS)
        has_items = isinstance(items := node.get("items"), Node) and _is_written_out(items)
        return has_items and max(least, 1) <= most <= _MOST_REPEATS
    properties, required = node.get("properties", {}), set(node.get("required", ()))
    is_sound = all(name in properties and not has_no_value(properties[name]) for name in required)
    return is_sound and len(required) <= MOST_REQUIRED


def repeated(item: str, comma: str, array: Node) -> str:
    least, most = array.get("minItems", 0), array.get("maxItems")
    if most == 0:
        return '"[" "]"'
    more = "" if most == 1 else f"({comma} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
    return f'"[" ({item} {more}){"?" if least == 0 else ""} "]"'


def in_any_order(
    name: str, members: list[str], free: str | None, required: int, lines: list[str], start: str, end: str, comma: str
) -> str:
    """The first members are required, and take the lowest bits. Those beyond the last bit can be written twice."""
    once, freely = members[:MOST_REQUIRED], members[MOST_REQUIRED:] + ([free] if free else [])
    empty = f"{start} {end}" if start else '""'
    if not (once or freely):
        return empty
    ways = [f"{member} {name}_more::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(once)]
    ways += [f"{member} {name}_more::_" for member in freely]
    is_whole = f" %if is_ones([0:{required}])" if required else ""
    has_more = "" if freely else f" %if not(is_ones([0:{len(once)}]))"
    lines.append(f"{name}_member::_: " + "\n  | ".join(ways))
    lines.append(f"{name}_more::_: {end or empty}{is_whole}\n  | {comma} {name}_member::_{has_more}")
    return f"{start} {name}_member::0" + ("" if required else f" | {empty}")


def _object(
    name: str, node: Node, rule_for: Callable[[Subschema], str], lines: list[str], colon: str, comma: str
) -> str:
    properties, required = node.get("properties", {}), dict.fromkeys(node.get("required", ()))
    keys = {key: text_rule(text_rule(key)) for key in required | properties}
    members = [f"{keys[key]} {colon} {rule_for(properties[key])}" for key in keys if not has_no_value(properties[key])]
    free = None
    if not has_no_value(other := node.get("additionalProperties", True)):
        lines.append(f"{name.upper()}: {_ANY_NAME}" + (f" & ~({' | '.join(keys.values())})" if keys else ""))
        free = f"{name.upper()} {colon} {rule_for(other)}"
    return in_any_order(name, members, free, len(required), lines, '"{"', '"}"', comma)
