"""The flags that commands share. Each group is a dataclass, and a command takes it as one argument."""

import dataclasses
import functools
import inspect
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from forerun.bench.prompts import Prompt, read_prompts
from forerun.errors import OptionError
from forerun.sampling import SamplingParams
from forerun.utils import progress
from forerun.utils.files import read_text, user_path

if TYPE_CHECKING:
    from forerun.llm import LLM

AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
TrustsCode = Annotated[bool, Option("--trust-remote-code", help="Run the code that a model brings.")]
Revision = Annotated[str | None, Option(help="A branch, a tag or a commit of --model on the Hub.")]
Lora = Annotated[str | None, Option(metavar="PATH_OR_ID", help="A PEFT LoRA adapter to merge into the model.")]
ShowDrafts = Annotated[bool, Option("--show-drafts", help="Colour tokens by the drafter that guessed them.")]
ChatTemplate = Annotated[str | None, Option(help="A Jinja file in place of the model's own, or chatml-tools.")]
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFTER_HELP = (
    "auto, none, or any of these joined by +: model:ID, suffix, automaton, recycle, medusa:ID, eagle:ID, mtp[:ID], "
    "lookahead, jacobi, layerskip[:LAYER]."
)


@dataclass
class ModelFlags:
    model: Annotated[str, Option(help="A Hugging Face id or a folder.")] = DEFAULT_MODEL
    revision: Revision = None
    lora: Lora = None
    tree: Annotated[str, Option(help="auto, rows:N, chain:N, 4x2x2, eagle-25, medusa-63, or a file.")] = "auto"
    verify: Annotated[str, Option(help="match, rejection or rejection-replacement.")] = "match"
    quantize: Annotated[str | None, Option(help="int8 or int4 quantises the target, and changes its text.")] = None
    device: Annotated[str, Option(help="auto, cpu[:INSTRUCTION_SET], cuda[:N][:cublas], or torch[:cuda[:N]].")] = "auto"
    threads: Annotated[int | None, Option(help="By default, the cores that the process may use.")] = None
    drafter_option: Annotated[list[str] | None, Option(metavar="METHOD.NAME=VALUE", help="Repeatable.")] = None
    max_model_len: Annotated[int | None, Option(help="The most tokens in a prompt and its reply.")] = None
    kv_cache_gb: Annotated[float | None, Option(help="A cap on the KV cache. Memory is taken as needed.")] = None
    kv_dtype: Annotated[str, Option(help="float16 or float32.")] = "float16"
    corpus: Annotated[str | None, Option(metavar="PATH", help="A file of earlier replies to draft from.")] = None
    model_impl: Annotated[str, Option(help="auto, native (exact), or transformers (its code, our kernels).")] = "auto"
    trust_remote_code: TrustsCode = False
    offload: Annotated[bool, Option("--offload", help="Stream in the layers that do not fit on the GPU.")] = False
    gpu_weights_gb: Annotated[float | None, Option(help="With --offload, a cap on the weights kept there.")] = None
    parse_special: Annotated[
        bool, Option("--parse-special", help="Read a special token that a message spells out as that token.")
    ] = False

    def arguments(self) -> dict[str, Any]:
        """For `LLM`."""
        arguments = dataclasses.asdict(self)
        options = parse_drafter_options(arguments.pop("drafter_option"))
        return arguments | {"drafter_options": options}

    def load(self, drafter: str, chat_template: str | None = None, logs_progress: bool = False) -> "LLM":
        """A terminal always shows the progress of a slow start."""
        arguments = self.arguments()

        from forerun.llm import LLM
        from forerun.text.templates import read_template

        template = None if chat_template is None else read_template(chat_template)
        reports = progress.reported() if logs_progress or sys.stderr.isatty() else nullcontext()
        with reports, progress.doing(f"loading {self.model}"):
            llm = LLM(drafter=drafter, **arguments)
        if template:
            llm._model.tokenizer.chat_template = template
        return llm


@dataclass
class PromptFlags:
    prompts: Annotated[Path | None, Option(help="JSONL, a JSON array, CSV, or a prompt on each line.")] = None
    start: Annotated[int, Option(min=0, help="Skip this many prompts.")] = 0
    end: Annotated[int | None, Option(min=1, help="Stop before this prompt, counting from 0.")] = None
    every: Annotated[int, Option(min=1, help="Of those, take every Nth prompt.")] = 1
    raw: Annotated[bool, Option("--raw", help="Continue the prompts as they are, with no chat template.")] = False

    def read(self) -> list[Prompt]:
        return read_prompts(self.prompts, self.start, self.end)[:: self.every]


@dataclass
class SamplingFlags:
    max_tokens: Annotated[int | None, Option(help="The most tokens in a reply.")] = None
    min_tokens: Annotated[int | None, Option(help="No stop before this many tokens.")] = None
    temperature: Annotated[float | None, Option(help="0 is greedy. By default, the model's own setting.")] = None
    top_k: Annotated[int | None, Option(help="Sample from this many likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(help="Sample from the likeliest tokens with this much probability.")] = None
    min_p: Annotated[float | None, Option(help="Drop tokens below this share of the best one's probability.")] = None
    seed: Annotated[int | None, Option(help="The same seed gives the same text, with any drafter.")] = None
    stop: Annotated[list[str] | None, Option(help="End the reply before this text. Repeatable.")] = None
    stop_token_ids: Annotated[list[int] | None, Option(help="End the reply at this token. Repeatable.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's end token.")] = False
    repetition_penalty: Annotated[float | None, Option(help="Above 1, discourages tokens seen so far.")] = None
    presence_penalty: Annotated[float | None, Option(help="Lowers the logit of each token in the reply.")] = None
    frequency_penalty: Annotated[float | None, Option(help="The same, once for each time it occurs.")] = None
    logit_bias: Annotated[list[str] | None, Option(metavar="ID=BIAS", help="Add to a logit. Repeatable.")] = None
    json_schema: Annotated[str | None, Option(help="A JSON Schema, or its file, that the reply must fit.")] = None
    regex: Annotated[str | None, Option(help="A pattern that the whole reply must match.")] = None
    choice: Annotated[list[str] | None, Option(help="A text that the reply may be. Repeatable.")] = None
    cache_salt: Annotated[str | None, Option(help="Keeps this text apart from other salts' and the corpus.")] = None
    speculate: Annotated[bool, Option(help="Whether to use the drafter.")] = True

    def params(self, **more: Any) -> SamplingParams:
        fields: dict[str, Any] = dataclasses.asdict(self) | {"stop": self.stop or None, "choice": self.choice or None}
        if self.json_schema is not None and not self.json_schema.lstrip().startswith("{"):
            fields["json_schema"] = read_text(user_path(self.json_schema))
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
