"""Prints a command's flags in groups, with the everyday ones first."""

import dataclasses
from typing import Any

from typer.core import TyperCommand

from forerun.frontend.args import EngineArgs
from forerun.frontend.settings import SERVER_KEYS
from forerun.sampling import SamplingParams

_EVERYDAY = "Everyday options"
# The first group that names a flag has it. A flag that none names is a command's own, and so an everyday one.
_GROUPS = {
    _EVERYDAY: ["model", "temperature", "max_tokens", "max_model_len", "host", "port", "upstream"],
    "Access and limits": SERVER_KEYS,
    "Drafting": ["drafter", "drafter_option", "tree", "verify", "corpus", "speculate", "prediction", "prediction_file"],
    "Structured output": ["json_schema", "regex", "choice", "grammar"],
    "Sampling": [field.name for field in dataclasses.fields(SamplingParams)],
    "Memory and hardware": [
        *("quantize", "compress_weights", "device", "threads", "offload", "weights_gb"),
        *("kv_cache_gb", "kv_dtype", "prompt_cache", "prompt_cache_gb"),
    ],
    "The model's files": [field.name for field in dataclasses.fields(EngineArgs)],
}
_FEW = 12  # so many flags need no groups


class GroupedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = [(one, record) for one in self.get_params(ctx) if (record := one.get_help_record(ctx))]
        if len(records) <= _FEW:
            return super().format_options(ctx, formatter)
        sections: dict[str, list[Any]] = {title: [] for title in ("Arguments", *_GROUPS)}
        for one, record in records:
            title = next((title for title, names in _GROUPS.items() if one.name in names), _EVERYDAY)
            sections["Arguments" if one.param_type_name == "argument" else title].append(record)
        for title in filter(sections.get, sections):
            with formatter.section(title):
                formatter.write_dl(sections[title])
        return None
