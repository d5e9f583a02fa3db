"""A reply as lines of JSON."""

import time
from datetime import UTC, datetime

from forerun.frontend.reply import Block, Delta, End
from forerun.server.answer import Writer
from forerun.server.errors import ApiError, encode
from forerun.server.reply import Fields, Reply
from forerun.server.runner import Update


def error_body(error: ApiError) -> Fields:
    return {"error": error.message}


def without_reply(model: str, is_chat: bool, reason: str = "load") -> Fields:
    """The answer to an empty request, which asks only for the model to be loaded or unloaded."""
    return _line(model, is_chat) | {"done": True, "done_reason": reason}


class LineWriter(Writer):
    media_type = "application/x-ndjson"

    def __init__(self, reply: Reply, model: str, streams: bool, is_chat: bool, dropped: int = 0) -> None:
        """`dropped` tokens of the request's context did not fit."""
        super().__init__([reply.choice], streams)
        self._dropped = dropped
        self._reply, self._model, self._is_chat, self._began = reply, model, is_chat, time.monotonic()

    def write(self, update: Update) -> list[Fields]:
        reply = self._reply
        events = reply.read(update)
        content, thinking = (
            "".join(event.text for event in events if isinstance(event, Delta) and event.block.kind == kind)
            for kind in ("content", "reasoning")
        )
        calls = self._calls([event.block for event in events if isinstance(event, End)])
        logprobs = reply.logprobs[reply.tokens - len(update.chunk.token_ids) :]
        is_empty = not (content or thinking or calls or logprobs)
        return [] if is_empty else [_line(self._model, self._is_chat, content, thinking, calls, logprobs)]

    def heartbeat(self) -> bytes:
        """A line with no text. Its clients would fail on a blank one."""
        return self.frame(_line(self._model, self._is_chat))

    def closing(self) -> list[Fields]:
        return [_line(self._model, self._is_chat) | self._figures()]

    def failure(self, error: ApiError) -> Fields:
        return error_body(error)

    def whole(self) -> Fields:
        reply = self._reply
        parts = reply.text("content"), reply.text("reasoning"), self._calls(reply.blocks), reply.logprobs
        return _line(self._model, self._is_chat, *parts) | self._figures()

    def frame(self, event: Fields) -> bytes:
        return encode(event) + b"\n"

    def _calls(self, blocks: list[Block]) -> list[Fields]:
        """The protocol has no form for one that was cut off."""
        return [
            {"id": call.call_id, "function": {"index": index, "name": call.name, "arguments": arguments}}
            for index, call in enumerate(self._reply.calls)
            if call in blocks and (arguments := call.arguments) is not None
        ]

    def _figures(self) -> Fields:
        seq = self._reply.seq
        return {
            "done": True,
            "done_reason": seq.finish_reason,
            **({} if self._is_chat else {"context": seq.text_tokens, "dropped_tokens": self._dropped}),
            "total_duration": int(1e9 * (self.waited + time.monotonic() - self._began)),
            "load_duration": int(1e9 * self.waited),
            "prompt_eval_count": seq.prompt_length,
            "prompt_eval_duration": int(1e9 * seq.stats.prefill_seconds),
            "eval_count": seq.generated,
            "eval_duration": int(1e9 * seq.stats.decode_seconds),
            "stats": self.stats[0],
        }


def _line(
    model: str,
    is_chat: bool,
    content: str = "",
    thinking: str = "",
    calls: list[Fields] | None = None,
    logprobs: list[Fields] | None = None,
) -> Fields:
    more = {name: value for name, value in {"thinking": thinking, "tool_calls": calls}.items() if value}
    said = {"message": {"role": "assistant", "content": content, **more}} if is_chat else {"response": content, **more}
    line = {"model": model, "created_at": datetime.now(UTC).isoformat(), **said, "done": False}
    return line | {"logprobs": logprobs} if logprobs else line
