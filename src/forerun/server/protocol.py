"""The bodies of requests. A null is an absent field, and a field that cannot be honoured is refused by name."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, field_validator, model_validator
from pydantic_core import PydanticCustomError

from forerun.sampling import MAX_LOGPROBS, SamplingParams
from forerun.server import limits

Stop = Annotated[str, Field(max_length=limits.MAX_STOP_CHARACTERS)]
# Lists fail fast, or a long one of the wrong kind would cost an error for each item.
Tokens = Annotated[list[int], Field(fail_fast=True)]
LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, fields: Any) -> Any:
        """Some clients write 12 as 12.0."""
        if not isinstance(fields, dict):
            return fields
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
            for name, value in fields.items()
            if value is not None
        }


class TextPart(Body):
    model_config = ConfigDict(extra="ignore")  # such as other services' hints for their caches

    type: Literal["text"]
    text: str

    @field_validator("type", mode="before")
    @classmethod
    def _only_text(cls, kind: Any) -> Any:
        if kind != "text":
            raise PydanticCustomError("not_text", "Forerun reads only text, and no image, sound or file")
        return kind


Parts = Annotated[list[TextPart], Field(fail_fast=True)]


class CalledFunction(Body):
    model_config = ConfigDict(extra="ignore")

    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Body):
    model_config = ConfigDict(extra="ignore")

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    model_config = ConfigDict(extra="allow")  # they go to the template; clients send back all that they got

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Parts | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    function_call: None = None
    audio: None = None


class FunctionName(Body):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # if not, what cannot be enforced is passed over


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Prediction(Body):
    type: Literal["content"] = "content"
    content: str | Parts


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class ChatStreamOptions(StreamOptions):
    include_drafts: bool = False


# Those of `SamplingParams` that a request spells and means alike. It checks their ranges.
_SHARED = [field for field in dataclasses.fields(SamplingParams) if field.name not in ("logprobs", "prediction")]
# Where JSON has other types than Python, or a server needs a limit.
_OWN_TYPES = {
    "n": Annotated[int, Field(ge=1, le=limits.MAX_CHOICES)],
    "stop": Annotated[list[Stop], Field(max_length=limits.MAX_STOPS)] | Stop | None,
    "stop_token_ids": Tokens | None,
    "logit_bias": dict[str, float] | None,
    "json_schema": dict[str, Any] | None,
    "choice": Annotated[list[str], Field(fail_fast=True)] | None,
    "cache_salt": Annotated[str, Field(max_length=limits.MAX_SALT_CHARACTERS)] | None,
}
_FIELDS: dict[str, Any] = {field.name: (_OWN_TYPES.get(field.name, field.type), field.default) for field in _SHARED}
_Sampling: Any = create_model("Sampling", __base__=Body, **_FIELDS)


class Request(_Sampling, Body):  # type: ignore[misc]
    model: str | None = None
    stream: bool = False
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    user: str | None = None  # a label, which asks for nothing

    @property
    def is_strict(self) -> bool:
        named = self.response_format and self.response_format.json_schema
        return named.strict if named else True

    def sampling_fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in _SHARED}


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1, max_length=limits.MAX_MESSAGES)]
    stream_options: ChatStreamOptions | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount | None = None
    tools: Annotated[list[Tool], Field(max_length=limits.MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None

    # Labels, and OpenAI's options at the values that ask for nothing.
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] | None = None
    verbosity: Literal["medium"] = "medium"


class CompletionRequest(Request):
    prompt: str | Tokens | Annotated[list[str | Tokens], Field(max_length=limits.MAX_PROMPTS, fail_fast=True)]
    stream_options: StreamOptions | None = None
    echo: bool = False
    logprobs: LogprobCount | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""
