"""Decides which of a model's modules each quantized weight of a checkpoint becomes."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from .._activations import ExpertActivation
from .._checkpoint import Checkpoint, StoredMatrix
from .._dialects import CARRIED
from .._formats import FORMATS, Expert, Matrix, describe
from .._ops import dequantize
from .experts import PART_NAMES, Experts, describe_experts, is_experts
from .fp8 import FP8_DTYPES, SCALE_NAMES, Fp8Experts, Fp8Linear
from .structure import is_read_directly

ONE_EXPERT = re.compile(rf"(.*)\.(\d+)\.({'|'.join(name for names in PART_NAMES for name in names)})\.weight")


class LinearClaim(NamedTuple):
    weight: Matrix
    bias: Tensor | None
    dialect: str
    carried: dict[str, Tensor]
    bytes: int


class MoeClaim(NamedTuple):
    experts: list[Expert]
    activation: ExpertActivation
    part_names: tuple[str, str, str]
    dialect: str
    carried: dict[str, Tensor]
    bytes: int


class Fp8Claim(NamedTuple):
    build: Callable[[torch.device], torch.nn.Module]
    bytes: int


Claim = LinearClaim | MoeClaim | Fp8Claim


def _bytes_of(*matrices: Matrix) -> int:
    layout = FORMATS[matrices[0].format]
    values = sum(matrix.shape[0] * matrix.shape[1] for matrix in matrices)
    return values // layout.per_byte + values // layout.block


def _check_shape(name: str, shape: Sequence[int], wanted: Sequence[int]) -> None:
    if list(shape) != list(wanted):
        raise ValueError(f"{name} is {list(shape)}, but the model's config needs {list(wanted)}")


class Claims:
    """Takes the quantized weights' tensors out of `tensors`, which leaves those that transformers can load."""

    def __init__(self, model: Any, checkpoint: Checkpoint, tensors: dict[str, Any]) -> None:
        self._model, self._checkpoint, self._tensors = model, checkpoint, tensors
        self._quantized = set(checkpoint.names)
        self._modules = dict(model.named_modules())
        self._renamings = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)]
        self._decoded: dict[str, Tensor] = {}
        self.by_module: dict[str, Claim] = {}
        self.dropped: list[str] = []  # Scales for activations that the saved weight will have no place for.

        stacks: dict[str, dict[str, str]] = {}
        for name in checkpoint.names:
            path, own = self._place_of(name)
            module = self._modules.get(path)
            if module is not None and is_experts(module):
                stacks.setdefault(path, {})[own] = name
            elif type(module) is torch.nn.Linear and self._can_replace(path, name):
                self.by_module[path] = self._linear(
                    name, (module.out_features, module.in_features), module.bias is not None
                )
            elif module is not None:
                self._decode(name)
            elif match := ONE_EXPERT.fullmatch(name):
                self._experts_one_by_one(match[1], match[3])
        for path, names in stacks.items():
            self.by_module[path] = self._stacked_experts(path, names)
        # Without its scales, transformers must not see what is left. If the model needs it, it will be found missing.
        self.unclaimed = {name: tensors.pop(name) for name in checkpoint.names if name in tensors}
        tensors.update(self._decoded)

    def _can_replace(self, path: str, name: str) -> bool:
        if f"{path}.weight" in self._model.all_tied_weights_keys:
            return False
        return self._is_fp8(name) or not is_read_directly(self._model, path, in_training=False)

    def _place_of(self, key: str) -> tuple[str, str]:
        """The module's path in the model, and the tensor's own name."""
        path, _, own = rename_source_key(key, self._renamings, [])[0].rpartition(".")
        base = f"{self._model.base_model_prefix}."
        return next((p for p in (path, base + path, path.removeprefix(base)) if p in self._modules), path), own

    def _take(self, key: str) -> Tensor:
        if key not in self._tensors:
            raise ValueError(f"the checkpoint has no tensor {key}")
        tensor: Tensor = self._tensors.pop(key)[...]
        return tensor

    def _take_bias(self, key: str, shape: Sequence[int], is_needed: bool) -> Tensor | None:
        if not is_needed:
            if key in self._tensors:
                raise ValueError(f"the checkpoint has {key}, but the model's config says that there is no such bias")
            return None
        bias = self._take(key)
        _check_shape(key, bias.shape, shape)
        return bias

    def _take_carried(self, prefix: str) -> dict[str, Tensor]:
        return {name: self._take(prefix + name).clone() for name in CARRIED if prefix + name in self._tensors}

    def _take_matrices(self, name: str, shape: Sequence[int] | None) -> tuple[list[StoredMatrix], str]:
        """And the name of the codes' tensor."""
        if name not in self._quantized:
            state = "is not quantized, as the layer's other weights are" if name in self._tensors else "is missing"
            raise ValueError(f"{name} {state}")
        weight = self._checkpoint[name]
        if shape is not None:
            _check_shape(name, [len(weight.matrices)] * weight.is_stack + [*weight.matrices[0].shape], shape)
        for key in weight.tensors:
            self._tensors.pop(key, None)
        return weight.matrices, weight.tensors[0]

    def _scale_name(self, prefix: str) -> str:
        return next((own for own in SCALE_NAMES if prefix + own in self._tensors), SCALE_NAMES[0])

    def _is_fp8(self, name: str) -> bool:
        prefix = name.removesuffix("weight")
        weight, scale = self._tensors.get(name), self._tensors.get(prefix + self._scale_name(prefix))
        return bool(
            weight and scale and weight.get_dtype().startswith("F8") and scale.get_dtype() in ("F32", "BF16", "F16")
        )

    def _fp8_linear(self, name: str, shape: Sequence[int], has_bias: bool) -> Fp8Claim:
        prefix = name.removesuffix("weight")
        tensors = {own: self._take(prefix + own) for own in ("weight", self._scale_name(prefix))}
        tensors |= self._take_carried(prefix)
        _check_shape(name, tensors["weight"].shape, shape)
        if (bias := self._take_bias(f"{prefix}bias", shape[:1], has_bias)) is not None:
            tensors["bias"] = bias
        if tensors["weight"].dtype not in FP8_DTYPES:
            raise NotImplementedError(f"{name} is {describe(tensors['weight'])}, which is not supported")
        for other in ("pre_quant_scale", "weight_zero_point", "weight_g_idx", *SCALE_NAMES):
            if prefix + other in self._tensors:
                raise NotImplementedError(f"{prefix}{other} is not supported, and {name} would be wrong without it")
        return Fp8Claim(lambda device: Fp8Linear(prefix[:-1], tensors, device), tensors["weight"].numel())

    def _linear(self, name: str, shape: Sequence[int], has_bias: bool) -> LinearClaim | Fp8Claim:
        if self._is_fp8(name):
            return self._fp8_linear(name, shape, has_bias)
        prefix = name.removesuffix("weight")
        (weight,), codes = self._take_matrices(name, shape)
        bias = self._take_bias(f"{prefix}bias", shape[:1], has_bias)
        dialect = "compressed-tensors" if codes.endswith("_packed") else "modelopt"
        return LinearClaim(weight, bias, dialect, self._take_carried(prefix), _bytes_of(weight))

    def _decode(self, name: str) -> None:
        """For a weight that is not multiplied by, such as an embedding, or not by an nn.Linear."""
        prefix = name.removesuffix("weight")
        self.dropped += [prefix + key for key in self._take_carried(prefix)]
        is_stack = self._checkpoint[name].is_stack
        values = [dequantize(matrix.to("cpu"), self._model.dtype) for matrix in self._take_matrices(name, None)[0]]
        self._decoded[name] = torch.stack(values) if is_stack else values[0]

    def _experts_one_by_one(self, prefix: str, part_name: str) -> None:
        path, _ = self._place_of(f"{prefix}.weight")
        if path in self.by_module or path not in self._modules or not is_experts(self._modules[path]):
            return
        layer = describe_experts(self._modules[path], path)
        names = next(names for names in PART_NAMES if part_name in names)
        if f"{prefix}.{layer.experts}.{names[0]}.weight" in self._quantized:
            raise ValueError(f"{prefix} has more than the {layer.experts} experts that the model's config says")
        inward = layer.intermediate, layer.hidden
        shapes = dict(zip(names, (inward, inward, inward[::-1]), strict=True))
        parts = {
            f"{id}.{part}.": self._linear(f"{prefix}.{id}.{part}.weight", shape, layer.has_bias)
            for id in range(layer.experts)
            for part, shape in shapes.items()
        }
        formats = {part.weight.format if isinstance(part, LinearClaim) else "fp8" for part in parts.values()}
        if len(formats) > 1:
            raise NotImplementedError(f"{prefix} mixes {' and '.join(sorted(formats))}, but must have one format")
        size = sum(part.bytes for part in parts.values())
        if formats == {"fp8"}:
            builds = [part.build for part in parts.values() if isinstance(part, Fp8Claim)]

            def build(device: torch.device) -> Fp8Experts:
                linears = (build_one(device) for build_one in builds)
                return Fp8Experts(
                    [{name: next(linears) for name in names} for _ in range(layer.experts)], layer.activation
                )

            self.by_module[path] = Fp8Claim(build, size)
            return
        packed = {key: part for key, part in parts.items() if isinstance(part, LinearClaim)}
        carried = {key + name: tensor for key, part in packed.items() for name, tensor in part.carried.items()}
        flat = list(packed.values())
        triples = zip(flat[0::3], flat[1::3], flat[2::3], strict=True)
        experts = [Expert(g.weight, u.weight, d.weight, g.bias, u.bias, d.bias) for g, u, d in triples]
        self.by_module[path] = MoeClaim(experts, layer.activation, names, flat[0].dialect, carried, size)

    def _stack(self, name: str, layer: Experts, rows: int, cols: int) -> tuple[list[StoredMatrix], Any, str]:
        matrices, codes = self._take_matrices(name, (layer.experts, rows, cols))
        bias = self._take_bias(f"{name}_bias", (layer.experts, rows), layer.has_bias)
        return matrices, bias, codes

    def _stacked_experts(self, path: str, names: dict[str, str]) -> MoeClaim:
        layer = describe_experts(self._modules[path], path)
        if names.keys() != {"gate_up_proj", "down_proj"}:
            raise NotImplementedError(f"{path} has only {' and '.join(names)} quantized, but must have one format")
        gate_up, first, codes = self._stack(names["gate_up_proj"], layer, 2 * layer.intermediate, layer.hidden)
        down, second, _ = self._stack(names["down_proj"], layer, layer.hidden, layer.intermediate)
        experts = []
        for id in range(layer.experts):
            biases = [first[id, layer.gate_rows], first[id, layer.up_rows], second[id]] if layer.has_bias else []
            experts.append(
                Expert(gate_up[id].part(layer.gate_rows), gate_up[id].part(layer.up_rows), down[id], *biases)
            )

        # Only gpt-oss's stacks are written back as stacks.
        dialect = "compressed-tensors" if codes.endswith("_packed") else "modelopt"
        carried: dict[str, Tensor] = {}
        for own, name in names.items():
            carried |= {f"{own}_{key}": tensor for key, tensor in self._take_carried(f"{name}_").items()}
        if layer.gate_rows.step == 2 and (codes.endswith("_blocks") or down[0].format == "nvfp4"):
            dialect = "gpt-oss" if codes.endswith("_blocks") else "modelopt-gpt-oss"
        else:
            self.dropped += [f"{path}.{key}" for key in carried]
            carried = {}
        return MoeClaim(experts, layer.activation, PART_NAMES[0], dialect, carried, _bytes_of(*gate_up, *down))
