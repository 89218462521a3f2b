"""RMSNorm to MXFP8 and its backward pass: ours, the same in PyTorch for torch.compile, and the check of both."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from blockscale.nn import functional
from torch import Tensor

SETS = 8  # Of inputs and outputs, so that L2 is cold.
EPSILON = 1e-5
# Against float32 without quantizing. E4M3 alone costs 2.7e-2 on Gaussians, and BF16 1.7e-3.
MAX_QUANTIZED_ERROR = 3e-2
MAX_GRADIENT_ERROR = 3e-3


class Inputs(NamedTuple):
    x: Tensor
    gamma: Tensor
    grad: Tensor
    rsigma: Tensor


Step = Callable[[Inputs], Sequence[Tensor]]


class Case(NamedTuple):
    ours: Step
    plain: Step
    error: Callable[[Inputs, Sequence[Tensor]], float]
    max_error: float
    copies: float  # Its traffic, in copies of x.


def _rsigma(x: Tensor) -> Tensor:
    return torch.rsqrt(x.float().square().mean(1) + EPSILON)


def seeded_inputs(rows: int, cols: int, device: str) -> Inputs:
    x, grad = torch.randn(2, rows, cols, dtype=torch.bfloat16, device=device)
    return Inputs(x, 1 + 0.1 * torch.randn_like(x[0]), grad, _rsigma(x))


def relative_error(got: Tensor, want: Tensor) -> float:
    return float(((got.float() - want).norm() / want.norm()).nan_to_num(torch.inf))


def checked(error: float, limit: float, what: str) -> float:
    if not error <= limit:
        raise ArithmeticError(f"{what} is wrong: its relative error is {error:.3g}, and {limit} is allowed")
    return round(error, 5)


def _blocks(values: Tensor, axis: int) -> Tensor:
    return torch.unflatten(values, axis, (-1, 32))


def _quantize(y: Tensor, axis: int) -> list[Tensor]:
    blocks = _blocks(y.float(), axis)
    wanted = blocks.abs().amax(axis + 1, keepdim=True) * (1 / 448)
    scales = (wanted.view(torch.int32) + 0x7FFFFF) >> 23
    codes = (blocks * ((254 - scales) << 23).view(torch.float32)).to(torch.float8_e4m3fn)
    return [codes.view(y.shape), scales.to(torch.uint8).squeeze(axis + 1)]


def _forward(columnwise: bool, f32: bool) -> Case:
    axes = (1, 0) if columnwise else (1,)

    def ours(inputs: Inputs) -> list[Tensor]:
        y = functional.norm_quantize(inputs.x, inputs.gamma, columnwise=columnwise, f32_intermediate=f32)
        return [tensor for side in (y.rowwise, y.columnwise) if side for tensor in (side.codes, side.scales)]

    def plain(inputs: Inputs) -> list[Tensor]:
        rsigma = _rsigma(inputs.x)
        y = inputs.x.float() * rsigma[:, None] * inputs.gamma.float()
        return [*(tensor for axis in axes for tensor in _quantize(y if f32 else y.bfloat16(), axis)), rsigma]

    def error(inputs: Inputs, outputs: Sequence[Tensor]) -> float:
        y = inputs.x.float() * inputs.rsigma[:, None] * inputs.gamma.float()
        errors = []
        for axis, codes, scales in zip(axes, outputs[::2], outputs[1::2], strict=False):
            factors = torch.exp2(scales.view(torch.uint8).float() - 127).unsqueeze(axis + 1)
            errors.append(
                relative_error(_blocks(codes.view(torch.float8_e4m3fn).float(), axis) * factors, _blocks(y, axis))
            )
        return max(errors)

    return Case(ours, plain, error, MAX_QUANTIZED_ERROR, (2 + len(axes) * 33 / 32) / 4)


def _gradients(inputs: Inputs) -> tuple[Tensor, Tensor]:
    rsigma, grad = inputs.rsigma[:, None], inputs.grad.float()
    unit, weighted = inputs.x.float() * rsigma, grad * inputs.gamma.float()
    return rsigma * (weighted - unit * (weighted * unit).mean(1, keepdim=True)), (grad * unit).sum(0)


def _backward() -> Case:
    def ours(inputs: Inputs) -> Sequence[Tensor]:
        return functional.norm_backward(inputs.grad, inputs.x, inputs.gamma, inputs.rsigma)[:2]

    def plain(inputs: Inputs) -> list[Tensor]:
        grad_input, grad_gamma = _gradients(inputs)
        return [grad_input.bfloat16(), grad_gamma]

    def error(inputs: Inputs, outputs: Sequence[Tensor]) -> float:
        return max(map(relative_error, outputs, _gradients(inputs)))

    return Case(ours, plain, error, MAX_GRADIENT_ERROR, 1.5)


CASES = {
    "train": _forward(columnwise=True, f32=False),
    "train_f32": _forward(columnwise=True, f32=True),
    "eval": _forward(columnwise=False, f32=False),
    "backward": _backward(),
}
