"""Packs matrices into a tensor of bytes, and unpacks them again."""

import contextlib
import ctypes
import hashlib
import math
import mmap
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _library as c
from ._activations import FUNCTIONS, ExpertActivation, Situ, Swiglu
from ._first_use import test_at_first_use
from ._formats import FORMAT_NAMES, Device, Part, Quantized, T, choose, describe, empty_matrix, format_of
from ._sources import Sources, c_matrix

DTYPES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
# The values of the modules' `activations` option. None leaves the input as it is given.
ACTIVATIONS = {row["name"] if row["value"] else None: row["value"] for row in c.TABLES["activations"]}
_BLOCK_SCALED_ACTIVATIONS = {row["value"] for row in c.TABLES["activations"] if row["block_scaled"]}


# Pickled modules hold both kinds of spec by position, so a new field goes last and has a default.
class GemmSpec(NamedTuple):
    format: int
    dtype: torch.dtype
    has_bias: bool
    activations: int
    n: int
    k: int
    groups: int  # 0 if dense.
    input_scale: float = 0.0

    def shapes(self) -> list[tuple[int, int]]:
        return [(self.n, self.k)] * max(self.groups, 1)

    def formats(self) -> list[str]:
        return [FORMAT_NAMES[self.format]] * max(self.groups, 1)


class MoeSpec(NamedTuple):
    format: int
    dtype: torch.dtype
    has_bias: bool
    activations: int
    experts: int
    hidden: int
    intermediate: int
    shared_intermediate: int
    alpha: float
    limit: float  # 0 for none.
    up_offset: float
    function: str = "silu"
    gated: bool = True
    clamp_after: bool = False
    weights_on_input: bool = False
    situ_beta: float = 0.0
    situ_linear_beta: float = 0.0
    shared_format: int = 0  # For these two, 0 means the routed experts'.
    shared_limit: float = 0.0
    input_scale: float = 0.0
    hidden_scale: float = 0.0

    def activation(self, of_shared: bool = False) -> ExpertActivation:
        limit = (self.shared_limit if of_shared else 0) or self.limit or math.inf
        weighs_input = self.weights_on_input and not of_shared
        situ = Situ(self.situ_beta, self.situ_linear_beta) if self.situ_beta else None
        return ExpertActivation(
            self.function, Swiglu(self.alpha, limit, self.up_offset), self.gated, self.clamp_after, weighs_input, situ
        )

    @property
    def matrices_per_expert(self) -> int:
        """An expert has a gate if it is gated, an up and a down matrix, in that order."""
        return 2 + self.gated

    def shapes(self) -> list[tuple[int, int]]:
        def of_expert(width: int) -> list[tuple[int, int]]:
            return [(width, self.hidden)] * (self.matrices_per_expert - 1) + [(self.hidden, width)]

        shared = of_expert(self.shared_intermediate) if self.shared_intermediate > 0 else []
        return of_expert(self.intermediate) * self.experts + shared

    def formats(self) -> list[str]:
        count, has_shared = self.matrices_per_expert, self.shared_intermediate > 0
        shared = [FORMAT_NAMES[self.shared_format or self.format]] * count if has_shared else []
        return [FORMAT_NAMES[self.format]] * count * self.experts + shared

    def by_expert(self, matrices: Sequence[T]) -> list[Sequence[T]]:
        count = self.matrices_per_expert
        return [matrices[at : at + count] for at in range(0, len(matrices), count)]


Spec = GemmSpec | MoeSpec


def _desc(spec: Spec, device: torch.device, top_k: int = 4, kernel: str | None = None) -> c.GemmDesc | c.MoeDesc:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device}, but must be a CPU or a CUDA device")
    dtype = DTYPES[choose(DTYPES, spec.dtype, "dtype")]
    if device.type == "cuda" and spec.dtype == torch.float32:
        raise ValueError("dtype is torch.float32, but on a GPU it must be torch.bfloat16 or torch.float16")
    if device.type == "cuda":
        test_at_first_use(device.index)
    # A module passes through the CPU or the meta device on its way to a GPU, which alone takes block-scaled input.
    waits_for_gpu = device.type == "cpu" and spec.activations in _BLOCK_SCALED_ACTIVATIONS
    common = dict(
        device=0 if device.type == "cpu" else 1 + device.index,
        format=spec.format,
        dtype=dtype,
        has_bias=spec.has_bias,
        kernel=kernel and kernel.encode(),
        activations=0 if waits_for_gpu else spec.activations,
        input_scale=0 if waits_for_gpu else spec.input_scale,
        # The library reads it too, but the shim keeps plans by description, and may hold one from before it was set.
        batch_invariant=os.environ.get("BLOCKSCALE_BATCH_INVARIANT") == "1",
    )
    if isinstance(spec, GemmSpec):
        return c.GemmDesc(**common, n=spec.n, k=spec.k, groups=spec.groups)
    return c.MoeDesc(
        **common,
        experts=spec.experts,
        top_k=top_k,
        hidden=spec.hidden,
        intermediate=spec.intermediate,
        shared_intermediate=spec.shared_intermediate,
        swiglu_alpha=spec.alpha,
        swiglu_limit=spec.limit,
        swiglu_up_offset=spec.up_offset,
        activation_function=FUNCTIONS[spec.function],
        ungated=not spec.gated,
        clamp_after=spec.clamp_after,
        weights_on_input=spec.weights_on_input,
        situ_beta=spec.situ_beta,
        situ_linear_beta=spec.situ_linear_beta,
        shared_swiglu_limit=spec.shared_limit,
        shared_format=spec.shared_format,
        hidden_scale=0 if waits_for_gpu else spec.hidden_scale,
    )


