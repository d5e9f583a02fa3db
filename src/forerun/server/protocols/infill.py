"""llama-server's `/infill`, which the editors' plug-ins of llama.cpp call."""

import functools
import re
import time
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from forerun.frontend.request import RequestOptions, RequestState
from forerun.server import limits
from forerun.server.answer import Writer
from forerun.server.bodies import Body, FailFast, Ignored, OneReply
from forerun.server.errors import ApiError, encode
from forerun.server.protocols.base import Protocol, Route
from forerun.server.protocols.openai.envelope import error_body
from forerun.server.reply import Fields
from forerun.server.runner import Update
from forerun.server.served_model import ServedModel
from forerun.text.infill import ExtraFile

# What each of llama.cpp's samplers comes to when a request's list leaves it out.
_LEFT_OUT: dict[str, dict[str, Any]] = {
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "penalties": {"repeat_last_n": 0},
}
_OTHER_SAMPLERS = ("temperature", "infill", "dry", "xtc", "typ_p", "top_n_sigma")  # the last four are idle unless set


class Extra(Body):
    text: str
    filename: str = "tmp"
    time: Ignored = None


class InfillRequest(OneReply):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[Extra], Field(max_length=limits.MAX_PROMPTS, fail_fast=True)] = []
    prompt: str = ""
    n_indent: Annotated[int, Field(ge=0, le=10_000)] = 0
    t_max_predict_ms: Annotated[float, Field(ge=-1, le=1e12)] = 0
    samplers: Annotated[list[str], Field(max_length=32), FailFast] | None = None
    response_fields: Annotated[list[str], Field(max_length=64), FailFast] = []
    cache_prompt: Ignored = None

    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = OneReply.UNSUPPORTED | {"n_probs": (0,)}


def _infill(served: ServedModel, request: InfillRequest) -> "InfillWriter":
    only_warms = request.max_tokens == 0  # the prompt's pass still gives a token, which is dropped
    params = (request.model_copy(update={"max_tokens": 1}) if only_warms else request).params()
    if (samplers := request.samplers) is not None:
        if unknown := set(samplers) - {*_LEFT_OUT, *_OTHER_SAMPLERS}:
            raise ApiError(f"there is no sampler {min(unknown)}", param="samplers")
        for name in _LEFT_OUT.keys() - set(samplers):
            params = replace(params, **_LEFT_OUT[name])
        if "infill" in samplers and not ("temperature" in samplers and request.temperature):
            params = replace(params, temperature=0)  # that sampler keeps little but the likeliest token
    files = [ExtraFile(one.filename, one.text) for one in request.input_extra]
    texts = request.input_prefix, request.prompt, request.input_suffix
    if (size := sum(map(len, [*texts, *(part for one in files for part in one)]))) > limits.MAX_PROMPTS_BYTES:
        raise ApiError(f"the texts have {size} characters together, and the limit is {limits.MAX_PROMPTS_BYTES}")
    prompt = served.infill.windowed(*texts, files, served.session.max_length, params.max_tokens)
    ending = _Ending(request.n_indent, request.t_max_predict_ms / 1000)
    [choice] = served.infill_choices([prompt.tokens], params, RequestOptions(ends_at=ending.place))
    head = {"model": served.name_for(request.model), "truncated": prompt.is_truncated}
    return InfillWriter(choice, request, head, ending)


class _Ending:
    """A completion ends at a line that is indented less than asked, or at a line's end once its time is up."""

    def __init__(self, indent: int, seconds: float) -> None:
        self._shallow = re.compile(rf"\n[ \t]{{0,{indent - 1}}}(?=[^ \t])") if indent else None
        self._seconds, self._began, self._read = seconds, 0.0, 0
        self.has_come = False

    def place(self, text: str) -> int | None:
        """After each token."""
        self._began = self._began or time.monotonic()
        read, self._read = self._read, len(text)
        found = self._shallow and self._shallow.search(text, max(text.rfind("\n", 0, read), 0))
        is_late = 0 < self._seconds < time.monotonic() - self._began and "\n" in text[read:]
        self.has_come = bool(found or is_late)
        return found.end() if found else len(text) if is_late else None


class InfillWriter(Writer):
    def __init__(self, choice: RequestState, request: InfillRequest, head: Fields, ending: _Ending) -> None:
        super().__init__([choice], request.stream)
        self._head, self._ending, self._wanted = head, ending, request.response_fields
        self._only_warms, self._text = request.max_tokens == 0, ""

    def write(self, update: Update) -> list[Fields]:
        text = "" if self._only_warms else update.chunk.text
        self._text += text
        return [{"index": 0, "content": text, "stop": False}] if text else []

    def closing(self) -> list[Fields]:
        return [self._last("")]

    def failure(self, error: ApiError) -> Fields:
        return error_body(error)

    def whole(self) -> Fields:
        return self._last(self._text)

    def frame(self, event: Fields) -> bytes:
        return b"data: %s\n\n" % encode(event)

    def _last(self, text: str) -> Fields:
        choice, cached = self.choices[0], self.cached_tokens()
        seq, generated = choice.seq, 0 if self._only_warms else choice.seq.generated
        is_limit = self._ending.has_come or seq.finish_reason == "length"
        timings = _timing("prompt", seq.prompt_length - cached, seq.stats.prefill_seconds)
        fields = self._head | {
            "index": 0,
            "content": text,
            "stop": True,
            "stop_type": "limit" if is_limit else "eos" if seq.tokens[-1] in seq.end_tokens else "word",
            "tokens_evaluated": seq.prompt_length,
            "tokens_predicted": generated,
            "tokens_cached": len(seq.tokens) - 1,
            "timings": {"cache_n": cached, **timings, **_timing("predicted", generated, seq.stats.decode_seconds)},
            "stats": self.stats[0],
        }
        found = {path: functools.reduce(_within, path.split("/"), fields) for path in self._wanted}
        return {path: value for path, value in found.items() if value is not None} if found else fields


def _within(fields: Any, name: str) -> Any:
    return fields.get(name) if isinstance(fields, dict) else None


def _timing(name: str, tokens: int, seconds: float) -> Fields:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }


PROTOCOL = Protocol(("/infill",), [Route("POST", "/infill", _infill, InfillRequest)], error_body, True)
