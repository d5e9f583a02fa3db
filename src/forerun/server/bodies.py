"""What the bodies of all protocols' requests share. A null is an absent field."""

import dataclasses
import functools
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, create_model, model_validator
from pydantic_core import PydanticCustomError

from forerun.errors import OptionError
from forerun.sampling import MAX_LOGPROBS, SamplingParams
from forerun.sampling.params import STRUCTURES
from forerun.server import limits
from forerun.server.misspellings import meant_by
from forerun.utils.log import notice_once

UNLIMITED = 2**31 - 1  # as max_tokens, which so counts over a model's default
_MOST_EXAMINED = 200  # of one request's unknown fields


def log_ignored(name: str | None) -> None:
    notice_once(f"a request has the field {name!a:.80}, which is ignored")


def _ignored(value: Any, info: ValidationInfo) -> Any:
    log_ignored(info.field_name)
    return value


def refusal(reason: str, field: str = "") -> PydanticCustomError:
    return PydanticCustomError("refused", "{reason}", {"reason": reason, "field": field})


Ignored = Annotated[Any, AfterValidator(_ignored)]  # it cannot change the reply
Stop = Annotated[str, Field(max_length=limits.MAX_STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Field(max_length=limits.MAX_STOPS)]
# Lists fail fast, or a long one of the wrong kind would cost an error for each item.
FailFast = Field(fail_fast=True)
Tokens = Annotated[list[int], FailFast]
Truncation = Literal["auto", "disabled"]
LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
FewTools = Field(max_length=limits.MAX_TOOLS, fail_fast=True)
ManyTools = Field(max_length=limits.MAX_DEFERRED_TOOLS, fail_fast=True)
FewMessages = Field(max_length=limits.MAX_MESSAGES, fail_fast=True)


class Body(BaseModel):
    """An unknown field is ignored, and logged once, unless it is a known one misspelt."""

    model_config = ConfigDict(strict=True)

    # Fields that would change the reply and cannot be honoured, each with the values at which it does nothing.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}
    OTHER_NAMES: ClassVar[tuple[str, ...]] = ()  # that `normalise` reads

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Turns other servers' spellings into this one's."""
        return fields

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        fields = cls.normalise({name: _whole(value) for name, value in given.items() if value is not None})
        for name, idle in cls.UNSUPPORTED.items():
            if name in fields and fields.pop(name) not in idle:
                raise refusal("this would change the reply, and Forerun cannot honour it; leave it out", name)
        known, examined = _names_of(cls), {} if info.context is None else info.context
        for name in fields if not fields.keys() <= known.keys() else ():
            if name not in known and ((cls, name) in examined or len(examined) < _MOST_EXAMINED):
                if (cls, name) not in examined:
                    examined[cls, name] = meant_by(name, known)
                # A client that sends both spellings has lost nothing.
                if (meant := examined[cls, name]) and meant not in given:
                    raise refusal(f"there is no such field; did you mean {meant}?", name)
                if cls.model_config.get("extra") != "allow":
                    log_ignored(name)
        return fields


@functools.cache
def _names_of(body: type[Body]) -> dict[str, None]:
    """Its own fields come first, so that a misspelling is taken for one of those."""
    own = (field.alias or name for name, field in body.model_fields.items())
    others = (name for base in body.__mro__ for name in vars(base).get("OTHER_NAMES", ()))
    return dict.fromkeys([*own, *others, *body.UNSUPPORTED])


def _whole(value: Any) -> Any:
    """Some clients write 12 as 12.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def rename(fields: dict[str, Any], theirs: str, ours: str) -> None:
    if theirs in fields and fields.setdefault(ours, value := fields.pop(theirs)) != value:
        raise refusal(f"this differs from {ours}; give one", theirs)


def lower_role(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"role": role.lower()} if isinstance(role := fields.get("role"), str) else fields


class Request(Body):
    model: str | None = None
    keep_alive: Any = None  # the router reads it

    @property
    def replies(self) -> int:
        """That it would add to the queue."""
        return 0


# Those of `SamplingParams` that a request spells and means alike. It checks their ranges.
_SHARED = [field for field in dataclasses.fields(SamplingParams) if field.name not in ("logprobs", "prediction")]
# Where JSON has other types than Python, or a server needs a limit.
_OWN_TYPES = {
    "n": Annotated[int, Field(ge=1, le=limits.MAX_CHOICES)],
    "stop": Stops | Stop | None,
    "stop_token_ids": Annotated[Tokens, AfterValidator(lambda ids: list(dict.fromkeys(ids)))] | None,
    "logit_bias": dict[str, float] | None,
    "json_schema": dict[str, Any] | str | None,
    "choice": Annotated[list[str], FailFast] | None,
    "cache_salt": Annotated[str, Field(max_length=limits.MAX_SALT_CHARACTERS)] | None,
}
_FIELDS: dict[str, Any] = {field.name: (_OWN_TYPES.get(field.name, field.type), field.default) for field in _SHARED}
_Sampling: Any = create_model("SamplingFields", __base__=Body, **_FIELDS)
# vLLM's, llama.cpp's and Ollama's names.
_ALIASES = {
    "repeat_penalty": "repetition_penalty",
    "reasoning_budget": "thinking_token_budget",
    "thinking_budget_tokens": "thinking_token_budget",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}


class Sampling(_Sampling, Body):  # type: ignore[misc]
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys(["typical_p", "tfs_z", "length_penalty"], (1,)),
        **dict.fromkeys(["mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"], (0,)),
        **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "prompt_logprobs"], (False,)),
        **dict.fromkeys(["bad_words", "allowed_token_ids", "lora", "logits_processors"], ([],)),
        **dict.fromkeys(["structural_tag", "truncate_prompt_tokens"], ("",)),
        "top_n_sigma": (-1, 0),
    }
    OTHER_NAMES: ClassVar[tuple[str, ...]] = (*_ALIASES, "structured_outputs")

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if isinstance(structured := fields.get("structured_outputs"), dict):
            del fields["structured_outputs"]
            asked = {kind: value for kind, value in structured.items() if value not in (None, False)}
            if asked.pop("json_object", None):
                rename(asked := asked | {"json_object": {"type": "object"}}, "json_object", "json")
            fields |= {kind if kind in cls.UNSUPPORTED else f"guided_{kind}": value for kind, value in asked.items()}
        for theirs, ours in _ALIASES.items():
            rename(fields, theirs, ours)
        if fields.get("max_tokens") in (-1, -2):
            fields["max_tokens"] = UNLIMITED
        if fields.get("top_p") == 0:  # which leaves only the likeliest token
            fields |= {"top_p": 1, "top_k": 1}
        if fields.get("grammar") == "":  # llama.cpp's clients send that for none
            del fields["grammar"]
        return fields

    def params(self, schema: dict[str, Any] | None = None, **own: Any) -> SamplingParams:
        """`schema` is the one that the protocol's own field asks for. The `own` that are None change nothing."""
        fields = {field.name: getattr(self, field.name) for field in _SHARED}
        for name, value in own.items():
            if value is not None and fields.get(name) not in (None, value, UNLIMITED):
                raise OptionError(f"{name} is given twice, by two names and with two values; give one")
        if schema is not None:
            if any(fields[name] is not None for name in STRUCTURES):
                raise OptionError(f"give only one of the response's format, {', '.join(STRUCTURES)}")
            fields["json_schema"] = schema
        return SamplingParams(**fields | {name: value for name, value in own.items() if value is not None})


class OneReply(Request, Sampling):
    """For a protocol whose answer has room for only one."""

    n: Literal[1] = 1
    stream: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    # Chat completions' names for what these protocols ask for in another way.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = Sampling.UNSUPPORTED | {
        "response_format": (),
        "reasoning_effort": (),
    }

    @property
    def replies(self) -> int:
        return 1
