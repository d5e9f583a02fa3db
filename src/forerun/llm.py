"""`LLM`: text in, the target's own text out."""

import copy
import os
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from forerun.drafters import DrafterArgument
from forerun.errors import (
    OptionError,
    PromptError,
)
from forerun.frontend.args import EngineArgs
from forerun.frontend.session import Params, Session, load_session
from forerun.outputs import Chunk, Completion
from forerun.replies.effort import apply_effort, with_budget
from forerun.replies.history import for_template
from forerun.sampling import SamplingParams
from forerun.text import Conversation, Tools, encode_conversation, encode_prompt
from forerun.utils.imports import is_installed


class LLM:
    """A model, with a drafter to speed it up. docs/library.md describes the arguments.

    Several threads may call it at once; their requests then share passes.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        drafter: DrafterArgument = "auto",
        tree: str | os.PathLike[str] = "auto",
        verify: str = "match",
        quantize: str | None = None,
        device: str = "auto",
        threads: int | None = None,
        *,
        drafter_options: Mapping[str, Mapping[str, Any]] | None = None,
        max_model_len: int | None = None,
        kv_cache_gb: float | None = None,
        kv_dtype: str = "auto",
        corpus: str | os.PathLike[str] | None = None,
        model_impl: str = "auto",
        trust_remote_code: bool = False,
        offload: bool = False,
        gpu_weights_gb: float | None = None,
        parse_special: bool = False,
        revision: str | None = None,
        lora: str | os.PathLike[str] | None = None,
        prompt_cache: str | os.PathLike[str] | None = None,
        prompt_cache_gb: float | None = None,
        weights_gb: float | None = None,
        compress_weights: bool = False,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        self._session = load_session(EngineArgs(**given))

    def with_drafter(
        self,
        drafter: DrafterArgument,
        tree: str | os.PathLike[str] = "auto",
        *,
        drafter_options: Mapping[str, Mapping[str, Any]] | None = None,
        corpus: str | os.PathLike[str] | None = None,
    ) -> "LLM":
        """Another `LLM` on the same weights, with a drafter and a cache of its own."""
        other = copy.copy(self)
        other._session = self._session.with_drafter(drafter, tree, drafter_options, corpus)  # noqa: SLF001
        return other

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer. A light install has a smaller one, with the main methods of that."""
        return (
            self._session.checkpoint.transformers_tokenizer()
            if is_installed("transformers")
            else self._session.checkpoint.tokenizer
        )

    def generate(self, prompts: str | Sequence[str | Sequence[int]], params: Params = None) -> list[Completion]:
        """Continue raw text or token ids. With `n` choices, those of one prompt follow each other."""
        if isinstance(prompts, str):
            prompts = [prompts]
        if isinstance(prompts, bytes) or not isinstance(prompts, Sequence) or any(isinstance(x, int) for x in prompts):
            raise PromptError("prompts must be a string, a list of strings, or a list of lists of token ids")
        return self._session.complete([encode_prompt(self._session.checkpoint, prompt) for prompt in prompts], params)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
    ) -> list[Completion]:
        """Answer one conversation, or each of a list of them."""
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[object] = messages if is_batch else [messages]
        return self._session.complete(
            *self._chats(conversations, params, tools, chat_template_kwargs, reasoning_effort)
        )

    def stream(
        self,
        prompt: str | Conversation,
        params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
    ) -> Generator[Chunk, None, None]:
        """Continue a string or answer a conversation, a pass at a time. Closing the iterator cancels the rest."""
        if not isinstance(prompt, str):
            choices = self._session.requests(
                *self._chats([prompt], params, tools, chat_template_kwargs, reasoning_effort)
            )
        elif chat_template_kwargs or tools or reasoning_effort:
            raise OptionError(
                "reasoning_effort, tools and chat_template_kwargs need a conversation, and this prompt is a string"
            )
        else:
            choices = self._session.requests([encode_prompt(self._session.checkpoint, prompt)], params)
        if len(choices) > 1:
            raise OptionError("stream gives one choice; set n=1, or use generate or chat")
        return self._session.stream(choices[0])

    def reset(self) -> None:
        """Forget finished requests: their cached prefixes, and their text in the drafters. A corpus stays as it is."""
        self._session.engine.forget()

    def save_corpus(self) -> None:
        """Write new replies to the corpus now. That also happens by itself after calls, and when Python exits."""
        if self._session.autosaver is None:
            raise OptionError("there is no corpus to save; give LLM one with corpus=PATH")
        self._session.autosaver.save()

    def _chats(
        self,
        conversations: Sequence[object],
        params: Params,
        tools: Tools | None,
        template_kwargs: Mapping[str, Any] | None,
        effort: str | None,
    ) -> tuple[list[list[int]], Params]:
        model = self._session.checkpoint
        kwargs, budget = apply_effort(model, effort, template_kwargs or {})
        prompts = [encode_conversation(model, for_template(model, one), kwargs, tools) for one in conversations]
        if isinstance(params, list | tuple):
            return prompts, [with_budget(one, budget) for one in params]
        return prompts, with_budget(SamplingParams() if params is None else params, budget)


def session_of(llm: LLM) -> Session:
    """For Forerun's own packages. It is no part of the public interface."""
    return llm._session  # noqa: SLF001
