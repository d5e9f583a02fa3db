"""The body of a request to `/v1/responses`, and the conversation that its items spell."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from forerun.server.bodies import (
    Body,
    FailFast,
    FewMessages,
    FewTools,
    LogprobCount,
    OneReply,
    Text,
    ToolName,
    joined,
    refusal,
)
from forerun.server.chat import Function, call_message
from forerun.server.reply import Fields
from forerun.utils.log import notice_once

FREE_INPUT = "input"  # a custom tool is offered to the model as a function with this one string
_FREE_PARAMETERS = {"type": "object", "properties": {FREE_INPUT: {"type": "string"}}, "required": [FREE_INPUT]}


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class Item(Body):
    id: str | None = None
    status: str | None = None


class MessageItem(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""


class CallItem(Item):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""


class OutputItem(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Text = ""


class Reference(Item):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if isinstance(item, dict) and not item.get("type"):
        return item | {"type": "message" if "role" in item else "item_reference"}
    return item


AnyItem = Annotated[
    MessageItem | ReasoningItem | CallItem | OutputItem | Reference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]
_ITEMS = TypeAdapter(list[AnyItem])


def messages_of(items: list[Fields]) -> list[Fields]:
    """A reply's reasoning, text and calls are items in a row, and one message to a template."""
    messages: list[Fields] = []
    for item in _ITEMS.validate_python(items):
        if isinstance(item, OutputItem):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": joined(item.output)})
            continue
        if isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": joined(item.content)})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        reply = messages[-1]
        if isinstance(item, CallItem):
            arguments = item.arguments if item.type == "function_call" else {FREE_INPUT: item.input}
            call = call_message(item.call_id, qualified(item.namespace, item.name), arguments)
            reply.setdefault("tool_calls", []).append(call)
        elif isinstance(item, ReasoningItem):
            reply["reasoning"] = reply.get("reasoning", "") + (joined(item.content) or joined(item.summary))
        elif isinstance(item, MessageItem):
            reply["content"] = "\n".join(filter(None, [reply["content"], joined(item.content)]))
    return messages


class CallableTool(Body):
    type: Literal["function", "custom"]
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, str] = {}

    @classmethod
    def respelt(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if (kind := fields.get("type")) not in (None, "function", "custom", "namespace"):
            raise refusal(f"Forerun runs no tools of its own, such as {kind!a:.40}; turn it off in the client", "type")
        return fields if kind == "function" else {name: one for name, one in fields.items() if name != "parameters"}

    def function(self, name: str) -> Function:
        if self.type == "function":
            return Function(name, self.description, self.parameters, self.strict or None)
        if grammar := self.format.get("definition"):
            notice_once(f"the grammar of the tool {name} is shown to the model, and is not enforced")
        description = "\n\n".join(
            filter(None, [self.description, grammar and f"Its input has this grammar:\n{grammar}"])
        )
        return Function(name, description, _FREE_PARAMETERS)


class ResponseTool(CallableTool):
    type: Literal["function", "custom", "namespace"]  # type: ignore[assignment]
    tools: Annotated[list[CallableTool], FewTools] = []


class ToolReference(Body):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: str | None = None


class AllowedReferences(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ToolReference], FewTools]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = True

    @classmethod
    def respelt(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if (fields.get("type") == "json_schema") != ("schema" in fields):
            raise refusal("it has a schema if, and only if, its type is json_schema")
        return fields


class TextOptions(Body):
    format: TextFormat = TextFormat()


class ReasoningOptions(Body):
    effort: str | None = None


class ResponseRequest(OneReply):
    input: str | Annotated[list[AnyItem], FewMessages] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Annotated[list[ResponseTool], FewTools] = []
    tool_choice: (
        Literal["none", "auto", "required"] | Annotated[ToolReference | AllowedReferences, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Annotated[list[str], FailFast] = []
    top_logprobs: LogprobCount | None = None
    metadata: dict[str, str] = {}

    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = OneReply.UNSUPPORTED | {
        **dict.fromkeys(["conversation", "prompt"], ()),
        "background": (False,),
    }

    def callable_tools(self) -> Iterator[tuple[str | None, CallableTool]]:
        """Each with its namespace."""
        for tool in self.tools:
            yield from ((tool.name, one) for one in tool.tools) if tool.type == "namespace" else [(None, tool)]
