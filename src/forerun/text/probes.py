"""Renders a model's chat template, and learns from short made-up conversations which shapes it takes.

A repair follows from a probe, and not from the conversation at hand. So each turn repairs the earlier ones alike.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, cast
from weakref import WeakKeyDictionary

from forerun.errors import PromptError
from forerun.loader import Checkpoint, Tokenizer
from forerun.loader.tokenizer.native import NativeTokenizer
from forerun.loader.tokenizer.template_work import TemplateLimitError
from forerun.structured.allowance import check_cancelled
from forerun.text.image_parts import MARKER, as_parts, marker_of
from forerun.text.templates import template_source
from forerun.tree import common_length

Message = dict[str, Any]

QUESTION = {"role": "user", "content": "Hello."}
_ROLES = {"S": "system", "D": "developer", "U": "user", "u": "user", "T": "tool"}  # the others are the assistant
_FIXED_CONTENT = {"u": "", "a": "", "b": " ", "C": "", "M": "", "R": "", "X": ""}

_known: WeakKeyDictionary[Tokenizer, dict[tuple[str, bool], dict[Any, Any]]] = WeakKeyDictionary()


class TemplateOverrunError(PromptError):
    """The template went past its bounds, so nothing more is tried."""


def tool_with(properties: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": "f", "description": "F.", "parameters": parameters}}


def apply_template(tokenizer: Tokenizer, messages: Sequence[Any], **arguments: Any) -> str:
    """transformers' own rendering has no bounds. A class that brings another is code that the user has trusted."""
    if type(tokenizer).apply_chat_template.__qualname__.startswith("PreTrainedTokenizerBase."):
        return NativeTokenizer.apply_chat_template(cast(NativeTokenizer, tokenizer), messages, **arguments)
    return str(tokenizer.apply_chat_template(messages, **arguments))


