"""OpenAI's triton_kernels: two ragged matmuls with fused gather, activation and scatter, then its reduction."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
from blockscale import Swiglu
from torch import Tensor
from torch.nn.functional import pad

from bench.cases import BLOCK, Cell, Model
from bench.contenders.base import Call, Contender, Settings, Sources, Variant
from bench.contenders.triton_support import backfill_triton, compile_only, plain_swiglu
from bench.data import Batch, Linears, Weights, empty_weights
from bench.routing import sort_by_expert
from bench.timing import COPIES

backfill_triton()

from triton_kernels import matmul, reduce, swiglu, tensor  # noqa: E402
from triton_kernels.tensor_details import layout  # noqa: E402

SCALE_BLOCK = BLOCK["mxfp4"]
K_TILE = 128

# In Triton 3.6 a kernel's cache key depends on whether its callees were hashed before it. Hashing them all up front
# lets one process find what another compiled.
for _function in (matmul._matmul, matmul._p_matmul, reduce._reduce_forward, swiglu.swiglu_fn, plain_swiglu):
    _ = _function.cache_key


def _activation(form: Swiglu) -> Any:
    if math.isfinite(form.limit) and form.up_offset == 1:  # Its own function has that offset built in.
        specs = matmul.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"), reduction_n=2)
        return matmul.FusedActivation(specs, (form.alpha, form.limit))
    if form == Swiglu():
        return matmul.FusedActivation(matmul.FnSpecs("plain_swiglu", plain_swiglu, (), reduction_n=2), ())
    raise ValueError(f"no fused activation for {form}")


def _padded(linears: Linears, rows: int, cols: int) -> Linears:
    return dataclasses.replace(
        linears,
        codes=pad(linears.codes, (0, cols // 2, 0, rows)),
        scales=pad(linears.scales, (0, cols // SCALE_BLOCK, 0, rows)),
        bias=None if linears.bias is None else pad(linears.bias, (0, rows)),
    )


def _converted_copies(data: Tensor, dtype: Any, target: Any) -> list[Any]:
    first = tensor.convert_layout(tensor.wrap_torch_tensor(data.mT, dtype=dtype), target)
    return [dataclasses.replace(first, storage=tensor.Storage(first.data.clone(), target)) for _ in range(COPIES)]


class _Matmul:
    """One projection's weights, and its scales in each layout that has been asked for."""

    def __init__(self, linears: Linears) -> None:
        self._linears = linears
        self._values = _converted_copies(linears.codes, tensor.FP4, layout.make_default_matmul_mxfp4_w_layout(-2))
        self._scales: dict[int, list[Any]] = {}

    def configured(self, choice: Settings, **arguments: Any) -> Callable[[Tensor, int], Tensor]:
        """`choice` holds matmul's constraints, and `scale_warps`: the warps of Hopper's scale layout, or 0 for none."""
        constraints = dict(choice)
        warps = constraints.pop("scale_warps")
        if warps not in self._scales:
            target = layout.make_default_matmul_mxfp4_w_scale_layout(-2, warps) if warps else layout.StridedLayout(-1)
            self._scales[warps] = _converted_copies(self._linears.scales, None, target)

        def run(inputs: Tensor, copy: int) -> Tensor:
            precision = matmul.PrecisionConfig(b_mx_scale=self._scales[warps][copy], b_microblock_size=SCALE_BLOCK)
            with matmul.scoped_opt_flags_constraints(constraints):
                output: Tensor = matmul.matmul(
                    inputs, self._values[copy], self._linears.bias, precision_config=precision, **arguments
                )
            return output

        return run


def _default(tokens: int) -> Settings:
    return {"scale_warps": 4 if tokens <= 512 else 8}  # as its own benchmark has it


