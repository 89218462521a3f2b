"""Marlin, through the compiled ops of vLLM 0.36, called as its `MarlinExperts` calls them.

vLLM's Python is not imported: it takes seconds in every worker, and needs dozens of packages and its own PyTorch.
"""

import functools
import importlib.metadata
import importlib.util
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from bench.cases import BLOCK, CODES_PER_BYTE, Cell, Format, Model
from bench.contenders.base import Call, Contender, Settings, Sources, Variant
from bench.data import Batch, Linears, Weights, copies_of
from bench.timing import COPIES

# The ids of vLLM's scalar types float4_e2m1f and float8_e4m3fn.
TYPE_IDS: dict[Format, int] = {"mxfp4": 0x2000000010102, "nvfp4": 0x2000000010102, "mxfp8": 0xA000000010304}
BLOCK_HEIGHTS = (8, 16, 32, 48, 64)
LOCKS_PER_SM = 4


@functools.cache
def ops() -> Any:
    """`torch.ops`, with vLLM's in it."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("Marlin comes with vLLM: pip install --no-deps vllm==0.36.0")
    for name in ("_C", "_moe_C"):
        library = Path(spec.submodule_search_locations[0], f"{name}_stable_libtorch.abi3.so")
        torch.ops.load_library(str(library))  # type: ignore[no-untyped-call]
    return torch.ops


def version() -> str:
    ops()
    return f"vLLM {importlib.metadata.version('vllm')}"


def new_locks(device: torch.device) -> Tensor:
    """Each kernel leaves them at zero."""
    count = LOCKS_PER_SM * torch.cuda.get_device_properties(device).multi_processor_count
    return torch.zeros(count, dtype=torch.int32, device=device)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _scales(scales: Tensor, format: Format) -> Tensor:
    """[groups, n], in the order in which a warp reads each 64 columns."""
    ordered = scales.T.reshape(-1, 2, 2, 2, 8).permute(0, 4, 1, 3, 2).reshape(scales.T.shape)
    if format != "nvfp4":
        return ordered.view(torch.float8_e8m0fnu)
    # 2^7 times the scale, with five bits of exponent and no sign. It cannot hold E4M3's subnormals.
    return torch.where(ordered >= 8, ordered + 120, 0).view(torch.float8_e4m3fn)


def pack(linears: Linears, k: int, rows: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """Each expert, with its columns padded to `k`. `rows` orders and pads the rows of a matrix."""
    format, per_byte, packed = linears.format, CODES_PER_BYTE[linears.format], dict[str, Tensor]()

    def widened(matrix: Tensor, columns: int) -> Tensor:
        return pad(rows(matrix), (0, columns - matrix.shape[1]))

    for expert in range(len(linears.codes)):
        words = widened(linears.codes[expert], k // per_byte).view(torch.int32).T.contiguous()
        parts = {
            "codes": ops()._C.gptq_marlin_repack(words, k, words.shape[1], 8 // per_byte),
            "scales": _scales(widened(linears.scales[expert], k // BLOCK[format]), format),
        }
        if linears.bias is not None:
            parts["bias"] = rows(linears.bias[expert, :, None]).bfloat16().view(-1, 4, 4, 2).transpose(1, 2).flatten()
        for name, part in parts.items():
            if name not in packed:
                packed[name] = part.new_empty(len(linears.codes), *part.shape)
            packed[name][expert] = part
    if format == "nvfp4":
        # The kernel reads E2M1's bits as BF16's, which leaves them 2^126 too small, and the scales 2^7 too large.
        packed["global_scales"] = linears.global_scales * 2.0 ** (126 - 7)
    return packed


def padded_rows(matrix: Tensor, rows: int) -> Tensor:
    return pad(matrix, (0, 0, 0, rows - len(matrix)))


def _padded_shape(model: Model) -> tuple[int, int]:
    """The hidden and the intermediate size, as vLLM pads them."""
    if model.format == "mxfp4":
        return round_up(model.hidden, 256), round_up(model.intermediate, 128)
    return model.hidden, round_up(model.intermediate, 128 if model.hidden % 128 else 64)


def _is_interleaved(model: Model) -> bool:
    """vLLM keeps gpt-oss's gate and up rows in turns, and every other model's in two halves."""
    return model.format == "mxfp4" and model.swiglu.up_offset == 1


def _gate_up_rows(model: Model, matrix: Tensor) -> Tensor:
    width = _padded_shape(model)[1]
    if _is_interleaved(model) or not model.gated:
        return padded_rows(matrix, (1 + model.gated) * width)
    return torch.cat([padded_rows(matrix[first::2], width) for first in (0, 1)])


def _activation(model: Model, slots: int, device: torch.device) -> Callable[[Tensor, Tensor], object]:
    """It takes the output, and then the input."""
    kernels, (alpha, limit, up_offset), situ = ops()._C, model.swiglu, model.situ
    match model.activation_function:
        case "silu" if model.clamp_after:  # For a plain tensor vLLM has this one only in Triton.
            valid = torch.full((1,), slots, dtype=torch.int32, device=device)
            return lambda *tensors: kernels.masked_moe_activation(*tensors, valid, "swiglustep", limit)
        case "silu" if _is_interleaved(model):
            return lambda *tensors: kernels.swigluoai_and_mul(*tensors, alpha, limit)
        case "silu" if (alpha, limit, up_offset) != (1, math.inf, 0):
            return lambda *tensors: kernels.silu_and_mul_with_clamp(*tensors, limit, alpha, up_offset)
        case "silu":
            return lambda *tensors: kernels.silu_and_mul(*tensors)
        case "gelu_tanh":
            return lambda *tensors: kernels.gelu_tanh_and_mul(*tensors)
        case "relu2" if not model.gated:
            return lambda *tensors: kernels.relu_squared(*tensors)
        case "situ" if situ:
            return lambda *tensors: kernels.situ_and_mul(*tensors, *situ)
    raise ValueError(f"no kernel for the activation of {model.name}")


def _block_height(cell: Cell) -> int:
    """vLLM's choice: the lowest that an expert's rows fill to less than 90%."""
    rows = cell.slots / cell.model.experts
    return next((height for height in BLOCK_HEIGHTS if rows / height < 0.9), BLOCK_HEIGHTS[-1])


def _sort(ids: Tensor, experts: int, height: int) -> tuple[Tensor, Tensor, Tensor]:
    """The slots in blocks of one expert, each block's expert, and the padded count of slots."""
    most = ids.numel() + min(experts, ids.numel()) * (height - 1)
    slots, block_experts, count = ids.new_empty(most), ids.new_empty(-(-most // height)), ids.new_empty(1)
    ops()._moe_C.moe_align_block_size(ids, experts, height, slots, block_experts, count, None, None)
    return slots, block_experts, count


class Marlin(Contender):
    covers = (
        "The whole layer, on weights padded as vLLM pads them: the sort by expert, both GEMMs with the gather and "
        "biases fused, the activation and the weighted sum. Not timed: padding the input."
    )

    def __init__(self, weights: Weights, sources: Sources) -> None:
        self._model, (hidden, width) = weights.model, _padded_shape(weights.model)
        self._gate_up = copies_of(pack(weights.gate_up, hidden, functools.partial(_gate_up_rows, self._model)), COPIES)
        self._down = copies_of(pack(weights.down, width, functools.partial(padded_rows, rows=hidden)), COPIES)
        self._locks = new_locks(weights.down.codes.device)

    @staticmethod
    def version(sources: Sources) -> str:
        return version()

    @classmethod
    def variants(cls, cell: Cell) -> list[Variant]:
        own = BLOCK_HEIGHTS.index(_block_height(cell))
        neighbours = [height for place, height in enumerate(BLOCK_HEIGHTS) if abs(place - own) == 1]
        return [Variant({}, {"block_height": neighbours})]

    def prepare(self, batch: Batch, settings: Settings) -> Call:
        model, cell, (hidden, width) = self._model, Cell(self._model, len(batch.topk_ids)), _padded_shape(self._model)
        height = settings.get("block_height") or _block_height(cell)
        inputs = pad(batch.hidden_states, (0, hidden - model.hidden))
        activate = _activation(model, cell.slots, inputs.device)

        def gemm(rows: Tensor, packed: dict[str, Tensor], order: tuple[Tensor, ...], weighs: bool) -> Tensor:
            (m, k), n = rows.shape, packed["scales"].shape[2]
            output: Tensor = ops()._moe_C.moe_wna16_marlin_gemm(
                *(rows, rows.new_empty(cell.slots, n), packed["codes"], packed.get("bias"), packed["scales"]),
                *(packed.get("global_scales"), None, self._locks, *order, batch.topk_weights),
                moe_block_size=height,
                top_k=cell.slots // m,
                mul_topk_weights=weighs,
                b_type_id=TYPE_IDS[model.format],
                **dict(size_m=m, size_n=n, size_k=k, use_atomic_add=False, use_fp32_reduce=True, is_zp_float=False),
                **dict(thread_k=-1, thread_n=-1, blocks_per_sm=-1),  # Its own choice.
            )
            return output

        def run(copy: int) -> list[Tensor]:
            order = _sort(batch.topk_ids, model.experts, height)
            activated, output = inputs.new_empty(cell.slots, width), torch.empty_like(inputs)
            activate(activated, gemm(inputs, self._gate_up[copy], order, model.weights_on_input))
            slots = gemm(activated, self._down[copy], order, not model.weights_on_input)
            ops()._moe_C.moe_sum(slots.view(cell.tokens, model.top_k, hidden), output, None, None)
            return [output]

        return Call(run, finish=lambda written: written[0][:, : model.hidden])
