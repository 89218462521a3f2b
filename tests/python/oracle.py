"""A slow NumPy statement of the formats and routers, which shares no code with the library.

Quantizers follow float32 step by step, so their bytes compare exactly; routers run in float64.
Codes are one uint8 per element until packed, and blocks lie along the last axis. docs/formats.md explains the rules.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Rule = Literal["floor", "rceil", "even", "even175", "ceil"]
Recipe = Literal["modelopt", "compressed_tensors", "compressed_tensors_bf16", "torchao", "transformer_engine"]
Routing = tuple[Array, Array]  # expert ids and weights, both [tokens, k]
f32 = np.float32


@dataclass(frozen=True)
class Element:
    """A small float type. Codes 0..max_code are its finite magnitudes in rising order."""

    exp_bits: int
    man_bits: int
    max_code: int
    nan_code: int  # what NaN encodes to; E2M1 has no NaN and takes +6
    has_inf: bool = False

    @property
    def sign_bit(self) -> int:
        return 1 << (self.exp_bits + self.man_bits)

    def value(self, code: int) -> float:
        magnitude = code % self.sign_bit
        exponent, mantissa = divmod(magnitude, 1 << self.man_bits)
        bias, fraction = 2 ** (self.exp_bits - 1) - 1, mantissa / 2**self.man_bits
        if magnitude > self.max_code:
            v = math.inf if self.has_inf and mantissa == 0 else math.nan
        elif exponent == 0:
            v = math.ldexp(fraction, 1 - bias)
        else:
            v = math.ldexp(1 + fraction, exponent - bias)
        return -v if code & self.sign_bit else v


E2M1 = Element(2, 1, max_code=0x7, nan_code=0x7)
E4M3 = Element(4, 3, max_code=0x7E, nan_code=0x7F)
E5M2 = Element(5, 2, max_code=0x7B, nan_code=0x7F, has_inf=True)


def decode(codes: ArrayLike, elem: Element) -> Array:
    table = np.array([elem.value(c) for c in range(2 * elem.sign_bit)])
    return np.asarray(table[np.asarray(codes)])


def encode(values: ArrayLike, elem: Element) -> Array:
    """Nearest value, ties to the even code, saturating (infinity too), keeping the sign of zero."""
    x = np.asarray(values, np.float64)
    grid = decode(np.arange(elem.max_code + 1), elem)
    a = np.fmin(np.abs(x), grid[-1])
    above = np.maximum(np.searchsorted(grid, a), 1)
    middle = (grid[above - 1] + grid[above]) / 2
    code = np.where((a > middle) | ((a == middle) & (above % 2 == 0)), above, above - 1)
    return np.where(np.isnan(x), elem.nan_code, code + elem.sign_bit * np.signbit(x)).astype(np.uint8)


def decode_e8m0(codes: ArrayLike) -> Array:
    b = np.asarray(codes).astype(np.int64)
    return np.where(b == 255, np.nan, 2.0 ** (b - 127))


def round_bf16(values: ArrayLike) -> Array:
    """Round to float32, then to bfloat16 (ties to even); the result is held in float32."""
    x = np.asarray(values, f32).astype(np.float64)
    step = 2.0 ** np.maximum(np.frexp(x)[1] - 8, -133)
    with np.errstate(over="ignore"):
        return np.asarray(np.rint(x / step) * step).astype(f32)


def _blocks(x: Array, size: int) -> Array:
    if x.shape[-1] % size:
        raise ValueError(f"last dimension {x.shape[-1]} is not a multiple of {size}")
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def pack_fp4(codes: Array) -> Array:
    """Element 2j goes to the low nibble of byte j, element 2j+1 to the high nibble."""
    pairs = _blocks(codes, 2)
    return np.asarray(pairs[..., 0] + 16 * pairs[..., 1], np.uint8)


def unpack_fp4(packed: Array) -> Array:
    b = packed.view(np.uint8)
    return np.stack([b % 16, b // 16], -1).reshape(*b.shape[:-1], 2 * b.shape[-1])


def mx_scale_byte(amax: float, elem: Element, rule: Rule) -> int:
    """The E8M0 byte of a block. Zero gives byte 0; NaN or infinity gives byte 255."""
    if not math.isfinite(amax):
        return 255
    top = elem.value(elem.max_code)
    target = float(f32(amax) * f32(1 / top)) if rule == "rceil" else amax
    if target == 0:
        return 0
    half, e = math.frexp(target)
    m, e = 2 * half, e - 1  # target = m * 2**e with 1 <= m < 2
    bump = {
        "floor": False,
        "rceil": m > 1,
        "ceil": m > 1,
        "even175": m >= 1.75,
        "even": m >= 2 - 2.0 ** -(elem.man_bits + 1),
    }[rule]
    emax = 0 if rule == "rceil" else math.floor(math.log2(top))
    return min(max(e + bump - emax + 127, 0), 254)


def quantize_mx(x: ArrayLike, elem: Element, rule: Rule) -> tuple[Array, Array]:
    """MXFP4 or MXFP8: [..., K] -> codes [..., K], E8M0 bytes [..., K/32]."""
    b = _blocks(np.asarray(x, f32), 32).astype(np.float64)
    amax = np.abs(b).max(-1)
    scales = np.array([mx_scale_byte(float(a), elem, rule) for a in amax.flat], np.uint8).reshape(amax.shape)
    return encode(b / decode_e8m0(scales)[..., None], elem).reshape(np.shape(x)), scales


def dequantize_mx(codes: Array, scales: Array, elem: Element) -> Array:
    return np.asarray(decode(codes, elem) * np.repeat(decode_e8m0(scales), 32, -1))


def nvfp4_global_scale(amax: float, recipe: Recipe) -> float:
    """A multiplier for modelopt and torchao, a DIVISOR for the others; 1 if amax is 0."""
    if amax == 0:
        return 1.0
    if recipe == "compressed_tensors":
        return float(f32(1) / f32(amax) * f32(2688))
    if recipe == "compressed_tensors_bf16":
        return float(round_bf16(round_bf16(f32(1) / f32(amax)) * f32(2688)))
    return float(f32(2688) / f32(amax) if recipe == "transformer_engine" else f32(amax) / f32(2688))


def quantize_nvfp4(x: ArrayLike, recipe: Recipe, global_scale: float | None = None) -> tuple[Array, Array, float]:
    """Finite [..., K] -> codes [..., K], E4M3 bytes [..., K/16], global scale in the recipe's own sense."""
    b = _blocks(np.asarray(x, f32), 16)
    amax = np.abs(b).max(-1, keepdims=True)
    if not np.isfinite(amax).all():
        raise ValueError("NVFP4 producers define no common result for NaN or infinity")
    g = f32(nvfp4_global_scale(float(amax.max()), recipe) if global_scale is None else global_scale)
    one, six = f32(1), f32(6)
    with np.errstate(divide="ignore", over="ignore"):
        if recipe == "modelopt":
            wanted = amax / (six * g)
            s = encode(np.where(wanted == 0, 1, np.maximum(wanted, 2.0**-9)), E4M3)
            scaled = b / (decode(s, E4M3).astype(f32) * g)
        elif recipe in ("compressed_tensors", "compressed_tensors_bf16"):
            s = encode(g * (round_bf16(amax / six) if recipe.endswith("bf16") else amax / six), E4M3)
            s = np.where(s == 0, encode(0.125, E4M3), s)
            scaled = b / (decode(s, E4M3).astype(f32) / g)
        elif recipe == "torchao":
            s = encode(np.maximum(amax / six / g, 2.0**-6), E4M3)
            scaled = b * (one / g / decode(s, E4M3).astype(f32))
        elif recipe == "transformer_engine":
            s = encode(amax * (g * (one / six)), E4M3)
            scaled = b * np.minimum(one / (decode(s, E4M3).astype(f32) * (one / g)), np.finfo(f32).max)
        else:
            raise ValueError(f"unknown recipe {recipe!r}")
    return encode(scaled, E2M1).reshape(np.shape(x)), s[..., 0], float(g)


