"""What triton_kernels needs from us: names that Triton 3.6 lacks, plain SwiGLU, and compiling without launching."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any
from unittest import mock

import triton
import triton.language as tl
from triton.language import target_info
from triton.runtime.jit import JITFunction


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _never() -> bool:
    return False


_TENSOR_CDIV = tl.cdiv


@tl.core.builtin  # type: ignore[untyped-decorator]
def _folding_cdiv(x: Any, divisor: Any, _semantic: Any = None, _generator: Any = None) -> Any:
    if isinstance(x, tl.tensor) or isinstance(divisor, tl.tensor):
        return _generator.call_JitFunction(_TENSOR_CDIV, [x, divisor], {})
    return tl.constexpr(-(-operator.index(x) // operator.index(divisor)))


def backfill_triton() -> None:
    """triton_kernels follows Triton's main branch. These stand-ins make it compile with 3.6 and change no result."""
    if not triton.__version__.startswith("3.6."):
        return
    target_info.is_hip_gfx1250 = _never
    JITFunction.def_file_line_number = JITFunction.def_file_col_number = 1
    tl.cdiv = _folding_cdiv


@triton.jit  # type: ignore[untyped-decorator]
def plain_swiglu(gate_up: tl.tensor) -> tl.tensor:
    """For its fused epilogue. Its own SwiGLU is gpt-oss's, which adds 1 to the up projection."""
    gate, up = tl.split(tl.reshape(gate_up, (gate_up.shape[0], gate_up.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up


@contextlib.contextmanager
def compile_only() -> Iterator[None]:
    """Launches compile their kernel and its C launcher but do not run, so their tensors need no memory."""
    launch = JITFunction.run

    def warm_up(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
        kernel = launch(function, *args, **kwargs | {"warmup": True})
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
        return kernel

    with mock.patch.object(JITFunction, "run", warm_up):
        yield
