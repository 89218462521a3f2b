"""The shared library's quantizers and routers, called through the C API, against the oracle."""

import ctypes
import os
from pathlib import Path
from typing import get_args

import numpy as np
import oracle
import pytest

LIBRARY = os.environ.get("BLOCKSCALE_LIBRARY", Path(__file__).resolve().parents[2] / "build/lib/libblockscale.so")

# The values of blockscale.h.
DTYPES = {"bf16": 1, "f16": 2, "f32": 3}
FORMATS = {"nvfp4": 1, "mxfp4": 2, "mxfp8_e4m3": 3, "mxfp8_e5m2": 4}
MX_RULES = get_args(oracle.Rule)
NVFP4_RECIPES = get_args(oracle.Recipe)
RECIPES = {name: value for value, name in enumerate(MX_RULES + NVFP4_RECIPES, 1)}
SOFTMAX_TOPK, TOPK_SOFTMAX, GROUPED_SIGMOID = 1, 2, 3

MX_ELEMENTS = {"mxfp4": oracle.E2M1, "mxfp8_e4m3": oracle.E4M3, "mxfp8_e5m2": oracle.E5M2}


def c_struct(fields):
    """A constructor for the C struct of these "type name" fields, after `size`. It takes arrays for pointers."""
    types = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "f64": ctypes.c_double, "ptr": ctypes.c_void_p}

    class Struct(ctypes.Structure):
        _fields_ = [("size", ctypes.c_size_t)] + [
            (name, types[kind]) for kind, name in map(str.split, fields.split(","))
        ]

    def make(**values):
        plain = {name: value.ctypes.data if isinstance(value, np.ndarray) else value for name, value in values.items()}
        return Struct(size=ctypes.sizeof(Struct), **plain)

    return make


Matrix = c_struct(
    "i32 format, i32 scale_layout, i64 rows, i64 cols, ptr codes, i64 codes_stride_bytes, ptr scales,"
    "i64 scales_stride_bytes, ptr global_scale, i64 global_scale_divides"
)
QuantizeArgs = c_struct(
    "i32 device, i32 dtype, ptr input, i64 input_stride, ptr output, i32 recipe, i32 compute_global_scale, ptr stream"
)
DequantizeArgs = c_struct("i32 device, i32 dtype, ptr input, ptr output, i64 output_stride, ptr stream")
RouteArgs = c_struct(
    "i32 device, i32 router, i64 tokens, i64 experts, i64 top_k, ptr logits, i64 logits_stride, i32 logits_dtype,"
    "i32 renormalize, ptr choice_bias, i64 groups, i64 groups_kept, f64 scaling, ptr topk_ids, ptr topk_weights,"
    "ptr stream"
)


@pytest.fixture(scope="module")
def call():
    library = ctypes.CDLL(str(LIBRARY))
    library.blockscale_last_error.restype = ctypes.c_char_p

    def checked(name, args):
        assert getattr(library, f"blockscale_{name}")(ctypes.byref(args)) == 0, library.blockscale_last_error()

    return checked


def stored(values, dtype):
    """The values as that type's array; BF16 is held in uint16."""
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype == "bf16":
            return (oracle.round_bf16(values).view(np.uint32) >> 16).astype(np.uint16)
        return np.asarray(values, np.float32).astype(np.float16 if dtype == "f16" else np.float32)


def widened(array):
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array.astype(np.float32)


