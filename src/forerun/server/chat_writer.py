"""One choice of a chat completion, as deltas and as a message."""

import bisect
import hashlib

from forerun.frontend.request import RequestState
from forerun.server.answer import Fields
from forerun.server.replies.dialect import END_THINK
from forerun.server.replies.parser import Part, ReplyParser
from forerun.server.replies.reply_format import ReplyFormat
from forerun.server.runner import Update
from forerun.server.served_model import ServedModel, finite
from forerun.tree import follow

_REASONING_FIELDS = ("reasoning", "reasoning_content")  # clients are split between the two


class ChatWriter:
    def __init__(
        self, served: ServedModel, choice: RequestState, reply_format: ReplyFormat, shows_drafts: bool
    ) -> None:
        self.choice, self._served, self._shows_drafts = choice, served, shows_drafts
        self._parser = ReplyParser(reply_format)
        self._texts = {"content": "", "reasoning": ""}
        self._calls: list[Fields] = []
        self._logprobs: list[Fields] = []

    def opening(self) -> list[Fields]:
        return [_entry({"role": "assistant", "content": ""})]

    def write(self, update: Update) -> tuple[list[Fields], Fields]:
        chunk, sourced = update.chunk, []
        for text, source in chunk.pieces:
            sourced += [(part, source) for part in self._parser.feed(text)]
        if chunk.completion:
            sourced += [(part, None) for part in self._parser.feed("", is_final=True)]
        parts: list[Part] = []
        for part, _ in sourced:
            joins = parts and parts[-1].field == part.field
            parts.append(Part(part.field, parts.pop().text + part.text) if joins else part)
        entries = [_entry(self._delta(part)) for part in parts]

        has_logprobs = self.choice.seq.params.logprobs is not None
        if not entries and (has_logprobs or self._shows_drafts):
            entries.append(_entry({}))
        if has_logprobs:
            entries[-1]["logprobs"] = {"content": self._next_logprobs(chunk.token_ids)}
        if chunk.completion:
            entries.append(_entry({}) | {"finish_reason": self._finish_reason()})
        if not self._shows_drafts:
            return entries, {}
        pieces = [{"field": part.field, "text": part.text, "source": source} for part, source in sourced]
        return entries, {"drafts": {"pieces": pieces, "tree": self._tree(update)}}

    def whole(self) -> Fields:
        content, reasoning = self._texts["content"], self._texts["reasoning"]
        message: Fields = {"role": "assistant", "content": content or (None if self._calls else ""), "refusal": None}
        if reasoning:
            message |= dict.fromkeys(_REASONING_FIELDS, reasoning)
        if self._calls:
            message["tool_calls"] = self._calls
        logprobs = None if self.choice.seq.params.logprobs is None else {"content": self._logprobs, "refusal": None}
        return {"message": message, "logprobs": logprobs, "finish_reason": self._finish_reason()}

    def counts(self) -> tuple[int, int]:
        generated, text = self.choice.seq.generated, self.choice.detokenizer
        if not self._texts["reasoning"]:
            return generated, 0
        end = text.text.find(END_THINK)
        return generated, generated if end < 0 else bisect.bisect_left(text.token_ends, end + len(END_THINK)) + 1

    def _delta(self, part: Part) -> Fields:
        if part.field in self._texts:
            self._texts[part.field] += part.text
            return dict.fromkeys(_REASONING_FIELDS if part.field == "reasoning" else ["content"], part.text)
        if part.field == "name":
            call = {"id": self._call_id(), "type": "function"}
            self._calls.append(call | {"function": {"name": part.text, "arguments": ""}})
            fields: Fields = call | {"function": dict(self._calls[-1]["function"])}
        else:
            self._calls[-1]["function"]["arguments"] += part.text
            fields = {"function": {"arguments": part.text}}
        return {"tool_calls": [{"index": len(self._calls) - 1, **fields}]}

    def _call_id(self) -> str:
        """With a seed it is the same in every run, and still differs from turn to turn."""
        seq = self.choice.seq
        origin = repr((seq.sampler.key, len(self._calls), seq.tokens[: seq.prompt_length]))
        return f"call_{hashlib.blake2b(origin.encode(), digest_size=12).hexdigest()}"

    def _finish_reason(self) -> str | None:
        reason = self.choice.seq.finish_reason
        return "tool_calls" if reason == "stop" and self._calls and not self._parser.is_in_call else reason

    def _next_logprobs(self, tokens: list[int]) -> list[Fields]:
        seq, start = self.choice.seq, len(self._logprobs)
        for at, token in enumerate(tokens, start):
            likeliest = [self._scored(*item) for item in seq.top_logprobs[at].items()]
            self._logprobs.append(self._scored(token, seq.token_logprobs[at]) | {"top_logprobs": likeliest})
        return self._logprobs[start:]

    def _scored(self, token: int, logprob: float) -> Fields:
        name, data = self._served.spell(token)
        return {"token": name, "logprob": finite(logprob), "bytes": list(data)}

    def _tree(self, update: Update) -> list[Fields]:
        """Without a salt, a wrong guess may come from someone else's reply, so its text is withheld."""
        draft, is_private = update.draft, self.choice.seq.params.cache_salt is not None
        path = follow(draft.tokens, draft.parents, update.chunk.token_ids)
        return [
            {
                "parent": draft.parents[node],
                "text": self._served.spell(draft.tokens[node])[0] if is_private or node in path else None,
                "chance": draft.scores[node],
                "source": draft.sources[node],
                "accepted": node in path,
            }
            for node in range(len(draft))
        ]


def _entry(delta: Fields) -> Fields:
    return {"delta": delta, "logprobs": None, "finish_reason": None}
