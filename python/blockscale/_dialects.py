"""How a module's matrices are spelled in a state dict. Files are read by the library, which knows more spellings."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._float_scales import FP8, StoredScales, repeated
from ._formats import FORMATS, Part, Quantized, describe
from ._library import TABLES

# What may lie beside a weight without changing its values. These are kept for saving, and not used.
CARRIED = tuple(TABLES["carried_tensors"])
# For each dialect that we write, and each format that it holds: the recipes, and the names of the tensors.
WRITTEN: dict[str, dict[str, Any]] = {row["name"]: row["formats"] for row in TABLES["dialects"]}


def recipe_for(dialect: str, format: str, dtype: torch.dtype) -> str:
    """The recipe by which that dialect's producer quantizes weights of that type."""
    return str(WRITTEN[dialect][format]["recipe_for_bf16" if dtype == torch.bfloat16 else "recipe"])


def _tensor_names(dialect: str, format: str) -> tuple[str, ...]:
    """Of the codes, the scales and any global scale."""
    return tuple(filter(None, (WRITTEN[dialect][format][key] for key in ("codes", "scales", "global_scale"))))


def stored_dtypes(format: str) -> tuple[torch.dtype, torch.dtype]:
    """Of codes and scales, as the producers write them."""
    layout = FORMATS[format]
    return (
        layout.code_dtype if layout.per_byte == 1 else torch.uint8,
        layout.scale_dtype if format == "nvfp4" else torch.uint8,
    )


def _stored(weight: Quantized) -> tuple[Tensor, Tensor]:
    codes, scales = stored_dtypes(weight.format)
    return weight.codes.view(codes), weight.scales.view(scales)


@dataclasses.dataclass(frozen=True)
class OneByOne:
    """Each matrix has tensors of its own, under a prefix such as "3.up_proj."."""

    dialect: str
    float_scales: Mapping[str, StoredScales] = dataclasses.field(default_factory=dict)  # By prefix, for FP8.

    @property
    def divides(self) -> bool:
        return bool(WRITTEN[self.dialect]["nvfp4"]["global_scale_divides"])

    def _stored_scales(self, prefix: str) -> StoredScales:
        return self.float_scales.get(prefix, StoredScales())

    def _keys(self, prefix: str, format: str) -> list[str]:
        names = ("weight", self._stored_scales(prefix).name) if format == FP8 else _tensor_names(self.dialect, format)
        return [prefix + name for name in names]

    def keys(self, prefixes: Sequence[str], formats: Sequence[str], has_bias: bool) -> list[str]:
        pairs = zip(prefixes, formats, strict=True)
        return [key for prefix, format in pairs for key in self._keys(prefix, format) + [f"{prefix}bias"] * has_bias]

    def _tensors(self, prefix: str, weight: Quantized) -> list[Tensor]:
        if weight.format == FP8:
            return [weight.codes.view(FORMATS[FP8].code_dtype), self._stored_scales(prefix).write(weight.scales)]
        shape = WRITTEN[self.dialect][weight.format]["global_scale_shape"]
        return [*_stored(weight), *([] if weight.global_scale is None else [weight.global_scale.reshape(shape)])]

    def write(self, prefixes: Sequence[str], parts: Sequence[Part]) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for prefix, part in zip(prefixes, parts, strict=True):
            weight = part.weight.to("cpu")
            state.update(zip(self._keys(prefix, weight.format), self._tensors(prefix, weight), strict=True))
            if part.bias is not None:
                state[f"{prefix}bias"] = part.bias
        return state

    def read(self, prefixes: Sequence[str], formats: Sequence[str], state: Mapping[str, Tensor]) -> list[Part]:
        def read_one(prefix: str, format: str) -> Part:
            codes, scales, *scale = (state[key] for key in self._keys(prefix, format))
            if format == FP8 and (tile := self._stored_scales(prefix).tile) and scales.is_floating_point():
                scales = repeated(scales, codes.shape, tile) if tile[1] % FORMATS[FP8].block == 0 else scales
            weight = Quantized(format, codes, scales, scale[0] if scale else None, self.divides and bool(scale))
            return Part(weight, state.get(f"{prefix}bias"))

        return list(map(read_one, prefixes, formats))


