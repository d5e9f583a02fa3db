"""RoPE frequencies. transformers computes them, and they are fixed when the model is loaded."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from forerun.loader.spec import Rope, Unsupported

# transformers picks these frequencies anew from the longest position in each pass, so a cache could not be exact.
VARYING_TYPES = ("dynamic", "longrope")


def read_rope(config: Any, dim: int, length: int, layer_type: str | None = None) -> Rope:
    """The frequencies for texts of up to `length` tokens, of which `dim` dimensions turn by default."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters["rope_type"]
    if kind == "default":
        frequencies, scale = 1 / parameters["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim), 1.0
    elif kind in ROPE_INIT_FUNCTIONS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type)
    else:
        raise ValueError(f"rope_type {kind!r} is not one of default, {', '.join(ROPE_INIT_FUNCTIONS)}")
    if not frequencies.isfinite().all():
        raise ValueError(f"its RoPE settings {parameters} give frequencies that are not finite")
    if 2 * len(frequencies) != dim and kind != "proportional":
        raise Unsupported(f"RoPE turns {2 * len(frequencies)} dimensions of a head, and not {dim}")
    return Rope(tuple(frequencies.tolist()), scale)


def stretched_positions(config: Any, positions: int) -> int:
    """Some configs keep the trained length as their limit, and leave the rest to the factor."""
    most = positions
    for parameters in _each_rope(config):
        if parameters.get("rope_type") in ("dynamic", "yarn"):
            trained = parameters.get("original_max_position_embeddings") or positions
            most = max(most, int(trained * (parameters.get("factor") or 1)))
    return most


def short_length(config: Any, positions: int) -> int | None:
    """If the frequencies vary: the length up to which transformers uses its first ones."""
    for parameters in _each_rope(config):
        if parameters.get("rope_type") in VARYING_TYPES:
            is_long = parameters["rope_type"] == "longrope"
            return int(parameters["original_max_position_embeddings"]) if is_long else positions
    return None


def _each_rope(config: Any) -> list[dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    return [one for one in (parameters, *parameters.values()) if isinstance(one, dict)]
