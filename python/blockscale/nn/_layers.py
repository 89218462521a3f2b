"""The modules, with Transformer Engine's constructor arguments and parameter names."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import gelu, linear, silu

from .._formats import Device, choose, describe
from ._recipe import Mxfp8Linear, Options, weight_for_microbatch

BLOCK = 32
GRAD_FORMATS = {"E4M3": "mxfp8", "HYBRID": "mxfp8_e5m2"}
FLOATS = (torch.bfloat16, torch.float16, torch.float32)

Initializer = Callable[[Tensor], object]

# Each function by its two names. Under the second it takes the first half of fc1's output, and gates the other.
_FUNCTIONS: dict[tuple[str, str], Callable[[Tensor], Tensor]] = {
    ("gelu", "geglu"): functools.partial(gelu, approximate="tanh"),
    ("qgelu", "qgeglu"): lambda x: x * torch.sigmoid(1.702 * x),
    ("relu", "reglu"): torch.relu,
    ("srelu", "sreglu"): lambda x: torch.relu(x).square(),
    ("silu", "swiglu"): silu,
}
_ACTIVATIONS = {name: (one, name == names[1]) for names, one in _FUNCTIONS.items() for name in names}


def is_whole_blocks(features: object) -> bool:
    return isinstance(features, int) and features > 0 and features % BLOCK == 0


def _check_sizes(dtype: torch.dtype | None, **sizes: int) -> None:
    for name, features in sizes.items():
        if not is_whole_blocks(features):
            raise ValueError(f"{name} is {features!r}, but MXFP8 needs a positive multiple of {BLOCK}")
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"params_dtype is {dtype}, but must be bfloat16, float16 or float32")


def under_autocast(input: Tensor) -> Tensor:
    kind = input.device.type
    return input.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else input


class Trained(torch.nn.Module):
    """A module whose products are in MXFP8."""

    fp8_format = "E4M3"
    fold = True
    quantizes = True


class _Products(Trained):
    """What the layers share. A product's parameters are named by a prefix, such as "fc1_"."""

    _prefixes: tuple[str, ...] = ("",)
    init_method: Initializer | None = None
    return_bias = False

    def _make_product(
        self, prefix: str, shape: tuple[int, int], bias: bool, dtype: torch.dtype | None, device: Device | None
    ) -> None:
        weight = Parameter(torch.empty(shape, dtype=dtype, device=device))
        self.register_parameter(f"{prefix}weight", weight)
        self.register_parameter(f"{prefix}bias", Parameter(weight.new_empty(len(weight))) if bias else None)

    @torch.no_grad()
    def _reset_product(self, prefix: str, init_method: Initializer | None) -> None:
        weight, bias = getattr(self, f"{prefix}weight"), getattr(self, f"{prefix}bias")
        if init_method is None:
            weight.normal_(std=0.023)
        else:
            init_method(weight)
        if bias is not None:
            bias.zero_()

    def reset_parameters(self) -> None:
        self._reset_product(self._prefixes[0], self.init_method)

    def _activations(self, input: Tensor, weight: Tensor) -> Tensor:
        """The input in the type that the layer computes in."""
        if not isinstance(input, Tensor) or input.dtype not in FLOATS:
            found = describe(input) if isinstance(input, Tensor) else f"a {type(input).__name__}"
            raise TypeError(f"input is {found}, but must be a tensor of bfloat16, float16 or float32")
        if input.shape[-1:] != weight.shape[1:]:
            raise ValueError(f"input is {describe(input)}, but its last dimension must be {weight.shape[1]}")
        if weight.dtype not in FLOATS:
            raise TypeError(f"weight is {describe(weight)}, but must be bfloat16, float16 or float32")
        if input.device != weight.device:
            raise ValueError(f"input is on {input.device}, but the layer is on {weight.device}")
        return under_autocast(input)

    def _multiply(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        is_first_microbatch: bool | None,
        gamma: Tensor | None = None,
        beta: Tensor | None = None,
        *norm: Any,
    ) -> Tensor:
        if not self.quantizes:
            return linear(input, weight.to(input.dtype), _in_type_of(input, bias))
        trains_weight = torch.is_grad_enabled() and weight.requires_grad
        kept = weight_for_microbatch(weight, is_first_microbatch)
        options = Options(GRAD_FORMATS[self.fp8_format], self.fold, trains_weight, kept, *norm)
        output: Tensor = Mxfp8Linear.apply(input, weight, bias, gamma, beta, options)
        return output

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        # Transformer Engine saves its delayed-scaling state, and an empty tensor for a bias that is off.
        state_dict.pop(f"{prefix}_extra_state", None)
        for name in (f"{own}bias" for own in self._prefixes):
            if getattr(self, name) is None and prefix + name in state_dict and state_dict[prefix + name].numel() == 0:
                del state_dict[prefix + name]
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _in_type_of(activations: Tensor, bias: Tensor | None) -> Tensor | None:
    """Transformer Engine returns a bias so too, and adding it under autocast then does not widen them."""
    return None if bias is None else bias.to(activations.dtype)


