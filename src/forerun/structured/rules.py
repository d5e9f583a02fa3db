"""Turns a request's schema or pattern into a Lark rule that is known to compile, or says which part of it will not."""

import bisect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from forerun.errors import OptionError
from forerun.structured.any_order import any_order_rule
from forerun.structured.grammar import LOOSE_LAYOUT, json_rule
from forerun.structured.json_schema import Node, Schema, read_schema
from forerun.structured.plain import is_plain
from forerun.structured.rewrites import rewrite
from forerun.structured.sandbox import Sandbox, llguidance
from forerun.utils.log import notice_once

# These only hold a schema together, so a fault is put down to some other keyword.
_STRUCTURE = {"$ref", "allOf", "anyOf", "properties", "additionalProperties", "items", "prefixItems", "additionalItems"}
_NEVER_PASSED_OVER = {"type", "const", "enum", "required"}
_PATTERN_PIECES = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)


def checked_rule(what: str, rule: str, sandbox: Sandbox) -> str:
    if fault := sandbox.fault_of_rule(rule):
        raise OptionError(f"{what} cannot be enforced: {fault}")
    return rule


def schema_rule(
    what: str,
    given: dict[str, Any],
    sandbox: Sandbox,
    *,
    strict: bool = True,
    any_order: bool = False,
    loose: bool = False,
) -> str:
    """Unless it is `strict`, a keyword that cannot be enforced is ignored, with a notice."""
    llguidance()
    options = given["x-guidance"] if isinstance(given.get("x-guidance"), dict) else {}
    schema = read_schema(what, given)
    rewrite(what, schema, lambda part: not sandbox.fault_of_rule(json_rule(part)), sandbox.seconds_left)
    any_order, needs_trial = any_order and not options, bool(options) or not is_plain(schema)
    if any_order:
        rule = any_order_rule(schema, sandbox.seconds_left, loose)
        if not (needs_trial and sandbox.fault_of_rule(rule)):
            return rule

    def rule_of(schema: Schema) -> str:
        return json_rule(schema.standalone(schema.root), **(LOOSE_LAYOUT if loose else {}) | options)

    if needs_trial:
        schema = _enforceable(what, schema, lambda part: sandbox.fault_of_rule(rule_of(part)), strict)
    if any_order:
        if not (fault := sandbox.fault_of_rule(rule := any_order_rule(schema, sandbox.seconds_left, loose))):
            return rule
        notice_once(f"in {what}, properties must come in the schema's order, since for one of them {fault}")
    return rule_of(schema)


def _enforceable(what: str, schema: Schema, fault_of: Callable[[Schema], str], strict: bool) -> Schema:
    while fault := fault_of(schema):
        if not (culprit := _first_culprit(schema, fault_of)):
            raise OptionError(f"{what} cannot be enforced: {fault}")
        node, keyword, fault = culprit
        if strict or keyword in _NEVER_PASSED_OVER:
            raise OptionError(f"{what} cannot be enforced, because of {keyword} in {node.place}: {fault}")
        # What fails by itself fails wherever it stands, so it need not be found again.
        alone = schema._replace(root=Node({key: node[key] for key in ("type", keyword) if key in node}))
        alike = [one for one in schema.nodes() if _have_same(one, node, "type", keyword)] if fault_of(alone) else [node]
        others = f" and {len(alike) - 1} more" if len(alike) > 1 else ""
        if keyword == "pattern" and (rest := _without_look_around(node[keyword])) != node[keyword]:
            notice_once(f"in {what}, the look-around in the pattern of {node.place}{others} is not enforced")
            for one in alike:
                one[keyword] = rest
        else:
            notice_once(f"in {what}, {keyword} in {node.place}{others} is not enforced: {fault}")
            schema = schema.without({(id(one), keyword) for one in alike})
    return schema


def _first_culprit(schema: Schema, fault_of: Callable[[Schema], str]) -> tuple[Node, str, str] | None:
    """Takes all keywords out, and finds the first whose return brings a fault. None if it fails without any."""
    # Types come first, since they decide which of the others apply, and what could be passed over comes last.
    keywords = [(node, key) for node in schema.nodes() for key in node if key not in _STRUCTURE]
    keywords.sort(key=lambda pair: (pair[1] != "type", pair[1] not in _NEVER_PASSED_OVER))

    def fault_with(count: int) -> str:
        return fault_of(schema.without({(id(node), key) for node, key in keywords[count:]}))

    with suppress(OptionError):  # the time has run out, and the fault is known if its place is not
        if not fault_with(0):
            count = bisect.bisect(range(len(keywords)), False, lo=1, key=lambda count: bool(fault_with(count)))
            return *keywords[count - 1], fault_with(count)
    return None


def _have_same(a: Node, b: Node, *keywords: str) -> bool:
    return all(a.get(key) == b.get(key) for key in keywords)


def whole_text_pattern(pattern: str) -> str:
    """A schema's pattern may match anywhere in a text, unless it has anchors. A grammar's must match all of it."""
    branches, depth = [list[str]()], 0
    for piece in _PATTERN_PIECES.findall(pattern):
        depth += piece.startswith("(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    started = (one[1:] if one[:1] == ["^"] else ["(?s:.*)", *one] for one in branches)
    return "|".join("".join(one[:-1] if one[-1:] == ["$"] else [*one, "(?s:.*)"]) for one in started)


def _without_look_around(pattern: str) -> str:
    """It matches all that the pattern did, and more."""
    kept, depth = [], 0  # within a look-around
    for piece in _PATTERN_PIECES.findall(pattern):
        if piece.startswith("(?") or (depth and piece == "("):
            depth += 1
        elif depth:
            depth -= piece == ")"
        else:
            kept.append(piece)
    return "".join(kept)
