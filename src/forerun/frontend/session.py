"""A loaded target with its engine. `LLM`, the server, `hf`, `train`, `bench` and `image` all work through one."""

import weakref
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

from forerun.errors import ForerunError, OptionError, PromptError, UnfitForGpuError
from forerun.frontend.advice import DrafterAdvice
from forerun.frontend.args import EngineArgs
from forerun.frontend.assembly import assemble
from forerun.frontend.chat import ChatJob, ChatPreparer
from forerun.frontend.config import EngineConfig
from forerun.frontend.defaults import ModelDefaults
from forerun.frontend.reply import completion_of
from forerun.frontend.request import Request, RequestOptions, RequestState, SharedWork, make_choices, text_request
from forerun.loader import Checkpoint, open_checkpoint
from forerun.models import Model, load_model
from forerun.models.placement import Offload
from forerun.ops import Backend, KVFormat, open_backend
from forerun.ops.memory import memory_errors
from forerun.outputs import Chunk, Completion
from forerun.sampling import SamplingParams
from forerun.suffix.autosave import CorpusAutosaver
from forerun.suffix.corpus import Corpus, TokenArray
from forerun.utils.log import notice

Params = SamplingParams | Sequence[SamplingParams] | None
_In = TypeVar("_In")
_Out = TypeVar("_Out")


def load_session(args: EngineArgs, checkpoint: Checkpoint | None = None) -> "Session":
    """From `args.model`, unless the checkpoint is given. What can be refused without the weights is refused first."""
    config, backend, defaults = EngineConfig(args), open_backend(args.device, args.threads), None
    offload = Offload.checked(args.offload, args.weights_gb, backend)
    if checkpoint is None:
        checkpoint = open_model(config, must_fit=not offload)
        defaults = ModelDefaults(checkpoint)
    config.check_fits(checkpoint)
    corpus = _open_corpus(args, checkpoint)
    replies = corpus.read() if corpus else []
    target = _load_target(checkpoint, config, backend, offload)
    if args.compress_weights and not (target.decoder and target.decoder.weights.is_compressed):
        notice(
            "compress_weights saves no memory: it is for a native model's bfloat16 weights, on a CPU with AVX2 or "
            f"NEON, with quantize unset, and {checkpoint.name} is in {target.weight_format} on {target.backend.name}"
        )
    return Session(target, config, defaults, corpus, replies)


def open_model(config: EngineConfig, must_fit: bool) -> Checkpoint:
    args = config.args
    checkpoint = open_checkpoint(args.model, args.trust_remote_code, args.revision, args.lora, must_fit, args.mmproj)
    if config.chat_template:
        checkpoint.tokenizer.chat_template = config.chat_template
    checkpoint.parse_special, checkpoint.image_max_tokens = args.parse_special, args.image_max_tokens
    if args.mmproj == "none":
        checkpoint.vision = None
    if args.image_max_tokens and not checkpoint.vision:
        notice(f"image_max_tokens is ignored, since {checkpoint.without_vision.partition(';')[0]}")
    return checkpoint


def _open_corpus(args: EngineArgs, checkpoint: Checkpoint) -> Corpus | None:
    return None if args.corpus is None else Corpus(args.corpus, checkpoint.tokenizer.get_vocab())


def _load_target(checkpoint: Checkpoint, config: EngineConfig, backend: Backend, offload: Offload | None) -> Model:
    args = config.args
    may_move = args.device == "auto" and not offload

    def load(backend: Backend) -> Model:
        with memory_errors():
            settings = args.model_impl, args.max_model_len, offload, args.compress_weights, args.quantize == "none"
            return load_model(checkpoint, backend, config.quantize, *settings)

    try:
        if may_move and args.kv_dtype == KVFormat.INT8 and not backend.has_integer_kv:
            raise UnfitForGpuError("only the CPU's kernels have kv_dtype=int8")
        if may_move and (kind := checkpoint.quantization) and kind.is_gguf and not backend.multiplies_gguf:
            raise UnfitForGpuError(f"only the CPU's kernels multiply {kind}")
        if may_move and backend.has_own_memory and checkpoint.vision and not checkpoint.vision.problem:
            raise UnfitForGpuError("only the CPU's kernels read pictures, and mmproj=none turns those off")
        return load(backend)
    except UnfitForGpuError as error:
        if not may_move:
            raise
        notice(f"running on the CPU instead, since {error}")
    return load(open_backend("cpu", args.threads))


