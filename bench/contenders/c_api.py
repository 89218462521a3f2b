"""The part of include/blockscale/blockscale.h that the benchmark calls, for ctypes."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

BF16 = 1
FORMATS = {"nvfp4": 1, "mxfp4": 2, "mxfp8": 3}
ACTIVATIONS = {"bf16": 0, "int8": 1, "fp8": 5}
CPU = 0
FIRST_GPU = 1


class _Sized(ctypes.Structure):
    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [("size", c_size_t), *((name, kind) for kind, names in groups for name in names.split())]


class Matrix(_Sized):
    _fields_ = _fields(
        (c_int32, "format scale_layout"),
        (c_int64, "rows cols"),
        (c_void_p, "codes"),
        (c_int64, "codes_stride_bytes"),
        (c_void_p, "scales"),
        (c_int64, "scales_stride_bytes"),
        (c_void_p, "global_scale"),
        (c_int64, "global_scale_divides"),
    )


class Linear(_Sized):
    _fields_ = _fields((POINTER(Matrix), "weight"), (c_void_p, "bias"))


class Expert(_Sized):
    _fields_ = _fields((POINTER(Linear), "gate up down"))


class GemmDesc(_Sized):
    _fields_ = _fields(
        (c_int32, "device format dtype has_bias"),
        (c_int64, "n k groups"),
        (c_char_p, "kernel"),
        (c_int32, "activations batch_invariant"),
    )


class GemmArgs(_Sized):
    _fields_ = _fields(
        (c_void_p, "weights"),
        (c_int64, "m"),
        (c_void_p, "input"),
        (c_int64, "input_stride"),
        (c_void_p, "output"),
        (c_int64, "output_stride"),
        (c_void_p, "group_sizes workspace"),
        (c_int64, "workspace_bytes"),
        (c_void_p, "stream"),
    )


class MoeDesc(_Sized):
    _fields_ = _fields(
        (c_int32, "device format dtype has_bias"),
        (c_int64, "experts top_k hidden intermediate shared_intermediate"),
        (c_double, "swiglu_alpha swiglu_limit swiglu_up_offset"),
        (c_char_p, "kernel"),
        (c_int32, "activations batch_invariant"),
    )


class MoeArgs(_Sized):
    _fields_ = _fields(
        (c_void_p, "weights"),
        (c_int64, "tokens"),
        (c_void_p, "input"),
        (c_int64, "input_stride"),
        (c_void_p, "output"),
        (c_int64, "output_stride"),
        (c_void_p, "topk_ids topk_weights workspace"),
        (c_int64, "workspace_bytes"),
        (c_void_p, "stream"),
        (c_int32, "ids_dtype reserved"),
    )


_RETURNING_STATUS: dict[str, list[Any]] = {
    "gemm_plan": [POINTER(GemmDesc), POINTER(c_void_p)],
    "gemm_pack": [c_void_p, POINTER(Linear), c_int64, c_void_p, POINTER(c_void_p)],
    "gemm_run": [c_void_p, POINTER(GemmArgs)],
    "moe_plan": [POINTER(MoeDesc), POINTER(c_void_p)],
    "moe_pack": [c_void_p, POINTER(Expert), c_int64, c_void_p, POINTER(c_void_p)],
    "moe_run": [c_void_p, POINTER(MoeArgs)],
    "plan_packed_bytes": [c_void_p, POINTER(c_int64)],
    "plan_workspace_bytes": [c_void_p, c_int64, POINTER(c_int64)],
    "plan_kernel": [c_void_p, c_void_p, c_int64, POINTER(c_char_p)],
    "weights_tag": [c_void_p, POINTER(c_int64)],
    "weights_attach": [c_void_p, c_void_p, c_int64, POINTER(c_void_p)],
}


def load(path: Path) -> ctypes.CDLL:
    """The library, whose calls raise RuntimeError with its message when they fail."""
    library = ctypes.CDLL(str(path))

    def check(status: Any, *_: Any) -> Any:
        if status != 0:
            raise RuntimeError(library.blockscale_last_error().decode())
        return status

    for name, argument_types in _RETURNING_STATUS.items():
        function = getattr(library, f"blockscale_{name}")
        function.argtypes, function.errcheck = argument_types, check
    library.blockscale_last_error.restype = library.blockscale_version.restype = c_char_p
    library.blockscale_plan_destroy.restype = library.blockscale_weights_destroy.restype = None
    return library
