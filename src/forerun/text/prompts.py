"""Checks prompts and conversations, and turns them into token ids."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from forerun.errors import OptionError, PromptError, check_integer, one_line
from forerun.models import Checkpoint
from forerun.records import text_of

Conversation = Sequence[Mapping[str, Any]]


def encode_prompt(model: Checkpoint, prompt: object) -> list[int]:
    """Text, which gets the tokenizer's start token if it has one, or token ids, which are used as they are."""
    if isinstance(prompt, str):
        return _checked(model, _encode(model, prompt, add_special_tokens=True) if prompt else [])
    if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
        raise PromptError(f"a prompt is a string or a list of token ids, not {type(prompt).__name__}")
    try:
        tokens = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        return _checked(model, [check_integer("each token id of a prompt", token) for token in tokens])
    except OptionError as error:
        raise PromptError(str(error)) from None


def encode_conversation(model: Checkpoint, conversation: object, template_kwargs: Mapping[str, Any]) -> list[int]:
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        raise PromptError("a conversation is a list of one or more messages, such as {'role': 'user', 'content': 'Hi'}")
    messages = [_checked_message(number, message) for number, message in enumerate(conversation, 1)]
    if not model.tokenizer.chat_template:
        raise PromptError(f"{model.name} has no chat template; give it raw text, with LLM.generate or --raw")
    try:
        arguments = {"add_generation_prompt": True, **template_kwargs, "tokenize": False}
        text = model.tokenizer.apply_chat_template(messages, **arguments)
    except Exception as error:  # a template may raise anything
        raise PromptError(f"the chat template of {model.name} refused the conversation: {one_line(error)}") from error
    return _checked(model, _encode(model, str(text), add_special_tokens=False))


def encode_prediction(model: Checkpoint, text: str | None) -> list[int]:
    return _encode(model, text, add_special_tokens=False, what="prediction") if text else []


def _checked_message(number: int, message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f"message {number} must be a dictionary with a 'role' and a 'content'")
    content = text_of(message.get("content"))
    if not isinstance(content, str):
        raise PromptError(f"the content of message {number} must be text, not {type(content).__name__}")
    return {**message, "content": content}


def _encode(model: Checkpoint, text: str, add_special_tokens: bool, what: str = "prompt") -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"the {what} is not valid Unicode at character {error.start}; give it as UTF-8") from None
    return list(model.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def _checked(model: Checkpoint, tokens: list[int]) -> list[int]:
    if not tokens:
        raise PromptError("the prompt is empty; give at least one token")
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < model.spec.vocabulary:
            raise PromptError(
                f"the prompt has token id {token}; this model's run from 0 to {model.spec.vocabulary - 1}"
            )
    return tokens
