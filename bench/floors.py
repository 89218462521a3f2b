"""The two ceilings behind the cuBLAS roofline: a kernel that only reads, and cuBLAS's rate."""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from bench.timing import COPIES, MEASURE, Pace, time_after_kernel, time_burst

GEMM_SIZE = 4096
READ_TILINGS = ((2048, 4, True), (8192, 8, True), (4096, 8, False))  # words and warps of a block; dependent launch


@triton.jit  # type: ignore[untyped-decorator]
def _read(words: tl.tensor, count: tl.tensor, sink: tl.tensor, block: tl.constexpr, chained: tl.constexpr) -> None:
    if chained:  # Only the launches overlap, never two calls' reads.
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    loaded = tl.load(words + index, mask=index < count, other=0, eviction_policy="evict_first")
    # The words are never negative, so nothing is stored; but the compiler cannot know, and must keep every load.
    tl.store(sink + tl.zeros_like(index), loaded, mask=loaded < 0)


def read_us(size_bytes: int, pace: Pace = MEASURE, after_kernel: bool = False) -> float:
    """The time to read this many bytes from cold memory, with the best of a few tilings."""
    count = size_bytes // 64 * 16  # Triton loads 16 bytes at a time only if it knows that the mask allows it.
    slices = pace.copies(size_bytes, size_bytes)
    words = torch.empty(slices, count, dtype=torch.int32, device="cuda").random_()
    sink = words.new_zeros(1)

    def time_tiling(block: int, warps: int, chained: bool) -> float:
        def call(index: int) -> list[Tensor]:
            launch = _read[(triton.cdiv(count, block),)]
            launch(words[index], count, sink, block, chained, num_warps=warps, launch_pdl=chained)
            return []

        return (time_after_kernel if after_kernel else time_burst)(call, slices, pace)[0]

    can_chain = torch.cuda.get_device_capability() >= (9, 0)
    return min(time_tiling(block, warps, chained and can_chain) for block, warps, chained in READ_TILINGS)


def tflops(activations: str) -> float:
    """cuBLAS's rate in `bf16`, or in `fp8` with a scale to a tensor and its fast accumulation."""
    a, b = torch.randn(2, COPIES, GEMM_SIZE, GEMM_SIZE, dtype=torch.bfloat16, device="cuda")
    multiply: Callable[[Tensor, Tensor], Tensor] = torch.matmul
    if activations == "fp8":
        a, b, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
        multiply = partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16, use_fast_accum=True)
    us, _ = time_burst(lambda index: [multiply(a[index % COPIES], b[index % COPIES].T)], 4 * COPIES, MEASURE)
    return 2 * GEMM_SIZE**3 / us / 1e6
