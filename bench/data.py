"""Seeded weights and inputs. Every decoded weight and bias is exact in BF16, so all contenders get the same values."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.cases import BLOCK, CODES_PER_BYTE, Cell, Format, Model
from bench.routing import draw_ids

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E4M3_MAX = 448.0
E8M0_BIAS = 127


@dataclass(frozen=True)
class Linears:
    """One [n, k] matrix for each expert, as checkpoints hold them."""

    format: Format
    codes: Tensor  # uint8 [experts, n, k / codes per byte]; FP4 element 2j is the low nibble of byte j
    scales: Tensor  # uint8 [experts, n, k / block]
    global_scales: Tensor  # float32 [experts]; ones unless NVFP4
    bias: Tensor | None  # float32 [experts, n]

    def decode(self, expert: int) -> Tensor:
        scales = self.scales[expert]
        elements = _code_values(self.codes[expert], self.format).view(*scales.shape, -1)
        return elements.mul_(_scale_values(scales, self.format)[..., None]).mul_(self.global_scales[expert]).flatten(-2)


@dataclass(frozen=True)
class Weights:
    model: Model
    gate_up: Linears  # Gate rows are even and up rows odd, if there is a gate.
    down: Linears


@dataclass(frozen=True)
class Batch:
    hidden_states: Tensor  # bfloat16 [tokens, hidden]
    topk_ids: Tensor  # int32 [tokens, top_k]
    topk_weights: Tensor  # float32 [tokens, top_k]


def copies_of(tensors: dict[str, Tensor], count: int) -> list[dict[str, Tensor]]:
    """The first is the tensors themselves."""
    return [tensors, *({name: tensor.clone() for name, tensor in tensors.items()} for _ in range(count - 1))]


@functools.cache
def _e2m1_pairs(device: torch.device) -> Tensor:
    """Each byte's two floats, as one word."""
    values = torch.tensor([*E2M1, *(-value for value in E2M1)], device=device)
    return torch.cartesian_prod(values, values).flip(1).view(torch.int64).flatten()


def _code_values(codes: Tensor, format: Format) -> Tensor:
    if format == "mxfp8":
        return codes.view(torch.float8_e4m3fn).float()
    return _e2m1_pairs(codes.device).index_select(0, codes.int().flatten()).view(torch.float32)


def _scale_values(scales: Tensor, format: Format) -> Tensor:
    return scales.view(torch.float8_e4m3fn if format == "nvfp4" else torch.float8_e8m0fnu).float()


def quantize(matrix: Tensor, format: Format) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and the global scale, which is a power of two."""
    blocks = matrix.view(len(matrix), -1, BLOCK[format])
    ideal = blocks.abs().amax(-1) / (E4M3_MAX if format == "mxfp8" else E2M1[-1])
    if format != "nvfp4":
        global_scale = matrix.new_ones(())
        scales = (ideal.log2().ceil() + E8M0_BIAS).to(torch.uint8)
    else:
        global_scale = (ideal.max() / E4M3_MAX).log2().ceil().exp2()
        scales = (ideal / global_scale).to(torch.float8_e4m3fn).view(torch.uint8)
    scaled = (blocks / (_scale_values(scales, format) * global_scale)[..., None]).flatten(-2)
    if format == "mxfp8":
        return scaled.to(torch.float8_e4m3fn).view(torch.uint8), scales, global_scale
    magnitudes = matrix.new_tensor(E2M1)
    nearest = torch.bucketize(scaled.abs(), (magnitudes[:-1] + magnitudes[1:]) / 2, out_int32=True)
    nibbles = nearest.to(torch.uint8) + 8 * (scaled < 0).to(torch.uint8)
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales, global_scale


def empty_linears(format: Format, experts: int, n: int, k: int, device: str, has_bias: bool = False) -> Linears:
    return Linears(
        format,
        codes=torch.empty(experts, n, k // CODES_PER_BYTE[format], dtype=torch.uint8, device=device),
        scales=torch.empty(experts, n, k // BLOCK[format], dtype=torch.uint8, device=device),
        global_scales=torch.empty(experts, device=device),
        bias=torch.empty(experts, n, device=device) if has_bias else None,
    )


def empty_weights(model: Model, device: str) -> Weights:
    shapes = (model.gate_up_rows, model.hidden), (model.hidden, model.intermediate)
    return Weights(
        model, *(empty_linears(model.format, model.experts, n, k, device, model.has_bias) for n, k in shapes)
    )


def fill_with_gaussians(linears: Linears, gain: float, generator: torch.Generator) -> None:
    """Quantized Gaussians, as power draw depends on the data. Outputs are `gain` times as large as inputs."""
    experts, n, blocks = linears.scales.shape
    k = blocks * BLOCK[linears.format]
    for expert in range(experts):
        matrix = torch.empty(n, k, device=generator.device).normal_(std=gain / math.sqrt(k), generator=generator)
        linears.codes[expert], linears.scales[expert], linears.global_scales[expert] = quantize(matrix, linears.format)
    if linears.bias is not None:
        linears.bias.copy_(linears.bias.normal_(std=gain / 4, generator=generator).bfloat16())


def seeded_weights(model: Model, device: str) -> Weights:
    """Gate and up are large enough to reach gpt-oss's clamp."""
    generator = torch.Generator(device).manual_seed(0)
    weights = empty_weights(model, device)
    fill_with_gaussians(weights.gate_up, 3.0, generator)
    fill_with_gaussians(weights.down, 0.25, generator)
    return weights


def seeded_batches(cell: Cell, count: int, device: str) -> list[Batch]:
    generator = torch.Generator(device).manual_seed(1)

    def normal(width: int) -> Tensor:
        return torch.randn(cell.tokens, width, generator=generator, device=device)

    return [
        Batch(normal(cell.model.hidden).bfloat16(), ids.to(device), normal(cell.model.top_k).softmax(-1))
        for ids in draw_ids(cell, count)
    ]