@dataclasses.dataclass(frozen=True)
class Stacks:
    """gpt-oss's experts, in two stacks. The first alternates the rows of gate and up."""

    format: str
    suffixes: tuple[str, ...]  # Of the codes, the scales and any global scale.
    divides = False

    def keys(self, prefixes: Sequence[str], formats: Sequence[str], has_bias: bool) -> list[str]:
        suffixes = self.suffixes + ("_bias",) * has_bias
        return [stack + suffix for stack in ("gate_up_proj", "down_proj") for suffix in suffixes]

    def write(self, prefixes: Sequence[str], parts: Sequence[Part]) -> dict[str, Tensor]:
        return self._write("gate_up_proj", parts[0::3], parts[1::3]) | self._write("down_proj", parts[2::3])

    def _write(self, name: str, *halves: Sequence[Part]) -> dict[str, Tensor]:
        def stack(tensors: list[Tensor]) -> Tensor:
            return torch.unflatten(torch.stack(tensors), 0, (-1, len(halves))).transpose(1, 2).flatten(1, 2)

        parts = [part for expert in zip(*halves, strict=True) for part in expert]
        weights = [part.weight.to("cpu") for part in parts]
        codes, scales = stack([weight.codes for weight in weights]), stack([weight.scales for weight in weights])
        if self.format == "mxfp4":
            tensors = [codes.unflatten(-1, (-1, 16)), scales]
        else:
            each = torch.stack([w.global_scale for w in weights if w.global_scale is not None]).view(-1, len(halves))
            if (each != each[:, :1]).any():
                raise ValueError("this dialect has one global scale for gate and up, but these weights have two")
            one_or_each = each[0, 0] if each.min() == each.max() else each[:, 0]
            tensors = [codes.mT, scales.view(torch.float8_e4m3fn).mT, one_or_each]
        state = {name + suffix: tensor.contiguous() for suffix, tensor in zip(self.suffixes, tensors, strict=True)}
        if biases := [part.bias for part in parts if part.bias is not None]:
            state[f"{name}_bias"] = stack(biases).contiguous()
        return state

    def read(self, prefixes: Sequence[str], formats: Sequence[str], state: Mapping[str, Tensor]) -> list[Part]:
        experts = len(prefixes) // 3
        order = [("gate_up_proj", slice(0, None, 2)), ("gate_up_proj", slice(1, None, 2)), ("down_proj", slice(None))]
        return [self._read(state, name, expert, experts, rows) for expert in range(experts) for name, rows in order]

    def _read(self, state: Mapping[str, Tensor], name: str, expert: int, experts: int, rows: slice) -> Part:
        codes, scales, *scale = (state[name + suffix] for suffix in self.suffixes)
        bias = state.get(f"{name}_bias")
        for tensor, rank in ((codes, 3 if scale else 4), (scales, 3), (bias, 2)):
            if tensor is not None and (tensor.dim() != rank or len(tensor) != experts):
                raise ValueError(f"{name} has a tensor of {describe(tensor)}, but must stack {experts} experts")
        if scale:
            one = scale[0].flatten().expand(experts)[expert]
            weight = Quantized(self.format, codes[expert].mT, scales[expert].mT, one)
        else:
            weight = Quantized(self.format, codes[expert].flatten(1), scales[expert])
        return Part(weight.part(rows), None if bias is None else bias[expert, rows])


# ModelOpt names a stack's codes as the stack itself, and its scales as a linear layer's.
_MODELOPT_STACK_SUFFIXES = ("", *(f"_{name}" for name in _tensor_names("modelopt", "nvfp4")[1:]))

DIALECTS: dict[str, OneByOne | Stacks] = {
    "modelopt": OneByOne("modelopt"),
    "compressed-tensors": OneByOne("compressed-tensors"),
    "gpt-oss": Stacks("mxfp4", _tensor_names("gpt-oss", "mxfp4")),
    "modelopt-gpt-oss": Stacks("nvfp4", _MODELOPT_STACK_SUFFIXES),
}
