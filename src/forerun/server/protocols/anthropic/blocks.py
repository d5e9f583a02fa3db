"""The blocks of Anthropic's messages, and the messages that they are to a template."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from forerun.frontend.chat import Function, call_message
from forerun.server.bodies import Body, FailFast, ToolName, lower_role, refusal
from forerun.server.parts import (
    ImagePart,
    ResultContent,
    Text,
    TextPart,
    decoded,
    for_template,
    joined,
    left_out,
    not_text,
    record_of,
)
from forerun.server.reply import Fields
from forerun.server.tool_search import ToolSet

_IN_RESULTS = ("text", "image", "document", "search_result", "tool_reference")


class ClientTool(Body):
    type: Literal["custom", "search"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False
    defer_loading: bool = False

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if str(kind := fields.get("type", "custom")).startswith("tool_search_tool_"):  # it would run on the server
            return fields | {"type": "search", "input_schema": {}}
        if kind != "custom":
            raise refusal(f"Forerun has no built-in tools, such as {kind!a:.40}; turn it off in the client", "type")
        return fields

    def function(self) -> Function:
        return Function(self.name, self.description, self.input_schema, self.strict or None)


class Thought(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class Source(Body):
    type: Literal["text", "content"]
    media_type: str | None = None
    data: str = ""
    content: ResultContent = ""

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if not _is_text(fields):
            raise not_text("type")
        if fields.get("type") == "base64":
            return fields | {"type": "text", "data": decoded(str(fields.get("data", "")))}
        return fields


def _is_text(source: dict[str, Any]) -> bool:
    kind = source.get("type")
    return kind in ("text", "content") or (kind == "base64" and str(source.get("media_type")).startswith("text/"))


class Document(Body):
    type: Literal["document"]
    source: Source
    title: str | None = None
    context: str | None = None

    @property
    def parts(self) -> list[str | TextPart | ImagePart]:
        content = [self.source.content] if isinstance(self.source.content, str) else self.source.content
        return [part for part in (self.title, self.context, self.source.data, *content) if part] or [""]


class SearchResult(Body):
    type: Literal["search_result"]
    source: str
    title: str
    content: Text

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.source, joined(self.content)]))


class ToolReference(Body):
    type: Literal["tool_reference"]
    tool_name: ToolName


class ToolByName(Body):
    type: Literal["tool_reference"]
    name: ToolName


class ToolInFull(Body):
    type: Literal["tool_definition"]
    definition: ClientTool


class ToolAddition(Body):
    type: Literal["tool_addition"]
    tool: Annotated[ToolByName | ToolInFull, Field(discriminator="type")]


class ToolRemoval(Body):
    type: Literal["tool_removal"]
    tool: ToolByName


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


def _is_binary_document(block: Any) -> bool:
    source = block.get("source") if isinstance(block, dict) and block.get("type") == "document" else None
    return isinstance(source, dict) and not _is_text(source)


def _in_a_result(block: Any) -> Any:
    if not isinstance(block, dict):
        return block
    if (kind := block.get("type") or "text") == "browser_state":
        return {"type": "text", "text": record_of(block)}
    if kind not in _IN_RESULTS or _is_binary_document(block):
        return {"type": "text", "text": left_out(kind)}
    return block | {"type": kind}


ResultBlock = Annotated[
    TextPart | ImagePart | Document | SearchResult | ToolReference,
    Field(discriminator="type"),
    BeforeValidator(_in_a_result),
]


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Annotated[list[ResultBlock], FailFast] = ""
    is_error: bool = False


def _in_a_turn(block: Any) -> Any:
    kind = str(block.get("type")) if isinstance(block, dict) else ""
    if kind == "compaction":  # a summary of what came before
        return {"type": "text", "text": block.get("content") or ""}
    if kind.endswith(("_tool_use", "_tool_result")):
        return {"type": "text", "text": record_of(block)}
    return block


ContentBlock = Annotated[
    TextPart
    | ImagePart
    | Thought
    | ToolUse
    | ToolResult
    | Document
    | SearchResult
    | ToolReference
    | ToolAddition
    | ToolRemoval,
    Field(discriminator="type"),
    BeforeValidator(_in_a_turn),
]


def _content_of(blocks: str | Iterable[Body], tools: ToolSet) -> str | list[dict[str, str]]:
    def parts() -> Iterator[str | TextPart | ImagePart]:
        for block in blocks:
            if isinstance(block, TextPart | ImagePart):
                yield block
            elif isinstance(block, Document):
                yield from block.parts
            elif isinstance(block, SearchResult):
                yield block.text
            elif isinstance(block, ToolReference):
                yield tools.load(block.tool_name)
            elif isinstance(block, ToolAddition):
                tool = block.tool
                yield tools.load(tool.name) if isinstance(tool, ToolByName) else tools.add(tool.definition.function())
            elif isinstance(block, ToolRemoval):
                yield tools.remove(block.tool.name)

    return for_template(blocks if isinstance(blocks, str) else parts())


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[ContentBlock], FailFast]

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A file that a tool has read may stand beside its result."""
        blocks = fields.get("content")
        if isinstance(blocks, list) and any(isinstance(one, dict) and "tool_use_id" in one for one in blocks):
            fields["content"] = [_in_a_result(one) if _is_binary_document(one) else one for one in blocks]
        return lower_role(fields)

    def messages(self, tools: ToolSet) -> Iterator[Fields]:
        """Each result is a message of its own to a template."""
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
            return
        results = [block for block in self.content if isinstance(block, ToolResult)]
        for result in results:
            content = _content_of(result.content, tools)
            if result.is_error:
                content = (
                    f"Error: {content}" if isinstance(content, str) else [{"type": "text", "text": "Error:"}, *content]
                )
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if len(results) < len(self.content) or not results:
            calls = [call_message(one.id, one.name, one.input) for one in self.content if isinstance(one, ToolUse)]
            yield {
                "role": self.role,
                "content": _content_of(self.content, tools),
                "reasoning": "\n".join(one.thinking for one in self.content if isinstance(one, Thought)) or None,
                "tool_calls": calls or None,
            }
