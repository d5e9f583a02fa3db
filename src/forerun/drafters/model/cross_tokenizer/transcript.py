"""A sequence's text as the draft model would have been given it: in its own template, and in its own splits."""

import itertools
import json
import re
from contextlib import suppress
from typing import Any

from forerun.drafters.model.cross_tokenizer.mapping import TokenMapping
from forerun.loader import Checkpoint
from forerun.sequence import Chat, Sequence
from forerun.text.image_parts import without_markers
from forerun.text.probes import apply_template
from forerun.text.prompts import with_start_token
from forerun.text.special_tokens import MARK, encode_marked, message_as_text
from forerun.text.templates import template_source
from forerun.tree import common_length

_LOOK_BACK = 12  # the most tokens that are split again, in a text that has no spaces
_ROLES = {"assistant": "assistant", "system": "system", "developer": "system"}  # any other is the user's


class Transcript:
    def __init__(self, seq: Sequence, target: Checkpoint, draft: Checkpoint, mapping: TokenMapping) -> None:
        self._seq, self._mapping, self._target = seq, mapping, target
        self._is_at_start = True
        if seq.chat and (prompt := _in_own_template(seq.chat, target, draft)):
            self.tokens, self._read = prompt, len(seq.text_tokens) - seq.generated
            self.settled = len(prompt)  # these are never split again
            if seq.chat.is_continued:
                self._add_text(without_markers(seq.chat.messages[-1]["content"]).encode(), has_added_space=False)
        else:  # raw text, or the prompt as the target's template wrote it
            self.tokens, self._read = _start_tokens(draft), len(_start_tokens(target, seq.tokens))
            self.settled = len(self.tokens)
        self.update()

    def update(self) -> int:
        """Takes in the sequence's new tokens. Returns how many of its own are as they were."""
        new, self._read = self._seq.text_tokens[self._read :], len(self._seq.text_tokens)
        kept, mapping = len(self.tokens), self._mapping
        for is_text, run in itertools.groupby(new, lambda token: bool(mapping.target.pieces[token])):
            if is_text:
                kept = min(kept, self._add_text(mapping.target.join(list(run)), mapping.target.adds_space))
                continue
            for token in run:
                if token in mapping.specials_to_draft:
                    self.tokens.append(mapping.specials_to_draft[token])
                else:  # its spelling still marks the place
                    self.tokens += mapping.draft.split(
                        (self._target.tokenizer.convert_ids_to_tokens(token) or "").encode()
                    )
            self.settled, self._is_at_start = len(self.tokens), False
        return kept

    def _add_text(self, data: bytes, has_added_space: bool) -> int:
        draft = self._mapping.draft
        if self._is_at_start:
            self._is_at_start, data = False, data.removeprefix(b" " if has_added_space else b"")
            data = (b" " if draft.adds_space and not draft.join(self.tokens[-1:])[-1:].isspace() else b"") + data
        start = draft.word_start(self.tokens, max(len(self.tokens) - _LOOK_BACK, self.settled))
        while start > self.settled and start < len(self.tokens) and draft.pieces[self.tokens[start]][0] >> 6 == 2:
            start -= 1  # that byte is in the middle of a character
        old = self.tokens[start:]
        self.tokens[start:] = new = draft.split(draft.join(old) + data)
        return start + common_length(old, new)


def _start_tokens(model: Checkpoint, text: list[int] | None = None) -> list[int]:
    """The start token, if the text has it. By default, if the tokenizer adds it."""
    first = (model.tokenizer.encode("a") if text is None else text)[:1]
    return first if first == [model.tokenizer.bos_token_id] else []


def _in_own_template(chat: Chat, target: Checkpoint, draft: Checkpoint) -> list[int] | None:
    """Up to the start of the reply. None if the draft model has no template, or that refuses the conversation."""
    if not (source := template_source(draft)):
        return None
    turns = _plain_turns(chat, target)
    thinks = chat.template_kwargs.get("enable_thinking", "<think>" in target.tokenizer.get_added_vocab())
    for roles in (turns, [(role.replace("system", "user"), text) for role, text in turns]):  # some take no system
        groups = itertools.groupby(roles, lambda turn: turn[0])
        messages = [{"role": role, "content": "\n\n".join(text for _, text in same)} for role, same in groups]
        with suppress(Exception):  # a template may raise anything
            messages = [message_as_text(draft.tokenizer, source, message) for message in messages]
            arguments = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": thinks}
            text = apply_template(draft.tokenizer, messages, **arguments)
            return with_start_token(draft, encode_marked(draft.tokenizer, text))
    return None


def _plain_turns(chat: Chat, target: Checkpoint) -> list[tuple[str, str]]:
    """Few small models know tools, and none need call them as the target does. So they get the target's wording."""
    messages = chat.messages[: len(chat.messages) - chat.is_continued]
    turns = [
        (_ROLES.get(one["role"], "user"), without_markers(one["content"]) + _calls_as_text(one)) for one in messages
    ]
    if not (chat.has_tools and chat.preamble):
        return turns
    return [
        ("system", _without_markup(chat.preamble, target)),
        *itertools.dropwhile(lambda turn: turn[0] == "system", turns),
    ]


def _without_markup(text: str, model: Checkpoint) -> str:
    """Less its special tokens, and the role's name that may follow one."""
    specials = (token.content for token in model.tokenizer.added_tokens_decoder.values() if token.special)
    markup = "|".join(re.escape(token) for token in specials if token in text) or "(?!)"
    return re.sub(rf"(?:{markup})(?:(?:system|developer|user)\b)?", "", text).replace(MARK, "").strip()


def _calls_as_text(message: dict[str, Any]) -> str:
    calls = (call.get("function", call) if isinstance(call, dict) else call for call in message.get("tool_calls", ()))
    return "".join(f"\n{json.dumps(call, ensure_ascii=False, default=str)}" for call in calls)
