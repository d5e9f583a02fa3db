"""Turns each architecture's metadata back into the config.json that it was converted from.

Some facts are in no key, and only in llama.cpp's code. They are written out here.
"""

from forerun.errors import ModelError
from forerun.loader.gguf.architectures import gemma, llama, others, qwen
from forerun.loader.gguf.architectures.base import Architecture, Fields
from forerun.loader.gguf.metadata import Keys
from forerun.loader.gguf.ollama_dialect import OLLAMAS_NAMES
from forerun.loader.gguf.tensors import GgufTensors

ARCHITECTURES = llama.ARCHITECTURES | qwen.ARCHITECTURES | gemma.ARCHITECTURES | others.ARCHITECTURES
# Keys that only describe a file. Publishers also add texts under names of their own.
_DESCRIPTIONS = ("general.", "quantize.", "split.", "tokenizer.", "clip.")


def read_config(model: str, metadata: Fields, tensors: GgufTensors) -> tuple[Fields, Architecture]:
    every = Keys(model, metadata, "")
    if (kind := every.get("general.type", str, "model")) != "model":
        raise ModelError(f"{model} is a GGUF file of the type {kind!r:.40}, and not a model; give the model's own file")
    check_architecture(model, name := every.get("general.architecture", str))
    architecture, keys = ARCHITECTURES[name], Keys(model, metadata, f"{name}.")
    fields = {"model_type": architecture.model_type} | architecture.config(keys, tensors)
    keys.check_all_read()
    every.ignore(
        keys.prefix, *_DESCRIPTIONS, *(key for key, value in metadata.items() if key and isinstance(value, str))
    )
    every.check_all_read()
    return fields, architecture


def check_architecture(model: str, name: str) -> None:
    if OLLAMAS_NAMES.get(name, name) not in ARCHITECTURES:
        raise ModelError(
            f"{model} has the architecture {name!r:.40}, and from GGUF Forerun runs only {', '.join(ARCHITECTURES)}; "
            "use the model's safetensors checkpoint"
        )
