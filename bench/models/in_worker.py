"""What the benchmark adds to vLLM's worker, which imports this before it loads the model."""

import time
from typing import Any

import torch
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

_load_model = BaseModelLoader.load_model
_load_seconds: list[float] = []


def _timed_load_model(*arguments: Any, **options: Any) -> Any:
    start = time.perf_counter()
    model = _load_model(*arguments, **options)
    torch.cuda.synchronize()
    _load_seconds.append(time.perf_counter() - start)
    return model


BaseModelLoader.load_model = _timed_load_model


class Meters:
    def load_us(self) -> float:
        """Building the model, reading its weights, and whatever the back end then does to them."""
        return _load_seconds[0] * 1e6

    def start_trace(self) -> None:
        self._trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._trace.start()

    def busy_us(self) -> float:
        """Kernels that overlap count once."""
        torch.cuda.synchronize()
        self._trace.stop()
        on_gpu = [event for event in self._trace.events() or [] if event.device_type.name == "CUDA"]
        busy = until = 0.0
        for start, end in sorted((event.time_range.start, event.time_range.end) for event in on_gpu):
            busy += max(end - max(start, until), 0)
            until = max(until, end)
        print(self._trace.key_averages().table(sort_by="device_time_total", row_limit=12), flush=True)  # To the log.
        return busy
