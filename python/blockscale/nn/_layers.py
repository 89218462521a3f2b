"""The modules, with Transformer Engine's constructor arguments and parameter names."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._formats import Device, choose, describe
from ._recipe import Mxfp8Linear, Options

BLOCK = 32
GRAD_FORMATS = {"E4M3": "mxfp8", "HYBRID": "mxfp8_e5m2"}
FLOATS = (torch.bfloat16, torch.float16, torch.float32)

Initializer = Callable[[Tensor], object]


def _is_whole_blocks(features: object) -> bool:
    return isinstance(features, int) and features > 0 and features % BLOCK == 0


class _Product(torch.nn.Module):
    """What the two layers share."""

    in_features: int
    out_features: int
    weight: Parameter
    bias: Parameter | None
    init_method: Initializer | None = None
    return_bias = False
    fp8_format = "E4M3"

    def _make_product(
        self, in_features: int, out_features: int, bias: bool, dtype: torch.dtype | None, device: Device | None
    ) -> None:
        for name, features in (("in_features", in_features), ("out_features", out_features)):
            if not _is_whole_blocks(features):
                raise ValueError(f"{name} is {features!r}, but MXFP8 needs a positive multiple of {BLOCK}")
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"params_dtype is {dtype}, but must be bfloat16, float16 or float32")
        self.in_features, self.out_features = in_features, out_features
        self.weight = Parameter(torch.empty(out_features, in_features, dtype=dtype, device=device))
        self.register_parameter("bias", Parameter(self.weight.new_empty(out_features)) if bias else None)

    def reset_parameters(self) -> None:
        with torch.no_grad():
            if self.init_method is None:
                self.weight.normal_(std=0.023)
            else:
                self.init_method(self.weight)
            if self.bias is not None:
                self.bias.zero_()

    def _activations(self, input: Tensor) -> Tensor:
        """The input in the type that the layer computes in."""
        if not isinstance(input, Tensor) or input.dtype not in FLOATS:
            found = describe(input) if isinstance(input, Tensor) else f"a {type(input).__name__}"
            raise TypeError(f"input is {found}, but must be a tensor of bfloat16, float16 or float32")
        if input.shape[-1:] != (self.in_features,):
            raise ValueError(f"input is {describe(input)}, but its last dimension must be {self.in_features}")
        if self.weight.dtype not in FLOATS:
            raise TypeError(f"weight is {describe(self.weight)}, but must be bfloat16, float16 or float32")
        if input.device != self.weight.device:
            raise ValueError(f"input is on {input.device}, but the layer is on {self.weight.device}")
        kind = input.device.type
        return input.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else input

    def _multiply(self, input: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None, *norm: Any) -> Tensor:
        options = Options(GRAD_FORMATS[self.fp8_format], torch.is_grad_enabled() and self.weight.requires_grad, *norm)
        bias = None if self.return_bias else self.bias
        output: Tensor = Mxfp8Linear.apply(input, self.weight, bias, gamma, beta, options)
        return output

    def _returned_bias(self, activations: Tensor) -> Tensor | None:
        """It has their type, as in Transformer Engine, so that adding it under autocast does not widen them."""
        return None if self.bias is None else self.bias.to(activations.dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        # Transformer Engine saves its delayed-scaling state, and an empty tensor for a bias that is off.
        state_dict.pop(f"{prefix}_extra_state", None)
        if self.bias is None and f"{prefix}bias" in state_dict and state_dict[f"{prefix}bias"].numel() == 0:
            del state_dict[f"{prefix}bias"]
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, fp8_format={self.fp8_format}"


class Linear(_Product, torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear`, with all three of its products in MXFP8. "HYBRID" makes the gradients E5M2."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        init_method: Initializer | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Device | None = None,
        fp8_format: str = "E4M3",
    ) -> None:
        torch.nn.Module.__init__(self)
        self.init_method, self.return_bias = init_method, return_bias
        self.fp8_format = choose(GRAD_FORMATS, fp8_format, "fp8_format")
        self._make_product(in_features, out_features, bias, params_dtype, device)
        self.reset_parameters()

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """With `return_bias`, gives the bias beside the output and does not add it. No weights are cached."""
        output = self._multiply(self._activations(input))
        return (output, self._returned_bias(output)) if self.return_bias else output


class LayerNormLinear(_Product):
    """A norm whose result is quantized as it is made, and then a `Linear`."""

    layer_norm_bias: Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        *,
        init_method: Initializer | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        zero_centered_gamma: bool = False,
        device: Device | None = None,
        fp8_format: str = "E4M3",
        f32_intermediate: bool = False,
    ) -> None:
        super().__init__()
        if not torch.finfo(torch.float32).tiny <= eps <= torch.finfo(torch.float32).max:
            raise ValueError(f"eps is {eps!r}, but must be a positive float32")
        self.normalization = choose(dict.fromkeys(("LayerNorm", "RMSNorm")), normalization, "normalization")
        self.fp8_format = choose(GRAD_FORMATS, fp8_format, "fp8_format")
        self.eps, self.zero_centered_gamma, self.f32_intermediate = eps, zero_centered_gamma, f32_intermediate
        self.init_method, self.return_bias = init_method, return_bias
        self.return_layernorm_output = return_layernorm_output
        self._make_product(in_features, out_features, bias, params_dtype, device)
        self.layer_norm_weight = Parameter(self.weight.new_empty(in_features))
        shift = Parameter(self.weight.new_empty(in_features)) if normalization == "LayerNorm" else None
        self.register_parameter("layer_norm_bias", shift)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.constant_(self.layer_norm_weight, 0.0 if self.zero_centered_gamma else 1.0)
        if self.layer_norm_bias is not None:
            torch.nn.init.zeros_(self.layer_norm_bias)

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """Gives the output, then the bias if `return_bias`, then the norm's if `return_layernorm_output`."""
        input = self._activations(input)
        gamma = self.layer_norm_weight.to(input.dtype)
        beta = None if self.layer_norm_bias is None else self.layer_norm_bias.to(input.dtype)
        norm = (self.normalization, self.eps, self.zero_centered_gamma, self.f32_intermediate)
        results: list[Tensor | None] = [self._multiply(input, gamma, beta, *norm)]
        if self.return_bias:
            results.append(self._returned_bias(input))
        if self.return_layernorm_output:
            results.append(self._unfused_norm(input, gamma, beta))
        return tuple(results) if len(results) > 1 else results[0]

    def _unfused_norm(self, input: Tensor, gamma: Tensor, beta: Tensor | None) -> Tensor:
        weight = gamma.float() + self.zero_centered_gamma
        if beta is None:
            return torch.rms_norm(input.float(), gamma.shape, weight, self.eps).to(input.dtype)
        return torch.layer_norm(input.float(), gamma.shape, weight, beta.float(), self.eps).to(input.dtype)


def swap_linears(model: torch.nn.Module, *, skip: Iterable[str] = (), fp8_format: str = "E4M3") -> list[str]:
    """Makes each plain `torch.nn.Linear` of whole blocks a `Linear`, in place, and gives their names.

    Parameters, hooks and optimizers stay as they are. `skip` holds names to leave alone, with `*` as a wildcard.
    """
    choose(GRAD_FORMATS, fp8_format, "fp8_format")
    patterns = [skip] if isinstance(skip, str) else list(skip)
    swapped = []
    for name, module in model.named_modules():
        if type(module) is not torch.nn.Linear or any(fnmatchcase(name, pattern) for pattern in patterns):
            continue
        if _is_whole_blocks(module.in_features) and _is_whole_blocks(module.out_features):
            module.__class__ = Linear
            vars(module)["fp8_format"] = fp8_format
            swapped.append(name)
    return swapped
