"""Times a burst of calls, replayed from a CUDA graph on an otherwise idle card."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

COPIES = 4  # of the weights; call i reads copy i % COPIES
CYCLE_BYTES = 10**9  # read before a burst comes back to the same weights: 20 times an H100's L2
COLD_BYTES = CYCLE_BYTES // 4  # The least that a burst may pass through L2 if all its calls are to find it cold.
MAX_DRAWS = 8
SPIN_CYCLES = 600_000


@dataclass(frozen=True)
class Pace:
    samples: int
    rest: float  # idle time before a burst, in bursts: under sustained load the card slows by 8 to 17%
    draw_divisor: int
    least_draws: int = 2
    enough_seconds: float = math.inf  # Long bursts vary little, so sampling ends once the timed ones add up to this.
    enough_flops: float = math.inf  # A burst of GEMMs needs no more calls than make this much arithmetic.

    def draws(self, bytes_per_call: int) -> int:
        """How many routings a burst takes each copy of the weights through. Small calls need more to stay cold."""
        wanted = min(max(math.ceil(CYCLE_BYTES / (COPIES * bytes_per_call)), self.least_draws), MAX_DRAWS)
        return max(wanted // self.draw_divisor, 1)

    def copies(self, traffic_bytes: int, own_bytes: int, flops: int = 1) -> int:
        """The length of a burst in which each call has `own_bytes` to itself, of the `traffic_bytes` that it moves."""
        usual = min(COPIES * self.draws(traffic_bytes), self.enough_flops / flops)
        return math.ceil(max(usual, COLD_BYTES / own_bytes, 2))


MEASURE = Pace(samples=7, rest=3.0, draw_divisor=1)
SEARCH = Pace(samples=3, rest=1.0, draw_divisor=3)
SWEEP = Pace(samples=5, rest=3.0, draw_divisor=1, least_draws=1, enough_seconds=4e-3, enough_flops=1e12)
TRIAL = Pace(samples=3, rest=1.0, draw_divisor=1, least_draws=1, enough_seconds=1e-3, enough_flops=5e11)


def _capture(
    call: Callable[[int], Sequence[Tensor]], calls: int, memory_of: torch.cuda.CUDAGraph | None = None
) -> tuple[torch.cuda.CUDAGraph, list[Sequence[Tensor]]]:
    # torch.cuda.graph would also collect garbage, which takes longer than most measurements.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=None if memory_of is None else memory_of.pool())
    try:
        return graph, [call(index) for index in range(calls)]
    finally:
        graph.capture_end()


@functools.cache
def _keeper_of_memory() -> torch.cuda.CUDAGraph:
    """A graph that is never replayed. While it lives, so does its pool."""
    return _capture(lambda _: [torch.zeros(1, device="cuda")], 1)[0]


def _replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    # The host queues the graph while this spins, so its launch is not in the time.
    torch.cuda._sleep(SPIN_CYCLES)  # type: ignore[no-untyped-call]
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def time_burst(
    call: Callable[[int], Sequence[Tensor]], calls: int, pace: Pace, reuse_memory: bool = False
) -> tuple[float, list[Sequence[Tensor]]]:
    """The median microseconds per call, and what each call wrote in the timed replays. Not for the default stream.

    With `reuse_memory` the graph takes over the memory of earlier ones, which the driver is slow to give and take back.
    """
    memory_of = _keeper_of_memory() if reuse_memory else None
    call(0)  # Compiles and loads kernels, which a capture may not.
    torch.cuda.synchronize()
    try:
        graph, outputs = _capture(call, calls, memory_of)
    except Exception:
        _keeper_of_memory.cache_clear()  # A capture that failed can leave its pool marked as in use.
        raise
    seconds = [_replay_seconds(graph)]  # The first replay also uploads the graph.
    for written in outputs:
        for tensor in written:
            tensor.fill_(math.nan)
    for sample in range(1, pace.samples + 1):
        time.sleep(pace.rest * min(seconds))
        seconds.append(_replay_seconds(graph))
        if sample % 2 and sum(seconds[1:]) >= pace.enough_seconds:
            break
    return statistics.median(seconds[1:]) * 1e6 / calls, outputs


@functools.cache
def _ordinary_kernel() -> Callable[[], object]:
    """It starts only when the kernel before it has ended, and lets none start early."""
    values = torch.zeros(4096, dtype=torch.bfloat16, device="cuda")
    return lambda: values.add_(1)


def _after_ordinary_kernel(call: Callable[[int], Sequence[Tensor]]) -> Callable[[int], Sequence[Tensor]]:
    kernel = _ordinary_kernel()

    def both(index: int) -> Sequence[Tensor]:
        kernel()
        return call(index)

    return both


@functools.cache
def ordinary_kernel_us() -> float:
    return time_burst(_after_ordinary_kernel(lambda _: []), 256, MEASURE, reuse_memory=True)[0]


def time_after_kernel(
    call: Callable[[int], Sequence[Tensor]], calls: int, pace: Pace
) -> tuple[float, list[Sequence[Tensor]]]:
    """`time_burst` with a small elementwise kernel before each call, as in a model, and less that kernel's time."""
    own_us = ordinary_kernel_us()
    us, outputs = time_burst(_after_ordinary_kernel(call), calls, pace, reuse_memory=True)
    return us - own_us, outputs


def median_round_us(repeat: Callable[[int], object], device: str) -> float:
    """The median time for which a call keeps the host. `repeat` makes that many calls."""
    calls = 100  # Few enough that the GPU's queue never fills.
    rounds = []
    for _ in range(21):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        repeat(calls)
        rounds.append((time.perf_counter() - start) / calls * 1e6)
    return round(statistics.median(rounds), 2)


def host_us(call: Callable[[], object], device: str) -> float:
    def repeat(count: int) -> None:
        for _ in range(count):
            call()

    return median_round_us(repeat, device)
