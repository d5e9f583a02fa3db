"""`LLM`: text in, the target's own text out."""

import copy
import os
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self

from forerun.drafters import DrafterArgument
from forerun.engine.loop import CLOSED
from forerun.errors import ForerunError, OptionError, PromptError, check_choice, check_flag
from forerun.frontend.args import EngineArgs
from forerun.frontend.chat import Function
from forerun.frontend.session import Params, Session, load_session
from forerun.ops.memory import release_memory
from forerun.outputs import Chunk, Completion
from forerun.sampling import SamplingParams
from forerun.text import Conversation, Tools, encode_prompt
from forerun.utils.imports import lacking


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
        parse_special: bool = False,
        revision: str | None = None,
        lora: str | os.PathLike[str] | None = None,
        prompt_cache: str | os.PathLike[str] | None = None,
        prompt_cache_gb: float | None = None,
        weights_gb: float | None = None,
        compress_weights: bool = False,
        chat_template: str | os.PathLike[str] | None = None,
        tool_call_format: str = "auto",
        mmproj: str | os.PathLike[str] | None = None,
        image_max_tokens: int | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        self._session: Session | None = load_session(EngineArgs(**given))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Save the corpus, fail any reply under way, and free the memory, the threads and the files."""
        if self._session:
            self._session.close()
            self._session = None
            release_memory()

    @property
    def session(self) -> Session:
        """For Forerun's own packages. It is not among the public names."""
        if self._session is None:
            raise ForerunError(CLOSED)
        return self._session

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
        other._session = self.session.with_drafter(drafter, tree, drafter_options, corpus)  # noqa: SLF001
        return other

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer. Without the torch extra it is a smaller one, with the same main methods."""
        model = self.session.checkpoint
        return model.tokenizer if lacking() else model.transformers_tokenizer()

    def generate(self, prompts: str | Sequence[str | Sequence[int]], params: Params = None) -> list[Completion]:
        """Continue raw text or token ids. With `n` choices, those of one prompt follow each other."""
        if isinstance(prompts, str):
            prompts = [prompts]
        if isinstance(prompts, bytes) or not isinstance(prompts, Sequence) or any(isinstance(x, int) for x in prompts):
            raise PromptError("prompts must be a string, a list of strings, or a list of lists of token ids")
        session = self.session
        return session.complete(session.requests([encode_prompt(session.checkpoint, one) for one in prompts], params))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Tools | None = None,
        tool_choice: str = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        truncation: str = "disabled",
    ) -> list[Completion]:
        """Answer one conversation, or each of a list of them."""
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[object] = messages if is_batch else [messages]
        settings = _chat_settings(
            tools, tool_choice, parallel_tool_calls, chat_template_kwargs, reasoning_effort, truncation
        )
        return self.session.complete(self.session.chat_requests(conversations, params, **settings))

    def stream(
        self,
        prompt: str | Conversation,
        params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        tool_choice: str = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        truncation: str = "disabled",
    ) -> Generator[Chunk, None, None]:
        """Continue a string or answer a conversation, a pass at a time. Closing the iterator cancels the rest."""
        settings = _chat_settings(
            tools, tool_choice, parallel_tool_calls, chat_template_kwargs, reasoning_effort, truncation
        )
        if not isinstance(prompt, str):
            choices = self.session.chat_requests([prompt], params, **settings)
        elif chat_template_kwargs or tools or tool_choice != "auto" or reasoning_effort or truncation == "auto":
            raise OptionError(
                "truncation, reasoning_effort, tools and chat_template_kwargs need a conversation, "
                "and this prompt is a string"
            )
        else:
            choices = self.session.requests([encode_prompt(self.session.checkpoint, prompt)], params)
        if len(choices) > 1:
            raise OptionError("stream gives one choice; set n=1, or use generate or chat")
        return self.session.stream(choices[0])

    def reset(self) -> None:
        """Forget finished requests: their cached prefixes, and their text in the drafters. A corpus stays as it is."""
        self.session.engine.forget()

    def save_corpus(self) -> None:
        """Write new replies to the corpus now. That also happens by itself after calls, and when Python exits."""
        if self.session.autosaver is None:
            raise OptionError("there is no corpus to save; give LLM one with corpus=PATH")
        self.session.autosaver.save()


def _chat_settings(
    tools: object,
    tool_choice: object,
    parallel: object,
    template_kwargs: Mapping[str, Any] | None,
    effort: str | None,
    truncation: str,
) -> dict[str, Any]:
    """The fields of a `ChatJob` that all the conversations of a call share."""
    if not isinstance(tools, list | tuple | None):
        raise OptionError(f"tools must be a list, not {type(tools).__name__}")
    if not isinstance(tool_choice, str):
        raise OptionError(f"tool_choice must be auto, none, required or the name of a tool, not {tool_choice!r}")
    is_name = tool_choice not in ("auto", "none", "required")
    return {
        "tools": list(map(Function.of, tools or ())),
        "calls": "required" if is_name else tool_choice,
        "allowed": [tool_choice] if is_name else None,
        "parallel": check_flag("parallel_tool_calls", parallel) and not is_name,
        "template_kwargs": template_kwargs or {},
        "reasoning_effort": effort,
        "truncates": check_choice("truncation", truncation, ("auto", "disabled")) == "auto",
        "gets_text": True,
        "opens_paths": True,
    }
