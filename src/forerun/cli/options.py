"""The flags that commands share. Each group is a dataclass, and a command takes it as one argument."""

import dataclasses
import functools
import inspect
import json
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

from forerun.bench.prompts import Prompt, read_prompts
from forerun.errors import OptionError
from forerun.frontend.args import EngineArgs
from forerun.frontend.settings import ServerArgs
from forerun.sampling import SamplingParams
from forerun.sampling.params import PRESET_FIELDS
from forerun.utils import progress
from forerun.utils.files import read_text, user_path

if TYPE_CHECKING:
    from forerun.llm import LLM

AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
TrustsCode = Annotated[bool, Option("--trust-remote-code", help="Run the code that a model brings.")]
Revision = Annotated[str | None, Option(help="A branch, a tag or a commit of --model on the Hub.")]
Lora = Annotated[str | None, Option(metavar="PATH_OR_ID", help="A PEFT LoRA adapter to merge into the model.")]
ShowDrafts = Annotated[bool, Option("--show-drafts", help="Colour tokens by the drafter that proposed them.")]
System = Annotated[str | None, Option(help="The system message.")]
ReasoningEffort = Annotated[
    str | None, Option(help="How long a model that reasons may think: none, minimal, low, medium or high.")
]
ToolCallFormat = Annotated[str, Option(help="How the model writes a call, such as hermes. auto reads the template.")]
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFTER_HELP = (
    "auto, none, or any of these joined by +: model:ID, suffix, automaton, recycle, medusa:ID, eagle:ID, dflash:ID, "
    "mtp[:ID], lookahead, jacobi, layerskip[:LAYER]."
)


class Flag(NamedTuple):
    kind: Any
    metavar: str | None = None
    name: str = ""
    help: str = ""
    default: str = ""
    short: str = ""
    settings: Mapping[str, Any] = {}  # further arguments of typer's


def _flags_for(options: type, without: Collection[str], **own: Flag) -> Any:
    """A dataclass with a flag for each field. `own` gives those that are typed otherwise on a command line."""
    flags = []
    for field in dataclasses.fields(options):
        flag, text = own.get(field.name, Flag(field.type)), field.metadata["help"]
        name, default = flag.name or field.name, flag.default or field.default
        text = (flag.help or text) + (" Repeatable." if "list[" in str(flag.kind) else "")
        spelling = [f"--{name.replace('_', '-')}"] if default is False or flag.short else []  # with no --no- form
        spelling += filter(None, [flag.short])
        if field.name not in without:
            flags.append(
                (
                    name,
                    Annotated[flag.kind, Option(*spelling, help=text, metavar=flag.metavar, **flag.settings)],
                    default,
                )
            )
    return dataclasses.make_dataclass(options.__name__, flags)


_EngineFlags = _flags_for(
    EngineArgs,
    without=["drafter", "tool_call_format"],  # bench takes several drafters, and few commands have tools
    model=Flag(str, default=DEFAULT_MODEL, short="-m", settings={"show_default": False}),
    lora=Flag(str | None, "PATH_OR_ID"),
    mmproj=Flag(str | None, "PATH"),
    tree=Flag(str),
    drafter_options=Flag(list[str] | None, "METHOD.NAME=VALUE", name="drafter_option"),
    corpus=Flag(str | None, "PATH"),
    prompt_cache=Flag(str | None, "DIR"),
    chat_template=Flag(str | None, "PATH"),
)
_SamplingFlags = _flags_for(
    SamplingParams,
    without=["n", "logprobs", "prediction"],  # only generate has these
    stop=Flag(list[str] | None),
    stop_token_ids=Flag(list[int] | None),
    logit_bias=Flag(list[str] | None, "ID=BIAS"),
    json_schema=Flag(str | None, help="A JSON Schema, or its file, that the reply must fit."),
    choice=Flag(list[str] | None),
    grammar=Flag(str | None, help="A grammar in GBNF, or its file, that the reply must fit."),
)
PresetFlags = _flags_for(
    SamplingParams,
    without=[field.name for field in dataclasses.fields(SamplingParams) if field.name not in PRESET_FIELDS],
    stop=Flag(list[str] | None),
)
ServerFlags = _flags_for(
    ServerArgs,
    without=(),
    api_key=Flag(
        list[str] | None,
        help="A key that clients must send. Or set FORERUN_API_KEY.",
        settings={"allow_from_autoenv": False},
    ),
)


