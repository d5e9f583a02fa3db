"""The body of a request to `/v1/messages`, and the job that it stands for."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from forerun.frontend.chat import ChatJob
from forerun.server.bodies import Body, FewMessages, ManyTools, OneReply, Stops, ToolName, rename
from forerun.server.errors import ApiError
from forerun.server.parts import Text
from forerun.server.protocols.anthropic.blocks import ClientTool, Turn
from forerun.server.tool_search import ToolSet
from forerun.utils.log import notice_once

# Claude Code starts its system prompt with this. It differs in each request, so no prefix could be reused after it.
# It ends with its line, or with its last `name=value;` if a proxy has joined the next block to it.
_BILLING_HEADER = re.compile(
    r"\s*x-anthropic-billing-header:(?:(?: *[\w.-]+=[^;\s]*;?)++ *|[^\r\n]*)[\r\n]*", re.IGNORECASE
)


class ToolPolicy(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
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
    tools: Annotated[list[ClientTool], ManyTools] = []
    tool_choice: ToolPolicy = ToolPolicy()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()

    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = OneReply.UNSUPPORTED | {"mcp_servers": ([],), "container": ()}
    OTHER_NAMES: ClassVar[tuple[str, ...]] = ("output_format",)

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "output_format" in fields and isinstance(config := fields.setdefault("output_config", {}), dict):
            config["output_format"] = fields.pop("output_format")
            rename(config, "output_format", "format")
        return super().normalise(fields)

    def job(self) -> ChatJob:
        choice, config = self.tool_choice, self.output_config
        if (choice.type == "tool") != bool(choice.name):
            raise ApiError("tool_choice has a name if, and only if, its type is tool", param="tool_choice")
        own = [tool for tool in self.tools if tool.type == "custom"]
        client_searches = len(own) == len(self.tools) and not all(tool.defer_loading for tool in own)
        tools = ToolSet(((tool.function(), tool.defer_loading) for tool in own), client_searches)
        messages = [{"role": "system", "content": text} for text in [_without_billing(self.system)] if text]
        messages += (message for turn in self.messages for message in turn.messages(tools))
        is_prefilled = self.messages[-1].role == "assistant"
        params = self.params(
            config.format.definition if config.format else None,
            stop=self.stop_sequences,
            thinking_token_budget=self.thinking.budget_tokens,
        )
        if is_prefilled and not messages[-1]["content"] and not messages[-1].get("tool_calls"):
            del messages[-1]
            is_prefilled = False
        job = ChatJob(
            messages,
            params,
            calls="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed=[choice.name] if choice.name else None,
            parallel=not (choice.disable_parallel_tool_use or choice.name),
            template_kwargs=({"continue_final_message": True} if is_prefilled else {}) | self.chat_template_kwargs,
            reasoning_effort="none" if self.thinking.type == "disabled" else config.effort or "default",
        )
        return tools.give_to(job)


def _without_billing(system: Text) -> str:
    kept = []
    for text in [system] if isinstance(system, str) else (part.text for part in system):
        if header := _BILLING_HEADER.match(text):
            notice_once("the billing header in a system prompt is left out, so that the prompt can be reused")
        if not header or (text := text[header.end() :]):
            kept.append(text)
    return "\n".join(kept)


class CountRequest(MessagesRequest):
    @property
    def replies(self) -> int:
        return 0
