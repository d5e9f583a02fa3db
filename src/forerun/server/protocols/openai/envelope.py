"""What chat completions and completions have around their choices."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from forerun.frontend.request import RequestState
from forerun.server.answer import Writer
from forerun.server.errors import ApiError, encode
from forerun.server.protocols.openai.requests import ChatRequest, CompletionRequest, StreamOptions
from forerun.server.reply import Fields
from forerun.server.runner import Update

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


def error_body(error: ApiError) -> Fields:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


class ChoiceWriter(Protocol):
    """Puts one choice into a route's shape."""

    choice: RequestState

    def opening(self) -> list[Fields]:
        """A stream's first entries of `choices`."""

    def write(self, update: Update) -> tuple[list[Fields], Fields]:
        """The next entries of `choices`, and further fields for the event of the last."""

    def whole(self) -> Fields:
        """The entry of `choices`, after the last update."""

    def counts(self) -> tuple[int, int]:
        """The tokens of the reply so far, and of the reasoning within it."""


class Names(NamedTuple):
    id_prefix: str
    whole_object: str
    event_object: str


class Envelope(Writer):
    ending = b"data: [DONE]\n\n"

    def __init__(
        self, writers: Sequence[ChoiceWriter], request: ChatRequest | CompletionRequest, model: str, names: Names
    ) -> None:
        super().__init__([writer.choice for writer in writers], request.stream)
        self._writers, self._names, self._choices_per_prompt = writers, names, request.n
        self.is_slow = isinstance(request, CompletionRequest) and request.echo
        self._options = request.stream_options or StreamOptions()
        self._head = {"id": f"{names.id_prefix}-{secrets.token_hex(16)}", "created": int(time.time()), "model": model}

    def opening(self) -> Iterator[Fields]:
        for number, writer in enumerate(self._writers):
            yield from (self._event([{"index": number, **entry}]) for entry in writer.opening())

    def write(self, update: Update) -> Iterator[Fields]:
        entries, more = self._writers[update.number].write(update)
        if update.chunk.completion or more:
            more = more | {"stats": [{"index": update.number, **update.stats}]}
        for entry in entries:
            yield self._event([{"index": update.number, **entry}]) | (more if entry is entries[-1] else {})

    def closing(self) -> list[Fields]:
        return [self._event([]) | {"usage": self._usage()}] if self._options.include_usage else []

    def failure(self, error: ApiError) -> Fields:
        return error_body(error)

    def whole(self) -> Fields:
        choices = [{"index": number, **writer.whole()} for number, writer in enumerate(self._writers)]
        stats = [{"index": number, **one} for number, one in enumerate(self.stats)]
        return self._head | {
            "object": self._names.whole_object,
            "choices": choices,
            "usage": self._usage(),
            "stats": stats,
        }

    def frame(self, event: Fields) -> bytes:
        return b"data: %s\n\n" % encode(event)

    def _event(self, choices: list[Fields]) -> Fields:
        event = self._head | {"object": self._names.event_object, "choices": choices}
        if self._options.continuous_usage_stats:
            return event | {"usage": self._usage()}
        return event | {"usage": None} if self._options.include_usage else event

    def _usage(self) -> Fields:
        """A prompt counts once however many choices it has, and drafts never do."""
        firsts = range(0, len(self.choices), self._choices_per_prompt)
        prompt = sum(self.choices[number].seq.prompt_length for number in firsts)
        reply, reasoning = map(sum, zip(*(writer.counts() for writer in self._writers), strict=True))
        accepted, checked = map(self._predicted, ("accepted_by_source", "drafted_by_source"))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": reply,
            "total_tokens": prompt + reply,
            "prompt_tokens_details": {"cached_tokens": sum(map(self.cached_tokens, firsts))},
            "completion_tokens_details": {
                "reasoning_tokens": reasoning,
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": None if checked is None else checked - (accepted or 0),
            },
        }

    def _predicted(self, name: str) -> int | None:
        """None if it is withheld."""
        if not self.choices[0].seq.prediction:
            return 0
        counts = [stats[name] for stats in self.stats if stats]
        return None if None in counts else sum(one.get("prediction", 0) for one in counts)
