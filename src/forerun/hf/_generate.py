"""Wraps `generate`. transformers still reads the arguments and makes the processors; Forerun does the decoding."""

import copy
import dataclasses
import functools
import inspect
import threading
from typing import Any, TypeVar

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel, StoppingCriteriaList, StopStringCriteria

from forerun.errors import ModelError, OptionError
from forerun.frontend.args import EngineArgs
from forerun.frontend.session import load_session
from forerun.hf._changes import fingerprint, modification
from forerun.hf._checkpoint import LoadedCheckpoint
from forerun.hf._decoding import decode
from forerun.hf._rows import Prepared
from forerun.loader import Tokenizer
from forerun.utils.log import notice

HFModel = TypeVar("HFModel")

# Beside the generation config's fields. Any other argument is for the model's own forward, or another mode.
_ARGUMENTS = frozenset(
    {"inputs", "input_ids", "attention_mask", "generation_config", "tokenizer", "streamer"}
    | {"logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"}
)
_NOT_FOR_A_LOADED_MODEL = ("model", "revision", "lora", "parse_special", "chat_template", "tool_call_format")


def accelerate(model: HFModel, drafter: Any = "auto", *, tokenizer: Tokenizer | None = None, **options: Any) -> HFModel:
    """Makes `model.generate` run on Forerun, and returns the model. The options are `LLM`'s.

    A draft model or a corpus needs the tokenizer, which by default is read from where the model came from.
    """
    if not (isinstance(model, PreTrainedModel) and model.can_generate()):
        remedy = "; merge its adapters first, with merge_and_unload()" if hasattr(model, "merge_and_unload") else ""
        raise OptionError(f"accelerate takes a causal model of transformers, not {type(model).__name__}{remedy}")
    known = [field.name for field in dataclasses.fields(EngineArgs) if field.name not in _NOT_FOR_A_LOADED_MODEL]
    if unknown := set(options) - set(known):
        raise OptionError(f"accelerate has no option {min(unknown)!r}; it has tokenizer, {', '.join(known)}")
    if options.get("device", "auto") == "auto":
        options["device"] = "cpu"  # where the model is
    vars(model)["generate"] = _Generate(model, tokenizer, options | {"drafter": drafter})
    return model


def restore(model: HFModel) -> HFModel:
    """Undoes `accelerate`, frees Forerun's copy of the weights, and returns the model."""
    if isinstance(wrapper := vars(model).get("generate"), _Generate):
        del vars(model)["generate"]
        vars(model).update(wrapper.replaced)
    return model


class _FallBackError(Exception):
    """Why this call is left to transformers. It is raised before anything is streamed or drawn."""


