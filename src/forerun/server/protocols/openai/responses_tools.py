"""The tools of a request to `/v1/responses`."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from forerun.frontend.chat import Function
from forerun.server.bodies import Body, FewTools, ManyTools, ToolName, refusal
from forerun.utils.log import notice_once

FREE_INPUT = "input"  # a custom tool is offered to the model as a function with this one string
SEARCH = "tool_search"  # a type of tool, and the function that it is to the model
_FREE_PARAMETERS = {"type": "object", "properties": {FREE_INPUT: {"type": "string"}}, "required": [FREE_INPUT]}


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class CallableTool(Body):
    type: Literal["function", "custom"]
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, str] = {}
    defer_loading: bool = False

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if (kind := fields.get("type")) == SEARCH:
            return fields | {"name": SEARCH}
        if kind not in (None, "function", "custom", "namespace"):
            raise refusal(f"Forerun runs no tools of its own, such as {kind!a:.40}; turn it off in the client", "type")
        return fields if kind == "function" else {name: one for name, one in fields.items() if name != "parameters"}

    def function(self, name: str) -> Function:
        if self.type != "custom":
            return Function(name, self.description, self.parameters, self.strict or None)
        if grammar := self.format.get("definition"):
            notice_once("the grammar of a custom tool is shown to the model, and is not enforced")
        description = "\n\n".join(
            filter(None, [self.description, grammar and f"Its input has this grammar:\n{grammar}"])
        )
        return Function(name, description, _FREE_PARAMETERS)


class ResponseTool(CallableTool):
    type: Literal["function", "custom", "namespace", "tool_search"]  # type: ignore[assignment]
    tools: Annotated[list[CallableTool], ManyTools] = []
    execution: Literal["server", "client"] = "server"  # of a search


Tools = Annotated[list[ResponseTool], ManyTools]


def callable_tools(tools: Iterable[ResponseTool]) -> Iterator[tuple[str | None, CallableTool]]:
    """Each with its namespace."""
    for tool in tools:
        if tool.type == "namespace":
            yield from ((tool.name, one) for one in tool.tools)
        elif tool.type != SEARCH or tool.execution == "client":
            yield None, tool


class ToolReference(Body):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: str | None = None


class AllowedReferences(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ToolReference], FewTools]
