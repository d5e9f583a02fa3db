"""Reads int8 and int4 weights, as `TensorMatrix` packs them.

A GPU converts integers to floats too slowly to keep up with its memory. So a code is put into the low bits of the
bfloat16 for 128, which gives 128 + code, and all that follows is done on two weights at a time.
"""

import triton
import triton.language as tl

from forerun.ops import formats
from forerun.ops.cuda.kernels.batch import TILE_INPUTS

GROUP = tl.constexpr(formats.GROUP)
_128 = tl.constexpr(0x4300)
_MINUS_128 = tl.constexpr(0xC300)
_MINUS_256 = tl.constexpr(0xC380)


@triton.constexpr_function
def _ptx(shift: int, mask: int, flip: int) -> str:
    return f"shr.b32 $0, $1, {shift}; lop3.b32 $0, $0, {mask * 0x10001}, {flip * 0x10001}, 0x6A;"


@triton.jit
def _bits(words: tl.tensor, shift: tl.constexpr, mask: tl.constexpr, flip: tl.constexpr) -> tl.tensor:
    """(words >> shift & mask) ^ flip, as a bfloat16."""
    return tl.inline_asm_elementwise(_ptx(shift, mask, flip), "=r,r", [words], tl.bfloat16, True, 2)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.bfloat16, True, 2)


@triton.jit
def _int8(words: tl.tensor, scales: tl.tensor, group: tl.constexpr) -> tl.tensor:
    """A bfloat16 has room for seven bits of a code. The eighth decides what is taken from them."""
    shift: tl.constexpr = 8 * (group % 2)
    one = tl.full((1, 1), 1, tl.bfloat16)
    levels = _fma(_bits(words, shift, 0x7F, _128), one, _bits(words, shift, 0x80, _MINUS_256))
    return _fma(levels, (scales >> 16 * group).to(tl.int16).to(tl.bfloat16, bitcast=True), tl.zeros_like(one))


@triton.jit
def _int4(words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, group: tl.constexpr) -> tl.tensor:
    """The scale is a float16, and so the sum of two bfloat16s. A level times the smaller one is exact."""
    scale = (scales >> 16 * group).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    high = (scale.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    zero = (zeros >> 8 * group & 15 | _MINUS_128).to(tl.int16).to(tl.bfloat16, bitcast=True)
    one = tl.full((1, 1), 1, tl.bfloat16)
    levels = _fma(_bits(words, 4 * group, 15, _128), one, zero)
    return _fma(levels, _narrowed(high), _fma(levels, _narrowed(scale - high), tl.zeros_like(one)))


@triton.jit
def _narrowed(exact: tl.tensor) -> tl.tensor:
    return (exact.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def dequantize(words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, tile: tl.tensor, kind: tl.constexpr) -> tl.tuple:
    """The four groups [outputs, GROUP] of each output's tile, rounded once to bfloat16."""
    tl.static_assert(TILE_INPUTS == 4 * GROUP)
    scales = tl.load(scales.to(tl.pointer_type(tl.int64)) + tile)
    column = tl.arange(0, GROUP)[None, :]
    if kind == "int4":
        zeros = tl.load(zeros.to(tl.pointer_type(tl.int32)) + tile)
        codes = tl.load(words + tile * GROUP + column)
        given = codes, scales, zeros
        groups = _int4(*given, 0), _int4(*given, 1), _int4(*given, 2), _int4(*given, 3)
    else:
        first, second = tl.load(words + 2 * tile * GROUP + column), tl.load(words + (2 * tile + 1) * GROUP + column)
        groups = _int8(first, scales, 0), _int8(first, scales, 1), _int8(second, scales, 2), _int8(second, scales, 3)
    return groups


@triton.jit
def dequantize_exactly(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, place: tl.tensor, kind: tl.constexpr
) -> tl.tensor:
    """The weights at these places of [tiles, outputs, TILE_INPUTS], in float32."""
    bits: tl.constexpr = 4 if kind == "int4" else 8
    group = place // GROUP
    word = tl.load(words + group // (16 // bits) * GROUP + place % GROUP)
    code = word >> group % (16 // bits) * bits & (2**bits - 1)
    return (code - tl.load(zeros + group)).to(tl.float32) * tl.load(scales + group).to(tl.float32)
