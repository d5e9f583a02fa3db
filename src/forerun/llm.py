"""`LLM`: text in, the target's own text out."""

import copy
import os
import weakref
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from forerun.draft import Drafter
from forerun.errors import (
    ForerunError,
    OptionError,
    PromptError,
    UnfitForGpuError,
    check_choice,
    check_flag,
)
from forerun.frontend.assembly import EngineOptions, assemble
from forerun.frontend.request import ModelDefaults, RequestOptions, RequestState, make_choices
from forerun.loader import Checkpoint, SavedCheckpoint
from forerun.models import IMPLEMENTATIONS, load_model
from forerun.models.placement import Offload
from forerun.ops import open_backend
from forerun.ops.formats import parse_quantize
from forerun.ops.memory import memory_errors
from forerun.outputs import Chunk, Completion
from forerun.sampling import SamplingParams
from forerun.sequence import Stats
from forerun.suffix.autosave import CorpusAutosaver
from forerun.suffix.corpus import TokenArray
from forerun.text import Conversation, Tools, encode_conversation, encode_prompt
from forerun.utils.imports import is_installed
from forerun.utils.log import notice

Params = SamplingParams | Sequence[SamplingParams] | None

_PASSES_TO_JUDGE = 32
_USELESS_ACCEPTANCE = 0.05  # accepted tokens a pass


