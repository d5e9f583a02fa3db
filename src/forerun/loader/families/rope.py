"""RoPE frequencies. They are fixed when the model is loaded, and are computed in float32 as transformers does it."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.loader.spec import Rope, Unsupported
from forerun.utils.log import notice_once

# transformers picks these frequencies anew from the longest position in each pass, so a cache could not be exact.
VARYING_TYPES = ("dynamic", "longrope")
LAYER_TYPES = ("full_attention", "sliding_attention")

Floats = NDArray[Any]  # float32
_f32 = np.float32


class _Sizes(NamedTuple):
    head_dim: int
    dim: int  # that turn
    max_positions: int
    length: int  # of the longest text


def rope_parameters(fields: Mapping[str, Any], theta: float) -> dict[str, Any]:
    """From a config of any age. The result is one set of parameters, or a set for each type of layer."""
    given = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    usual = {"rope_theta": fields.get("rope_theta", theta)}
    saved, used = ((one or {}).get("rope_theta") for one in (fields.get("rope_parameters"), usual | given))
    if saved not in (None, used):
        notice_once(
            f"rope_scaling replaces rope_parameters in the config, as in transformers, so rope_theta is {used:g} and "
            f"not {saved:g}; move its keys into rope_parameters"
        )
    if fields.get("partial_rotary_factor") is not None:
        usual["partial_rotary_factor"] = fields["partial_rotary_factor"]

    def completed(parameters: dict[str, Any], trained: int | None = None) -> dict[str, Any]:
        parameters = usual | {"rope_type": parameters.get("type", "default")} | parameters
        if parameters["rope_type"] in ("llama3", "yarn", "longrope"):
            key = "original_max_position_embeddings"
            parameters[key] = trained or parameters.get(key, fields["max_position_embeddings"])
        return parameters

    if any(kind in given for kind in LAYER_TYPES):
        return {kind: completed(given[kind]) for kind in LAYER_TYPES if given.get(kind) is not None}
    return completed(given, fields.get("original_max_position_embeddings"))


def read_rope(config: Any, head_dim: int, dim: int, length: int, layer_type: str | None = None) -> Rope:
    """The frequencies for texts of up to `length` tokens, of which `dim` dimensions turn by default."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if (kind := parameters["rope_type"]) not in _TYPES:
        raise ValueError(f"rope_type {kind!r} is not one of {', '.join(_TYPES)}")
    turned = dim if kind == "default" else int(head_dim * parameters.get("partial_rotary_factor", 1.0))
    with np.errstate(all="ignore"):
        frequencies, scale = _TYPES[kind](parameters, _Sizes(head_dim, turned, config.max_position_embeddings, length))
        if divisors := parameters.get("divisors"):  # GGUF keeps Llama 3's scaling so
            if len(divisors) != len(frequencies):
                raise ValueError(f"it has {len(divisors)} divisors for {len(frequencies)} RoPE frequencies")
            frequencies = frequencies / np.array(divisors, _f32)
    if not np.isfinite(frequencies).all():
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


def short_positions(config: Any, positions: int) -> int | None:
    for parameters in _each_rope(config):
        if parameters.get("rope_type") in VARYING_TYPES:
            is_long = parameters["rope_type"] == "longrope"
            return int(parameters["original_max_position_embeddings"]) if is_long else positions
    return None


