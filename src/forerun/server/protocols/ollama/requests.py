"""The bodies of Ollama's requests, and the jobs that they stand for."""

from typing import Annotated, Any, ClassVar, Literal

from forerun.server.bodies import (
    Body,
    FailFast,
    FewMessages,
    FewTools,
    LogprobCount,
    Request,
    Sampling,
    Tokens,
    not_text,
    rename,
)
from forerun.server.chat import ChatJob, call_message
from forerun.server.errors import ApiError
from forerun.server.protocols.openai.requests import Tool, ToolCall
from forerun.server.reply import Fields
from forerun.structured.checks import MAX_SCHEMA_DEPTH


def _standard(schema: Any, depth: int = MAX_SCHEMA_DEPTH) -> Any:
    """Ollama's clients write several types as "integer, string", and a missing keyword as null."""
    if not (isinstance(schema, dict) and depth):
        return schema
    kept = {
        key: _standard(one, depth - 1) for key, one in schema.items() if one is not None or key in ("const", "default")
    }
    return (
        kept | {"type": kind.replace(" ", "").split(",")}
        if isinstance(kind := kept.get("type"), str) and "," in kind
        else kept
    )


class Options(Sampling):
    n: Literal[1] = 1

    @classmethod
    def respelt(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("seed") == -1:  # any
            del fields["seed"]
        return super().respelt(fields)


class WithoutImages(Body):
    @classmethod
    def respelt(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.pop("images", None):
            raise not_text("images")
        return fields


class OllamaMessage(WithoutImages):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str | None = None
    tool_calls: Annotated[list[ToolCall], FailFast] = []
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaRequest(Request, WithoutImages):
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    options: Options = Options()
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0

    def _job(self, messages: list[Fields]) -> ChatJob:
        schema = self.format if isinstance(self.format, dict) else {"type": "object"} if self.format else None
        params = self.options.params(schema, logprobs=self.top_logprobs if self.logprobs else None)
        if self.think is True:  # at the template's own effort
            return ChatJob(messages, params, template_kwargs={"enable_thinking": True})
        return ChatJob(messages, params, reasoning_effort="none" if self.think is False else self.think)


class OllamaChatRequest(OllamaRequest):
    messages: Annotated[list[OllamaMessage], FewMessages] = []
    tools: Annotated[list[Tool], FewTools] = []

    @property
    def replies(self) -> int:
        return int(bool(self.messages))

    def job(self) -> ChatJob:
        """Some templates pair calls and results by ids, which this protocol may leave out."""
        messages: list[Fields] = []
        waiting: dict[str, str] = {}  # the names of the calls that have no result yet, by id
        for number, one in enumerate(self.messages):
            messages.append({"role": one.role, "content": one.content, "reasoning": one.thinking})
            if one.tool_calls:
                calls = {call.id or f"call_{number}_{at}": call.function for at, call in enumerate(one.tool_calls)}
                messages[-1]["tool_calls"] = [call_message(id_, f.name, f.arguments) for id_, f in calls.items()]
                waiting = {id_: function.name for id_, function in calls.items()}
            elif one.role == "tool":
                fitting = (id_ for id_, name in waiting.items() if one.tool_name in (None, name))
                messages[-1]["tool_call_id"] = call_id = one.tool_call_id or next(fitting, f"call_{number}")
                waiting.pop(call_id, None)
        job = self._job(messages)
        functions = (tool.function.function() for tool in self.tools)
        job.tools = [one._replace(parameters=_standard(one.parameters)) for one in functions]
        if (last := self.messages[-1]).role == "assistant" and last.content and not last.tool_calls:
            job.template_kwargs = {**job.template_kwargs, "continue_final_message": True}
        return job


class OllamaGenerateRequest(OllamaRequest):
    prompt: str = ""
    system: str = ""
    raw: bool = False
    context: Tokens = []

    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {"suffix": ("",), "template": ("",)}

    @property
    def replies(self) -> int:
        return int(bool(self.prompt))

    def job(self) -> ChatJob:
        if self.raw and self.system:
            raise ApiError("a raw prompt has no system message; put it in the prompt", param="system")
        system = [{"role": "system", "content": self.system}] if self.system else []
        job = self._job([*system, {"role": "user", "content": self.prompt}])
        job.context = self.context
        return job


class ShowRequest(Request):
    @classmethod
    def respelt(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = {name: value for name, value in fields.items() if value != ""}
        rename(fields, "name", "model")
        return fields