class ChatTemplate:
    """A shape has a letter for each message.

    S is a system message, D a developer's, U a user's, A an answer and T a tool's result. C is a call, W one with
    words, R one with reasoning, X one that was cut off, and M two calls. u and a are empty, and b is a blank answer.
    """

    def __init__(self, model: Checkpoint, asked: Any = None, has_tools: bool = False) -> None:
        """`asked` is a template in place of the model's own, or the name of one of several."""
        self.name, self._tokenizer = f"the chat template of {model.name}", model.tokenizer
        self._vision = model.vision
        own, every = model.tokenizer.chat_template, template_source(model)
        self.source = str(own[asked] if isinstance(own, Mapping) and asked in own else asked or every)
        self._usual: dict[str, Any] = {"add_generation_prompt": True, "tokenize": False}
        self._usual |= {"chat_template": asked} if asked else {}
        self._usual |= {"tools": [tool_with({"x": {"type": "integer", "description": "X."}})]} if has_tools else {}
        self._known = _known.setdefault(model.tokenizer, {}).setdefault((self.source, has_tools), {})

    @cached_property
    def writes_calls(self) -> bool:
        """SmolLM3's, for one, expects earlier calls within the content."""
        return "tool_calls" in self.source

    def render(self, messages: Sequence[Any], **arguments: Any) -> str:
        check_cancelled()
        if self._vision:
            messages = list(map(self._with_parts, messages))
        try:
            return apply_template(self._tokenizer, messages, **arguments)
        except TemplateLimitError as error:
            remedy = "shorten the conversation, or give" if len(messages) > 100 else "give"
            raise TemplateOverrunError(f"{self.name} {error}; {remedy} the model another chat template") from None

    def attempt(self, messages: Sequence[Any], **changes: Any) -> str | None:
        """With the usual arguments. None if the template refuses."""
        try:
            return self.render(messages, **self._usual | changes)
        except TemplateOverrunError:
            raise
        except Exception:  # a template may raise anything
            return None

    def remembered(self, question: Any, find: Callable[[], Any]) -> Any:
        """What is true of the template, whatever the request."""
        if question not in self._known:
            self._known[question] = find()
        return self._known[question]

    def takes(self, shape: str) -> bool:
        """Whether it writes every message, in order. One that needs arguments of its own is taken to."""
        return bool(self.remembered(shape, lambda: self._text("U") is None or self._has_in_order(shape)))

    def keeps_words_beside_calls(self) -> bool:
        return self.takes("UWT") and _tag(1) in (self._text("UWT") or "")

    def forgets_thoughts(self) -> bool:
        """Whether a user's message makes it write the calls before that without their reasoning, as Qwen's do."""
        return "THOUGHT" in (self._text("URT") or "") and "THOUGHT" not in (self._text("URTU") or "")

    @property
    def opener(self) -> str:
        """Of the assistant's turn. It may be empty."""

        def find() -> str:
            texts = [self._after(shape, 0, is_open) for shape, is_open in (("U", True), ("UAU", True), ("U", False))]
            common = texts[0][: common_length(*([*map(ord, text)] for text in texts[:2]))]
            return common.removeprefix(texts[2]) if common.startswith(texts[2]) else ""

        return str(self.remembered("opener", find))

    def awaits_results(self) -> bool:
        """Whether it leaves a call open for its result, as Gemma 4's does, and so cannot go on without one."""
        return self.writes_calls and self.takes("UC") and self.opener not in self._after("UC", 1)

    def ending_without_opener(self, has_calls: bool) -> str:
        """What ends the assistant's words, if its next message then gets no opener. Otherwise it is empty."""

        def find() -> str:
            shape = "UWT" if has_calls else "UA"
            ending, between = self._after(shape, 1, False), self._after(f"{shape}A", 1).partition(_tag(len(shape)))[0]
            is_closed = ending.strip() and ending == between and _tag(2) not in ending
            return ending if is_closed and self.opener not in ending else ""

        return str(self.remembered(("ending", has_calls), find))

    def _with_parts(self, message: Message) -> Message:
        """A template writes a user's picture itself, if it can. Otherwise the marker alone keeps its place."""
        if not (self._vision and isinstance(text := message.get("content"), str)):
            return message
        marker = marker_of("0" * 64)
        if message["role"] == "user" and MARKER.search(text):
            written = self._vision.spec.processor.placeholder + marker
            if self._writes("a picture", as_parts(marker), written):
                return message | {"content": as_parts(text)}
        as_list = [{"type": "text", "text": _tag(0)}]
        if not self._writes("a string", _tag(0), _tag(0)) and self._writes("a list", as_list, _tag(0)):
            return message | {"content": [{"type": "text", "text": text}]}  # as SmolVLM's first template needs it
        return message

    def _writes(self, name: str, content: Any, expected: str) -> bool:
        def find() -> bool:
            with suppress(Exception):  # a template may raise anything
                return expected in apply_template(self._tokenizer, [QUESTION | {"content": content}], **self._usual)
            return False

        return bool(self.remembered(("writes", name), find))

    def _text(self, shape: str, is_open: bool = True) -> Any:
        shape = shape if self.writes_calls else shape.translate(dict.fromkeys(map(ord, "CWRXM"), "A"))
        return self.remembered((shape, is_open), lambda: self.attempt(_messages(shape), add_generation_prompt=is_open))

    def _after(self, shape: str, at: int, is_open: bool = True) -> str:
        """The text after the words of that message, or after its call if it has none."""
        tag = _tag(at).lower() if shape[at] == "C" else _tag(at)
        return str(self._text(shape, is_open) or "").partition(tag)[2]

    def _has_in_order(self, shape: str) -> bool:
        if (text := self._text(shape)) is None:
            return False
        places = []
        for at, letter in enumerate(shape):
            tags = [_tag(at)] if letter not in "uab" else []
            if letter in "CWRXM" and self.writes_calls:
                tags = [_tag(at).lower(), *([_tag(at + 50).lower()] if letter == "M" else [])]
            places += [text.find(tag) for tag in tags]
        later = places[shape[0] in "SD" :]  # Mistral Nemo's moves the system prompt to the last question
        return min(places) >= 0 and later == sorted(later)


def _tag(at: int) -> str:
    return f"PROBE{at}X"


def _messages(shape: str) -> list[Message]:
    messages, waiting = [], list[str]()
    for at, letter in enumerate(shape):
        message: Message = {"role": _ROLES.get(letter, "assistant"), "content": _FIXED_CONTENT.get(letter, _tag(at))}
        if letter in "CWRXM":
            arguments = '{"x' if letter == "X" else {"x": 1}
            functions = {
                n: {"name": _tag(n).lower(), "arguments": arguments} for n in (at, at + 50)[: 1 + (letter == "M")]
            }
            waiting = [f"call{n:05}" for n in functions]  # Mistral's templates want nine characters
            message["tool_calls"] = [
                {"id": f"call{n:05}", "type": "function", "function": function} for n, function in functions.items()
            ]
        if letter == "R":
            message |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "THOUGHT")
        if letter == "T":
            message["tool_call_id"] = waiting.pop(0) if waiting else "call99999"
        messages.append(message)
    return messages
