"""The bodies of requests for chat completions and completions."""

from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import ConfigDict, Field

from forerun.frontend.chat import ChatJob, Function, call_message
from forerun.sampling import SamplingParams
from forerun.server import limits
from forerun.server.bodies import (
    UNLIMITED,
    Body,
    FailFast,
    FewMessages,
    FewTools,
    Ignored,
    LogprobCount,
    Request,
    Sampling,
    Tokens,
    ToolName,
    Truncation,
    lower_role,
    refusal,
    rename,
)
from forerun.server.errors import ApiError
from forerun.server.parts import Content, Text, for_template, without_media

Prompt = str | list[int]

_TEMPLATE_ARGUMENTS = ("add_generation_prompt", "continue_final_message", "enable_thinking", "documents")


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    model_config = ConfigDict(extra="allow")  # they go to the template; clients send back all that they got

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    tool_calls: Annotated[list[ToolCall], FailFast] | None = None
    function_call: CalledFunction | None = None
    audio: None = None

    OTHER_NAMES = ("tool_call_id",)

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if (fields := lower_role(fields)).get("role") in ("tool", "function"):
            fields["content"] = without_media(fields.get("content"))
        return fields

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True, exclude={"function_call", "content"})
        if self.content is not None:
            message["content"] = for_template(self.content)
        if self.function_call:
            name, arguments = self.function_call.name, self.function_call.arguments
            message["tool_calls"] = [call_message(name, name, arguments)]
        if self.role == "function":
            message |= {"role": "tool", "tool_call_id": message.get("name")}
        if self.content is None and self.role in ("assistant", "tool", "function"):
            message["content"] = message.get("refusal", "")
        return message


class FunctionName(Body):
    name: ToolName


class FunctionDefinition(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def function(self) -> Function:
        return Function(self.name, self.description, self.parameters, self.strict)


class Tool(Body):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedTool], FewTools]


class ToolChoice(Body):
    type: Literal["function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = False  # if not, what cannot be enforced is ignored


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "schema" in fields:  # as llama.cpp takes it
            fields |= {"type": "json_schema", "json_schema": {"schema": fields.pop("schema")}}
        if (fields.get("type") == "json_schema") != ("json_schema" in fields):
            raise refusal("it has a json_schema if, and only if, that is its type")
        return fields

    @property
    def definition(self) -> dict[str, Any] | None:
        return self.json_schema.definition if self.json_schema else None if self.type == "text" else {"type": "object"}


class Prediction(Body):
    type: Literal["content"] = "content"
    content: Text


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Ignored = None


class ChatStreamOptions(StreamOptions):
    include_drafts: bool = False


class Generation(Request, Sampling):
    stream: bool = False
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    skip_special_tokens: bool = True
    user: Ignored = None

    @property
    def is_strict(self) -> bool:
        named = self.response_format and self.response_format.json_schema
        return named.strict if named else True

    def own_params(self, **own: Any) -> SamplingParams:
        content = self.prediction.content if self.prediction else None
        prediction = "".join(part.text for part in content) if isinstance(content, list) else content
        return self.params(
            self.response_format.definition if self.response_format else None, prediction=prediction, **own
        )


class Conversation(Request):
    messages: Annotated[list[Message], FewMessages] = []
    tools: Annotated[list[Tool], FewTools] = []
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    truncation: Truncation = "disabled"

    OTHER_NAMES: ClassVar[tuple[str, ...]] = (*_TEMPLATE_ARGUMENTS, "reasoning", "thinking")

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name in _TEMPLATE_ARGUMENTS:
            if name in fields and isinstance(kwargs := fields.get("chat_template_kwargs", {}), dict):
                fields["chat_template_kwargs"] = {name: fields.pop(name)} | kwargs
        if isinstance(reasoning := fields.get("reasoning"), dict):  # as OpenRouter takes it
            del fields["reasoning"]
            effort = "none" if reasoning.get("enabled") is False else reasoning.get("effort")
            asked = {"reasoning_effort": effort, "thinking_token_budget": reasoning.get("max_tokens")}
            fields = {name: value for name, value in asked.items() if value is not None} | fields
        if isinstance(thinking := fields.get("thinking"), dict):  # as DeepSeek and GLM take it
            del fields["thinking"]
            fields.setdefault("reasoning_effort", "none" if thinking.get("type") == "disabled" else "default")
            fields.setdefault("thinking_token_budget", thinking.get("budget_tokens"))
        return super().normalise(fields)

    def job(self, params: SamplingParams) -> ChatJob:
        messages = [message.for_template() for message in self.messages]
        tools = [tool.function.function() for tool in self.tools]
        return ChatJob(
            messages,
            params,
            tools,
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            truncates=self.truncation == "auto",
        )


class ChatRequest(Conversation, Generation):
    messages: Annotated[list[Message], Field(min_length=1), FewMessages]
    stream_options: ChatStreamOptions | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[list[FunctionDefinition], FewTools] = []  # the older form of tools
    modalities: Annotated[list[Literal["text"]], FailFast] | None = None

    metadata: Ignored = None
    safety_identifier: Ignored = None
    prompt_cache_key: Ignored = None
    store: Ignored = None
    service_tier: Ignored = None
    verbosity: Ignored = None

    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = Sampling.UNSUPPORTED | {
        **dict.fromkeys(["audio", "web_search_options", "chat_template"], ()),
        **dict.fromkeys(["echo", "add_special_tokens"], (False,)),
    }

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if isinstance(fields.get("function_call"), dict):
            fields["function_call"] = {"function": fields["function_call"]}
        rename(fields, "function_call", "tool_choice")
        if fields.get("max_completion_tokens") == -1:
            del fields["max_completion_tokens"]
        return super().normalise(fields)

    @property
    def replies(self) -> int:
        return int(self.n)

    def whole_job(self) -> ChatJob:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        if len({self.max_completion_tokens, self.max_tokens} - {None, UNLIMITED}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ; give one", param="max_tokens")
        if self.functions and self.tools:
            raise ApiError("give tools or functions, and not both", param="functions")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        job = self.job(self.own_params(max_tokens=self.max_completion_tokens, logprobs=logprobs))
        job.tools = job.tools or [one.function() for one in self.functions]
        job.parallel = self.parallel_tool_calls and not self.functions
        job.is_strict, job.shows_special = self.is_strict, not self.skip_special_tokens
        if not isinstance(choice := self.tool_choice, ToolChoice):
            job.calls = choice
        elif choice.type == "function" and choice.function:
            job.calls, job.allowed, job.parallel = "required", [choice.function.name], False
        elif choice.type == "allowed_tools" and choice.allowed_tools:
            job.calls, job.allowed = (
                choice.allowed_tools.mode,
                [one.function.name for one in choice.allowed_tools.tools],
            )
        else:
            raise ApiError(f"tool_choice.{choice.type} is missing", param="tool_choice")
        return job


class CompletionRequest(Generation):
    prompt: str | Tokens | Annotated[list[str | Tokens], Field(max_length=limits.MAX_PROMPTS, fail_fast=True)]
    stream_options: StreamOptions | None = None
    echo: bool = False
    logprobs: LogprobCount | None = None
    best_of: int | None = None
    suffix: str = ""

    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = Sampling.UNSUPPORTED | {
        "add_special_tokens": (True,),
        "prompt_embeds": (),
    }

    @property
    def prompts(self) -> list[Prompt]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return cast(list[Prompt], [self.prompt] if is_one else self.prompt)

    @property
    def replies(self) -> int:
        return len(self.prompts) * int(self.n)
