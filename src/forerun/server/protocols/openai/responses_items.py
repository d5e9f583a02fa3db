"""The items of a request to `/v1/responses`, and the conversation that they spell."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from forerun.frontend.chat import call_message
from forerun.server.bodies import Body, lower_role, refusal
from forerun.server.parts import Content, ImagePart, ResultContent, Text, TextPart, for_template, joined, record_of
from forerun.server.protocols.openai.responses_tools import FREE_INPUT, SEARCH, Tools, callable_tools, qualified
from forerun.server.reply import Fields
from forerun.server.tool_search import ToolSet

# OpenAI runs these itself, and one item has both the call and its result.
_HOSTED = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
)


def _compact(content: Content) -> Content:
    """So that a stored conversation holds parts only where it has pictures."""
    return text if isinstance(text := for_template(content), str) else content


Joined = Annotated[Text, AfterValidator(joined)]


class Item(Body):
    id: str | None = None
    status: str | None = None


class MessageItem(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Content, AfterValidator(_compact)]

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return lower_role(fields)


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Joined = ""
    summary: Joined = ""


class CallItem(Item):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""


class BuiltInCall(Item):
    """Of a tool that OpenAI defines and the client runs. To the model it is a function's."""

    type: Literal["tool_search_call", "local_shell_call", "shell_call", "apply_patch_call", "computer_call"]
    call_id: str
    arguments: Any = None

    OTHER_NAMES = ("execution",)

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name in ("action", "operation"):
            if name in fields:
                fields["arguments"] = fields.pop(name)
        if "actions" in fields:
            fields["arguments"] = {"actions": fields.pop("actions")}
        return fields


class OutputItem(Item):
    type: Literal[
        "function_call_output",
        "custom_tool_call_output",
        "local_shell_call_output",
        "shell_call_output",
        "apply_patch_call_output",
        "computer_call_output",
    ]
    call_id: str
    output: Annotated[ResultContent, AfterValidator(_compact)] = ""

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        kind, output = fields.get("type"), fields.get("output")
        if kind == "local_shell_call_output":
            fields.setdefault("call_id", fields.get("id"))
        elif kind == "apply_patch_call_output":
            fields.setdefault("output", fields.get("status", ""))
        elif kind == "shell_call_output" and isinstance(output, list):
            fields["output"] = json.dumps(output, ensure_ascii=False)
        return fields | {"output": [output]} if isinstance(output, dict) else fields


class FoundTools(Item):
    type: Literal["tool_search_output", "additional_tools"]
    call_id: str | None = None
    role: str | None = None
    tools: Tools = []

    OTHER_NAMES = ("execution",)


class Reference(Item):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    if not (kind := item.get("type")):
        return item | {"type": "message" if "role" in item else "item_reference"}
    if kind in _HOSTED or (kind == f"{SEARCH}_call" and not item.get("call_id")):
        return {"type": "message", "role": "assistant", "content": record_of(item)}
    if kind == "compaction":
        raise refusal("only OpenAI can read a compacted conversation; start a new one", "type")
    return item


AnyItem = Annotated[
    MessageItem | ReasoningItem | CallItem | BuiltInCall | OutputItem | FoundTools | Reference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]
ITEMS = TypeAdapter(list[AnyItem])


def messages_of(items: Iterable[Item], tools: ToolSet) -> Iterator[Fields]:
    """A reply's reasoning, text and calls are items in a row, and one message to a template."""
    for is_reply, run in itertools.groupby(items, _is_the_models):
        if is_reply:
            yield _reply_of(list(run))
            continue
        for item in run:
            if isinstance(item, MessageItem):
                yield {"role": item.role, "content": for_template(item.content)}
            elif isinstance(item, OutputItem):
                yield {"role": "tool", "tool_call_id": item.call_id, "content": for_template(item.output)}
            elif isinstance(item, FoundTools):
                found = (tool.function(qualified(space, tool.name)) for space, tool in callable_tools(item.tools))
                speaker = {"role": "tool", "tool_call_id": item.call_id} if item.call_id else {"role": "developer"}
                yield speaker | {"content": "\n".join(map(tools.add, found)) or "No tool was found."}


def _is_the_models(item: Item) -> bool:
    is_said = isinstance(item, MessageItem) and item.role == "assistant"
    return is_said or isinstance(item, ReasoningItem | CallItem | BuiltInCall)


def _reply_of(items: list[Item]) -> Fields:
    parts: list[str | TextPart | ImagePart] = []
    thoughts, calls = [], []
    for item in items:
        if isinstance(item, MessageItem):
            parts += [item.content] if isinstance(item.content, str) else item.content
        elif isinstance(item, ReasoningItem):
            thoughts.append(joined(item.content or item.summary))
        elif isinstance(item, CallItem):
            arguments = item.arguments if item.type == "function_call" else {FREE_INPUT: item.input}
            calls.append(call_message(item.call_id, qualified(item.namespace, item.name), arguments))
        elif isinstance(item, BuiltInCall):
            arguments = item.arguments if isinstance(item.arguments, str | dict) else {}
            calls.append(call_message(item.call_id, item.type.removesuffix("_call"), arguments))
    more = {"reasoning": "".join(thoughts), "tool_calls": calls}
    content = for_template(filter(None, parts))
    return {"role": "assistant", "content": content} | {name: value for name, value in more.items() if value}
