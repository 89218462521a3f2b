"""Decides which of a model's modules each quantized weight of a checkpoint becomes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import Concatenate, MergeModulelist

from .._activations import ExpertActivation
from .._checkpoint import Checkpoint, StoredWeight
from .._dialects import CARRIED, DIALECTS, OneByOne
from .._formats import FORMATS, Expert, Matrix, Part, describe
from .experts import STACK_NAMES, Experts, describe_experts, is_experts
from .fp8 import FP8_DTYPES, SCALE_NAMES, Fp8Experts, Fp8Linear
from .names import ONE_EXPERT, PART_NAMES, Names, parent_of
from .probe import probe_experts, probe_linear
from .source import Original
from .structure import is_read_directly
from .tensor_files import StoredTensor


class StoredLinear(NamedTuple):
    weight: Matrix
    bias: Tensor | None
    dialect: str
    carried: dict[str, Tensor]
    bytes: int

    def parts(self) -> list[Part]:
        return [Part(self.weight, self.bias)]


class StoredMoe(NamedTuple):
    experts: list[Expert]
    activation: ExpertActivation
    part_names: tuple[str, str, str]
    dialect: str
    carried: dict[str, Tensor]
    bytes: int

    def parts(self) -> list[Part]:
        return [part for expert in self.experts for part in map(Part, expert[:3], expert[3:])]


class StoredFp8(NamedTuple):
    build: Callable[[torch.device], torch.nn.Module]
    bytes: int


StoredLayer = StoredLinear | StoredMoe | StoredFp8


def _bytes_of(*matrices: Matrix) -> int:
    layout = FORMATS[matrices[0].format]
    values = sum(matrix.shape[0] * matrix.shape[1] for matrix in matrices)
    return values // layout.per_byte + values // layout.block


def _check_shape(name: str, shape: Sequence[int], wanted: Sequence[int]) -> None:
    if list(shape) != list(wanted):
        raise ValueError(f"{name} is {list(shape)}, but the model's config needs {list(wanted)}")


def _module_dialect(weight: StoredWeight) -> str:
    """The dialect of a module's state dict. One that is only read becomes the one whose global scale acts alike."""
    divides, format = weight.matrices[0].divides, weight.matrices[0].format
    fitting = [
        name
        for name, spelling in DIALECTS.items()
        if isinstance(spelling, OneByOne) and (not FORMATS[format].has_global_scale or spelling.divides == divides)
    ]
    return weight.dialect if weight.dialect in fitting else fitting[0]


class _LazyDecoded:
    """transformers reads this as it reads a tensor of a file, when that tensor's turn comes."""

    def __init__(self, original: Original) -> None:
        self._original = original

    def __getitem__(self, index: Any) -> Tensor:
        return self._original.decode()[index]


