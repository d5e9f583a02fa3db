"""A reply as a message of content blocks."""

import hashlib
import secrets
from collections.abc import Iterator

from forerun.frontend.reply import Block, Delta, Start
from forerun.server.answer import Writer
from forerun.server.errors import ApiError, PromptTooLongError
from forerun.server.reply import Fields, Reply
from forerun.server.runner import Update

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: ApiError) -> Fields:
    message = error.message
    if isinstance(error, PromptTooLongError):  # in Anthropic's words, which agents look for
        message = f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum; {error.remedy}"
    return {
        "type": "error",
        "error": {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": message},
    }


class MessageWriter(Writer):
    def __init__(self, reply: Reply, model: str, streams: bool) -> None:
        super().__init__([reply.choice], streams)
        self._reply = reply
        self._head = {"id": f"msg_{secrets.token_hex(16)}", "type": "message", "role": "assistant", "model": model}

    def opening(self) -> list[Fields]:
        empty: Fields = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return [{"type": "message_start", "message": self._head | empty}]

    def heartbeat(self) -> bytes:
        return self.frame({"type": "ping"})

    def write(self, update: Update) -> Iterator[Fields]:
        for event in self._reply.read(update):
            block, index = event.block, {"index": event.block.index}
            if isinstance(event, Start):
                yield {"type": "content_block_start", **index, "content_block": _content(block, is_new=True)}
            elif isinstance(event, Delta):
                kind, field = _DELTAS[block.kind]
                yield {"type": "content_block_delta", **index, "delta": {"type": kind, field: event.text}}
            else:
                if block.kind == "reasoning":
                    signature = {"type": "signature_delta", "signature": _content(block)["signature"]}
                    yield {"type": "content_block_delta", **index, "delta": signature}
                yield {"type": "content_block_stop", **index}

    def closing(self) -> list[Fields]:
        end = {"delta": self._stop(), "usage": self._usage(), "stats": self.stats[0]}
        return [{"type": "message_delta", **end}, {"type": "message_stop"}]

    def failure(self, error: ApiError) -> Fields:
        return error_body(error)

    def whole(self) -> Fields:
        content, stats = list(map(_content, self._reply.blocks)), self.stats[0]
        return self._head | {"content": content, **self._stop(), "usage": self._usage(), "stats": stats}

    def _stop(self) -> Fields:
        stop = self._reply.stop_string
        return {
            "stop_reason": "stop_sequence" if stop else _STOP_REASONS[str(self._reply.finish_reason)],
            "stop_sequence": stop,
        }

    def _usage(self) -> Fields:
        """Here the cached tokens are not among the input's."""
        seq = self._reply.seq
        return {
            "input_tokens": seq.prompt_length - self.cached_tokens(),
            "cache_read_input_tokens": self.cached_tokens(),
            "cache_creation_input_tokens": 0,
            "output_tokens": self._reply.tokens,
        }


def _content(block: Block, is_new: bool = False) -> Fields:
    text = "" if is_new else block.text
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": (text and block.arguments) or {}}
    if block.kind == "content":
        return {"type": "text", "text": text}
    # Clients send a thought back only if it is signed. Nothing checks the signature.
    return {"type": "thinking", "thinking": text, "signature": text and hashlib.sha256(text.encode()).hexdigest()[:32]}
