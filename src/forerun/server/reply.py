"""One choice in no protocol's shape, with the figures that the protocols give beside its blocks."""

import bisect
from typing import Any

from forerun.frontend.reply import Event, ReplyReader
from forerun.frontend.request import RequestState
from forerun.server.runner import Update
from forerun.server.served_model import ServedModel, finite

Fields = dict[str, Any]


class Reply(ReplyReader):
    def __init__(self, served: ServedModel, choice: RequestState) -> None:
        super().__init__(choice)
        self._served = served
        self.tokens = 0  # that it has read. The engine's thread may be further on
        self.logprobs: list[Fields] = []  # in OpenAI's shape, which Ollama shares

    def read(self, update: Update) -> list[Event]:
        chunk = update.chunk
        events = self.add(chunk.pieces, is_final=chunk.completion is not None)
        self.tokens += len(chunk.token_ids)
        if self.seq.params.logprobs is not None:
            for at, token in enumerate(chunk.token_ids, len(self.logprobs)):
                likeliest = [self._scored(*item) for item in self.seq.top_logprobs[at].items()]
                self.logprobs.append(self._scored(token, self.seq.token_logprobs[at]) | {"top_logprobs": likeliest})
        return events

    @property
    def finish_reason(self) -> str | None:
        """As at OpenAI: stop, length or tool_calls."""
        reason = self.seq.finish_reason
        return "tool_calls" if reason == "stop" and self.calls and not self._parser.is_in_call else reason

    @property
    def stop_string(self) -> str | None:
        unsaid = self.choice.detokenizer.unsaid
        return min((stop for stop in self.seq.params.stop or () if stop in unsaid), key=unsaid.index, default=None)

    @property
    def reasoning_tokens(self) -> int:
        if not any(block.kind == "reasoning" for block in self.blocks):
            return 0
        end = self._parser.thought_end
        return self.tokens if end is None else bisect.bisect_left(self.choice.detokenizer.token_ends, end) + 1

    def _scored(self, token: int, logprob: float) -> Fields:
        name, data = self._served.spell(token)
        return {"token": name, "logprob": finite(logprob), "bytes": list(data)}