@dataclass
class ModelFlags(_EngineFlags):  # type: ignore[misc, valid-type]
    def cold_arguments(self, raw: bool) -> dict[str, Any]:
        """For a measurement."""
        if raw and self.chat_template is not None:
            raise OptionError("--raw applies no chat template; leave out --chat-template")
        if self.prompt_cache is not None:
            raise OptionError("this command measures cold prompts; leave out --prompt-cache")
        return self.arguments()

    def arguments(self) -> dict[str, Any]:
        """For `LLM`."""
        arguments = dataclasses.asdict(self)
        options = parse_drafter_options(arguments.pop("drafter_option"))
        return arguments | {"drafter_options": options}

    def load(self, drafter: str, tool_call_format: str = "auto", logs_progress: bool = False) -> "LLM":
        """A terminal always shows the progress of a slow start."""
        arguments = self.arguments()

        from forerun.llm import LLM

        reports = progress.reported() if logs_progress or sys.stderr.isatty() else nullcontext()
        with reports, progress.doing(f"loading {self.model}"):
            return LLM(drafter=drafter, tool_call_format=tool_call_format, **arguments)


@dataclass
class PromptFlags:
    prompts: Annotated[Path | None, Option(help="A .jsonl, .json, .csv or .tsv, or a prompt on each line.")] = None
    start: Annotated[int, Option(min=0, help="Skip this many prompts.")] = 0
    end: Annotated[int | None, Option(min=1, help="Stop before this prompt, counting from 0.")] = None
    every: Annotated[int, Option(min=1, help="Of those, take every Nth prompt.")] = 1
    raw: Annotated[bool, Option("--raw", help="Continue the prompts as they are, with no chat template.")] = False

    def read(self) -> list[Prompt]:
        return read_prompts(self.prompts, self.start, self.end)[:: self.every]


@dataclass
class SamplingFlags(_SamplingFlags):  # type: ignore[misc, valid-type]
    def params(self, **more: Any) -> SamplingParams:
        fields: dict[str, Any] = dataclasses.asdict(self) | {"stop": self.stop or None, "choice": self.choice or None}
        if self.json_schema is not None and not self.json_schema.lstrip().startswith("{"):
            fields["json_schema"] = read_text(user_path(self.json_schema))
        if self.grammar is not None and "::=" not in self.grammar:
            fields["grammar"] = read_text(user_path(self.grammar))
        try:
            biases = (item.split("=") for item in self.logit_bias or ())
            fields["logit_bias"] = {int(token): float(bias) for token, bias in biases} or None
        except ValueError:
            raise OptionError(f"--logit-bias takes ID=BIAS, as in 42=-5, not {self.logit_bias}") from None
        return SamplingParams(**fields | more)

    def repeatable(self, max_tokens: int) -> SamplingParams:
        """For a measurement: with a seed and a length, whether or not the user gave them."""
        defaults = {"max_tokens": max(max_tokens, self.min_tokens or 0), "seed": 17}
        return self.params(**{name: value for name, value in defaults.items() if getattr(self, name) is None})


def refuse_chat_flags(model: ModelFlags, system: str | None, reasoning_effort: str | None) -> None:
    """Beside --raw."""
    for_chat = {"--chat-template": model.chat_template, "--system": system, "--reasoning-effort": reasoning_effort}
    if given := [flag for flag, value in for_chat.items() if value is not None]:
        raise OptionError(f"--raw applies no chat template; leave out {given[0]}")


def parse_drafter_options(items: list[str] | None) -> dict[str, dict[str, Any]]:
    options: dict[str, dict[str, Any]] = {}
    for item in items or ():
        key, equals, value = item.partition("=")
        method, _, name = key.partition(".")
        if not (equals and method and name):
            raise OptionError(f"--drafter-option takes METHOD.NAME=VALUE, as in model.quantize=none, not {item!r}")
        options.setdefault(method, {})[name] = _json_or_text(value)
    return options


def _json_or_text(value: str) -> Any:
    try:
        return json.loads(value)
    except ValueError:
        return value


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each dataclass argument as flags, and gathers them up again for the command."""
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flags += inspect.signature(groups[name]).parameters.values()
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def run(**values: Any) -> None:
        gathered = {
            name: group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**values, **gathered)

    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    run.__signature__ = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])  # type: ignore[attr-defined]
    return run
