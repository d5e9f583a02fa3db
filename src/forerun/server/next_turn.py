"""What a chat's next prompt is sure to begin with: the finished turn, as the template will write it then."""

from collections.abc import Callable

from forerun.frontend.chat import call_message
from forerun.frontend.reply import ReplyReader
from forerun.frontend.request import RequestState
from forerun.replies.dialect import reasoning_form_of
from forerun.sequence import Prompt
from forerun.server.reply import Fields
from forerun.server.served_model import ServedModel
from forerun.tree import common_length

_ANY_WORDS = ("A", "1")  # two things that the client might say next. The prompts part where they start
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


def next_prompt(
    served: ServedModel, messages: list[Fields], encode: Callable[[list[Fields]], Prompt], choice: RequestState
) -> Prompt:
    """Up to where a tool's result or the user's words start. `encode` makes a prompt as for the request itself."""
    reply = ReplyReader.of_finished(choice)
    said: Fields = {"role": "assistant", "content": reply.text("content")}
    if choice.seq.chat and choice.seq.chat.is_continued:
        start, messages = choice.seq.chat.messages[-1]["content"], messages[:-1]
        said["content"] = start + said["content"]
    if reply.calls:
        said["tool_calls"] = [call_message(call.call_id, call.name, call.text) for call in reply.calls]
    turns = [said]
    if thought := reply.text("reasoning"):
        with_thought = said | {"reasoning_content": thought}
        sends = _sends_reasoning(served, messages, bool(reply.calls))
        turns = [with_thought, said] if sends is None else [with_thought] if sends else [said]
    first, *others = [encode([*messages, turn, *_answers(reply, words)]) for turn in turns for words in _ANY_WORDS]
    length = min(common_length(first.keys, other.keys) for other in others)
    length = next((one.start for one in first.images if one.start < length < one.end), length)
    return Prompt(first.tokens[:length], first.chat, [one for one in first.images if one.end <= length])


def _answers(reply: ReplyReader, words: str) -> list[Fields]:
    results = [{"role": "tool", "tool_call_id": call.call_id, "content": words} for call in reply.calls]
    return results or [{"role": "user", "content": words}]


def _sends_reasoning(served: ServedModel, messages: list[Fields], has_calls: bool) -> bool | None:
    """Whether the client sent it back with the last reply of this kind. None if there has been none."""
    form = reasoning_form_of(served.checkpoint)
    for message in reversed(messages):
        if message["role"] == "assistant" and bool(message.get("tool_calls")) == has_calls:
            is_inline = form is not None and form.end in str(message.get("content"))
            return is_inline or any(map(message.get, _REASONING_FIELDS))
    return None
