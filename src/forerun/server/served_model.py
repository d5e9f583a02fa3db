"""The model behind the routes, and what both routes need of it."""

import math
from contextlib import suppress
from functools import cached_property
from typing import Any

from forerun.errors import ModelError, PromptLengthError
from forerun.frontend.request import RequestOptions, RequestState
from forerun.frontend.session import Session
from forerun.sampling import SamplingParams
from forerun.server.errors import ApiError
from forerun.server.protocol import Request
from forerun.server.replies.dialect import call_form_of, takes_several_calls, thinks
from forerun.structured.grammar import Vocabulary
from forerun.text import encode_prediction
from forerun.text.special_tokens import MARK

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity


class ServedModel:
    def __init__(self, session: Session, name: str, tool_call_format: str = "auto") -> None:
        self.session, self.name, self.checkpoint = session, name, session.checkpoint
        self.call_form = call_form_of(self.checkpoint, tool_call_format)
        self.takes_several_calls = takes_several_calls(self.checkpoint)
        self.thinks = thinks(self.checkpoint)
        self._most_characters = session.max_length * max(map(len, self.checkpoint.tokenizer.get_vocab()))
        # Conversations take turns here, so at least one whole context is worth keeping.
        session.engine.scheduler.cache.keep_idle(session.max_length)

    @property
    def vocabulary(self) -> Vocabulary:
        return self.session.defaults.vocabulary

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"this server has the model {self.name}, and not {name}"
            raise ApiError(message, 404, param="model", code="model_not_found")

    def check_length(self, text: str, what: str = "prompt") -> str:
        """Tokenizing megabytes takes seconds, so a text that cannot possibly fit is refused unread."""
        if (length := len(text) - len(MARK) * text.count(MARK)) > self._most_characters:
            limit = self.session.max_length
            raise PromptLengthError(f"the {what} has {length} characters, far over the limit of {limit} tokens")
        return text

    def params(self, request: Request, **own: Any) -> SamplingParams:
        fields = request.sampling_fields() | own
        if (form := request.response_format) and (form.type == "json_schema") != bool(form.json_schema):
            raise ApiError(
                "response_format has a json_schema if, and only if, that is its type", param="response_format"
            )
        if form and form.type != "text":
            if any(fields[name] is not None for name in ("json_schema", "regex", "choice")):
                raise ApiError(
                    "give only one of response_format, json_schema, regex and choice", param="response_format"
                )
            fields["json_schema"] = form.json_schema.definition if form.json_schema else {"type": "object"}
        if request.prediction:
            content = request.prediction.content
            text = content if isinstance(content, str) else "".join(part.text for part in content)
            fields["prediction"] = self.check_length(text, "prediction")
        return SamplingParams(**fields)

    def choices(self, prompts: list[list[int]], params: SamplingParams, options: RequestOptions) -> list[RequestState]:
        """Each choice indexes the prediction, so one that is longer than any reply is refused."""
        if (length := len(encode_prediction(self.checkpoint, params.prediction))) > self.session.max_length:
            raise PromptLengthError(f"the prediction has {length} tokens, and the limit is {self.session.max_length}")
        return self.session.requests(prompts, params, options)

    def spell(self, token: int) -> tuple[str, bytes]:
        """A token's name in logprobs, and its bytes. Part of a character is named as OpenAI names it."""
        data = self._bytes_of(token)
        try:
            return data.decode(), data
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data

    def _bytes_of(self, token: int) -> bytes:
        return (
            self.vocabulary.bytes_of(token)
            if self._knows_bytes
            else str(self.checkpoint.tokenizer.decode([token])).encode()
        )

    @cached_property
    def _knows_bytes(self) -> bool:
        with suppress(ModelError):
            return bool(self.vocabulary)
        return False


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) and logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