def _each_rope(config: Any) -> list[dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    return [one for one in (parameters, *parameters.values()) if isinstance(one, dict)]


def _periods(theta: float, dim: int, turned: int | None = None) -> Floats:
    """The positions that each pair of dimensions takes to turn by one radian."""
    exponents = np.arange(0, dim if turned is None else turned, 2, dtype=_f32) / _f32(dim)
    periods: Floats = np.power(_f32(theta), exponents, dtype=np.float64).astype(_f32)  # the same on any processor
    return periods


def _default(given: dict[str, Any], sizes: _Sizes) -> tuple[Floats, float]:
    return 1 / _periods(given["rope_theta"], sizes.dim), 1.0


def _linear(given: dict[str, Any], sizes: _Sizes) -> tuple[Floats, float]:
    return _default(given, sizes)[0] / _f32(given["factor"]), 1.0


def _dynamic(given: dict[str, Any], sizes: _Sizes) -> tuple[Floats, float]:
    stretch = given["factor"] * max(sizes.length, sizes.max_positions) / sizes.max_positions - (given["factor"] - 1)
    return 1 / _periods(given["rope_theta"] * stretch ** (sizes.dim / (sizes.dim - 2)), sizes.dim), 1.0


def _yarn(given: dict[str, Any], sizes: _Sizes) -> tuple[Floats, float]:
    """Fast pairs keep their frequency, slow ones are slowed by the factor, and a ramp lies between."""
    theta, trained = given["rope_theta"], given["original_max_position_embeddings"]
    factor = sizes.max_positions / trained if given["factor"] is None else given["factor"]

    def magnitude(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    def pair_that_turns(times: float) -> float:
        return sizes.dim * math.log(trained / (times * 2 * math.pi)) / (2 * math.log(theta))

    first, last = pair_that_turns(given.get("beta_fast") or 32), pair_that_turns(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, sizes.dim - 1)
    kept = 1 - ((np.arange(sizes.dim // 2, dtype=_f32) - _f32(first)) / _f32(last - first or 0.001)).clip(0, 1)
    periods, weights = _periods(theta, sizes.dim), (given.get("mscale"), given.get("mscale_all_dim"))
    scale = given.get("attention_factor")
    if scale is None:
        scale = magnitude(given["mscale"]) / magnitude(given["mscale_all_dim"]) if all(weights) else magnitude(1)
    return 1 / (_f32(factor) * periods) * (1 - kept) + 1 / periods * kept, scale


def _longrope(given: dict[str, Any], sizes: _Sizes) -> tuple[Floats, float]:
    trained, scale = given["original_max_position_embeddings"], given.get("attention_factor")
    if scale is None:
        factor = given.get("factor") or sizes.max_positions / trained
        scale = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
    name = "long_factor" if sizes.length > trained else "short_factor"
    if len(given[name]) != sizes.dim // 2:
        raise ValueError(f"its {name} has {len(given[name])} numbers, and RoPE turns {sizes.dim // 2} pairs")
    return 1 / (np.array(given[name], _f32) * _periods(given["rope_theta"], sizes.dim)), scale


def _llama3(given: dict[str, Any], sizes: _Sizes) -> tuple[Floats, float]:
    """Like YaRN, with the ramp set by how often a pair turns within the trained length."""
    usual, factor = _default(given, sizes)[0], _f32(given["factor"])
    trained, low, high = given["original_max_position_embeddings"], given["low_freq_factor"], given["high_freq_factor"]
    wavelengths = 1 / usual * _f32(2 * math.pi)  # PyTorch divides a number by a tensor this way
    kept = (1 / wavelengths * _f32(trained) - _f32(low)) / _f32(high - low)
    ramp = np.where(wavelengths < _f32(trained / high), usual, (1 - kept) * usual / factor + kept * usual)
    return np.where(wavelengths > _f32(trained / low), usual / factor, ramp), 1.0


def _proportional(given: dict[str, Any], sizes: _Sizes) -> tuple[Floats, float]:
    """The whole head's frequencies, of which the slowest do not turn at all."""
    turning = 1 / _periods(given["rope_theta"], sizes.head_dim, sizes.dim // 2 * 2) / _f32(given.get("factor", 1.0))
    return np.pad(turning, (0, sizes.head_dim // 2 - len(turning))), 1.0


_TYPES: dict[str, Callable[[dict[str, Any], _Sizes], tuple[Floats, float]]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "longrope": _longrope,
    "llama3": _llama3,
    "proportional": _proportional,
}
