"""Decides which of a model's modules each quantized weight of a checkpoint becomes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import Concatenate, MergeModulelist

from .._checkpoint import Checkpoint, StoredWeight
from .._dialects import CARRIED, DIALECTS, OneByOne
from .._float_scales import FP8, SCALE_NAMES, StoredScales, fits_gpu
from .._formats import FORMATS, Expert, Matrix, Part, describe
from .experts import JOINED_STACKS, SEPARATE_STACKS, Call, Experts, describe_experts, is_experts
from .fp8 import FP8_DTYPES, Fp8Experts, Fp8Linear
from .names import ONE_EXPERT, PART_NAMES, Names, parent_of
from .probe import probe_experts, probe_linear
from .source import Original
from .structure import is_read_directly
from .tensor_files import TORCH_TYPES, StoredTensor


class Beside(NamedTuple):
    """What a module's state dict has beside its matrices, by keys and prefixes within the module."""

    dialect: str
    carried: dict[str, Tensor]
    float_scales: dict[str, StoredScales]
    is_reordered: bool = False  # Whether the file has the same names for bytes in another order.
    only_in_file: dict[str, Tensor] | None = None  # What would be carried, if the state dict had a place for it.


class StoredLinear(NamedTuple):
    weight: Matrix
    bias: Tensor | None
    beside: Beside
    bytes: int

    def parts(self) -> list[Part]:
        return [Part(self.weight, self.bias)]


class StoredMoe(NamedTuple):
    experts: list[Expert]
    layer: Experts
    part_names: tuple[str, str, str]
    beside: Beside
    bytes: int

    def parts(self) -> list[Part]:
        return [part for expert in self.experts for part in expert.parts()]


class StoredFp8(NamedTuple):
    build: Callable[[torch.device], torch.nn.Module]
    bytes: int


StoredLayer = StoredLinear | StoredMoe | StoredFp8


def _bytes_of(*matrices: Matrix) -> int:
    return FORMATS[matrices[0].format].bytes_for(sum(matrix.shape[0] * matrix.shape[1] for matrix in matrices))


def _check_shape(name: str, shape: Sequence[int], wanted: Sequence[int]) -> None:
    if list(shape) != list(wanted):
        raise ValueError(f"{name} is {list(shape)}, but the model's config needs {list(wanted)}")


