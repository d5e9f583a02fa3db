"""What `auto` drafts with: lookups, and a small sibling or else the target's own 4-bit copy."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from huggingface_hub import try_to_load_from_cache

from forerun.errors import ModelError
from forerun.loader import Checkpoint
from forerun.models import Decoder, Model
from forerun.ops.cpu import CpuBackend

METHODS = ("suffix", "recycle", "model")

_LEAST_FOR_A_COPY = 1e9  # parameters; below that, a step of the copy is not much cheaper than a pass
_COPY_BYTES, _COPY_SHARE = 0.65, 0.25  # for each parameter, and the most of the free memory that it may take


class Choice(NamedTuple):
    lookups: list[str]
    models: list[str]
    reason: str = ""  # these two go into a notice
    cost: str = ""


class Sibling(NamedTuple):
    name: str
    size: str
    chat_suffix: str = "-Instruct"  # names the sibling that was tuned to chat

    @property
    def is_downloaded(self) -> bool:
        return isinstance(try_to_load_from_cache(self.name, "model.safetensors"), str)


_SMOLLM2 = Sibling("HuggingFaceTB/SmolLM2-135M", "0.27 GB")
_LLAMA3 = Sibling("meta-llama/Llama-3.2-1B", "2.5 GB")
_QWEN2 = Sibling("Qwen/Qwen2.5-0.5B", "1.0 GB")
_QWEN3 = Sibling("Qwen/Qwen3-0.6B", "1.5 GB", "")
_GEMMA3 = Sibling("google/gemma-3-270m", "0.54 GB", "-it")
_GPT2 = Sibling("distilbert/distilgpt2", "0.35 GB", "")

# By (family, vocabulary, layers, hidden size), so that folders and fine-tunes are recognised too.
_SIBLINGS = {
    ("llama", 49152, 32, 960): _SMOLLM2,  # 360M
    ("llama", 49152, 24, 2048): _SMOLLM2,  # 1.7B
    ("llama", 128256, 28, 3072): _LLAMA3,  # 3B
    ("llama", 128256, 32, 4096): _LLAMA3,  # 8B
    ("llama", 128256, 80, 8192): _LLAMA3,  # 70B
    ("qwen2", 151936, 36, 2048): _QWEN2,  # 3B
    ("qwen2", 152064, 28, 3584): _QWEN2,  # 7B
    ("qwen2", 152064, 48, 5120): _QWEN2,  # 14B
    ("qwen2", 152064, 64, 5120): _QWEN2,  # 32B
    ("qwen3", 151936, 36, 2560): _QWEN3,  # 4B
    ("qwen3", 151936, 36, 4096): _QWEN3,  # 8B
    ("qwen3", 151936, 40, 5120): _QWEN3,  # 14B
    ("qwen3", 151936, 64, 5120): _QWEN3,  # 32B
    ("gemma3", 262208, 34, 2560): _GEMMA3,  # 4B
    ("gemma3", 262208, 48, 3840): _GEMMA3,  # 12B
    ("gemma3", 262208, 62, 5376): _GEMMA3,  # 27B
    ("gpt2", 50257, 12, 768): _GPT2,
    ("gpt2", 50257, 24, 1024): _GPT2,  # medium
    ("gpt2", 50257, 36, 1280): _GPT2,  # large
    ("gpt2", 50257, 48, 1600): _GPT2,  # xl
}


def choices(target: Model, quantize: str) -> Iterator[Choice]:
    """Best first. `quantize` is the user's option for a draft model."""
    if sibling := sibling_of(target.checkpoint):
        yield Choice(
            ["suffix"], [f"model:{sibling.name}"], cost=f", a download of {sibling.size}" * (not sibling.is_downloaded)
        )
    lookups, reason = ["suffix", "recycle"], f", as no smaller sibling of {target.checkpoint.name} is known"
    if quantize in ("auto", "int4") and (size := own_copy_bytes(target)):
        yield Choice(lookups, ["model:self"], reason, f"; its 4-bit copy takes {size / 1e9:.1f} GB")
    yield Choice(lookups, [], reason)


def sibling_of(target: Checkpoint) -> Sibling | None:
    spec = target.spec
    sibling = _SIBLINGS.get((spec.family, spec.vocabulary, spec.layers, spec.hidden))
    with contextlib.suppress(ModelError):  # a missing tokenizer is reported when the sibling is compared with it
        if sibling and target.tokenizer.chat_template:
            return sibling._replace(name=sibling.name + sibling.chat_suffix)
    return sibling


def own_copy_bytes(target: Model) -> float | None:
    """The memory that a 4-bit copy would take, if that pays: where reading wide, dense weights sets the pace."""
    if not isinstance(target, Decoder) or not isinstance(target.backend, CpuBackend):
        return None
    spec = target.spec
    is_wide = not target.weight_format.is_quantized
    is_dense = not any(layer.routing for layer in spec.each_layer)
    size = spec.parameters * _COPY_BYTES
    has_room = size <= _COPY_SHARE * target.backend.free_memory()
    return size if is_wide and is_dense and has_room and spec.parameters >= _LEAST_FOR_A_COPY else None
