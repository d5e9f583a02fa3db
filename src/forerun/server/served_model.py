"""The model behind the routes, and what they all need of it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import psutil

from forerun.errors import ModelError
from forerun.frontend.request import RequestOptions, RequestState
from forerun.frontend.session import Session
from forerun.sampling import SamplingParams
from forerun.server import limits
from forerun.server.blobs import BlobCache
from forerun.server.catalog import LoadedModel, ModelCard, ModelDetails, card_of, details_of
from forerun.server.errors import ApiError, PromptTooLongError
from forerun.structured.allowance import check_cancelled
from forerun.structured.grammar import Vocabulary
from forerun.text import encode_prediction
from forerun.text.infill import Infill
from forerun.text.prompts import check_unicode
from forerun.text.special_tokens import MARK
from forerun.utils.names import plain_name

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity
_SLICE = 32_768  # characters
_TOKEN_LENGTH = 8  # on average over a whole context, only padding has more characters than this
_CUT_TOKENS = 16  # the most that cutting a text in two adds


class ServedModel:
    """It is its own `Catalog`."""

    def __init__(self, session: Session, names: str | Sequence[str], is_default: bool = False) -> None:
        """The default model answers to any name."""
        self.names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
        self.session, self.name, self.checkpoint = session, self.names[0], session.checkpoint
        self.responses, self.infill, self._is_default = BlobCache(), Infill(self.checkpoint), is_default
        self._card = card_of(self.checkpoint, session.target.spec, session.target.weight_format, session.max_length)
        session.chats.call_support()  # its probes would delay the first request with tools
        # Conversations take turns here, so at least one whole context is worth keeping.
        session.engine.scheduler.cache.keep_idle(session.max_length)

    def cards(self) -> dict[str, ModelCard]:
        return dict.fromkeys(self.names, self._card)

    def has(self, name: str | None) -> bool:
        return plain_name(name or "") in map(plain_name, self.names)

    def card(self, name: str | None) -> tuple[str, ModelCard]:
        self.check_name(name)
        return self.name_for(name), self._card

    def details(self, name: str | None) -> ModelDetails:
        self.check_name(name)
        return details_of(self.checkpoint, self.session.defaults, self.session.chats)

    def loaded(self) -> list[LoadedModel]:
        memory, is_on_gpu = psutil.Process().memory_info().rss, self.session.target.backend.has_own_memory
        return [LoadedModel(self.name, self._card, memory, is_on_gpu, math.inf)]

    @property
    def vocabulary(self) -> Vocabulary:
        return self.session.defaults.vocabulary

    def name_for(self, asked: str | None) -> str:
        """The name in the answer to a request for that one."""
        fitting = (name for name in self.names if plain_name(name) == plain_name(asked or ""))
        return asked if asked in self.names else next(fitting, self.name)

    def check_name(self, asked: str | None) -> None:
        if asked and not (self._is_default or self.has(asked)):
            message = f"this server has the model {' or '.join(self.names)}, and not {asked}"
            remedy = "ask for that, or add the name with --served-model-name"
            raise ApiError(f"{message}; {remedy}", 404, param="model", code="model_not_found")

    def check_length(self, text: str) -> str:
        """Tokenizing megabytes takes seconds, so a prompt that is far too long is refused before it is all read."""
        if tokens := self._estimate_if_too_long(check_unicode(text)):
            raise self._too_long(tokens, is_estimate=True)
        return text

    def check_fit(self, prompts: Sequence[list[int]]) -> None:
        check_cancelled()
        if len(longest := max(prompts, key=len)) >= self.session.max_length:
            raise self._too_long(len(longest), number=prompts.index(longest) + 1 if len(prompts) > 1 else 0)

    def choices(self, prompts: list[list[int]], params: SamplingParams, options: RequestOptions) -> list[RequestState]:
        """For raw prompts."""
        self.check_fit(prompts)
        self.check_total(prompts, params)
        return self.session.requests(prompts, params, options)

    def infill_choices(
        self, prompts: list[list[int]], params: SamplingParams, options: RequestOptions
    ) -> list[RequestState]:
        """Those also end where the model would begin another file."""
        ends = [] if params.ignore_eos else self.infill.end_tokens
        return self.choices(prompts, replace(params, stop_token_ids=[*(params.stop_token_ids or ()), *ends]), options)

    def infill_prompt(self, prefix: str, suffix: str) -> list[int]:
        return self.infill.whole(self.check_length(prefix), self.check_length(suffix))

    def check_total(self, prompts: list[list[int]], params: SamplingParams) -> None:
        limit = self.session.max_length
        # Each choice indexes the prediction, so one that is longer than any reply is refused.
        estimate = self._estimate_if_too_long(check_unicode(params.prediction or "", "prediction"))
        if (predicted := estimate or len(encode_prediction(self.checkpoint, params.prediction))) > limit:
            count = f"about {predicted}" if estimate else predicted
            message = f"the prediction has {count} tokens, and the limit is {limit}"
            raise ApiError(message, param="prediction", code="context_length_exceeded")
        if (total := params.n * sum(len(prompt) + predicted for prompt in prompts)) > limits.MAX_CHOICE_TOKENS:
            message = f"the choices have {total} tokens of prompts and predictions together"
            raise ApiError(f"{message}, and the limit is {limits.MAX_CHOICE_TOKENS}; send several requests", param="n")

    def _estimate_if_too_long(self, text: str) -> int:
        """0 if it may fit. It reads slices until they alone overflow the context."""
        check_cancelled()
        text, limit = text.replace(MARK, ""), self.session.max_length
        if len(text.encode()) <= max(_TOKEN_LENGTH * limit, 4 * _SLICE):
            return 0
        if len(text) > max(_TOKEN_LENGTH * limit, limits.MAX_PROMPTS_BYTES):
            sample = text[:_SLICE]
            return max(self._count(sample) * len(text) // len(sample), len(text) // _TOKEN_LENGTH + 1)
        count = 0
        for cuts, start in enumerate(range(0, len(text), _SLICE), 1):
            count += self._count(text[start : start + _SLICE])
            if count - cuts * _CUT_TOKENS > limit:
                return count * len(text) // min(start + _SLICE, len(text))
        return 0

    def _count(self, text: str) -> int:
        check_cancelled()
        return len(self.checkpoint.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _too_long(self, tokens: int, number: int = 0, is_estimate: bool = False) -> PromptTooLongError:
        limit, remedy = self.session.max_length, f"shorten prompt {number}" if number else "shorten it"
        if limit < self.checkpoint.spec.max_positions:
            remedy += ", or raise --max-model-len or --kv-cache-gb"
        return PromptTooLongError(tokens, limit, remedy, is_estimate)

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
