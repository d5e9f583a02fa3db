"""Reads one choice into blocks of reasoning, content and calls, with the events that make them."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from forerun.frontend.chat import call_message
from forerun.frontend.request import RequestState
from forerun.outputs import Completion
from forerun.replies.parser import Part, ReplyParser

Kind = Literal["reasoning", "content", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    text: str = ""  # of a call, its arguments as JSON
    name: str = ""
    call_id: str = ""

    @property
    def arguments(self) -> dict[str, Any] | None:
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


class ReplyReader:
    def __init__(self, choice: RequestState) -> None:
        self.choice, self.seq = choice, choice.seq
        self.blocks: list[Block] = []
        self.pieces: list[tuple[Part, str | None]] = []  # that were last added, each with the drafter that proposed it
        self._parser = ReplyParser(choice.reply_format)

    @staticmethod
    def of_finished(choice: RequestState) -> "ReplyReader":
        (reader := ReplyReader(choice)).add([(choice.detokenizer.text, None)], is_final=True)
        return reader

    def add(self, pieces: Iterable[tuple[str, str | None]], is_final: bool) -> list[Event]:
        events = list[Event]()
        self.pieces = [(part, source) for text, source in pieces for part in self._parser.feed(text)]
        if is_final:
            self.pieces += [(part, None) for part in self._parser.feed("", is_final=True)]
            if self.choice.has_ended_its_turn:
                self.pieces += [(part, None) for part in self._parser.answer_in_thought()]
        for part, _ in self.pieces:
            self._add_part(part, events)
        if is_final:
            events += map(End, self.blocks[-1:])
        return events

    def text(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    def _add_part(self, part: Part, events: list[Event]) -> None:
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
        return hashlib.blake2b(repr(self.seq.keys[: self.seq.prompt_length]).encode()).digest()


def completion_of(choice: RequestState) -> Completion:
    seq = choice.seq
    if seq.error:
        raise seq.error
    assert seq.finish_reason
    reply, has_logprobs = ReplyReader.of_finished(choice), seq.params.logprobs is not None
    calls = ((call.call_id, call.name, call.arguments) for call in reply.calls)
    return Completion(
        text=choice.detokenizer.text,
        token_ids=seq.tokens[seq.prompt_length :],
        prompt_token_ids=seq.tokens[: seq.prompt_length],
        token_logprobs=seq.token_logprobs if has_logprobs else None,
        top_logprobs=seq.top_logprobs if has_logprobs else None,
        finish_reason=seq.finish_reason,
        stats=seq.stats,
        reasoning=reply.text("reasoning"),
        content=reply.text("content"),
        tool_calls=[call_message(id_, name, arguments) for id_, name, arguments in calls if arguments is not None],
    )
