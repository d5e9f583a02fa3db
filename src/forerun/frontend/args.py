"""The arguments of `LLM`, which are also the flags of the commands. It imports little, so that help is instant."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.errors import check_choice, check_flag, check_integer, check_number
from forerun.sampling import VERIFY_RULES
from forerun.utils.options import check_options, option

PathOrName = str | os.PathLike[str]
_KV_DTYPES = ("auto", "int16", "float16", "int8", "float32")


@dataclass(frozen=True)
class EngineArgs:
    """As the user gave them. `EngineConfig` parses those that have no check here."""

    model: PathOrName = option("", "A Hugging Face id, a folder, or GGUF: a file, ID:Q4_K_M or ollama:NAME.")
    revision: str | None = option(None, "A branch, a tag or a commit of the model on the Hub.")
    lora: PathOrName | None = option(None, "A PEFT LoRA adapter to merge into the model.")
    mmproj: PathOrName | None = option(None, "The file with a GGUF model's vision tower. none turns pictures off.")
    image_max_tokens: int | None = option(
        None, "The most tokens for a picture. Fewer are faster, and show less.", check_integer, least=1, most=2**16
    )
    drafter: Any = option("auto", "What drafts the tokens.")
    tree: PathOrName = option("auto", "auto, rows:N, chain:N, 4x2x2, eagle-25, medusa-63, or a file.")
    verify: str = option("match", "match, rejection or rejection-replacement.", check_choice, choices=VERIFY_RULES)
    quantize: str | None = option(None, "int8 or int4 quantises the target, and changes its text. none keeps floats.")
    compress_weights: bool = option(False, "Keep bfloat16 weights in 12 bits on Arm and in a mixture too.", check_flag)
    device: str = option("auto", "auto, cpu[:INSTRUCTION_SET], cuda[:N][:cublas], or torch[:cuda[:N]].")
    threads: int | None = option(None, "By default, the cores that the process may use.")
    drafter_options: Mapping[str, Mapping[str, Any]] | None = option(None, "A setting of one drafting method.")
    max_model_len: int | None = option(None, "The most tokens in a prompt and its reply.", check_integer, least=2)
    kv_cache_gb: float | None = option(
        None, "A cap on the KV cache. Memory is taken as needed.", check_number, least=0, most=10_000, above=True
    )
    kv_dtype: str = option(
        "auto",
        "auto (16 bits), int8 (half the memory, on a CPU) or float32.",
        check_choice,
        choices=_KV_DTYPES,
    )
    corpus: PathOrName | None = option(None, "A file of earlier replies to draft from.")
    prompt_cache: PathOrName | None = option(None, "A folder that keeps computed prompts for later runs.")
    prompt_cache_gb: float | None = option(
        None, "The most that it may hold. By default, 10.", check_number, least=0, most=10**6, above=True
    )
    model_impl: str = option(
        "auto",
        "auto, native (exact), or transformers (its code, our kernels).",
        check_choice,
        choices=("auto", "native", "transformers"),
    )
    trust_remote_code: bool = option(False, "Run the code that a model brings.", check_flag)
    offload: bool = option(False, "Stream in the layers that do not fit in the device's memory.", check_flag)
    weights_gb: float | None = option(
        None, "With --offload, a cap on the weights that stay there.", check_number, least=0, most=10_000, above=True
    )
    chat_template: PathOrName | None = option(None, "A Jinja file in place of the model's own, or chatml-tools.")
    tool_call_format: str = option("auto", "How the model writes a call, such as hermes. auto reads the template.")
    parse_special: bool = option(False, "Read a special token that a message spells out as that token.", check_flag)

    def __post_init__(self) -> None:
        check_options(self)
