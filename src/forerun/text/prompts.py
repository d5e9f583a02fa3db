"""Checks prompts, and turns them into token ids."""

from collections.abc import Iterable, Mapping
from typing import Any

from forerun.errors import OptionError, PromptError, check_integer
from forerun.models import Checkpoint
from forerun.text.conversations import Tools, render_conversation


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


def encode_conversation(
    model: Checkpoint, conversation: object, template_kwargs: Mapping[str, Any], tools: Tools | None = None
) -> list[int]:
    return encode_rendered(model, render_conversation(model, conversation, template_kwargs, tools))


def encode_rendered(model: Checkpoint, text: str) -> list[int]:
    """A template writes its own start token."""
    return _checked(model, _encode(model, text, add_special_tokens=False))


def encode_prediction(model: Checkpoint, text: str | None) -> list[int]:
    return _encode(model, text, add_special_tokens=False, what="prediction") if text else []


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
