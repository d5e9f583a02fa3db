"""Joins the user's file, the variables and the flags. Each of those counts over the one before."""

import dataclasses
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from forerun.cli.options import DEFAULT_MODEL, parse_drafter_options
from forerun.errors import OptionError
from forerun.frontend.settings import MODEL_KEYS, SERVER_KEYS, ModelSettings, Settings, read_settings
from forerun.sampling import SamplingParams
from forerun.sampling.params import PRESET_FIELDS
from forerun.utils import progress
from forerun.utils.files import user_path
from forerun.utils.log import notice
from forerun.utils.names import plain_name

if TYPE_CHECKING:
    from forerun.llm import LLM

_LONGEST_NAME = 200
_OF_A_REQUEST = (*PRESET_FIELDS, "system", "reasoning_effort")

ConfigPath = Annotated[
    Path | None,
    Option(envvar="FORERUN_CONFIG", help="Your file of defaults. `forerun doctor` shows the usual one."),
]


def settings_of(context: Context, name: str | None) -> tuple[Settings, str | None]:
    """With the model that the command names: by the argument `name`, or else by its flag."""
    sources = {key: source.name for key in context.params if (source := context.get_parameter_source(key))}
    given = {key: context.params[key] for key, source in sources.items() if source != "DEFAULT"}
    given = {key: list(value) if isinstance(value, tuple) else value for key, value in given.items()}
    if "drafter_option" in given:
        given["drafter_options"] = parse_drafter_options(given.pop("drafter_option"))
    flag = given.pop("model", None)
    if name is not None and flag not in (None, name) and sources["model"] == "COMMANDLINE":
        raise OptionError(f"there are two models, {name} and {flag}; give one")
    settings = read_settings(given.get("config"))
    settings.default_model = given.get("default_model", settings.default_model)
    settings.server |= {key: value for key, value in given.items() if key in SERVER_KEYS}
    settings.flags = {key: value for key, value in given.items() if key in MODEL_KEYS}
    if context.command.name != "serve":  # these go with each request, and are checked with it
        settings.flags = {key: value for key, value in settings.flags.items() if key not in _OF_A_REQUEST}
    ModelSettings("", settings.flags).check()
    return settings, flag if name is None else name


def model_settings(context: Context, name: str | None) -> ModelSettings:
    settings, name = settings_of(context, name)
    return settings.of((settings.default_model or DEFAULT_MODEL) if name is None else name)


def names_a_model(context: Context, word: str) -> bool:
    """Where a lone argument could be a prompt too."""
    settings, named = settings_of(context, None)
    if named is not None or word.split() != [word] or len(word) > _LONGEST_NAME:
        return False
    if word.startswith("ollama:") or word.endswith(".gguf") or re.fullmatch(r"\w[\w.-]*/[\w.:-]+", word):
        return True

    from forerun.loader.local_models import by_plain_name

    is_known = settings.of(word).name in settings.models or plain_name(word) in by_plain_name()
    return is_known or user_path(f"{word}/config.json").exists()


def load(settings: ModelSettings, params: SamplingParams, logs_progress: bool = False) -> "LLM":
    """A terminal always shows the progress of a slow start."""
    from forerun.frontend.summary import summary
    from forerun.llm import LLM

    arguments: dict[str, Any] = dataclasses.asdict(settings.engine_args())
    reports = progress.reported() if logs_progress or sys.stderr.isatty() else nullcontext()
    with reports, progress.doing(f"loading {settings.name}"):
        llm = LLM(**arguments)
    llm.session.defaults.apply(settings.preset())
    notice(summary(llm.session, settings.name, params))
    return llm
