"""Has transformers read what Forerun does not read itself: other families' configs, tokenizers and modelling code."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from logging import CRITICAL
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from forerun.errors import ModelError, one_line
from forerun.loader.families.config import model_spec
from forerun.loader.hub.files import ModelFiles
from forerun.loader.json_files import read_json
from forerun.loader.spec import ModelSpec
from forerun.loader.tensors.files import checked_tensor
from forerun.loader.tensors.lora import Lora
from forerun.loader.tokenizer.files import saved_template
from forerun.ops.arrays import to_numpy, to_torch
from forerun.ops.formats import WeightFormat


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """For work whose faults Forerun reports itself, in one line."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def format_of(dtype: torch.dtype) -> WeightFormat:
    return {torch.bfloat16: WeightFormat.BFLOAT16, torch.float16: WeightFormat.FLOAT16}.get(dtype, WeightFormat.FLOAT32)


def spec_of(config: PreTrainedConfig) -> ModelSpec:
    return model_spec(config.model_type, config.get_text_config(decoder=True))


def read_config(files: ModelFiles, fields: dict[str, Any], runs_code: bool, vocabulary: int | None) -> PreTrainedConfig:
    family = fields.get("model_type")
    if not runs_code and not (isinstance(family, str) and family in transformers.CONFIG_MAPPING):
        remedy = "upgrade transformers, if the model is new"
        if fields.get("auto_map"):
            remedy = "it brings its own code, which runs with --trust-remote-code; read that code first"
        raise ModelError(f"{files.name} has model_type {family!r}, which transformers does not know; {remedy}")
    try:
        if runs_code:
            config = AutoConfig.from_pretrained(files.folder, trust_remote_code=True)
        else:
            config = AutoConfig.for_model(**_with_special_floats(fields))
        if config.is_encoder_decoder:
            raise ValueError("it is an encoder-decoder model, and not a causal one")
        config.name_or_path = files.name  # by which transformers knows models that name a wrong tokenizer
        if vocabulary:
            config.get_text_config(decoder=True).vocab_size = vocabulary
    except Exception as error:  # transformers validates configs with errors of many types
        raise ModelError(f"the config.json of {files.name} cannot be run: {one_line(error)}") from error
    checked: PreTrainedConfig = config
    return checked


def read_tokenizer(files: ModelFiles, config: PreTrainedConfig, trusts_code: bool) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(files.folder, config=config, trust_remote_code=trusts_code)
        if _is_wrongly_llamas(tokenizer, files):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(files.folder)
    except Exception as error:  # the tokenizers library raises plain exceptions
        raise ModelError(f"the tokenizer of {files.name} cannot be read: {one_line(error)}") from error
    tokenizer.chat_template = tokenizer.chat_template or saved_template(files)
    return tokenizer


def least_parameters(name: str, config: PreTrainedConfig, runs_code: bool) -> int:
    """From the config alone, so that what cannot run or fit is refused before its weights are downloaded."""
    if runs_code:
        return 0
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError(f"transformers has no causal model for {name}, whose model_type is {config.model_type!r}")
    build: Any = transformers.AutoModelForCausalLM.from_config
    with suppress(Exception), quiet_transformers(), torch.device("meta"):  # `read_module` reports what else is wrong
        return int(build(copy.deepcopy(config)).num_parameters())
    return 0


def read_module(
    files: ModelFiles, config: PreTrainedConfig, stored: WeightFormat, runs_code: bool, adapters: Sequence[Lora]
) -> Any:
    load: Any = transformers.AutoModelForCausalLM.from_pretrained
    try:
        with quiet_transformers():
            module, report = load(
                files.without_adapter,
                config=config,
                dtype=getattr(torch, stored),
                trust_remote_code=runs_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # to be named below
            )
    except Exception as error:
        raise ModelError(f"transformers cannot load {files.name} as a causal model: {one_line(error)}") from error
    lacking = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    if lacking := [name for name in lacking if not any(adapter.replaces(name) for adapter in adapters)]:
        raise ModelError(
            f"{files.name} lacks the tensor {min(lacking)}, or has it in a shape that config.json does not give"
        )
    for adapter in adapters:
        _merge(adapter, module, files.name)
    return module


def _merge(adapter: Lora, model: torch.nn.Module, name: str) -> None:
    """Each changed tensor is a new one, so a table that shared its memory with another no longer does."""
    tensors = dict(model.named_parameters(remove_duplicate=False))
    adapter.check_fits(name, tensors)
    for full_name in filter(adapter.changes, tensors):
        path, _, own_name = full_name.rpartition(".")
        module, base = model.get_submodule(path), to_numpy(tensors[full_name].detach())
        merged = checked_tensor(
            adapter.name, full_name, adapter.merged(full_name, base, isinstance(module, Conv1D)), base.shape
        )
        setattr(module, own_name, torch.nn.Parameter(to_torch(merged)))


def _is_wrongly_llamas(tokenizer: Any, files: ModelFiles) -> bool:
    """Llama's class imposes SentencePiece's spaces, even on a byte-level file that merely names it."""
    if type(tokenizer).__name__ != "LlamaTokenizer":
        return False
    saved = (read_json(files.folder / "tokenizer.json") or {}).get("decoder") or {}
    return any(step.get("type") == "ByteLevel" for step in saved.get("decoders", [saved]))


def _with_special_floats(value: Any) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}, since JSON has none."""
    if isinstance(value, dict):
        if set(value) == {"__float__"}:
            return float(value["__float__"])
        return {key: _with_special_floats(one) for key, one in value.items()}
    return list(map(_with_special_floats, value)) if isinstance(value, list) else value
