"""`/v1/chat/completions`."""

from forerun.frontend.reply import Block, Delta, End, Start
from forerun.server.chat import prepare_chat
from forerun.server.protocols.openai.envelope import Envelope, Names
from forerun.server.protocols.openai.requests import ChatRequest
from forerun.server.reply import Fields, Reply
from forerun.server.runner import Update
from forerun.server.served_model import ServedModel
from forerun.tree import follow
from forerun.utils.log import notice_once

_NAMES = Names("chatcmpl", "chat.completion", "chat.completion.chunk")
_REASONING_FIELDS = ("reasoning", "reasoning_content")  # clients are split between the two


def prepare_chat_completion(served: ServedModel, request: ChatRequest) -> Envelope:
    writers = [ChatWriter(served, reply, request) for reply in prepare_chat(served, request.whole_job())]
    return Envelope(writers, request, served.name_for(request.model), _NAMES)


class ChatWriter:
    def __init__(self, served: ServedModel, reply: Reply, request: ChatRequest) -> None:
        self.choice, self._served, self._reply = reply.choice, served, reply
        self._shows_drafts = bool(request.stream_options and request.stream_options.include_drafts)
        self._has_functions = bool(request.functions)
        self._has_logprobs = reply.seq.params.logprobs is not None

    def opening(self) -> list[Fields]:
        return [_entry({"role": "assistant", "content": ""})]

    def write(self, update: Update) -> tuple[list[Fields], Fields]:
        reply = self._reply
        entries = [_entry(self._delta(event)) for event in reply.read(update) if not isinstance(event, End)]
        if not entries and (self._has_logprobs or self._shows_drafts):
            entries.append(_entry({}))
        if self._has_logprobs:
            entries[-1]["logprobs"] = {"content": reply.logprobs[reply.tokens - len(update.chunk.token_ids) :]}
        if update.chunk.completion:
            entries.append(_entry({}) | {"finish_reason": self._finish_reason()})
        if not self._shows_drafts:
            return entries, {}
        pieces = [{"field": part.field, "text": part.text, "source": source} for part, source in reply.pieces]
        return entries, {"drafts": {"pieces": pieces, "tree": self._tree(update)}}

    def whole(self) -> Fields:
        reply = self._reply
        content, calls = reply.text("content"), [_call(block, block.text) for block in reply.calls]
        message: Fields = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
        if reasoning := reply.text("reasoning"):
            message |= dict.fromkeys(_REASONING_FIELDS, reasoning)
        if calls:
            message |= {"function_call": calls[0]["function"]} if self._has_functions else {"tool_calls": calls}
        logprobs = {"content": reply.logprobs, "refusal": None} if self._has_logprobs else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self._finish_reason()}

    def counts(self) -> tuple[int, int]:
        return self._reply.tokens, self._reply.reasoning_tokens

    def _delta(self, event: Start | Delta) -> Fields:
        block, text = event.block, event.text if isinstance(event, Delta) else ""
        if block.kind != "call":
            return dict.fromkeys(_REASONING_FIELDS if block.kind == "reasoning" else ["content"], text)
        call = _call(block, "") if isinstance(event, Start) else {"function": {"arguments": text}}
        if self._has_functions:
            return {"function_call": call["function"]}
        return {"tool_calls": [{"index": self._reply.calls.index(block), **call}]}

    def _finish_reason(self) -> str | None:
        reason = self._reply.finish_reason
        return "function_call" if reason == "tool_calls" and self._has_functions else reason

    def _tree(self, update: Update) -> list[Fields]:
        if (draft := update.draft) is None:
            notice_once(
                "include_drafts shows no draft tokens without a cache_salt, since they may be another client's text"
            )
            return []
        path = follow(draft.tokens, draft.parents, update.chunk.token_ids)
        return [
            {
                "parent": draft.parents[node],
                "text": self._served.spell(draft.tokens[node])[0],
                "chance": draft.scores[node],
                "source": draft.sources[node],
                "accepted": node in path,
            }
            for node in range(len(draft))
        ]


def _call(block: Block, arguments: str) -> Fields:
    return {"id": block.call_id, "type": "function", "function": {"name": block.name, "arguments": arguments}}


def _entry(delta: Fields) -> Fields:
    return {"delta": delta, "logprobs": None, "finish_reason": None}
