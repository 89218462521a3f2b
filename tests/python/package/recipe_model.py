"""Transformer Engine's MXFP8 recipe in plain PyTorch: float64, apart from the roundings that the recipe names."""

import torch

ELEMENTS = {"E4M3": torch.float8_e4m3fn, "HYBRID": torch.float8_e5m2}


def along_rows(values, element=torch.float8_e4m3fn):
    """`values` [rows, cols] after quantizing and dequantizing. The last block may be short."""
    cols = values.shape[1]
    blocks = torch.nn.functional.pad(values.double(), (0, -cols % 32)).unflatten(1, (-1, 32))
    fraction, exponent = torch.frexp(blocks.abs().amax(2, keepdim=True) / torch.finfo(element).max)
    scale = torch.exp2((exponent - (fraction == 0.5).int()).clamp(min=-127).double())
    return ((blocks / scale).float().to(element).double() * scale).flatten(1)[:, :cols]


def down_columns(values, element=torch.float8_e4m3fn):
    return along_rows(values.T, element).T


def normalize(layer, x, gamma, beta):
    centred = x - x.mean(1, keepdim=True) if layer.normalization == "LayerNorm" else x
    y = centred * torch.rsqrt(centred.square().mean(1, keepdim=True) + layer.eps) * (gamma + layer.zero_centered_gamma)
    return y if beta is None else y + beta


def results(layer, x, grad):
    """The output, and the gradients of the input and of each parameter by name."""
    x, grad, dtype = x.detach().flatten(0, -2), grad.flatten(0, -2), grad.dtype
    leaves = {"input": x} | {name: value.to(dtype) for name, value in layer.named_parameters() if "norm" in name}
    leaves = {name: value.detach().double().requires_grad_() for name, value in leaves.items()}
    exact = leaves["input"] * 1
    if "layer_norm_weight" in leaves:
        exact = normalize(layer, leaves["input"], leaves["layer_norm_weight"], leaves.get("layer_norm_bias"))
    y = exact.detach().to(torch.float32 if getattr(layer, "f32_intermediate", False) else dtype)
    weight, element = layer.weight.detach(), ELEMENTS[layer.fp8_format]
    output = along_rows(y) @ along_rows(weight).T
    exact.backward((along_rows(grad, element) @ down_columns(weight)).to(dtype).double())
    found = {name: value.grad for name, value in leaves.items()}
    found["weight"] = down_columns(grad, element).T @ down_columns(y)
    if layer.bias is not None:
        output, found["bias"] = output + layer.bias.detach(), grad.double().sum(0)
    return found | {"output": output}


def relative_error(got, want):
    return ((got.double().reshape(want.shape) - want).norm() / want.norm().clamp(min=1e-30)).item()