def _module_dialect(weight: StoredWeight) -> str:
    """The dialect of a module's state dict. One that is only read becomes the one whose global scale acts alike."""
    divides, format = weight.matrices[0].divides, weight.matrices[0].format
    if format == FP8:
        return "modelopt"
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

        stacks: dict[str, list[str]] = {}
        for name in checkpoint.names:
            if self._map_expert(name):
                continue
            path = parent_of(self.names.key_of(name)[0] or "")
            if is_experts(model.get_submodule(path)):
                stacks.setdefault(path, []).append(name)
            else:
                self._map_matrix(name)
        for path, names in stacks.items():
            prefixes = parent_of(names[0]), *self.names.prefixes_of_experts(path)
            prefix = next((prefix for prefix in prefixes if self.names.experts_at(prefix) == path), path)
            self._add(path, prefix, self._stacked_experts(path, names))
        tensors.update({name: _LazyDecoded(original) for name, original in self.decoded.items()})

    def _hand_over_taken(self) -> list[str]:
        taken, self._taken = list(dict.fromkeys(self._taken)), []
        return taken

    def _add(self, path: str, prefix: str, layer: StoredLayer) -> None:
        self.layers[path], self.prefixes[path], self.tensor_names[path] = layer, prefix, self._hand_over_taken()

    def _describe_experts(self, path: str) -> Experts:
        layer = describe_experts(self._model.get_submodule(path), path)
        probe_experts(self._model, path, layer)
        self.experts.append(path)
        return layer

    def _map_expert(self, name: str) -> bool:
        """Whether the weight is one expert's, in a module of experts. Its first weight maps the whole module."""
        match = ONE_EXPERT.fullmatch(name)
        path = self.names.experts_at(match[1]) if match else None
        if match and path is not None and is_experts(self._model.get_submodule(path)):
            if path not in self.layers:
                self._check_only_stacked(name)
                self._add(path, match[1], self._experts_one_by_one(path, match[1], match[3]))
            return True
        key, _ = self.names.key_of(name)
        path = self.names.module_of(name)[0] if key is None else parent_of(key)
        if (match or key is None) and path is not None and is_experts(self._model.get_submodule(path)):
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
        return self._is_odd_fp8(name) or not is_read_directly(self._model, path, in_training=False)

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

    def _is_odd_fp8(self, name: str) -> bool:
        """Whether it has float scales, and a type, a K or a tile that the kernels do not take."""
        prefix = name.removesuffix("weight")
        codes, scale = self._tensors.get(name), self._tensors.get(prefix + self._scale_name(prefix))
        if not (codes and scale and codes.get_dtype().startswith("F8") and scale.get_dtype() in ("F32", "BF16", "F16")):
            return False
        try:
            weight = self._checkpoint[name]
        except NotImplementedError:
            return True
        return not fits_gpu(weight.matrices[0].shape, weight.tile)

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
        return (
            self._fp8_linear(name, shape, has_bias)
            if self._is_odd_fp8(name)
            else self._packed_linear(name, shape, has_bias)
        )

    def _packed_linear(self, name: str, shape: Sequence[int], has_bias: bool) -> StoredLinear:
        prefix = name.removesuffix("weight")
        weight = self._take_weight(name, shape)
        bias = self._take_bias(f"{prefix}bias", shape[:1], has_bias)
        (matrix,) = weight.matrices
        beside = Beside(_module_dialect(weight), self._take_carried(prefix), {}, weight.dialect == "comfyui")
        if matrix.format == FP8 and (own := weight.tensors[1].removeprefix(prefix)) in SCALE_NAMES:
            kind = self._stored[prefix + own].kind
            beside.float_scales[""] = StoredScales(own, TORCH_TYPES[kind.dtype], tuple(kind.shape), weight.tile)
        return StoredLinear(matrix, bias, beside, _bytes_of(matrix))

    def _decode(self, name: str) -> None:
        """For a weight that no `nn.Linear` multiplies by as it is stored, such as an embedding or a joined QKV."""
        self._take_carried(name.removesuffix("weight"))
        weight = self._take_weight(name, None)
        tensors = {own: self._stored[own] for own in self._hand_over_taken()}
        self.decoded[name] = Original(list(map(Part, weight.matrices)), tensors, self._model.dtype, weight.is_stack)

    def _odd_fp8_experts(self, prefix: str, layer: Experts, shapes: dict[str, tuple[int, int]]) -> StoredFp8:
        if (activation := layer.activation) is None or layer.call is not Call.ROUTED:
            raise NotImplementedError(f"{prefix} is FP8 that no kernel takes, in experts that only the kernels can run")
        experts = [
            {
                part: self._fp8_linear(f"{prefix}.{id}.{part}.weight", shape, layer.has_bias)
                for part, shape in shapes.items()
            }
            for id in range(layer.experts)
        ]

        def build(device: torch.device) -> Fp8Experts:
            return Fp8Experts(
                [{part: one.build(device) for part, one in parts.items()} for parts in experts], activation
            )

        return StoredFp8(build, sum(one.bytes for parts in experts for one in parts.values()))

    def _experts_one_by_one(self, path: str, prefix: str, part_name: str) -> StoredLayer:
        layer = self._describe_experts(path)
        names = next((names for names in PART_NAMES if part_name in names), PART_NAMES[0])
        if (
            f"{prefix}.{layer.experts}.{names[1]}.weight" in self._quantized
            or f"{prefix}.{layer.experts}.gate_up_proj.weight" in self._quantized
        ):
            raise ValueError(f"{prefix} has more than the {layer.experts} experts that the model's config says")
        # Quark takes gpt-oss's stacks apart by expert, and leaves gate and up as they were.
        is_joined = layer.interleaves and f"{prefix}.0.gate_up_proj.weight" in self._quantized
        inward = dict.fromkeys(names[1 - layer.gated : 2], (layer.intermediate, layer.hidden))
        shapes = layer.shapes() if is_joined else inward | {names[2]: (layer.hidden, layer.intermediate)}
        if not is_joined and all(self._is_odd_fp8(f"{prefix}.0.{part}.weight") for part in shapes):
            return self._odd_fp8_experts(prefix, layer, shapes)
        parts = {
            f"{id}.{part}.": self._packed_linear(f"{prefix}.{id}.{part}.weight", shape, layer.has_bias)
            for id in range(layer.experts)
            for part, shape in shapes.items()
        }
        if len(formats := {part.weight.format for part in parts.values()}) > 1:
            raise NotImplementedError(f"{prefix} mixes {' and '.join(sorted(formats))}, but must have one format")

        def expert(id: int) -> Expert:
            places = layer.places() if is_joined else [(part, slice(None)) for part in shapes]
            own = [(parts[f"{id}.{part}."], rows) for part, rows in places]
            return Expert.from_parts(
                [(one.weight.part(rows), None if one.bias is None else one.bias[rows]) for one, rows in own]
            )

        beside = next(iter(parts.values())).beside._replace(carried={}, float_scales={})
        for key, part in parts.items() if not is_joined else ():
            beside.carried.update({key + name: tensor for name, tensor in part.beside.carried.items()})
            beside.float_scales.update({key + own: form for own, form in part.beside.float_scales.items()})
        size = sum(part.bytes for part in parts.values())
        return StoredMoe(list(map(expert, range(layer.experts))), layer, names, beside, size)

    def _as_stored(self, path: str, layer: Experts, names: list[str]) -> tuple[Experts, dict[str, str]]:
        """The stacks as the files hold them, which transformers would join, split or reorder, and each one's name."""
        stacks: dict[str, str] = {}
        for name in names:
            key, converter = self.names.key_of(name)
            steps = {type(step).__name__ for step in converter.operations} if converter else set()
            if other := steps - {"Chunk", "Concatenate", "Interleave", "Transpose"}:
                raise NotImplementedError(f"{name} is quantized, but transformers must apply {min(other)} to it")
            own = str(key).removeprefix(f"{path}.")
            if "Concatenate" in steps:
                own = "gate_proj" if "gate_proj" in name else "up_proj"
            stacks["gate_up_proj" if "Chunk" in steps else own] = name
            layer = layer._replace(interleaves=layer.interleaves or "Interleave" in steps)
        layouts = [layer.stacks, *((JOINED_STACKS, SEPARATE_STACKS) if layer.gated else ())]
        found = [own for own in layouts if stacks.keys() == set(own)]
        if not found:
            raise NotImplementedError(f"{path} has only {' and '.join(stacks)} quantized, but must have one format")
        return layer._replace(stacks=found[0]), stacks

    def _stacks_of(self, stored: Experts, names: dict[str, str]) -> dict[str, Sequence[Matrix]]:
        """Under one scale, FP8 is quantized as it lies, and only the shapes tell which way that is."""
        weights = {own: self._take_weight(name, None) for own, name in names.items()}
        is_turned = all(
            (weight.matrices[0].format, weight.matrices[0].shape, weight.tile) == (FP8, shape[::-1], shape[::-1])
            for weight, shape in ((weights[own], shape) for own, shape in stored.shapes().items())
        ) and (stored.is_transposed or stored.stacks == JOINED_STACKS)
        stacks: dict[str, Sequence[Matrix]] = {}
        for own, shape in stored.shapes().items():
            stacks[own] = [matrix.transpose() if is_turned else matrix for matrix in weights[own].matrices]
            _check_shape(
                names[own],
                [len(stacks[own])] * weights[own].is_stack + [*stacks[own][0].shape],
                (stored.experts, *shape),
            )
        return stacks

    def _stacked_experts(self, path: str, found: list[str]) -> StoredMoe:
        layer = self._describe_experts(path)
        stored, names = self._as_stored(path, layer, found)
        stacks = self._stacks_of(stored, names)
        biases = {
            own: self._take_bias(f"{names[own]}_bias", (layer.experts, rows), layer.has_bias)
            for own, (rows, _) in stored.shapes().items()
        }

        def expert(id: int) -> Expert:
            places = [(stacks[own][id], biases[own], rows) for own, rows in stored.places()]
            return Expert.from_parts(
                [(matrix.part(rows), None if bias is None else bias[id, rows]) for matrix, bias, rows in places]
            )

        carried: dict[str, Tensor] = {}
        for own, name in names.items():
            prefix = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
            carried |= {f"{own}_{key}": tensor for key, tensor in self._take_carried(prefix).items()}
        # A module's state dict has stacks only in gpt-oss's layout. A save copies any others from the checkpoint.
        down = self._checkpoint[names["down_proj"]]
        dialect = _module_dialect(down)
        beside = Beside(dialect, {}, {}, only_in_file=carried)
        is_gpt_oss = layer.interleaves and layer.activation is not None
        if is_gpt_oss and (down.dialect == "gpt-oss" or (down.matrices[0].format, dialect) == ("nvfp4", "modelopt")):
            dialect = "gpt-oss" if down.dialect == "gpt-oss" else "modelopt-gpt-oss"
            beside = Beside(dialect, carried, {})
        size = _bytes_of(*(matrix for stack in stacks.values() for matrix in stack))
        return StoredMoe(list(map(expert, range(layer.experts))), layer, PART_NAMES[0], beside, size)
