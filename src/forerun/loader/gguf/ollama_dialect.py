"""Ollama's converter has its own names for some keys and tensors, and keeps other towers in the same file."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from forerun.loader.gguf.container import GgufFile, TensorInfo
from forerun.loader.gguf.metadata import Keys
from forerun.loader.gguf.tensor_names import TRANSPOSED
from forerun.ops.arrays import to_float32
from forerun.utils.log import notice_once

OLLAMAS_NAMES = {"gptoss": "gpt-oss", "glm4moelite": "deepseek2"}  # of architectures

_ONLY_OLLAMAS = re.compile(
    r"tokenizer\.ggml\.(add_(padding|unknown|mask)_token|eos_token_ids)|(gptoss|glm4moelite)\..*"
    r"|\w+\.(vision\.block_count|mm\.tokens_per_image|rope\.(local|global)\.freq_base|rope\.scaling\.beta_fast)"
)
_KEY_NAMES = {
    "attention.head_dim": "attention.key_length",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_NOTES = ("source_", "split.", "quantize.")  # Ollama puts the architecture's name before every key
# It writes Go's zero for an option that the config lacks.
_UNSET_IF_ZERO = (
    *("attention.head_count", "attention.head_count_kv", "attention.key_length", "attention.value_length"),
    *("feed_forward_length", "rope.scaling.original_context_length", "rope.scaling.type"),
)
_NOT_FOR_TEXT = re.compile(
    r"(v|a|mm)\.|(model\.)?((vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\.|.*\.rotary_emb\.inv_freq"
)
_IN_BLOCKS = {
    r"attn_out\.": "attn_output.",
    r"attn_sinks$": "attn_sinks.weight",
    r"ssm_dt$": "ssm_dt.bias",
    r"ffn_gate_inp\.per_expert_scale$": "ffn_down_exps.scale",
    # The converter has no rule for these, so they keep the original's names.
    r"self_attn\.q_proj\.": "attn_q.",
    r"mlp\.experts\.(gate_up|down)_proj$": rf"ffn_\1_exps{TRANSPOSED}.weight",
    r"mlp\.experts\.(\d+)\.(gate|up|down)_proj\.": r"ffn_\2.\1.",
}
_OF_MODULES = {
    "mtp.fc.weight": "eh_proj",
    "mtp.pre_fc_norm_embedding.weight": "enorm",
    "mtp.pre_fc_norm_hidden.weight": "hnorm",
    "mtp.norm.weight": "shared_head_norm",
    "mtp.shared_head.norm.weight": "shared_head_norm",
    "mtp.shared_head.head.weight": "shared_head_head",
    "mtp.embed_tokens.weight": "embed_tokens",
}
_LAYERS_OF_GEMMA_1B = 26


class Contents(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    unchanged: set[str]  # vectors that are as in the original, although llama.cpp's converter would change them


class _Draft(NamedTuple):
    """What a repair reads and changes. The keys lack their prefix."""

    model: str
    keys: dict[str, Any]
    tensors: dict[str, TensorInfo]
    unchanged: set[str]
    is_ollamas: bool


def is_ollamas(metadata: Mapping[str, Any]) -> bool:
    """No key names a file's converter. Ollama's gives the model no name, and every kind of vocabulary scores."""
    is_nameless = "general.name" not in metadata and {"tokenizer.ggml.scores", "general.file_type"} <= metadata.keys()
    return is_nameless or any(map(_ONLY_OLLAMAS.fullmatch, metadata))


def as_from_llama_cpp(model: str, file: GgufFile) -> Contents:
    """The tokenizer's keys stay as they are, for `GgufVocabulary`."""
    given = Keys(model, file.metadata, "general.").get("architecture", str)
    name, prefix = OLLAMAS_NAMES.get(given, given), f"{given}."
    keys = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    tensors = {name: info for name, info in file.tensors.items() if not _NOT_FOR_TEXT.match(name)}
    draft = _Draft(model, keys, tensors, set(), is_ollamas(file.metadata))
    for key, value in list(keys.items()):
        if key.startswith(_NOTES) or (
            key in _UNSET_IF_ZERO and type(value) in (int, str) and value in (0, "", "default")
        ):
            del keys[key]
    for repair in _REPAIRS.get(given, ()):
        repair(draft)
    _rename(keys, {old: new for old, new in _KEY_NAMES.items() if old in keys})
    _rename(tensors, {old: new for old in tensors if (new := _usual_name(old)) != old})
    others = {key: value for key, value in file.metadata.items() if not key.startswith(prefix)}
    own = {f"{name}.{key}": value for key, value in keys.items()}
    return Contents(others | own | {"general.architecture": name}, tensors, draft.unchanged)


def _rename(values: dict[str, Any], names: Mapping[str, str]) -> None:
    """A name that is taken keeps its value, and the other is left to be refused."""
    for old, new in names.items():
        if new not in values:
            values[new] = values.pop(old)


def _usual_name(name: str) -> str:
    if not (found := re.fullmatch(r"(blk\.\d+\.)(.*)", name)):
        return "output.weight" if name == "lm_head.weight" else name
    part = next((re.sub(old, new, found[2]) for old, new in _IN_BLOCKS.items() if re.match(old, found[2])), found[2])
    return found[1] + part


