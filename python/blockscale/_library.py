"""Loads the two shared libraries, and declares the part of the C API that takes host memory."""

import ctypes
import json
import os
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, TypeVar

import torch

FOLDER = Path(__file__).parent

if torch.__version__ < "2.11.0.dev0":
    raise ImportError(f"blockscale needs PyTorch 2.11 or later, but this is {torch.__version__}")
if not (FOLDER / "lib").is_dir():
    raise ImportError(f"{FOLDER} holds blockscale's sources, but not its libraries; install the package with pip")

# After PyTorch, so that both use its OpenMP threads.
_library = ctypes.CDLL(str(FOLDER / "lib/libblockscale.so.0"))
torch.ops.load_library(str(FOLDER / "lib/libblockscale_torch.so"))
_shim = ctypes.CDLL(str(FOLDER / "lib/libblockscale_torch.so"))


class Sized(ctypes.Structure):
    """A struct of the C API. Its fields are given by name, since the header may gain more."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)
        if unknown := vars(self):  # ctypes keeps them as attributes.
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}")


Struct = TypeVar("Struct", bound=Sized)


def array(kind: type[Struct], count: int) -> "ctypes.Array[Struct]":
    """Structs with every field at its default. Filling these in is several times as quick as making each one."""
    return (kind * count).from_buffer_copy(bytes(kind()) * count)


def addresses(structs: "ctypes.Array[Struct]") -> range:
    """Of each struct. Unlike pointers, they do not keep the array alive."""
    start = ctypes.addressof(structs)
    return range(start, start + ctypes.sizeof(structs), ctypes.sizeof(structs._type_))


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [("size", c_size_t)] + [(name, kind) for kind, names in groups for name in names.split()]


class Matrix(Sized):
    _fields_ = _fields(
        (c_int32, "format scale_layout"),
        (c_int64, "rows cols"),
        (c_void_p, "codes"),
        (c_int64, "codes_stride_bytes"),
        (c_void_p, "scales"),
        (c_int64, "scales_stride_bytes"),
        (c_void_p, "global_scale"),
        (c_int64, "global_scale_divides tile_rows tile_cols"),
    )


class QuantizeArgs(Sized):
    _fields_ = _fields(
        (c_int32, "device dtype"),
        (c_void_p, "input"),
        (c_int64, "input_stride"),
        (POINTER(Matrix), "output"),
        (c_int32, "recipe compute_global_scale"),
        (c_void_p, "stream"),
    )


class Linear(Sized):
    _fields_ = _fields((c_void_p, "weight bias"))  # The addresses of a Matrix and of floats.


class Expert(Sized):
    _fields_ = _fields((c_void_p, "gate up down"))  # Each is the address of a Linear.


class GemmDesc(Sized):
    _fields_ = _fields(
        (c_int32, "device format dtype has_bias"),
        (c_int64, "n k groups"),
        (c_char_p, "kernel"),
        (c_int32, "activations batch_invariant"),
        (c_double, "input_scale"),
    )


class MoeDesc(Sized):
    _fields_ = _fields(
        (c_int32, "device format dtype has_bias"),
        (c_int64, "experts top_k hidden intermediate shared_intermediate"),
        (c_double, "swiglu_alpha swiglu_limit swiglu_up_offset"),
        (c_char_p, "kernel"),
        (c_int32, "activations batch_invariant activation_function ungated clamp_after weights_on_input"),
        (c_double, "situ_beta situ_linear_beta shared_swiglu_limit"),
        (c_int32, "shared_format reserved"),
        (c_double, "input_scale hidden_scale"),
    )


class StoredWeight(Sized):
    _fields_ = _fields(
        (c_int32, "format global_scale_divides"),
        (c_int64, "stack rows cols"),
        (c_char_p, "codes_tensor scales_tensor global_scale_tensor dialect"),
        (c_int64, "tile_rows tile_cols"),
    )


class ReadArgs(Sized):
    _fields_ = _fields((c_char_p, "name"), (c_int64, "index first_row row_step first_col"), (POINTER(Matrix), "output"))


_library.blockscale_last_error.restype = c_char_p
_library.blockscale_version.restype = c_char_p
VERSION: str = _library.blockscale_version().decode()

_EXCEPTIONS = {1: ValueError, 2: NotImplementedError, 3: ValueError, 4: OSError, 5: MemoryError}


def _checked(name: str, *parameters: Any) -> Callable[..., None]:
    function = getattr(_library, f"blockscale_{name}")
    function.argtypes = parameters

    def call(*arguments: Any) -> None:
        if status := function(*arguments):
            raise _EXCEPTIONS.get(status, RuntimeError)(os.fsdecode(_library.blockscale_last_error()))

    return call


class Handle(c_void_p):
    """Starts as null for some function to fill in, and is destroyed with its last reference."""

    def __init__(self, destructor: str) -> None:
        super().__init__()
        self._destroy = getattr(_library, f"blockscale_{destructor}")

    def __del__(self) -> None:
        self._destroy(self)


_OUT = POINTER(Handle)
quantize_searching = _checked("quantize_searching", POINTER(QuantizeArgs))
gemm_plan = _checked("gemm_plan", POINTER(GemmDesc), _OUT)
moe_plan = _checked("moe_plan", POINTER(MoeDesc), _OUT)
gemm_pack = _checked("gemm_pack", Handle, POINTER(Linear), c_int64, c_void_p, _OUT)
moe_pack = _checked("moe_pack", Handle, POINTER(Expert), c_int64, c_void_p, _OUT)
plan_packed_bytes = _checked("plan_packed_bytes", Handle, POINTER(c_int64))
plan_kernel = _checked("plan_kernel", Handle, Handle, c_int64, POINTER(c_char_p))
weights_tag = _checked("weights_tag", Handle, POINTER(c_int64))
weights_attach = _checked("weights_attach", Handle, c_void_p, c_int64, _OUT)
weights_unpack = _checked("weights_unpack", Handle, c_int64, POINTER(Matrix), c_void_p)
checkpoint_open = _checked("checkpoint_open", c_char_p, _OUT)
checkpoint_names = _checked("checkpoint_names", Handle, POINTER(POINTER(c_char_p)))
checkpoint_describe = _checked("checkpoint_describe", Handle, c_char_p, POINTER(StoredWeight))
checkpoint_read = _checked("checkpoint_read", Handle, POINTER(ReadArgs))


def _tables() -> dict[str, Any]:
    text = c_char_p()
    _checked("tables", POINTER(c_char_p))(text)
    tables: dict[str, Any] = json.loads(text.value or b"")
    return tables


def _in_json(name: str) -> Callable[..., Any]:
    """A function whose request is its keyword arguments as a JSON object, and whose answer is one too."""
    function = _checked(name, c_char_p, POINTER(c_char_p))

    def call(**request: Any) -> Any:
        answer = c_char_p()
        function(json.dumps(request).encode(), answer)
        return json.loads(answer.value or b"")

    return call


TABLES = _tables()
quantization_plan = _in_json("quantization_plan")
quantization_config = _in_json("quantization_config")


def declare(key: int, desc: GemmDesc | MoeDesc, tag: int) -> None:
    """Tells the shim what an op's `key` stands for."""
    function = _shim.blockscale_torch_declare_gemm if isinstance(desc, GemmDesc) else _shim.blockscale_torch_declare_moe
    function.restype = None
    function(c_int64(key), ctypes.byref(desc), c_int64(tag))


def last_refusal() -> str:
    """Why an op last refused its arguments on this thread."""
    function = _shim.blockscale_torch_last_refusal
    function.restype = ctypes.c_char_p
    return str(function().decode())
