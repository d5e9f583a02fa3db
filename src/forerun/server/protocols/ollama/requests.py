"""The bodies of Ollama's requests, and the jobs that they stand for."""

import secrets
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from forerun.frontend.chat import ChatJob, call_message
from forerun.server.bodies import (
    Body,
    FailFast,
    FewMessages,
    FewTools,
    LogprobCount,
    Request,
    Sampling,
    Tokens,
    lower_role,
    refusal,
    rename,
)
from forerun.server.errors import ApiError
from forerun.server.parts import ImagePart, as_data_url, for_template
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
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("seed") == -1:  # any, even if the model has a default
            fields["seed"] = secrets.randbits(63)
        return super().normalise(fields)


def _as_part(image: Any) -> Any:
    return {"type": "image", "url": as_data_url(image)} if isinstance(image, str) else image


Images = Annotated[list[Annotated[ImagePart, BeforeValidator(_as_part)]], FailFast]


class OllamaMessage(Body):
    role: Literal["system", "developer", "user", "thinking", "assistant", "tool"]
    content: str = ""
    images: Images = []
    thinking: str | None = None
    tool_calls: Annotated[list[ToolCall], FailFast] = []
    tool_name: str | None = None
    tool_call_id: str | None = None

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if (fields := lower_role(fields)).get("role") == "thinking" and fields.get("images"):
            raise refusal("a thought cannot hold a picture; put it in a user's message", "images")
        return fields


class _Calls:
    """One message's calls. Some templates pair them with results by ids, which a client may leave out or repeat."""

    def __init__(self, number: int, calls: list[ToolCall]) -> None:
        self.messages: list[Fields] = []
        self._waiting: set[str] = set()  # the ids of those that have no result yet
        # By the id and the name that a result may give for them. None is for either that it leaves out.
        self._fitting: defaultdict[tuple[str | None, str | None], deque[str]] = defaultdict(deque)
        for at, call in enumerate(calls):
            id_ = call.id if call.id and call.id not in self._waiting else f"call_{number}_{at}"
            self._waiting.add(id_)
            self.messages.append(call_message(id_, name := call.function.name, call.function.arguments))
            for key in {(None, None), (None, name), (call.id or None, None), (call.id or None, name)}:
                self._fitting[key].append(id_)

    def answered_by(self, result: OllamaMessage) -> str | None:
        given = result.tool_call_id or None
        for key in [(given, result.tool_name or None), *([(given, None)] if given else [])]:
            while self._fitting.get(key):
                if (id_ := self._fitting[key].popleft()) in self._waiting:
                    self._waiting.remove(id_)
                    return id_
        return given


def _conversation(messages: list[OllamaMessage]) -> Iterator[Fields]:
    """Continue keeps a thought as a message of its own, before the reply that it led to."""
    calls, thoughts = _Calls(0, []), list[str]()
    for number, one in enumerate(messages):
        if one.role == "thinking":
            thoughts.append(one.content or one.thinking or "")
            if number + 1 == len(messages) or messages[number + 1].role not in ("thinking", "assistant"):
                yield {"role": "assistant", "content": "", "reasoning": "\n".join(thoughts)}
                thoughts = []
            continue
        reasoning, thoughts = "\n".join(filter(None, [*thoughts, one.thinking])), []
        content = for_template([one.content, *one.images] if one.role == "tool" else [*one.images, one.content])
        message: Fields = {
            "role": one.role,
            "content": content,
            "reasoning": reasoning or None,
        }
        if one.tool_calls:
            calls = _Calls(number, one.tool_calls)
            message["tool_calls"] = calls.messages
        elif one.role == "tool":
            message["tool_call_id"] = calls.answered_by(one) or f"call_{number}"
        yield message


class OllamaRequest(Request):
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    options: Options = Options()
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    truncate: bool = True

    def _job(self, messages: list[Fields]) -> ChatJob:
        schema = self.format if isinstance(self.format, dict) else {"type": "object"} if self.format else None
        params = self.options.params(schema, logprobs=self.top_logprobs if self.logprobs else None)
        effort = ("default" if self.think else "none") if isinstance(self.think, bool) else self.think
        # A format has no word for strictness here, and Ollama ignores what it cannot enforce.
        return ChatJob(messages, params, is_strict=schema is None, reasoning_effort=effort, truncates=self.truncate)


class OllamaChatRequest(OllamaRequest):
    messages: Annotated[list[OllamaMessage], FewMessages] = []
    tools: Annotated[list[Tool], FewTools] = []

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.pop("images", None):
            raise refusal("in a chat, pictures belong in a message's `images`", "images")
        return super().normalise(fields)

    @property
    def replies(self) -> int:
        return int(bool(self.messages))

    def job(self) -> ChatJob:
        job = self._job(list(_conversation(self.messages)))
        functions = (tool.function.function() for tool in self.tools)
        job.tools = [one._replace(parameters=_standard(one.parameters)) for one in functions]
        if (last := self.messages[-1]).role == "assistant" and last.content and not last.tool_calls:
            job.template_kwargs = {**job.template_kwargs, "continue_final_message": True}
        return job


class OllamaGenerateRequest(OllamaRequest):
    prompt: str = ""
    images: Images = []
    suffix: str = ""
    system: str = ""
    raw: bool = False
    context: Tokens = []

    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {"template": ("",)}

    @property
    def replies(self) -> int:
        return int(bool(self.prompt or self.suffix or self.images))

    def job(self) -> ChatJob:
        if self.suffix and (self.raw or self.system or self.context):
            raise ApiError("a suffix cannot go with raw, system or context; leave those out", param="suffix")
        if self.images and (self.raw or self.suffix):
            raise ApiError("a picture needs the chat template; leave out raw and suffix", param="images")
        if self.raw and self.system:
            raise ApiError("a raw prompt has no system message; put it in the prompt", param="system")
        system = [{"role": "system", "content": self.system}] if self.system else []
        job = self._job([*system, {"role": "user", "content": for_template([*self.images, self.prompt])}])
        job.context = self.context
        return job


class ShowRequest(Request):
    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = {name: value for name, value in fields.items() if value != ""}
        rename(fields, "name", "model")
        return fields