class _Generate:
    def __init__(self, model: Any, tokenizer: Tokenizer | None, options: dict[str, Any]) -> None:
        self._model, self._tokenizer, self._options = model, tokenizer, options
        # Anything with a `generate` of its own keeps it, underneath.
        former = vars(model).get("generate")
        self.replaced: dict[str, Any] = (
            former.replaced if isinstance(former, _Generate) else {"generate": former} if former else {}
        )
        self._original = self.replaced.get("generate") or type(model).generate.__get__(model)
        functools.update_wrapper(self, self._original, updated=())
        self._lock, self._said = threading.Lock(), set[str]()
        self._prepare()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, or a saved one, has transformers' own `generate`."""
        return functools.partial, (type(self._model).generate, self._model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = inspect.signature(GenerationMixin.generate).bind(self._model, *args).arguments
        try:
            return self._generate(dict(**{name: value for name, value in named.items() if name != "self"}, **kwargs))
        except _FallBackError as error:
            self._say_once(f"generate falls back to transformers for {error}")
        return self._original(*args, **kwargs)

    def _prepare(self) -> None:
        checkpoint = LoadedCheckpoint(self._model, self._tokenizer, self._options.get("trust_remote_code", False))
        self._modification = modification(self._model)
        if self._modification:
            self._say_once(f"generate falls back to transformers for a model with {self._modification}")
        else:
            # Beyond this length a `longrope` model changes its frequencies, so transformers takes over there.
            length = self._options.get("max_model_len") or checkpoint.spec.short_positions or None
            args = dataclasses.replace(EngineArgs(**self._options), max_model_len=length)
            self.prepared = Prepared(load_session(args, checkpoint))
        self._fingerprint = fingerprint(self._model)

    def _generate(self, arguments: dict[str, Any]) -> Any:
        model, given = self._model, arguments.get("generation_config")

        def setting(name: str) -> Any:
            found = (getattr(config, name, None) for config in (given, model.generation_config))
            return arguments.get(name, next((value for value in found if value is not None), None))

        fields = vars(GenerationConfig()).keys() | _ARGUMENTS
        for name, value in arguments.items():
            if name not in fields and not _does_nothing(name, value, model.config.model_type):
                raise _FallBackError(f"the argument {name}")
        if setting("token_healing"):
            raise _FallBackError("token_healing")
        if setting("guidance_scale") not in (None, 1):
            raise _FallBackError("guidance_scale")
        if setting("cache_implementation") in ("paged", "quantized"):
            raise _FallBackError(f"a {setting('cache_implementation')} cache")
        if model.training:
            raise _FallBackError("a model in training mode; call model.eval()")
        prepared = self._current()

        # transformers hands neither of these to a custom loop.
        streamer, tokenizer = arguments.pop("streamer", None), arguments.pop("tokenizer", None)
        if stop_strings := setting("stop_strings"):
            if tokenizer is None:
                raise _FallBackError("stop_strings without a tokenizer")
            own = list(arguments.get("stopping_criteria") or ())
            if not any(type(criterion) is StopStringCriteria for criterion in own):
                arguments["stopping_criteria"] = StoppingCriteriaList(
                    [StopStringCriteria(tokenizer, stop_strings), *own]
                )
            if given is not None:
                arguments["generation_config"] = copy.deepcopy(given)
                arguments["generation_config"].stop_strings = None
            if given is None or "stop_strings" in arguments or model.generation_config.stop_strings:
                arguments["stop_strings"] = None

        def loop(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **model_kwargs: Any,
        ) -> Any:
            prompts = _prompts(input_ids, model_kwargs.get("attention_mask"), generation_config)
            if generation_config.return_dict_in_generate and generation_config.use_cache:
                self._say_once("the output of generate holds no cache; Forerun keeps its own, and reuses it by itself")
            return decode(
                prepared,
                model,
                prompts,
                input_ids,
                logits_processor,
                stopping_criteria,
                generation_config,
                streamer,
            )

        return self._original(**arguments | {"custom_generate": loop})

    def _current(self) -> Prepared:
        with self._lock:
            if fingerprint(self._model) != self._fingerprint:
                notice("the model has changed, so it is looked at again")
                vars(self).pop("prepared", None)  # first, to make room
                self._fingerprint = []
                try:
                    self._prepare()
                except ModelError as error:  # it was moved to a GPU, say
                    self._modification, self._fingerprint = f"this trouble: {error}", fingerprint(self._model)
            if self._modification:
                raise _FallBackError(f"a model with {self._modification}")
            return self.prepared

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            notice(message)


def _does_nothing(argument: str, value: Any, family: str) -> bool:
    marks_images = argument == "mm_token_type_ids" or (argument, family) == ("token_type_ids", "gemma3")
    return value is None or value is False or (marks_images and not value.any())


def _prompts(input_ids: Tensor, mask: Tensor | None, config: Any) -> list[list[int]]:
    """Without their padding."""
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise _FallBackError(mode.replace("_", " "))
    for name in ("output_attentions", "output_hidden_states"):
        if config.return_dict_in_generate and getattr(config, name):
            raise _FallBackError(name)
    if not input_ids.numel():
        raise _FallBackError("an empty prompt")
    if mask is None:
        return list(input_ids.tolist())
    kept = mask.bool()
    if kept.shape != input_ids.shape or not kept[:, -1].all() or (kept[:, :-1] > kept[:, 1:]).any():
        raise _FallBackError("padding that is not on the left")
    return [row[keep].tolist() for row, keep in zip(input_ids, kept, strict=True)]