def dequantize_nvfp4(codes: Array, scales: Array, *, multiplier: float = 1.0, divisor: float = 1.0) -> Array:
    return np.asarray(decode(codes, E2M1) * np.repeat(decode(scales, E4M3), 16, -1) * multiplier / divisor)


def _round_up(n: int, step: int) -> int:
    return (n + step - 1) // step * step


def tiled_offset(r: Any, c: Any, cols: int) -> Any:
    """Byte offset of scale (r, c) in the 128x4 layout; r and c are integers or index arrays."""
    return 512 * (r // 128 * ((cols + 3) // 4) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4


def tile_scales(scales: Array) -> Array:
    rows, cols = scales.shape
    out = np.zeros(_round_up(rows, 128) * _round_up(cols, 4), np.uint8)
    r, c = np.indices((rows, cols))
    out[tiled_offset(r, c, cols)] = scales
    return out


def sigmoid(x: ArrayLike) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0.0, -np.asarray(x, np.float64))))


def _top_k(scores: Array, k: int) -> Array:
    """Indices of the k largest, best first; a tie goes to the lower index."""
    return np.argsort(-scores, axis=-1, kind="stable")[..., :k]


def route_softmax(logits: Array, k: int, renormalize: bool = True) -> Routing:
    """Qwen3-MoE (renormalize = norm_topk_prob), Mixtral, and gpt-oss (a softmax of the top k is the same)."""
    p = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    ids = _top_k(logits, k)
    chosen = np.take_along_axis(p, ids, -1)
    return ids, chosen / (chosen if renormalize else p).sum(-1, keepdims=True)


def route_deepseek(
    logits: Array,
    k: int,
    bias: Array,
    n_group: int = 1,
    topk_group: int = 1,
    scaling: float = 1.0,
    renormalize: bool = True,
) -> Routing:
    """DeepSeek-V3. The bias only chooses, it never weighs."""
    scores = sigmoid(logits)
    grouped = _blocks(scores + bias, logits.shape[-1] // n_group)
    keep = np.zeros(grouped.shape[:-1], bool)
    np.put_along_axis(keep, _top_k(np.sort(grouped, -1)[..., -2:].sum(-1), topk_group), True, -1)
    ids = _top_k(np.where(keep[..., None], grouped, -np.inf).reshape(logits.shape), k)
    w = np.take_along_axis(scores, ids, -1)
    return ids, scaling * (w / (w.sum(-1, keepdims=True) + 1e-20) if renormalize else w)
