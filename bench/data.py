"""Seeded weights and inputs. Every decoded weight and bias is exact in BF16, so all contenders get the same values."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.cases import BLOCK, Cell, Format, Model
from bench.routing import draw_ids

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E4M3_MAX = 448.0
E8M0_BIAS = 127


@dataclass(frozen=True)
class Linears:
    """One [n, k] matrix for each expert, as checkpoints hold them."""

    format: Format
    codes: Tensor  # uint8 [experts, n, k / 2]; element 2j is the low nibble of byte j
    scales: Tensor  # uint8 [experts, n, k / block]
    global_scales: Tensor  # float32 [experts]; ones for MXFP4
    bias: Tensor | None  # float32 [experts, n]

    def decode(self, expert: int) -> Tensor:
        codes, scales = self.codes[expert].int(), self.scales[expert]
        values = torch.tensor([*E2M1, *(-value for value in E2M1)], device=codes.device)
        pairs = torch.cartesian_prod(values, values).flip(1).view(torch.int64).flatten()  # A byte's two floats as one.
        elements = pairs.index_select(0, codes.flatten()).view(torch.float32).view(*scales.shape, -1)
        return elements.mul_(_scale_values(scales, self.format)[..., None]).mul_(self.global_scales[expert]).flatten(-2)


@dataclass(frozen=True)
class Weights:
    model: Model
    gate_up: Linears  # Gate rows are even and up rows odd.
    down: Linears


@dataclass(frozen=True)
class Batch:
    hidden_states: Tensor  # bfloat16 [tokens, hidden]
    topk_ids: Tensor  # int32 [tokens, top_k]
    topk_weights: Tensor  # float32 [tokens, top_k]


def _scale_values(scales: Tensor, format: Format) -> Tensor:
    return scales.view(torch.float8_e8m0fnu if format == "mxfp4" else torch.float8_e4m3fn).float()


def quantize(matrix: Tensor, format: Format) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and the global scale, which is a power of two."""
    blocks = matrix.view(len(matrix), -1, BLOCK[format])
    ideal = blocks.abs().amax(-1) / E2M1[-1]
    if format == "mxfp4":
        global_scale = matrix.new_ones(())
        scales = (ideal.log2().ceil() + E8M0_BIAS).to(torch.uint8)
    else:
        global_scale = (ideal.max() / E4M3_MAX).log2().ceil().exp2()
        scales = (ideal / global_scale).to(torch.float8_e4m3fn).view(torch.uint8)
    scaled = (blocks / (_scale_values(scales, format) * global_scale)[..., None]).flatten(-2)
    magnitudes = matrix.new_tensor(E2M1)
    nearest = torch.bucketize(scaled.abs(), (magnitudes[:-1] + magnitudes[1:]) / 2, out_int32=True)
    nibbles = nearest.to(torch.uint8) + 8 * (scaled < 0).to(torch.uint8)
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales, global_scale


def _empty_linears(model: Model, n: int, k: int, device: str) -> Linears:
    return Linears(
        model.format,
        codes=torch.empty(model.experts, n, k // 2, dtype=torch.uint8, device=device),
        scales=torch.empty(model.experts, n, k // BLOCK[model.format], dtype=torch.uint8, device=device),
        global_scales=torch.empty(model.experts, device=device),
        bias=torch.empty(model.experts, n, device=device) if model.has_bias else None,
    )


def empty_weights(model: Model, device: str) -> Weights:
    gate_up = _empty_linears(model, 2 * model.intermediate, model.hidden, device)
    return Weights(model, gate_up, down=_empty_linears(model, model.hidden, model.intermediate, device))


def seeded_weights(model: Model, device: str) -> Weights:
    """Quantized Gaussians, as power draw depends on the data. Gate and up are large enough to reach gpt-oss's clamp."""
    generator = torch.Generator(device).manual_seed(0)
    weights = empty_weights(model, device)
    for linears, gain in ((weights.gate_up, 3.0), (weights.down, 0.25)):
        n, k = linears.codes.shape[1], 2 * linears.codes.shape[2]
        for expert in range(model.experts):
            matrix = torch.empty(n, k, device=device).normal_(std=gain / math.sqrt(k), generator=generator)
            quantized = quantize(matrix, model.format)
            linears.codes[expert], linears.scales[expert], linears.global_scales[expert] = quantized
        if linears.bias is not None:
            linears.bias.copy_(linears.bias.normal_(std=gain / 4, generator=generator).bfloat16())
    return weights


def seeded_batches(cell: Cell, count: int, device: str) -> list[Batch]:
    generator = torch.Generator(device).manual_seed(1)

    def normal(width: int) -> Tensor:
        return torch.randn(cell.tokens, width, generator=generator, device=device)

    return [
        Batch(normal(cell.model.hidden).bfloat16(), ids.to(device), normal(cell.model.top_k).softmax(-1))
        for ids in draw_ids(cell, count)
    ]
