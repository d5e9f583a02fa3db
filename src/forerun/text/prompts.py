"""Checks prompts, and turns them into token ids."""

from collections.abc import Iterable, Mapping, Sequence

from forerun.errors import OptionError, PromptError, check_integer
from forerun.loader import Checkpoint
from forerun.sequence import Chat, Prompt
from forerun.text.image_tokens import encode_with_images, moved
from forerun.text.special_tokens import MARK, encode_marked
from forerun.tree import common_length
from forerun.utils.log import notice_once
from forerun.vision.images import Image


def shared_length(model: Checkpoint, prompt: Prompt) -> int:
    """How many of its first tokens any chat with the same system messages, tools and template arguments has too."""
    if not (prompt.chat and prompt.chat.preamble):
        return 0
    tokens = with_start_token(model, encode_marked(model.tokenizer, prompt.chat.preamble))
    return common_length(tokens[:-1], prompt.tokens)  # the last token may join with the user's first word


def encode_prompt(model: Checkpoint, prompt: object) -> list[int]:
    """Text, which gets the tokenizer's start token if it has one, or token ids, which are used as they are."""
    if isinstance(prompt, str):
        return _checked(model, _encode_raw(model, prompt) if prompt else [])
    if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
        raise PromptError(f"a prompt is a string or a list of token ids, not {type(prompt).__name__}")
    try:
        tokens = list(prompt.tolist() if hasattr(prompt, "tolist") else prompt)
        if set(map(type, tokens)) != {int}:
            tokens = [check_integer("each token id of a prompt", token) for token in tokens]
        return _checked(model, tokens)
    except OptionError as error:
        raise PromptError(str(error)) from None


def encode_chat(
    model: Checkpoint, chat: Chat, context: Sequence[int] = (), images: Mapping[str, Image] | None = None
) -> Prompt:
    """`context` are tokens that come before the conversation. `images` are those that its markers stand for."""
    text = check_unicode(chat.text)
    tokens, placeholders = (
        encode_with_images(model, text, images) if images else (encode_marked(model.tokenizer, text), [])
    )
    _checked(model, tokens)
    whole = encode_prompt(model, context) + tokens if context else with_start_token(model, tokens)
    return Prompt(whole, chat, tuple(moved(placeholders, len(whole) - len(tokens))))


def with_start_token(model: Checkpoint, tokens: list[int]) -> list[int]:
    """For transformers, a template writes its own. A GGUF file's may leave that to the tokenizer, as llama.cpp does."""
    start = model.tokenizer.bos_token_id
    is_missing = model.is_gguf and start is not None and start not in tokens[:2]  # white space may come first
    return [start, *tokens] if is_missing and model.tokenizer.encode("a")[:1] == [start] else tokens


def encode_prediction(model: Checkpoint, text: str | None) -> list[int]:
    return (
        model.tokenizer.encode(check_unicode(text, "prediction"), add_special_tokens=False, verbose=False)
        if text
        else []
    )


def _encode_raw(model: Checkpoint, text: str) -> list[int]:
    """As transformers would, with a notice if the tokenizer adds what the user is unlikely to want."""
    tokenizer = model.tokenizer
    tokens = list(tokenizer.encode(check_unicode(text), verbose=False))
    start, end, remedy = tokenizer.bos_token, tokenizer.eos_token, "give token ids, which are used as they are"
    if start and tokens[:2] == [tokenizer.bos_token_id] * 2 and not text.lstrip().startswith(start * 2):
        notice_once(f"the prompt starts with {start} and the tokenizer adds another; leave it out, or {remedy}")
    if end and tokens[-1:] == [tokenizer.eos_token_id] and not text.rstrip().endswith(end):
        notice_once(
            f"the tokenizer of {model.name} ends each prompt with {end}, so the model will start a new text; "
            f"save it without add_eos_token, or {remedy}"
        )
    return tokens


def check_unicode(text: str, what: str = "prompt") -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        place = len(text[: error.start].replace(MARK, ""))
        raise PromptError(f"the {what} is not valid Unicode at character {place}; give it as UTF-8") from None
    return text


def _checked(model: Checkpoint, tokens: list[int]) -> list[int]:
    if not tokens:
        raise PromptError("the prompt is empty; give at least one token")
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < model.spec.vocabulary:
            raise PromptError(
                f"the prompt has token id {token}; this model's run from 0 to {model.spec.vocabulary - 1}"
            )
    return tokens
