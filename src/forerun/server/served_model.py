"""The model behind the routes, and what they all need of it."""

import math
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property

from forerun.errors import ModelError, PromptLengthError
from forerun.frontend.request import RequestOptions, RequestState
from forerun.frontend.session import Session
from forerun.replies.dialect import call_form_of, takes_several_calls
from forerun.sampling import SamplingParams
from forerun.server.errors import ApiError
from forerun.structured.grammar import Vocabulary
from forerun.text import encode_prediction
from forerun.text.special_tokens import MARK

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity


class ServedModel:
    def __init__(self, session: Session, name: str, tool_call_format: str = "auto") -> None:
        self.session, self.name, self.checkpoint = session, name, session.checkpoint
        self.call_form = call_form_of(self.checkpoint, tool_call_format)
        self.takes_several_calls = takes_several_calls(self.checkpoint)
        added = {token.content: id_ for id_, token in self.checkpoint.tokenizer.added_tokens_decoder.items()}
        self.end_of_calls = added.get(self.call_form.end_token) if self.call_form else None
        self.started = datetime.now(UTC)
        self._most_characters = session.max_length * max(map(len, self.checkpoint.tokenizer.get_vocab()))
        # Conversations take turns here, so at least one whole context is worth keeping.
        session.engine.scheduler.cache.keep_idle(session.max_length)

    @property
    def vocabulary(self) -> Vocabulary:
        return self.session.defaults.vocabulary

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name, f"{self.name}:latest"):  # Ollama's clients add a tag
            message = f"this server has the model {self.name}, and not {name}"
            raise ApiError(message, 404, param="model", code="model_not_found")

    def check_length(self, text: str, what: str = "prompt") -> str:
        """Tokenizing megabytes takes seconds, so a text that cannot possibly fit is refused unread."""
        if (length := len(text) - len(MARK) * text.count(MARK)) > self._most_characters:
            limit = self.session.max_length
            raise PromptLengthError(f"the {what} has {length} characters, far over the limit of {limit} tokens")
        return text

    def choices(self, prompts: list[list[int]], params: SamplingParams, options: RequestOptions) -> list[RequestState]:
        """Each choice indexes the prediction, so one that is longer than any reply is refused."""
        self.check_length(params.prediction or "", "prediction")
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