class _OneProduct(_Products):
    in_features: int
    out_features: int
    weight: Parameter
    bias: Parameter | None

    def _make_only_product(
        self, in_features: int, out_features: int, bias: bool, dtype: torch.dtype | None, device: Device | None
    ) -> None:
        _check_sizes(dtype, in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        self._make_product("", (out_features, in_features), bias, dtype, device)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, fp8_format={self.fp8_format}"


class Linear(_OneProduct, torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear`, with all three of its products in MXFP8. "HYBRID" makes the gradients E5M2.

    `fold=False` keeps the products exact on Hopper too, where they are then no faster than BF16.
    """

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
        fold: bool = True,
    ) -> None:
        torch.nn.Module.__init__(self)
        self.init_method, self.return_bias = init_method, return_bias
        self.fp8_format, self.fold = choose(GRAD_FORMATS, fp8_format, "fp8_format"), fold
        self._make_only_product(in_features, out_features, bias, params_dtype, device)
        self.reset_parameters()

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """With `return_bias`, gives the bias beside the output and does not add it.

        `is_first_microbatch=True` keeps the quantized weight, and False uses the kept one.
        """
        weight, bias = self.weight, None if self.return_bias else self.bias
        output = self._multiply(self._activations(input, weight), weight, bias, is_first_microbatch)
        return (output, _in_type_of(output, self.bias)) if self.return_bias else output


class _AfterNorm(_Products):
    """The first product's input is a norm's result, which is quantized as it is made."""

    layer_norm_bias: Parameter | None
    return_layernorm_output: bool

    def _make_norm(self, like: Tensor, normalization: str, eps: float, zero_centered: bool, in_f32: bool) -> None:
        if not torch.finfo(torch.float32).tiny <= eps <= torch.finfo(torch.float32).max:
            raise ValueError(f"eps is {eps!r}, but must be a positive float32")
        self.normalization = choose(dict.fromkeys(("LayerNorm", "RMSNorm")), normalization, "normalization")
        self.eps, self.zero_centered_gamma, self.f32_intermediate = eps, zero_centered, in_f32
        self.layer_norm_weight = Parameter(like.new_empty(like.shape[1]))
        shift = Parameter(like.new_empty(like.shape[1])) if normalization == "LayerNorm" else None
        self.register_parameter("layer_norm_bias", shift)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.constant_(self.layer_norm_weight, 0.0 if self.zero_centered_gamma else 1.0)
        if self.layer_norm_bias is not None:
            torch.nn.init.zeros_(self.layer_norm_bias)

    def _gamma_and_beta(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.layer_norm_weight.to(input.dtype), _in_type_of(input, self.layer_norm_bias)

    def _unfused_norm(self, input: Tensor) -> Tensor:
        gamma, beta = self._gamma_and_beta(input)
        weight = gamma.float() + self.zero_centered_gamma
        if beta is None:
            return torch.rms_norm(input.float(), gamma.shape, weight, self.eps).to(input.dtype)
        return torch.layer_norm(input.float(), gamma.shape, weight, beta.float(), self.eps).to(input.dtype)

    def _norm_and_multiply(self, input: Tensor, weight: Tensor, bias: Tensor | None, is_first: bool | None) -> Tensor:
        if not self.quantizes:
            return self._multiply(self._unfused_norm(input), weight, bias, is_first)
        norm = (self.normalization, self.eps, self.zero_centered_gamma, self.f32_intermediate)
        return self._multiply(input, weight, bias, is_first, *self._gamma_and_beta(input), *norm)

    def _results(self, input: Tensor, output: Tensor, bias: Tensor | None) -> Any:
        results: list[Tensor | None] = [output]
        if self.return_bias:
            results.append(_in_type_of(input, bias))
        if self.return_layernorm_output:
            results.append(self._unfused_norm(input))
        return tuple(results) if len(results) > 1 else output


class LayerNormLinear(_AfterNorm, _OneProduct):
    """A norm, and then a `Linear`."""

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
        fold: bool = True,
        f32_intermediate: bool = False,
    ) -> None:
        super().__init__()
        self.fp8_format, self.fold = choose(GRAD_FORMATS, fp8_format, "fp8_format"), fold
        self.init_method, self.return_bias = init_method, return_bias
        self.return_layernorm_output = return_layernorm_output
        self._make_only_product(in_features, out_features, bias, params_dtype, device)
        self._make_norm(self.weight, normalization, eps, zero_centered_gamma, f32_intermediate)
        self.reset_parameters()

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """Gives the output, then the bias if `return_bias`, then the norm's if `return_layernorm_output`."""
        input, bias = self._activations(input, self.weight), None if self.return_bias else self.bias
        return self._results(input, self._norm_and_multiply(input, self.weight, bias, is_first_microbatch), self.bias)


class LayerNormMLP(_AfterNorm):
    """A norm, a `Linear`, an activation and a second `Linear`."""

    _prefixes = ("fc1_", "fc2_")
    fc1_weight: Parameter
    fc2_weight: Parameter
    fc1_bias: Parameter | None
    fc2_bias: Parameter | None

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        *,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        zero_centered_gamma: bool = False,
        device: Device | None = None,
        fp8_format: str = "E4M3",
        fold: bool = True,
        f32_intermediate: bool = False,
    ) -> None:
        super().__init__()
        _check_sizes(params_dtype, hidden_size=hidden_size, ffn_hidden_size=ffn_hidden_size)
        self.fp8_format, self.fold = choose(GRAD_FORMATS, fp8_format, "fp8_format"), fold
        self.activation = choose(_ACTIVATIONS, activation, "activation")
        self.init_method, self.output_layer_init_method = init_method, output_layer_init_method
        self.return_bias, self.return_layernorm_output = return_bias, return_layernorm_output
        width = ffn_hidden_size * (1 + _ACTIVATIONS[activation][1])
        self._make_product("fc1_", (width, hidden_size), bias, params_dtype, device)
        self._make_product("fc2_", (hidden_size, ffn_hidden_size), bias, params_dtype, device)
        self._make_norm(self.fc1_weight, normalization, eps, zero_centered_gamma, f32_intermediate)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_product("fc2_", self.output_layer_init_method)

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """Gives the output, then fc2's bias if `return_bias`, then the norm's if `return_layernorm_output`."""
        input, bias = self._activations(input, self.fc1_weight), None if self.return_bias else self.fc2_bias
        hidden = self._norm_and_multiply(input, self.fc1_weight, self.fc1_bias, is_first_microbatch)
        function, is_gated = _ACTIVATIONS[self.activation]
        gate, up = hidden.chunk(2, -1) if is_gated else (hidden, None)
        hidden = (function(gate) if up is None else function(gate) * up).to(input.dtype)
        return self._results(input, self._multiply(hidden, self.fc2_weight, bias, is_first_microbatch), self.fc2_bias)

    def extra_repr(self) -> str:
        hidden, width = self.fc2_weight.shape
        return f"{hidden}, {width}, activation={self.activation}, fp8_format={self.fp8_format}"