def sample(dtype, block):
    """Finite rows of 7 blocks: wide-ranging random ones, zeros, and every 16-bit number in order and shuffled."""
    random = np.random.default_rng(1)
    blocks = random.standard_normal((2100, block)) * 2.0 ** random.integers(-12, 13, (2100, 1))
    blocks[::50] = 0
    every = widened(np.arange(1 << 16, dtype=np.uint16).view(np.uint16 if dtype == "bf16" else np.float16))
    every = every[np.isfinite(every)]
    if block == 16:
        every = every[np.abs(every) < 1e5]  # One global scale serves all, so larger ones would flush the rest.
    values = np.concatenate([blocks.ravel(), every, random.permutation(every)]).astype(np.float32)
    if dtype == "f32":
        values = np.concatenate([values, np.nextafter(every, np.inf), np.nextafter(every, -np.inf)])
    return stored(np.resize(values, (len(values) // (7 * block) + 1, 7 * block)), dtype)


def quantize(call, array, dtype, format_name, recipe, *, tiled=False, global_scale=None):
    rows, cols = array.shape
    nvfp4 = format_name == "nvfp4"
    codes = np.full((rows, cols // 2 if "fp4" in format_name else cols), 0xFF, np.uint8)
    scales = np.zeros((rows, cols // (16 if nvfp4 else 32)), np.uint8)
    scales = np.full_like(oracle.tile_scales(scales) if tiled else scales, 0xFF)
    scale = np.array([global_scale or np.nan], np.float32)
    matrix = Matrix(
        format=FORMATS[format_name],
        scale_layout=tiled,
        rows=rows,
        cols=cols,
        codes=codes,
        scales=scales,
        global_scale=scale if nvfp4 else None,
        global_scale_divides=nvfp4 and recipe not in {"modelopt", "torchao"},
    )
    args = QuantizeArgs(
        dtype=DTYPES[dtype],
        input=array,
        output=ctypes.addressof(matrix),
        recipe=RECIPES[recipe],
        compute_global_scale=nvfp4 and global_scale is None,
    )
    call("quantize", args)
    return oracle.unpack_fp4(codes) if "fp4" in format_name else codes, scales, float(scale[0])


def assert_same(got, want):
    for mine, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(mine, theirs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rule", MX_RULES)
@pytest.mark.parametrize("format_name", MX_ELEMENTS)
def test_mx_bytes(call, format_name, rule, dtype):
    array = sample(dtype, 32)
    array[1, [3, 40, 95]] = stored([np.nan, np.inf, -np.inf], dtype)
    codes, scales = oracle.quantize_mx(widened(array), MX_ELEMENTS[format_name], rule)
    assert_same(quantize(call, array, dtype, format_name, rule)[:2], (codes, scales))
    assert_same(quantize(call, array, dtype, format_name, rule, tiled=True)[:2], (codes, oracle.tile_scales(scales)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("global_scale", [None, 1.0, 0.37, 3e-30, 3e30])
@pytest.mark.parametrize("recipe", NVFP4_RECIPES)
def test_nvfp4_bytes(call, recipe, global_scale, dtype):
    array = sample(dtype, 16)
    codes, scales, scale = oracle.quantize_nvfp4(widened(array), recipe, global_scale)
    for tiled in (False, True):
        got = quantize(call, array, dtype, "nvfp4", recipe, tiled=tiled, global_scale=global_scale)
        assert_same(got, (codes, oracle.tile_scales(scales) if tiled else scales, scale))


@pytest.mark.parametrize("recipe", NVFP4_RECIPES)
def test_nvfp4_global_scales_of_any_size(call, recipe):
    random = np.random.default_rng(2)
    for exponent in range(-112, 126):
        array = stored(random.standard_normal((4, 64)) * 2.0**exponent, "f32")
        assert_same(quantize(call, array, "f32", "nvfp4", recipe), oracle.quantize_nvfp4(array, recipe))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("format_name", "sense"), [("nvfp4", "multiplier"), ("nvfp4", "divisor"), *((name, None) for name in MX_ELEMENTS)]
)
def test_dequantize_every_code_under_every_scale(call, format_name, sense, dtype):
    packed = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    codes = oracle.unpack_fp4(packed) if "fp4" in format_name else packed
    scales = np.repeat(np.arange(256, dtype=np.uint8)[:, None], codes.shape[1] // (16 if sense else 32), 1)
    scale = np.array([0.37], np.float32)
    if sense:
        want = widened(stored(oracle.dequantize_nvfp4(codes, scales, **{sense: float(scale[0])}), dtype))
    else:
        want = widened(stored(oracle.dequantize_mx(codes, scales, MX_ELEMENTS[format_name]), dtype))
    for tiled, scale_bytes in enumerate([scales, oracle.tile_scales(scales)]):
        matrix = Matrix(
            format=FORMATS[format_name],
            scale_layout=tiled,
            rows=256,
            cols=codes.shape[1],
            codes=packed,
            scales=scale_bytes,
            global_scale=scale if sense else None,
            global_scale_divides=sense == "divisor",
        )
        output = stored(np.ones(codes.shape), dtype)
        call("dequantize", DequantizeArgs(dtype=DTYPES[dtype], input=ctypes.addressof(matrix), output=output))
        np.testing.assert_array_equal(widened(output), want)
        np.testing.assert_array_equal(np.signbit(widened(output)[want == 0]), np.signbit(want[want == 0]))


def assert_routes(call, logits, want, **options):
    ids, weights = np.full(want[0].shape, -1, np.int32), np.full(want[0].shape, np.nan, np.float32)
    args = RouteArgs(
        tokens=logits.shape[0],
        experts=logits.shape[1],
        top_k=ids.shape[1],
        logits=logits,
        logits_dtype=DTYPES["bf16"],
        topk_ids=ids,
        topk_weights=weights,
        **options,
    )
    call("route", args)
    np.testing.assert_array_equal(ids, want[0])
    np.testing.assert_allclose(weights, want[1], rtol=1e-6)


@pytest.mark.parametrize(
    ("router", "renormalize"), [(SOFTMAX_TOPK, False), (SOFTMAX_TOPK, True), (TOPK_SOFTMAX, False)]
)
def test_softmax_routers(call, router, renormalize):
    logits = stored(np.random.default_rng(3).standard_normal((100, 128)), "bf16")
    want = oracle.route_softmax(widened(logits), 8, renormalize or router == TOPK_SOFTMAX)
    assert_routes(call, logits, want, router=router, renormalize=renormalize)


@pytest.mark.parametrize("renormalize", [False, True])
def test_deepseek_router(call, renormalize):
    random = np.random.default_rng(4)
    logits, bias = stored(random.standard_normal((100, 256)), "bf16"), stored(random.normal(-0.8, 0.1, 256), "f32")
    want = oracle.route_deepseek(
        widened(logits), 8, bias, n_group=8, topk_group=4, scaling=2.5, renormalize=renormalize
    )
    options = {"choice_bias": bias, "groups": 8, "groups_kept": 4, "scaling": 2.5, "renormalize": renormalize}
    assert_routes(call, logits, want, router=GROUPED_SIGMOID, **options)
