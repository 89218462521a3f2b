"""Captures a function's GPU work in a CUDA graph, or says why it cannot and leaves PyTorch as it was."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch


@functools.cache
def _stream_for(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream, so every capture has the same."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _on_own_stream(device: torch.device) -> Iterator[None]:
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.device(device), torch.cuda.stream(_stream_for(device)):
            yield
    finally:
        torch.cuda.synchronize(device)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Garbage may hold another graph, and destroying one breaks a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def rehearse(step: Callable[[], Any], device: torch.device) -> Any:
    """Runs the step, so that its kernels are loaded. Raises NotImplementedError if it waits for the GPU."""
    before = torch.cuda.get_sync_debug_mode()
    with _on_own_stream(device), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    for warning in seen:
        if "called a synchronizing" in str(warning.message):
            raise NotImplementedError(f"it waits for the GPU, at {warning.filename}:{warning.lineno}")
    return result


def _recover(device: torch.device, pool: Any) -> None:
    """After a broken capture, PyTorch's allocator and its random generator still take it to be under way."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device)
    graph.capture_end()


def capture(step: Callable[[], Any], device: torch.device) -> tuple[Callable[[], None], Any]:
    """Returns what replays the step, and the step's result, which each replay writes anew."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with _on_own_stream(device), _without_collection():
        torch.cuda.empty_cache()  # Nothing else frees the memory of graphs that are gone.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = step()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                _recover(device, pool)
                raise
    return graph.replay, result
