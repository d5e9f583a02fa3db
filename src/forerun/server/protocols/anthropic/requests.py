"""The body of a request to `/v1/messages`, and the job that it stands for."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from forerun.server.bodies import (
    Body,
    FailFast,
    FewMessages,
    FewTools,
    OneReply,
    Stops,
    Text,
    TextPart,
    ToolName,
    joined,
    not_text,
    refusal,
    rename,
)
from forerun.server.chat import ChatJob, Function, call_message
from forerun.server.errors import ApiError
from forerun.server.reply import Fields
from forerun.utils.log import notice_once

# Claude Code starts its system prompt with this. It differs in each request, so no prefix could be reused after it.
_BILLING_HEADER = "x-anthropic-billing-header:"


class Thought(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Text = ""
    is_error: bool = False


def _only_text(block: Any) -> Any:
    if isinstance(block, dict) and block.get("type") in ("image", "document"):
        raise not_text("type")
    return block


ContentBlock = Annotated[
    TextPart | Thought | ToolUse | ToolResult, Field(discriminator="type"), BeforeValidator(_only_text)
]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[ContentBlock], FailFast]

    def messages(self) -> Iterator[Fields]:
        """Each result is a message of its own to a template."""
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
            return
        results = [block for block in self.content if isinstance(block, ToolResult)]
        for result in results:
            text = "Error: " * result.is_error + joined(result.content)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
        if len(results) < len(self.content) or not results:
            calls = [call_message(one.id, one.name, one.input) for one in self.content if isinstance(one, ToolUse)]
            yield {
                "role": self.role,
                "content": joined([block for block in self.content if isinstance(block, TextPart)]),
                "reasoning": "\n".join(one.thinking for one in self.content if isinstance(one, Thought)) or None,
                "tool_calls": calls or None,
            }


class ClientTool(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False

    @classmethod
    def respelt(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if (kind := fields.get("type", "custom")) != "custom":
            raise refusal(f"Forerun has no built-in tools, such as {kind!a:.40}; turn it off in the client", "type")
        return fields


class ToolPolicy(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputFormat(Body):
    type: Literal["json_schema"] = "json_schema"
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(OneReply):
    messages: Annotated[list[Turn], Field(min_length=1), FewMessages]
    system: Text = ""
    stop_sequences: Stops | None = None
    tools: Annotated[list[ClientTool], FewTools] = []
    tool_choice: ToolPolicy = ToolPolicy()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()

    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = OneReply.UNSUPPORTED | {"mcp_servers": ([],), "container": ()}

    @classmethod
    def respelt(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "output_format" in fields and isinstance(config := fields.setdefault("output_config", {}), dict):
            config["output_format"] = fields.pop("output_format")
            rename(config, "output_format", "format")
        return super().respelt(fields)

    def job(self) -> ChatJob:
        system, choice, config = self.system, self.tool_choice, self.output_config
        if isinstance(system, list) and system and system[0].text.startswith(_BILLING_HEADER):
            notice_once("the billing header in a system prompt is left out, so that the prompt can be reused")
            system = system[1:]
        if (choice.type == "tool") != bool(choice.name):
            raise ApiError("tool_choice has a name if, and only if, its type is tool", param="tool_choice")
        messages = [{"role": "system", "content": text} for text in [joined(system)] if text]
        messages += (message for turn in self.messages for message in turn.messages())
        is_prefilled = self.messages[-1].role == "assistant"
        params = self.params(
            config.format.definition if config.format else None,
            stop=self.stop_sequences,
            thinking_token_budget=self.thinking.budget_tokens,
        )
        if is_prefilled and not messages[-1]["content"] and not messages[-1].get("tool_calls"):
            del messages[-1]
            is_prefilled = False
        return ChatJob(
            messages,
            params,
            [Function(tool.name, tool.description, tool.input_schema, tool.strict or None) for tool in self.tools],
            "required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed=[choice.name] if choice.name else None,
            parallel=not (choice.disable_parallel_tool_use or choice.name),
            template_kwargs=({"continue_final_message": True} if is_prefilled else {}) | self.chat_template_kwargs,
            reasoning_effort="none" if self.thinking.type == "disabled" else config.effort or "high",
        )


class CountRequest(MessagesRequest):
    @property
    def replies(self) -> int:
        return 0