def make_plan(spec: Spec, device: torch.device, top_k: int = 4, kernel: str | None = None) -> c.Handle:
    """Packed weights serve any `top_k`."""
    desc, plan = _desc(spec, device, top_k, kernel), c.Handle("plan_destroy")
    (c.gemm_plan if isinstance(desc, c.GemmDesc) else c.moe_plan)(desc, plan)
    return plan


# The spec and the tag that each key of the ops stands for.
DECLARED: dict[int, tuple[Any, int]] = {}


def declare(spec: Spec, device: torch.device, tag: int) -> int:
    """The key of such weights. It is the same in every process, since compilers keep their graphs on disk."""
    desc = _desc(spec, torch.device("cpu") if device.type == "meta" else device)
    key = int.from_bytes(hashlib.sha256(bytes(desc) + str(tag).encode()).digest()[:7], "little")
    c.declare(key, desc, tag)
    DECLARED[key] = spec, tag
    return key


def _allocate(plan: c.Handle, device: torch.device) -> Tensor:
    size = ctypes.c_int64()
    c.plan_packed_bytes(plan, size)
    with torch.inference_mode(False):  # Or no backward pass could use it.
        if device.type != "cpu" or size.value < 8 << 20:
            return torch.empty(size.value, dtype=torch.uint8, device=device)
        # Weights are streamed from end to end at every call, which huge pages spare a TLB miss every 4 KiB.
        memory = mmap.mmap(-1, size.value, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=torch.uint8)


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _pack_into(storage: Tensor, plan: c.Handle, spec: Spec, parts: Sequence[Part], names: Sequence[str]) -> int:
    for part, name in zip(parts, names, strict=True):
        if part.bias is not None and not spec.has_bias:
            raise ValueError(f"{name} has a bias, but the module was made without")
    sources = Sources(parts, names, spec.shapes(), spec.formats(), storage.device)
    linears = sources.linears
    weights = c.Handle("weights_destroy")
    _wait_for(storage.device)
    if isinstance(spec, GemmSpec):
        c.gemm_pack(plan, linears, len(linears), storage.data_ptr(), weights)
    else:
        each = spec.by_expert(c.addresses(linears))
        experts = c.array(c.Expert, len(each))
        for expert, own in zip(experts, each, strict=True):
            expert.gate, expert.up, expert.down = own[0] if spec.gated else None, own[-2], own[-1]
        c.moe_pack(plan, experts, len(experts), storage.data_ptr(), weights)
    tag = ctypes.c_int64()
    c.weights_tag(weights, tag)
    return tag.value


def pack(spec: Spec, device: torch.device, parts: Sequence[Part], names: Sequence[str]) -> tuple[Tensor, int]:
    """The bytes, and the tag of their layout. `names` are for errors."""
    plan = make_plan(spec, device)
    storage = _allocate(plan, device)
    return storage, _pack_into(storage, plan, spec, parts, names)


class Packed:
    """Weights that a tensor already holds."""

    def __init__(self, spec: Spec, storage: Tensor, tag: int, top_k: int = 4) -> None:
        self._spec, self._storage, self._shapes, self._formats = spec, storage, spec.shapes(), spec.formats()
        self._plan, self._tag = make_plan(spec, storage.device, top_k), tag
        size = ctypes.c_int64()
        c.plan_packed_bytes(self._plan, size)
        if storage.dtype != torch.uint8 or not storage.is_contiguous() or storage.numel() < size.value:
            raise ValueError(f"packed is {describe(storage)}, but must be {size.value} contiguous bytes")
        self._weights = c.Handle("weights_destroy")
        c.weights_attach(self._plan, storage.data_ptr(), tag, self._weights)

    def kernel(self, rows: int) -> str:
        name = ctypes.c_char_p()
        c.plan_kernel(self._plan, self._weights, rows, name)
        return (name.value or b"").decode()

    def replace(self, parts: Sequence[Part], names: Sequence[str]) -> None:
        """Forcing a kernel keeps the layout, which a captured graph has built in. If that fails, nothing is written."""
        plan = make_plan(self._spec, self._storage.device, kernel=self.kernel(1))
        # A shared expert may have a layout of its own, which that kernel does not pin.
        is_pinned = not (isinstance(self._spec, MoeSpec) and self._spec.shared_intermediate)
        storage = self._storage if is_pinned else torch.zeros_like(self._storage)
        try:
            if _pack_into(storage, plan, self._spec, parts, names) != self._tag:
                raise NotImplementedError("the shared expert's scales do not suit the present one")
        except NotImplementedError as error:
            raise ValueError(f"these weights need another layout, and so a new module: {error}") from error
        if not is_pinned:
            self._storage.copy_(storage)
            _wait_for(storage.device)
        torch.autograd.graph.increment_version(self._storage)

    def unpack(self, index: int, divides: bool = False, device: Device = "cpu") -> tuple[Quantized, Tensor | None]:
        """A matrix and its float32 bias. The weights' own device unpacks them, wherever they are to go."""
        (rows, cols), format, own = self._shapes[index], self._formats[index], self._storage.device
        weight = empty_matrix(format, rows, cols, divides and format_of(format).has_global_scale, own)
        bias = torch.empty(rows, dtype=torch.float32, device=own) if self._spec.has_bias else None
        if own.type == "cuda":  # The library uses the default stream, and that memory may have been in use on this one.
            torch.cuda.current_stream(own).synchronize()
        c.weights_unpack(self._weights, index, c_matrix(weight), None if bias is None else bias.data_ptr())
        return weight.to(device), None if bias is None else bias.to(device)
