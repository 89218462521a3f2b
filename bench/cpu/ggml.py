"""The layer as llama.cpp builds it from ggml's operations, on MXFP4 weights that ggml has repacked for this CPU."""

import ctypes
import math
import mmap
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.contenders.base import Call
from bench.data import Batch, Linears, Weights

COVERS = "The graph that llama.cpp builds: three mul_mat_id, the biases, the activation and the weighted sum."
F32, I32, MXFP4 = 0, 26, 39
CONTEXT_BYTES = 1 << 20  # For tensors' descriptions and a graph, without their data.


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
_SIGNATURES: dict[str, list[Any]] = {  # The result's type, then the arguments'.
    "version": [c_char_p],
    "commit": [c_char_p],
    "init": [_P, _InitParams],
    "free": [None, _P],
    "new_tensor": [_P, _P, c_int, c_int, POINTER(c_int64)],
    "mul_mat_id": [_P, _P, _P, _P, _P],
    "add_id": [_P, _P, _P, _P, _P],
    "swiglu_split": [_P, _P, _P, _P],
    "swiglu_oai": [_P, _P, _P, _P, c_float, c_float],
    "mul": [_P, _P, _P, _P],
    "add": [_P, _P, _P, _P],
    "view_2d": [_P, _P, _P, c_int64, c_int64, c_size_t, c_size_t],
    "new_graph": [_P, _P],
    "build_forward_expand": [None, _P, _P],
    "backend_cpu_init": [_P],
    "backend_cpu_reg": [_P],
    "backend_cpu_buffer_type": [_P],
    "backend_cpu_set_n_threads": [None, _P, c_int],
    "backend_free": [None, _P],
    "backend_get_device": [_P, _P],
    "backend_supports_op": [c_bool, _P, _P],
    "backend_reg_get_proc_address": [_P, _P, c_char_p],
    "backend_buft_name": [c_char_p, _P],
    "backend_alloc_ctx_tensors_from_buft": [_P, _P, _P],
    "backend_buffer_get_base": [_P, _P],
    "backend_buffer_get_size": [c_size_t, _P],
    "backend_buffer_free": [None, _P],
    "backend_tensor_set": [None, _P, _P, c_size_t, c_size_t],
    "backend_tensor_get": [None, _P, _P, c_size_t, c_size_t],
    "backend_graph_compute": [c_int, _P, _P],
}


def load(folder: Path) -> ctypes.CDLL:
    ctypes.CDLL(str(folder / "libggml-base.so"))
    library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"ggml_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def version(library: ctypes.CDLL) -> str:
    return f"{library.ggml_version().decode()} ({library.ggml_commit().decode()})"


def to_blocks(linears: Linears, rows: slice) -> Tensor:
    """ggml's blocks: the scale, then 16 bytes, of which byte j holds elements j and j + 16."""
    codes = torch.unflatten(linears.codes[:, rows], -1, (-1, 2, 8))
    first, second = codes[..., 0, :], codes[..., 1, :]
    blocks = codes.new_empty(*first.shape[:-1], 17)
    blocks[..., 0] = linears.scales[:, rows]
    blocks[..., 1::2] = first & 15 | second << 4
    blocks[..., 2::2] = first >> 4 | second & 0xF0
    return blocks