def _matmul_choices(cell: Cell) -> list[Settings]:
    """Stage counts matter most: its heuristic gives the largest tiles only one or two."""
    rows = cell.slots / cell.model.experts
    tallest = min(max(triton.next_power_of_2(int(1.25 * rows)), 16), 128)
    heights = [tallest, tallest // 2] if tallest > 16 and rows <= tallest else [tallest]
    choices: list[Settings] = [
        {"scale_warps": warps, "block_m": block_m, "num_stages": stages}
        for block_m in heights
        for warps in (4, 8)
        for stages in ((3, 4) if block_m >= 64 else (4, 6))
    ]
    if tallest <= 32:  # With taller tiles the persistent kernel takes several times as long.
        choices.append({"scale_warps": 4, "block_m": tallest, "is_persistent": True})
    if rows <= 1:  # Few experts are at work: deep steps, and the narrow tiles that only plain scales allow.
        deep = {"block_m": 16, "block_k": 256}
        choices += [deep | {"scale_warps": 4, "num_stages": stages} for stages in (3, 5)]
        choices.append(deep | {"scale_warps": 0, "swap_xw": True, "block_n": 64, "num_warps": 4})
    return choices


def _combine(slots: Tensor, tile: list[int] | None) -> Tensor:
    flags = contextlib.nullcontext()
    if tile is not None:
        rows, cols = tile
        flags = reduce.scoped_opt_flags(reduce.OptFlags(rows, cols, cols, num_warps=4, use_static_loop=True))
    with flags:
        output: Tensor = reduce.reduce_forward(slots, dim=1)[0]
    return output


class TritonKernels(Contender):
    covers = (
        "Both GEMMs with the gather, biases and activation fused, and the weighted sum; MXFP4 weights on every shape. "
        "Not timed: the sort by expert and the tile lists, whose kernels start from its own router's bit matrix."
    )

    def __init__(self, weights: Weights, sources: Sources) -> None:
        self._weights = weights
        self._matmuls: dict[tuple[int, int], tuple[_Matmul, _Matmul]] = {}

    @staticmethod
    def version(sources: Sources) -> str:
        return sources.triton_kernels_revision

    @staticmethod
    def model_as_run(model: Model) -> Model:
        return dataclasses.replace(model, format="mxfp4")

    @classmethod
    def variants(cls, cell: Cell) -> list[Variant]:
        model, matmuls = cell.model, _matmul_choices(cell)
        choices: dict[str, list[Any]] = {"gate_up": matmuls, "down": matmuls, "combine": [[1, 256], [1, 1024]]}
        # Padding K to whole tiles, as vLLM does, adds bytes to read but takes the masks out of the main loop.
        if (model.hidden % K_TILE or model.intermediate % K_TILE) and cell.slots >= 128 * model.experts:
            return [Variant({}), Variant({"pad_k": True}, choices)]
        return [Variant({}, choices)]

    @classmethod
    def compile(cls, cell: Cell, settings: Settings, sources: Sources) -> None:
        model = cls.model_as_run(cell.model)
        inputs = torch.empty(cell.tokens, model.hidden, dtype=torch.bfloat16, device="meta")
        ids = torch.empty(cell.tokens, model.top_k, dtype=torch.int32, device="meta")
        with compile_only():
            _without_memory(model, sources).prepare(Batch(inputs, ids, ids.float()), settings).run(0)

    def prepare(self, batch: Batch, settings: Settings) -> Call:
        weights, model, tokens = self._weights, self._weights.model, len(batch.topk_ids)
        padding = (-model.hidden % K_TILE, -model.intermediate % K_TILE) if settings.get("pad_k") else (0, 0)
        if padding not in self._matmuls:
            self._matmuls[padding] = (
                _Matmul(_padded(weights.gate_up, rows=2 * padding[1], cols=padding[0])),
                _Matmul(_padded(weights.down, rows=0, cols=padding[1])),
            )
        inputs = pad(batch.hidden_states, (0, padding[0]))
        order = sort_by_expert(batch.topk_ids, model.experts)
        ragged = tensor.make_ragged_tensor_metadata(order.counts, tokens * model.top_k)
        gate_up = self._matmuls[padding][0].configured(
            settings.get("gate_up", _default(tokens)),
            a_ragged_metadata=ragged,
            gather_indx=order.token_of_row,
            fused_activation=_activation(model.swiglu),
        )
        down = self._matmuls[padding][1].configured(
            settings.get("down", _default(tokens)),
            a_ragged_metadata=ragged,
            scatter_indx=order.slot_of_row,
            gammas=batch.topk_weights.flatten()[order.slot_of_row],
        )

        def run(copy: int) -> list[Tensor]:
            slots = down(gate_up(inputs, copy), copy)
            return [_combine(slots.view(tokens, model.top_k, model.hidden), settings.get("combine"))]

        return Call(run, finish=lambda written: written[0])


@functools.cache
def _without_memory(model: Model, sources: Sources) -> TritonKernels:
    return TritonKernels(empty_weights(model, "meta"), sources)
