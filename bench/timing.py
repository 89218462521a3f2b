"""Times a burst of calls, replayed from a CUDA graph on an otherwise idle card."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

COPIES = 4  # of the weights; call i reads copy i % COPIES
CYCLE_BYTES = 10**9  # read before a burst comes back to the same weights: 20 times an H100's L2
MAX_DRAWS = 8
SPIN_CYCLES = 600_000


@dataclass(frozen=True)
class Pace:
    samples: int
    rest: float  # idle time before a burst, in bursts: under sustained load the card slows by 8 to 17%
    draw_divisor: int

    def draws(self, bytes_per_call: int) -> int:
        """How many routings a burst takes each copy of the weights through. Small calls need more to stay cold."""
        wanted = min(max(math.ceil(CYCLE_BYTES / (COPIES * bytes_per_call)), 2), MAX_DRAWS)
        return max(wanted // self.draw_divisor, 1)


MEASURE = Pace(samples=7, rest=3.0, draw_divisor=1)
SEARCH = Pace(samples=3, rest=1.0, draw_divisor=3)


def _capture(
    call: Callable[[int], Sequence[Tensor]], calls: int
) -> tuple[torch.cuda.CUDAGraph, list[Sequence[Tensor]]]:
    # torch.cuda.graph would also collect garbage, which takes longer than most measurements.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        return graph, [call(index) for index in range(calls)]
    finally:
        graph.capture_end()


def _replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    # The host queues the graph while this spins, so its launch is not in the time.
    torch.cuda._sleep(SPIN_CYCLES)  # type: ignore[no-untyped-call]
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def time_burst(call: Callable[[int], Sequence[Tensor]], calls: int, pace: Pace) -> tuple[float, list[Sequence[Tensor]]]:
    """The median microseconds per call, and what each call wrote in the timed replays. Not for the default stream."""
    call(0)  # Compiles and loads kernels, which a capture may not.
    torch.cuda.synchronize()
    graph, outputs = _capture(call, calls)
    seconds = [_replay_seconds(graph)]  # The first replay also uploads the graph.
    for written in outputs:
        for tensor in written:
            tensor.fill_(math.nan)
    for _ in range(pace.samples):
        time.sleep(pace.rest * min(seconds))
        seconds.append(_replay_seconds(graph))
    return statistics.median(seconds[1:]) * 1e6 / calls, outputs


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
