"""A plan of our library with copies of its packed weights, for a GEMM or a layer."""

import functools
import weakref
from collections.abc import Callable
from ctypes import Array, c_char_p, c_int64, c_void_p, pointer
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from bench.cases import CODES_PER_BYTE
from bench.contenders import c_api
from bench.data import Linears


class HostLinears:
    """Describes every `step`-th row of each expert, from row `first`, and keeps that host memory alive."""

    def __init__(self, linears: Linears, first: int = 0, step: int = 1) -> None:
        self._format = linears.format
        self._codes, self._scales = linears.codes[:, first::step].cpu(), linears.scales[:, first::step].cpu()
        self._global_scales = linears.global_scales.cpu() if linears.format == "nvfp4" else None
        self._bias = None if linears.bias is None else linears.bias[:, first::step].contiguous().cpu()

    def describe(self, expert: int) -> Any:
        codes, scales = self._codes[expert], self._scales[expert]
        matrix = c_api.Matrix(
            format=c_api.FORMATS[self._format],
            rows=codes.shape[0],
            cols=CODES_PER_BYTE[self._format] * codes.shape[1],
            codes=codes.data_ptr(),
            codes_stride_bytes=codes.stride(0),
            scales=scales.data_ptr(),
            scales_stride_bytes=scales.stride(0),
            global_scale=None if self._global_scales is None else self._global_scales[expert].data_ptr(),
        )
        bias = None if self._bias is None else self._bias[expert].data_ptr()
        return pointer(c_api.Linear(weight=pointer(matrix), bias=bias))


class Packed:
    def __init__(self, path: Path, op: Literal["gemm", "moe"], description: Any, device: torch.device) -> None:
        self._library, self._device = c_api.load(path), device
        plan, self._pack, self._run = (self._function(f"{op}_{step}") for step in ("plan", "pack", "run"))
        self._plan = c_void_p()
        plan(description, self._plan)
        weakref.finalize(self, self._library.blockscale_plan_destroy, self._plan)
        self._copies: list[c_void_p] = []
        self._storage: list[Tensor] = []

    def pack(self, sources: Array[Any], copies: int) -> None:
        """Packing is the host's work, and slow, so it is done once and the bytes are copied."""
        if copies == 1:  # In the library's own memory, as a program would have it.
            self._add_copy(self._pack, sources, len(sources), None)
            return
        first = self._bytes(self._integer("plan_packed_bytes", self._plan))
        self._wait()  # The library writes to it outside PyTorch's stream.
        self._add_copy(self._pack, sources, len(sources), first.data_ptr())
        self._wait()
        self._storage = [first, *(first.clone() for _ in range(copies - 1))]
        tag = self._integer("weights_tag", self._copies[0])
        for storage in self._storage[1:]:
            self._add_copy(self._function("weights_attach"), storage.data_ptr(), tag)

    def kernel(self, rows: int) -> str:
        name = c_char_p()
        self._library.blockscale_plan_kernel(self._plan, self._copies[0], rows, name)
        return (name.value or b"").decode()

    def launcher(self, rows: int) -> Callable[[Any, int], None]:
        """Runs a call's arguments on one copy of the weights, with a workspace, on PyTorch's stream."""
        workspace_bytes = self._integer("plan_workspace_bytes", self._plan, rows)
        on_gpu = self._device.type == "cuda"
        # On a GPU, as with the peers' intermediate tensors, PyTorch's allocator hands each call the last one's
        # workspace. On the CPU it would map new pages.
        kept = None if on_gpu else self._bytes(workspace_bytes + 255)

        def launch(arguments: Any, copy: int) -> None:
            workspace = self._bytes(workspace_bytes + 255) if kept is None else kept
            self._complete(arguments, copy, workspace)
            self._run(self._plan, arguments)

        return launch

    def bare_call(self, arguments: Any, rows: int) -> functools.partial[object]:
        """The library's call alone, on a workspace that lasts as long as the weights."""
        self._storage.append(self._bytes(self._integer("plan_workspace_bytes", self._plan, rows) + 255))
        self._complete(arguments, 0, self._storage[-1])
        return functools.partial(self._run, self._plan, pointer(arguments))

    def _complete(self, arguments: Any, copy: int, workspace: Tensor) -> None:
        arguments.weights = self._copies[copy]
        arguments.workspace = workspace.data_ptr() + -workspace.data_ptr() % 256
        arguments.workspace_bytes = len(workspace) - 255
        arguments.stream = torch.cuda.current_stream().cuda_stream if workspace.is_cuda else None

    def _function(self, name: str) -> Any:
        return getattr(self._library, f"blockscale_{name}")

    def _integer(self, query: str, *arguments: Any) -> int:
        answer = c_int64()
        self._function(query)(*arguments, answer)
        return answer.value

    def _add_copy(self, make: Any, *arguments: Any) -> None:
        weights = c_void_p()
        make(self._plan, *arguments, weights)
        weakref.finalize(self, self._library.blockscale_weights_destroy, weights)
        self._copies.append(weights)

    def _bytes(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self._device)

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