class ModuleMapping:
    """Takes the quantized weights' tensors out of `tensors`, which leaves those that transformers can load."""

    def __init__(
        self, model: Any, checkpoint: Checkpoint, tensors: dict[str, Any], stored: dict[str, StoredTensor]
    ) -> None:
        self._model, self._checkpoint, self._tensors, self._stored = model, checkpoint, tensors, stored
        self._quantized = set(checkpoint.names)
        self._taken: list[str] = []
        self.names = Names(model, model.state_dict())
        self.layers: dict[str, StoredLayer] = {}  # This and the next two are by the module's path.
        self.prefixes: dict[str, str] = {}
        self.tensor_names: dict[str, list[str]] = {}
        self.experts: list[str] = []  # The paths of the layers that are experts.
        self.decoded: dict[str, Original] = {}
        self.unused: dict[str, tuple[str, str]] = {}  # The format and dialect of each weight that fits no module.
        self.unused_tensors: list[str] = []

        stacks: dict[str, dict[str, str]] = {}
        for name in checkpoint.names:
            path, own = self.names.module_of(name)
            if path is not None and is_experts(model.get_submodule(path)) and own in STACK_NAMES:
                stacks.setdefault(path, {})[own] = name
            elif not self._map_expert(name):
                self._map_matrix(name)
        for path, names in stacks.items():
            layer, prefix = self._stacked_experts(path, names), parent_of(names["down_proj"])
            self._add(path, prefix if self.names.module_at(prefix) == path else path, layer)
        tensors.update({name: _LazyDecoded(original) for name, original in self.decoded.items()})

    def _hand_over_taken(self) -> list[str]:
        taken, self._taken = list(dict.fromkeys(self._taken)), []
        return taken

    def _add(self, path: str, prefix: str, layer: StoredLayer) -> None:
        self.layers[path], self.prefixes[path], self.tensor_names[path] = layer, prefix, self._hand_over_taken()

    def _describe_experts(self, path: str) -> Experts:
        module = self._model.get_submodule(path)
        layer = describe_experts(module, path)
        probe_experts(module, path, layer)
        self.experts.append(path)
        return layer

    def _map_expert(self, name: str) -> bool:
        """Whether the weight is part of a module of experts. Its first weight maps the whole module."""
        match = ONE_EXPERT.fullmatch(name)
        path = self.names.module_at(match[1]) if match else None
        if match and path is not None and is_experts(self._model.get_submodule(path)):
            if path not in self.layers:
                self._check_only_stacked(name)
                self._add(path, match[1], self._experts_one_by_one(path, match[1], match[3]))
            return True
        key, _ = self.names.key_of(name)
        path = self.names.module_of(name)[0] if key is None else parent_of(key)
        if path is not None and is_experts(self._model.get_submodule(path)):
            self._describe_experts(path)
            raise NotImplementedError(f"{name} is quantized, but transformers must rearrange it to make {path}")
        return False

    def _check_only_stacked(self, name: str) -> None:
        converter = self.names.key_of(name)[1]
        for step in converter.operations if converter else ():
            if not isinstance(step, MergeModulelist | Concatenate):
                raise NotImplementedError(
                    f"{name} is quantized, but transformers must apply {type(step).__name__} to it"
                )

    def _map_matrix(self, name: str) -> None:
        key, converter = self.names.key_of(name)
        if key is None:
            self._set_aside(name)
            return
        path, module = parent_of(key), self._model.get_submodule(parent_of(key))
        if converter is None and type(module) is torch.nn.Linear and self._can_replace(path, name):
            probe_linear(module, path)
            layer = self._linear(name, module.weight.shape, module.bias is not None)
            self._add(path, parent_of(name), layer)
        else:
            self._decode(name)

    def _set_aside(self, name: str) -> None:
        """transformers must not see codes without their scales. If the model needs them, they will be missing."""
        try:
            weight = self._checkpoint[name]
            self.unused[name], tensors = (weight.matrices[0].format, weight.dialect), weight.tensors
        except NotImplementedError:
            self.unused[name], tensors = ("fp8", "modelopt"), [name]
        self.unused_tensors += [own for own in tensors if self._tensors.pop(own, None) is not None]

    def _can_replace(self, path: str, name: str) -> bool:
        tied = self._model.all_tied_weights_keys
        if not name.endswith(".weight") or f"{path}.weight" in (*tied, *tied.values()):
            return False
        return self._is_fp8(name) or not is_read_directly(self._model, path, in_training=False)

    def _take(self, key: str) -> Tensor:
        if key not in self._tensors:
            raise ValueError(f"the checkpoint has no tensor {key}")
        self._taken.append(key)
        tensor: Tensor = self._tensors.pop(key)[...]
        return tensor

    def _take_bias(self, key: str, shape: Sequence[int], is_needed: bool) -> Tensor | None:
        if not is_needed:
            if key in self._tensors:
                raise ValueError(f"the checkpoint has {key}, but the model's config says that there is no such bias")
            return None
        bias = self._take(key).clone()
        _check_shape(key, bias.shape, shape)
        return bias

    def _take_carried(self, prefix: str) -> dict[str, Tensor]:
        return {name: self._take(prefix + name).clone() for name in CARRIED if prefix + name in self._tensors}

    def _take_weight(self, name: str, shape: Sequence[int] | None) -> StoredWeight:
        if name not in self._quantized:
            state = "is not quantized, as the layer's other weights are" if name in self._tensors else "is missing"
            raise ValueError(f"{name} {state}")
        weight = self._checkpoint[name]
        if shape is not None:
            _check_shape(name, [len(weight.matrices)] * weight.is_stack + [*weight.matrices[0].shape], shape)
        for key in weight.tensors:
            self._tensors.pop(key, None)
        self._taken += weight.tensors
        return weight

    def _scale_name(self, prefix: str) -> str:
        return next((own for own in SCALE_NAMES if prefix + own in self._tensors), SCALE_NAMES[0])

    def _is_fp8(self, name: str) -> bool:
        prefix = name.removesuffix("weight")
        weight, scale = self._tensors.get(name), self._tensors.get(prefix + self._scale_name(prefix))
        return bool(
            weight and scale and weight.get_dtype().startswith("F8") and scale.get_dtype() in ("F32", "BF16", "F16")
        )

    def _fp8_linear(self, name: str, shape: Sequence[int], has_bias: bool) -> StoredFp8:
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
        return StoredFp8(lambda device: Fp8Linear(prefix[:-1], tensors, device), tensors["weight"].numel())

    def _linear(self, name: str, shape: Sequence[int], has_bias: bool) -> StoredLinear | StoredFp8:
        if self._is_fp8(name):
            return self._fp8_linear(name, shape, has_bias)
        prefix = name.removesuffix("weight")
        weight = self._take_weight(name, shape)
        bias = self._take_bias(f"{prefix}bias", shape[:1], has_bias)
        (matrix,) = weight.matrices
        return StoredLinear(matrix, bias, _module_dialect(weight), self._take_carried(prefix), _bytes_of(matrix))

    def _decode(self, name: str) -> None:
        """For a weight that no `nn.Linear` multiplies by as it is stored, such as an embedding or a joined QKV."""
        self._take_carried(name.removesuffix("weight"))
        weight = self._take_weight(name, None)
        tensors = {own: self._stored[own] for own in self._hand_over_taken()}
        self.decoded[name] = Original(list(map(Part, weight.matrices)), tensors, self._model.dtype, weight.is_stack)

    def _experts_one_by_one(self, path: str, prefix: str, part_name: str) -> StoredLayer:
        layer = self._describe_experts(path)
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
        formats = {part.weight.format if isinstance(part, StoredLinear) else "fp8" for part in parts.values()}
        if len(formats) > 1:
            raise NotImplementedError(f"{prefix} mixes {' and '.join(sorted(formats))}, but must have one format")
        size = sum(part.bytes for part in parts.values())
        if formats == {"fp8"}:
            builds = [part.build for part in parts.values() if isinstance(part, StoredFp8)]

            def build(device: torch.device) -> Fp8Experts:
                linears = (build_one(device) for build_one in builds)
                return Fp8Experts(
                    [{name: next(linears) for name in names} for _ in range(layer.experts)], layer.activation
                )

            return StoredFp8(build, size)
        packed = {key: part for key, part in parts.items() if isinstance(part, StoredLinear)}
        carried = {key + name: tensor for key, part in packed.items() for name, tensor in part.carried.items()}
        flat = list(packed.values())
        triples = zip(flat[0::3], flat[1::3], flat[2::3], strict=True)
        experts = [Expert(g.weight, u.weight, d.weight, g.bias, u.bias, d.bias) for g, u, d in triples]
        return StoredMoe(experts, layer.activation, names, flat[0].dialect, carried, size)

    def _stack(self, name: str, layer: Experts, rows: int, cols: int) -> tuple[StoredWeight, Any]:
        weight = self._take_weight(name, (layer.experts, rows, cols))
        return weight, self._take_bias(f"{name}_bias", (layer.experts, rows), layer.has_bias)

    def _stacked_experts(self, path: str, names: dict[str, str]) -> StoredMoe:
        layer = self._describe_experts(path)
        if names.keys() != set(STACK_NAMES):
            raise NotImplementedError(f"{path} has only {' and '.join(names)} quantized, but must have one format")
        stack, first = self._stack(names["gate_up_proj"], layer, 2 * layer.intermediate, layer.hidden)
        down_stack, second = self._stack(names["down_proj"], layer, layer.hidden, layer.intermediate)
        gate_up, down = stack.matrices, down_stack.matrices
        experts = []
        for id in range(layer.experts):
            biases = [first[id, layer.gate_rows], first[id, layer.up_rows], second[id]] if layer.has_bias else []
            experts.append(
                Expert(gate_up[id].part(layer.gate_rows), gate_up[id].part(layer.up_rows), down[id], *biases)
            )

        carried: dict[str, Tensor] = {}
        for own, name in names.items():
            carried |= {f"{own}_{key}": tensor for key, tensor in self._take_carried(f"{name}_").items()}
        # A module's state dict has stacks only in gpt-oss's layout. A save copies any others from the checkpoint.
        dialect = _module_dialect(stack)
        if layer.gate_rows.step == 2 and (
            stack.dialect == "gpt-oss" or (down[0].format, dialect) == ("nvfp4", "modelopt")
        ):
            dialect = "gpt-oss" if stack.dialect == "gpt-oss" else "modelopt-gpt-oss"
        else:
            carried = {}
        return StoredMoe(experts, layer.activation, PART_NAMES[0], dialect, carried, _bytes_of(*gate_up, *down))
