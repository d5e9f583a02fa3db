"""Powers in float32, with the last bit that PyTorch gives them on a CPU.

PyTorch takes whole blocks of a vector through SLEEF's polynomials, and about one result in a hundred is then not the
nearest float. One such RoPE frequency would move every logit of Qwen3 or SmolLM3.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BLOCK = 32  # PyTorch's with AVX-512. Ours is fixed, so that the frequencies do not depend on the processor
_LOG_TERMS = (0.240320354700088500976562, 0.285112679004669189453125, 0.400007992982864379882812)
_LOG_CUBIC = 0.66666662693023681640625 + 3.69183861259614332084311e-09
_EXP_TERMS = (
    *(0.00136324646882712841033936, 0.00836596917361021041870117, 0.0416710823774337768554688),
    *(0.166665524244308471679688, 0.499999850988388061523438),
)
_LN2_IN_PARTS = (0.693145751953125, 1.428606765330187045e-06)


def powers(base: float, exponents: NDArray[np.float32]) -> NDArray[np.float32]:
    base, wide = float(_rounded(base)), exponents.astype(np.float64)
    result = np.power(base, wide)
    if 0 < base < math.inf:
        blocks = slice(len(wide) // _BLOCK * _BLOCK)
        result[blocks] = _exp(_log(base) * wide[blocks])
    return result.astype(np.float32)


def _log(x: float) -> float:
    twos = math.floor(math.log2(x / 0.75))
    ratio = (x / 2**twos - 1) / (x / 2**twos + 1)
    return float(twos * math.log(2) + 2 * ratio + ratio**3 * (ratio**2 * _horner(_LOG_TERMS, ratio**2) + _LOG_CUBIC))


def _exp(x: NDArray[np.float64]) -> Any:
    twos = np.rint(_rounded(_rounded(x) * _rounded(1 / math.log(2))))
    rest = x - sum(_rounded(twos * _rounded(part)) for part in _LN2_IN_PARTS)
    return (1 + rest + rest**2 * _horner(_EXP_TERMS, rest)) * 2**twos


def _horner(terms: Sequence[float], x: Any) -> Any:
    """In fused float32 steps. All else here is as good as exact in SLEEF, and so is done in float64."""
    total = 0.0
    for term in terms:
        total = _rounded(total * _rounded(x) + _rounded(term))
    return total


def _rounded(x: Any) -> Any:
    return np.asarray(x, np.float32).astype(np.float64)