class _Context:
    """Tensors that are described first, and then get one buffer together."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._contents: list[tuple[int, Tensor]] = []
        self._handle = library.ggml_init(_InitParams(CONTEXT_BYTES, None, True))
        weakref.finalize(self, library.ggml_free, self._handle)

    def __call__(self, operation: str, *arguments: Any) -> int:
        return int(getattr(self._library, f"ggml_{operation}")(self._handle, *arguments))

    def tensor(self, kind: int, contents: Tensor, shape: tuple[int, ...] | None = None) -> int:
        sizes = (shape or contents.shape)[::-1]
        tensor = self("new_tensor", kind, len(sizes), (c_int64 * len(sizes))(*sizes))
        self._contents.append((tensor, contents.contiguous()))
        return tensor

    def allocate(self, buffer_type: int) -> None:
        library = self._library
        buffer = self("backend_alloc_ctx_tensors_from_buft", buffer_type)
        weakref.finalize(self, library.ggml_backend_buffer_free, buffer)
        # blockscale asks for huge pages for its weights, so ggml gets them too.
        base, size = library.ggml_backend_buffer_get_base(buffer), library.ggml_backend_buffer_get_size(buffer)
        ctypes.CDLL(None).madvise(c_void_p(base - base % mmap.PAGESIZE), c_size_t(size), mmap.MADV_HUGEPAGE)
        while self._contents:
            tensor, contents = self._contents.pop()
            library.ggml_backend_tensor_set(tensor, contents.data_ptr(), 0, contents.nbytes)


class Ggml:
    def __init__(self, weights: Weights, library: ctypes.CDLL) -> None:
        self._model, self._library = weights.model, library
        self._backend = library.ggml_backend_cpu_init()
        weakref.finalize(self, library.ggml_backend_free, self._backend)
        library.ggml_backend_cpu_set_n_threads(self._backend, torch.get_num_threads())

        self._repacked, self._plain = _Context(library), _Context(library)
        self._linears: list[tuple[int, int | None]] = []
        gate, up, down = (
            (weights.gate_up, slice(0, None, 2)),
            (weights.gate_up, slice(1, None, 2)),
            (weights.down, slice(None)),
        )
        for linears, rows in (gate, up, down):
            experts, n, half_k = linears.codes[:, rows].shape
            matrix = self._repacked.tensor(MXFP4, to_blocks(linears, rows), (experts, n, 2 * half_k))
            bias = None if linears.bias is None else self._plain.tensor(F32, linears.bias[:, rows])
            self._linears.append((matrix, bias))
        self._repacked.allocate(self._repacking_buffer_type())
        if self._model.has_bias:
            self._plain.allocate(library.ggml_backend_cpu_buffer_type())

    def _repacking_buffer_type(self) -> int:
        library = self._library
        address = library.ggml_backend_reg_get_proc_address(
            library.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
        )
        list_types: Callable[[int], Any] = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)
        for buffer_type in list_types(library.ggml_backend_get_device(self._backend)):
            if buffer_type is None:
                break
            if library.ggml_backend_buft_name(buffer_type) == b"CPU_REPACK":
                return int(buffer_type)
        raise RuntimeError("this ggml does not repack weights; build it with -DGGML_CPU_REPACK=ON")

    def prepare(self, batch: Batch) -> Call:
        library, model, tokens = self._library, self._model, len(batch.topk_ids)
        context = _Context(library)
        ids = context.tensor(I32, batch.topk_ids)

        def linear(index: int, inputs: int) -> int:
            matrix, bias = self._linears[index]
            product = context("mul_mat_id", matrix, inputs, ids)
            if not library.ggml_backend_supports_op(self._backend, product):
                raise RuntimeError("this ggml has no repacked MXFP4 for this CPU; build it with -DGGML_NATIVE=ON")
            return product if bias is None else context("add_id", product, bias, ids)

        states = context.tensor(F32, batch.hidden_states.float()[:, None])
        gate, up = linear(0, states), linear(1, states)
        if math.isinf(model.swiglu.limit):
            activated = context("swiglu_split", gate, up)
        else:
            activated = context("swiglu_oai", gate, up, model.swiglu.alpha, model.swiglu.limit)
        weighted = context("mul", linear(2, activated), context.tensor(F32, batch.topk_weights[..., None]))
        row_bytes = 4 * model.hidden
        total, *others = (
            context("view_2d", weighted, model.hidden, tokens, model.top_k * row_bytes, choice * row_bytes)
            for choice in range(model.top_k)
        )
        for other in others:
            total = context("add", total, other)
        graph = context("new_graph")
        library.ggml_build_forward_expand(graph, total)
        context.allocate(library.ggml_backend_cpu_buffer_type())

        def run(_copy: int, _keeps_alive: _Context = context) -> list[Tensor]:
            if status := library.ggml_backend_graph_compute(self._backend, graph):
                raise RuntimeError(f"ggml_backend_graph_compute returned {status}")
            return []

        def finish(_written: object) -> Tensor:
            output = torch.empty(tokens, model.hidden)
            library.ggml_backend_tensor_get(total, output.data_ptr(), 0, output.nbytes)
            return output

        return Call(run, finish)
