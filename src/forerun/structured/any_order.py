"""A grammar for JSON in which an object's properties may come in any order.

llguidance's own keeps them in the schema's order, so a model that writes a later property first loses an earlier,
optional one. Objects, and the arrays and unions around them, are therefore written out here. All else is llguidance's.
"""

from collections.abc import Callable
from typing import Any

from forerun.structured.grammar import json_rule, text_rule
from forerun.structured.json_schema import Node, Schema, Subschema
from forerun.structured.rewrites import has_no_value

_BITS = 64  # in a rule's parameter, which records the properties written so far
_MOST_REPEATS = 2**31 - 1  # that Lark can count
_OWN_KEYWORDS = {
    "object": {"type", "properties", "required", "additionalProperties"},
    "array": {"type", "items", "minItems", "maxItems"},
}
_ANY_NAME = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'


def any_order_rule(schema: Schema, check_time: Callable[[], object]) -> str:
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
        if (text := json_rule(schema.standalone(part))) not in rules:
            rules[text] = f"value{len(rules)}"
            lines.append(f"{rules[text]}: {text}")
        return rules[text]

    lines.append(f"start: {rule_for(schema.root)}")
    for name, node in queue:  # it grows as it is read
        parts = [schema.definitions[node["$ref"]]] if "$ref" in node else node.get("anyOf") or node.get("allOf", [])
        forms = [rule_for(part) for part in parts if not has_no_value(part)]
        for kind in dict.fromkeys(node.types):
            if kind == "object":
                forms.append(_object(name, node, rule_for, lines))
            else:
                forms.append(_array(node, rule_for) if kind == "array" else '"null"')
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
    return is_sound and len(required) <= _BITS


def _array(node: Node, rule_for: Callable[[Subschema], str]) -> str:
    item, least, most = rule_for(node["items"]), node.get("minItems", 0), node.get("maxItems")
    more = "" if most == 1 else f'(", " {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
    return f'"[" ({item} {more}){"?" * (least == 0)} "]"'


def _object(name: str, node: Node, rule_for: Callable[[Subschema], str], lines: list[str]) -> str:
    """The required properties take the lowest bits. Optional ones beyond the last bit can be written twice."""
    properties, required = node.get("properties", {}), dict.fromkeys(node.get("required", ()))
    keys = {key: text_rule(text_rule(key)) for key in required | properties}
    possible = [key for key in keys if not has_no_value(properties[key])]
    members = [f'{keys[key]} ": " {rule_for(properties[key])}' for key in possible]
    once, freely = members[:_BITS], members[_BITS:]
    if not has_no_value(other := node.get("additionalProperties", True)):
        lines.append(f"{name.upper()}: {_ANY_NAME}" + (f" & ~({' | '.join(keys.values())})" if keys else ""))
        freely.append(f'{name.upper()} ": " {rule_for(other)}')
    if not (once or freely):
        return '"{" "}"'
    ways = [f"{member} {name}_more::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(once)]
    ways += [f"{member} {name}_more::_" for member in freely]
    is_whole = f" %if is_ones([0:{len(required)}])" if required else ""
    has_more = "" if freely else f" %if not(is_ones([0:{len(once)}]))"
    lines.append(f"{name}_member::_: " + "\n  | ".join(ways))
    lines.append(f'{name}_more::_: "}}"{is_whole}\n  | ", " {name}_member::_{has_more}')
    return f'"{{" {name}_member::0' + ("" if required else ' | "{" "}"')
