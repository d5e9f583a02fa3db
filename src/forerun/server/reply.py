"""One choice in no protocol's shape: blocks of reasoning, content and calls, and the events that make them."""

import bisect
import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from forerun.frontend.request import RequestState
from forerun.replies.parser import Part, ReplyParser
from forerun.server.runner import Update
from forerun.server.served_model import ServedModel, finite

Fields = dict[str, Any]
Kind = Literal["reasoning", "content", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    text: str = ""  # of a call, its arguments as JSON
    name: str = ""
    call_id: str = ""

    @property
    def arguments(self) -> Fields | None:
        """None if the call was cut off."""
        with suppress(ValueError, RecursionError):
            json.dumps(arguments := json.loads(self.text), allow_nan=False)  # 1e999 is read as infinity
            return dict(arguments)
        return None


class Start(NamedTuple):
    block: Block


class Delta(NamedTuple):
    block: Block
    text: str


class End(NamedTuple):
    block: Block


Event = Start | Delta | End


class Reply:
    def __init__(self, served: ServedModel, choice: RequestState) -> None:
        self.choice, self.seq, self._served = choice, choice.seq, served
        self.blocks: list[Block] = []
        self.tokens = 0  # that it has read. The engine's thread may be further on
        self.logprobs: list[Fields] = []  # in OpenAI's shape, which Ollama shares
        self.pieces: list[tuple[Part, str | None]] = []  # of the last update, each with the drafter that proposed it
        self._parser = ReplyParser(choice.reply_format)

    def read(self, update: Update) -> list[Event]:
        chunk, events = update.chunk, list[Event]()
        self.pieces = [(part, source) for text, source in chunk.pieces for part in self._parser.feed(text)]
        if chunk.completion:
            last = (
                self._parser.feed("", is_final=True) + self._parser.answer_in_thought() * self.choice.has_ended_its_turn
            )
            self.pieces += [(part, None) for part in last]
        for part, _ in self.pieces:
            self._add(part, events)
        if chunk.completion:
            events += map(End, self.blocks[-1:])
        self.tokens += len(chunk.token_ids)
        if self.seq.params.logprobs is not None:
            for at, token in enumerate(chunk.token_ids, len(self.logprobs)):
                likeliest = [self._scored(*item) for item in self.seq.top_logprobs[at].items()]
                self.logprobs.append(self._scored(token, self.seq.token_logprobs[at]) | {"top_logprobs": likeliest})
        return events

    def text(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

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

    def _add(self, part: Part, events: list[Event]) -> None:
        kind: Kind = "call" if part.field == "name" or part.field == "arguments" else part.field
        if part.field == "name" or not self.blocks or self.blocks[-1].kind != kind:
            block = Block(kind, len(self.blocks))
            if kind == "call":
                block.name, block.call_id = part.text, self._call_id()
            events += [*map(End, self.blocks[-1:]), Start(block)]
            self.blocks.append(block)
        if part.field != "name":
            self.blocks[-1].text += part.text
            before = events.pop() if events and isinstance(events[-1], Delta) else None
            events.append(Delta(self.blocks[-1], (before.text if isinstance(before, Delta) else "") + part.text))

    def _call_id(self) -> str:
        """With a seed it is the same in every run, and still differs from turn to turn."""
        origin = repr((self.seq.sampler.key, len(self.calls), self._prompt_digest))
        return f"call_{hashlib.blake2b(origin.encode(), digest_size=12).hexdigest()}"

    @cached_property
    def _prompt_digest(self) -> bytes:
        return hashlib.blake2b(repr(self.seq.tokens[: self.seq.prompt_length]).encode()).digest()

    def _scored(self, token: int, logprob: float) -> Fields:
        name, data = self._served.spell(token)
        return {"token": name, "logprob": finite(logprob), "bytes": list(data)}