def _llama(draft: _Draft) -> None:
    _, keys, tensors, unchanged, _ = draft
    if not draft.is_ollamas:
        return
    keys.pop("rope.dimension_count", None)  # it is the width over the heads, whatever a head's size
    unchanged.update(name for name in tensors if name.endswith(("attn_q.bias", "attn_k.bias")))
    for up in [name for name in tensors if name.endswith("ffn_up_exps.weight")]:  # Mixtral's have changed places
        gate, down = (up.replace("_up_", part) for part in ("_gate_", "_down_"))
        if gate in tensors and down in tensors and tensors[down].shape == tensors[gate].shape:
            tensors[up], tensors[down] = tensors[down], tensors[up]
    if "rope.freq_base" not in keys:
        notice_once(
            f"{draft.model} has no RoPE base, so it is 10,000, as in llama.cpp; if its config.json has another under "
            "rope_parameters, move that to rope_theta, and convert the model again"
        )


def _phi3(draft: _Draft) -> None:
    """Ollama says that a whole head turns. LongRoPE has a factor for each pair that does."""
    if draft.is_ollamas and (factors := draft.tensors.get("rope_factors_long.weight")):
        draft.keys["rope.dimension_count"] = 2 * factors.shape[-1]


def _gemma3(draft: _Draft) -> None:
    keys = draft.keys
    is_early = "attention.layer_norm_rms_epsilon" not in keys or "rope.global.freq_base" in keys
    if not (draft.is_ollamas or is_early):
        return
    if (
        is_early or keys.get("block_count") == _LAYERS_OF_GEMMA_1B
    ):  # that cap is Gemma 2's, and Ollama does not apply it
        keys.pop("final_logit_softcapping", None)
    if keys.get("context_length", 0) >= 131072 and "rope.scaling.type" not in keys:  # all but the 1B and the 270M
        keys.setdefault("rope.scaling.factor", 8.0)
    for key, name in (("head_count", "attn_q"), ("head_count_kv", "attn_k")):  # it knows only the published sizes
        if matrix := draft.tensors.get(f"blk.0.{name}.weight"):
            keys.setdefault(f"attention.{key}", matrix.shape[0] // keys.get("attention.key_length", 256))


def _gpt_oss(draft: _Draft) -> None:
    draft.keys.setdefault("rope.scaling.type", "yarn")


def _glm(draft: _Draft) -> None:
    """These hold the latent's sizes, and the plain keys a head's."""
    for part in ("key", "value"):
        draft.keys.pop(f"attention.{part}_length_mla", None)


def _lfm2(draft: _Draft) -> None:
    """The tensors are right where the keys are not: for a width that was adjusted, and without layer_types."""
    _, keys, tensors, _, _ = draft
    if gate := tensors.get("blk.0.ffn_gate.weight"):
        keys["feed_forward_length"] = gate.shape[0]
    if draft.is_ollamas and isinstance(counts := keys.get("attention.head_count_kv"), np.ndarray):
        keys["attention.head_count_kv"] = counts * [f"blk.{n}.attn_k.weight" in tensors for n in range(len(counts))]


def _qwen3_5_modules(draft: _Draft) -> None:
    """They become the last blocks, and each gets the parts that they share."""
    _, keys, tensors, unchanged, _ = draft
    found = [match for name in tensors if (match := re.fullmatch(r"mtp\.layers\.(\d{1,2})\.(.+)", name))]
    if not found or keys.get("nextn_predict_layers") or "block_count" not in keys:
        return
    first, count = keys["block_count"], 1 + max(int(match[1]) for match in found)
    keys |= {"block_count": first + count, "nextn_predict_layers": count}
    names = {match[0]: f"blk.{first + int(match[1])}.{match[2]}" for match in found}
    if (norm := tensors.get("mtp.layers.0.attn_norm.weight")) and _lacks_its_one(norm):
        unchanged.update(name for name in names.values() if name.endswith("_norm.weight"))
    _rename(tensors, names)
    for name in [name for name in _OF_MODULES if name in tensors]:
        copies = [f"blk.{number}.nextn.{_OF_MODULES[name]}.weight" for number in range(first, first + count)]
        tensors |= dict.fromkeys(copies, tensors.pop(name))
        unchanged.update(copies)


def _lacks_its_one(norm: TensorInfo) -> bool:
    """Ollama's converter adds 1 to the norms within a module's layer, and its loader knows files where none was added.

    A sum with 1 is seldom negative, and needs more bits than the original's bfloat16.
    """
    values = np.ascontiguousarray(to_float32(norm.rows(0, 1)[:]))
    return bool((values < 0).mean() > 0.25 or not ((values.view(np.uint32) & 0xFFFF).any() or (values == 1).all()))


def _qwen3_5_layers(draft: _Draft) -> None:
    """A recurrent layer has no key heads."""
    keys = draft.keys
    if isinstance(counts := keys.get("attention.head_count_kv"), np.ndarray) and not counts.all():
        modules = keys.get("nextn_predict_layers", 0) * (len(counts) != keys.get("block_count"))
        keys["attention.recurrent_layers"] = np.append(counts == 0, np.zeros(min(modules, len(counts)), bool))
        keys["attention.head_count_kv"] = counts[counts != 0]


_REPAIRS: dict[str, tuple[Callable[[_Draft], None], ...]] = {
    "llama": (_llama,),
    "phi3": (_phi3,),
    "gemma3": (_gemma3,),
    "gptoss": (_gpt_oss,),
    "glm4moelite": (_glm,),
    **dict.fromkeys(("lfm2", "lfm2moe"), (_lfm2,)),
    **dict.fromkeys(("qwen35", "qwen35moe"), (_qwen3_5_modules, _qwen3_5_layers)),
}