class LLM:
    """A model, with a drafter to speed it up. docs/library.md describes the arguments.

    Several threads may call it at once; their requests then share passes.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        drafter: str | Drafter = "auto",
        tree: str | os.PathLike[str] = "auto",
        verify: str = "match",
        quantize: str | None = None,
        device: str = "auto",
        threads: int | None = None,
        *,
        drafter_options: Mapping[str, Mapping[str, Any]] | None = None,
        max_model_len: int | None = None,
        kv_cache_gb: float | None = None,
        kv_dtype: str = "float16",
        corpus: str | os.PathLike[str] | None = None,
        model_impl: str = "auto",
        trust_remote_code: bool = False,
        offload: bool = False,
        gpu_weights_gb: float | None = None,
        parse_special: bool = False,
        revision: str | None = None,
        lora: str | os.PathLike[str] | None = None,
    ) -> None:
        options = EngineOptions(
            drafter, drafter_options or {}, tree, verify, max_model_len, kv_cache_gb, kv_dtype, corpus
        )
        kind = parse_quantize("quantize", quantize)
        check_choice("model_impl", model_impl, IMPLEMENTATIONS)
        check_flag("parse_special", parse_special)
        backend = open_backend(device, threads)
        offloading = Offload.checked(offload, gpu_weights_gb, backend)
        self._open(model, trust_remote_code, revision, lora)
        self._model.parse_special = parse_special
        options.check_fits(self._model)
        texts = self._open_corpus(options)
        try:
            if device == "auto" and not offload and backend.dequantizes and (kind or self._model.quantization):
                raise UnfitForGpuError("PyTorch's operators are slow on quantised weights; device=cuda has kernels")
            with memory_errors():
                self._target = load_model(self._model, backend, kind, model_impl, max_model_len, offloading)
        except UnfitForGpuError as error:
            if device != "auto" or offload:
                raise
            notice(f"running on the CPU instead, since {error}")
            self._target = load_model(self._model, open_backend("cpu", threads), kind, model_impl, max_model_len)
        self._assemble(options, texts)

    def with_drafter(
        self,
        drafter: str | Drafter,
        tree: str | os.PathLike[str] = "auto",
        *,
        drafter_options: Mapping[str, Mapping[str, Any]] | None = None,
        corpus: str | os.PathLike[str] | None = None,
    ) -> "LLM":
        """Another `LLM` on the same weights, with a drafter and a cache of its own."""
        other = copy.copy(self)
        options = replace(
            self._options, drafter=drafter, tree=tree, drafter_options=drafter_options or {}, corpus=corpus
        )
        other._assemble(options, other._open_corpus(options))
        return other

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer. A light install has a smaller one, with the main methods of that."""
        return self._model.transformers_tokenizer() if is_installed("transformers") else self._model.tokenizer

    def generate(self, prompts: str | Sequence[str | Sequence[int]], params: Params = None) -> list[Completion]:
        """Continue raw text or token ids. With `n` choices, those of one prompt follow each other."""
        if isinstance(prompts, str):
            prompts = [prompts]
        if isinstance(prompts, bytes) or not isinstance(prompts, Sequence) or any(isinstance(x, int) for x in prompts):
            raise PromptError("prompts must be a string, a list of strings, or a list of lists of token ids")
        return self._complete([encode_prompt(self._model, prompt) for prompt in prompts], params)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Completion]:
        """Answer one conversation, or each of a list of them."""
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[object] = messages if is_batch else [messages]
        prompts = [encode_conversation(self._model, one, chat_template_kwargs or {}, tools) for one in conversations]
        return self._complete(prompts, params)

    def stream(
        self,
        prompt: str | Conversation,
        params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Chunk, None, None]:
        """Continue a string or answer a conversation, a pass at a time. Closing the iterator cancels the rest."""
        if not isinstance(prompt, str):
            tokens = encode_conversation(self._model, prompt, chat_template_kwargs or {}, tools)
        elif chat_template_kwargs or tools:
            raise OptionError("tools and chat_template_kwargs need a conversation, and this prompt is a string")
        else:
            tokens = encode_prompt(self._model, prompt)
        choices = self._choices([tokens], params)
        if len(choices) > 1:
            raise OptionError("stream gives one choice; set n=1, or use generate or chat")
        return self._stream(choices[0])

    def reset(self) -> None:
        """Forget finished requests: their cached prefixes, and their text in the drafters. A corpus stays as it is."""
        self._engine.forget()

    def save_corpus(self) -> None:
        """Write new replies to the corpus now. That also happens by itself after calls, and when Python exits."""
        if self._autosaver is None:
            raise OptionError("there is no corpus to save; give LLM one with corpus=PATH")
        self._autosaver.save()

    def _open(self, model: Any, trust_remote_code: bool, revision: str | None, lora: Any) -> None:
        self._model: Checkpoint = SavedCheckpoint(model, trust_remote_code, revision, lora)
        self._defaults = ModelDefaults(self._model)

    def _open_corpus(self, options: EngineOptions) -> list[TokenArray]:
        self._autosaver: CorpusAutosaver | None = None
        corpus = options.open_corpus(self._model)
        if corpus is None:
            return []
        self._autosaver = CorpusAutosaver(corpus)
        weakref.finalize(self, self._autosaver.try_to_save)
        return corpus.read()

    def _assemble(self, options: EngineOptions, corpus: list[TokenArray]) -> None:
        self._options = options
        with memory_errors():
            self._assembly = assemble(self._target, options, corpus)
        self._engine, self._drafter_name, self._max_length, _ = self._assembly
        self._passes = self._accepted = 0
        self._may_warn = self._drafter_name != "none"

    def _choices(
        self, prompts: list[list[int]], params: Params, extras: RequestOptions | None = None
    ) -> list[RequestState]:
        each = (
            params
            if isinstance(params, list | tuple)
            else [SamplingParams() if params is None else params] * len(prompts)
        )
        if len(each) != len(prompts):
            raise OptionError(f"there are {len(prompts)} prompts and {len(each)} params; give one, or one for each")
        choices = []
        for number, (prompt, one) in enumerate(zip(prompts, each, strict=True), 1):
            try:
                choices += make_choices(
                    self._model,
                    self._defaults,
                    self._max_length,
                    prompt,
                    one,
                    self._options.verify,
                    extras or RequestOptions(),
                )
            except (OptionError, PromptError) as error:
                raise type(error)(f"prompt {number}: {error}" if len(prompts) > 1 else str(error)) from None
        if self._drafter_name == "none" and any(choice.seq.prediction for choice in choices):
            notice("the prediction is not used, because the drafter is none; the drafter prediction uses it alone")
        elif any(choice.seq.prediction and not choice.seq.speculates for choice in choices):
            notice("the prediction is not used, because speculate is false")
        if self._drafter_name == "prediction" and not all(choice.seq.prediction for choice in choices):
            notice("the drafter is prediction and a request has none, so it is decoded plainly")
        for choice in choices:
            stats = choice.seq.stats
            stats.drafter, stats.verify = self._drafter_name if choice.seq.speculates else "none", self._options.verify
            stats.exact = self._target.exact and choice.seq.sampler.rng is None
        return choices

    def _run(self, choices: list[RequestState]) -> Generator[None, None, None]:
        return self._engine.run([choice.seq for choice in choices])

    def _complete(self, prompts: list[list[int]], params: Params) -> list[Completion]:
        choices = self._choices(prompts, params)
        try:
            for _ in self._run(choices):
                pass
        except ForerunError as error:
            if len(choices) == 1 or not any(choice.seq.error is error for choice in choices):
                raise
            raise self._with_completions(error, choices) from error
        return self._finish(choices)

    def _with_completions(self, error: ForerunError, choices: list[RequestState]) -> ForerunError:
        finished = iter(self._finish([choice for choice in choices if not choice.seq.error]))
        completions = [None if choice.seq.error else next(finished) for choice in choices]
        failed = f"reply {completions.index(None) + 1} of {len(choices)} failed"
        kept = "; the others are in this error's `completions`" * any(completions)
        whole = type(error)(f"{failed}: {error}{kept}")
        whole.completions = completions
        return whole

    def _stream(self, choice: RequestState) -> Generator[Chunk, None, None]:
        sent_tokens = sent_text = 0
        with closing(self._run([choice])) as steps:
            for _ in steps:
                with self._engine.lock:  # another thread may be stepping
                    if choice.seq.finish_reason:
                        break
                    chunk = choice.chunk(sent_tokens, sent_text)
                sent_tokens, sent_text = sent_tokens + len(chunk.token_ids), sent_text + len(chunk.text)
                if chunk.token_ids:
                    yield chunk
        yield choice.chunk(sent_tokens, sent_text, *self._finish([choice]))

    def _finish(self, choices: list[RequestState]) -> list[Completion]:
        with self._engine.lock:  # the step that finished them may be another thread's, and still counting
            completions = [choice.completion() for choice in choices]
        if self._autosaver:
            pairs = zip(choices, completions, strict=True)
            self._autosaver.add(done.token_ids for choice, done in pairs if choice.seq.params.cache_salt is None)
        self._judge_drafter([choice.seq.stats for choice in choices if choice.seq.speculates])
        return completions

    def _judge_drafter(self, stats: list[Stats]) -> None:
        self._passes += sum(one.target_passes for one in stats)
        self._accepted += sum(one.accepted for one in stats)
        chances = self._passes - self._engine.crowded_passes
        if self._may_warn and chances >= _PASSES_TO_JUDGE and self._accepted < _USELESS_ACCEPTANCE * chances:
            self._may_warn = False
            notice(
                f"the drafter {self._drafter_name} won {self._accepted} tokens in {self._passes} passes; try another"
            )