class Session:
    def __init__(
        self,
        target: Model,
        config: EngineConfig,
        defaults: ModelDefaults | None = None,
        corpus: Corpus | None = None,
        replies: Sequence[TokenArray] = (),
    ) -> None:
        """`replies` are those that the corpus holds."""
        self.target, self.checkpoint, self.args, self._defaults = target, target.checkpoint, config.args, defaults
        with memory_errors():
            self.engine, self.drafter_name, self.max_length, self.costs = assemble(target, config, replies)
        self.autosaver = CorpusAutosaver(corpus) if corpus else None
        if self.autosaver:
            weakref.finalize(self, self.autosaver.try_to_save)
        self.advice = DrafterAdvice(target, self.engine, self.drafter_name, was_chosen=self.args.drafter == "auto")

    @cached_property
    def defaults(self) -> ModelDefaults:
        return self._defaults or ModelDefaults(self.checkpoint)

    @cached_property
    def chats(self) -> ChatPreparer:
        return ChatPreparer(
            self.checkpoint, self.defaults, self.args.tool_call_format, self.max_length, self._no_images
        )

    @property
    def _no_images(self) -> str | None:
        target, name = self.target, self.checkpoint.name
        if self.args.mmproj == "none":
            return f"{name} reads only text, since mmproj is none"
        if not self.checkpoint.vision:
            return self.checkpoint.without_vision
        if not target.decoder:
            return f"{name} runs on transformers' code, where Forerun reads no pictures; leave model_impl as auto"
        return None if target.tower else f"Forerun reads no pictures on {target.backend.name}; use device=cpu"

    def close(self) -> None:
        """Fails the replies under way and any later ones, and saves the corpus."""
        self.engine.close()
        if self.autosaver:
            self.autosaver.try_to_save()

    def with_drafter(
        self, drafter: Any, tree: Any = "auto", drafter_options: Any = None, corpus: Any = None
    ) -> "Session":
        """On the same weights and chat template, with a cache of its own."""
        config = EngineConfig(
            replace(
                self.args,
                drafter=drafter,
                tree=tree,
                drafter_options=drafter_options,
                corpus=corpus,
                chat_template=None,
            )
        )
        opened = _open_corpus(config.args, self.checkpoint)
        return Session(self.target, config, self._defaults, opened, opened.read() if opened else [])

    def requests(
        self, prompts: list[list[int]], params: Params, options: RequestOptions | None = None
    ) -> list[RequestState]:
        """The choices of each raw prompt."""
        each, options, shared = _for_each(params, len(prompts)), options or RequestOptions(), SharedWork()
        pairs = list(zip(prompts, each, strict=True))
        return self.choices(_numbered(pairs, lambda pair: text_request(self.checkpoint, *pair, options, shared)))

    def chat_requests(self, conversations: Sequence[object], params: Params, **settings: Any) -> list[RequestState]:
        """The choices of each conversation. `settings` are the other fields of a `ChatJob`."""
        pairs, shared = zip(conversations, _for_each(params, len(conversations)), strict=True), SharedWork()
        jobs = [ChatJob(messages, one, **settings) for messages, one in pairs]
        return self.choices(_numbered(jobs, lambda job: self.chats.request(job, shared)))

    def choices(self, requests: list[Request]) -> list[RequestState]:
        """Those of one call. They are checked, and not yet running."""
        alike, shared = Counter(request.grammar_key for request in requests), SharedWork()
        make = partial(make_choices, self.checkpoint, self.defaults, self.max_length, self.args.verify)
        each = _numbered(requests, lambda request: make(request, shared, alike[request.grammar_key]))
        choices = [choice for own in each for choice in own]
        if self.drafter_name == "none" and any(choice.seq.prediction for choice in choices):
            notice("the prediction is not used, because the drafter is none; the drafter prediction uses it alone")
        elif any(choice.seq.prediction and not choice.seq.speculates for choice in choices):
            notice("the prediction is not used, because speculate is false")
        if self.drafter_name == "prediction" and not all(choice.seq.prediction for choice in choices):
            notice("the drafter is prediction and a request has none, so it is decoded plainly")
        for choice in choices:
            stats = choice.seq.stats
            stats.drafter, stats.verify = self.drafter_name if choice.seq.speculates else "none", self.args.verify
            stats.exact = self.target.exact and choice.seq.sampler.rng is None
        return choices

    def run(self, choices: list[RequestState]) -> Generator[None, None, None]:
        return self.engine.run([choice.seq for choice in choices])

    def complete(self, choices: list[RequestState]) -> list[Completion]:
        try:
            for _ in self.run(choices):
                pass
        except ForerunError as error:
            if len(choices) == 1 or not any(choice.seq.error is error for choice in choices):
                raise
            raise self._with_completions(error, choices) from error
        return self.finish(choices)

    def _with_completions(self, error: ForerunError, choices: list[RequestState]) -> ForerunError:
        finished = iter(self.finish([choice for choice in choices if not choice.seq.error]))
        completions = [None if choice.seq.error else next(finished) for choice in choices]
        failed = f"reply {completions.index(None) + 1} of {len(choices)} failed"
        kept = "; the others are in this error's `completions`" if any(completions) else ""
        whole = type(error)(f"{failed}: {error}{kept}")
        whole.completions = completions
        return whole

    def stream(self, choice: RequestState) -> Generator[Chunk, None, None]:
        sent_tokens = sent_text = 0
        with closing(self.run([choice])) as steps:
            for _ in steps:
                with self.engine.lock:  # another thread may be stepping
                    if choice.seq.finish_reason:
                        break
                    chunk = choice.chunk(sent_tokens, sent_text)
                sent_tokens, sent_text = sent_tokens + len(chunk.token_ids), sent_text + len(chunk.text)
                if chunk.token_ids:
                    yield chunk
        yield choice.chunk(sent_tokens, sent_text, *self.finish([choice]))

    def finish(self, choices: list[RequestState]) -> list[Completion]:
        with self.engine.lock:  # the step that finished them may be another thread's, and still counting
            completions = [completion_of(choice) for choice in choices]
        if self.autosaver:
            pairs = zip(choices, completions, strict=True)
            self.autosaver.add(done.token_ids for choice, done in pairs if choice.seq.params.cache_salt is None)
        self.advice.observe([choice.seq.stats for choice in choices if choice.seq.speculates])
        return completions


def _for_each(params: Any, count: int) -> list[SamplingParams]:
    each = (
        list(params) if isinstance(params, list | tuple) else [SamplingParams() if params is None else params] * count
    )
    if len(each) != count:
        raise OptionError(f"there are {count} prompts and {len(each)} params; give one, or one for each")
    if wrong := [one for one in each if not isinstance(one, SamplingParams)]:
        raise OptionError(f"params must be a SamplingParams, not {type(wrong[0]).__name__}")
    return each


def _numbered(prompts: Sequence[_In], prepare: Callable[[_In], _Out]) -> list[_Out]:
    """Among several, an error says which prompt it is about."""
    prepared: list[_Out] = []
    try:
        for prompt in prompts:
            prepared.append(prepare(prompt))
    except (OptionError, PromptError) as error:
        if len(prompts) > 1:
            error.args = (f"prompt {len(prepared) + 1}: {error}",)
        raise
    return prepared
