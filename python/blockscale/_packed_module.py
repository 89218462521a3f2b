"""What the modules share: packed weights that move, save and load as ordinary ones do."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import _static_scales
from ._dialects import CARRIED, DIALECTS, OneByOne, Stacks
from ._float_scales import FP8, SCALE_NAMES, StoredScales
from ._formats import FORMAT_NAMES, Device, Part, Quantized, choose, format_of
from ._packing import ACTIVATIONS, MoeSpec, Packed, Spec, declare, make_plan, pack

Module = TypeVar("Module", bound="PackedModule")

_unpacks_for_state_dict = contextvars.ContextVar("unpacks_for_state_dict", default=True)


@contextlib.contextmanager
def without_packed_state() -> Iterator[None]:
    """PEFT picks an adapter out of the whole state dict, which would unpack every weight into host memory."""
    token = _unpacks_for_state_dict.set(False)
    try:
        yield
    finally:
        _unpacks_for_state_dict.reset(token)


def common_fields(
    format: str, dtype: torch.dtype, bias: bool, activations: str | None, **scales: float | None
) -> dict[str, Any]:
    """The fields that both kinds of spec have."""
    number, input_quant = format_of(format).number, ACTIVATIONS[choose(ACTIVATIONS, activations, "activations")]
    fields = {"format": number, "dtype": dtype, "has_bias": bool(bias), "activations": input_quant}
    return fields | _static_scales.checked(activations, **scales)


def refuse_adapter(keys: Iterable[str], known: Collection[str], prefix: str) -> None:
    """Refuses an adapter's key under `prefix` whose next part is not `known`. PEFT loads without `strict`."""
    for key in (one.removeprefix(prefix) for one in keys if one.startswith(prefix)):
        if "lora_" in key and key.partition(".")[0] not in known:
            raise NotImplementedError(
                f"{prefix}{key} is an adapter's, but that packed layer has no adapter that takes it; the adapter's "
                "config must target the layer, by the names that transformers gives it"
            )


class _AnyStateName:
    """Has every attribute that a part of a state dict's key could name."""

    def __getattr__(self, name: str) -> "_AnyStateName":
        if name.startswith("_"):
            raise AttributeError(name)
        return self


class _EveryNameToStandIn(dict[str, str]):
    def get(self, name: str, default: Any = None) -> str:
        return "_state_stand_in"


class SpelledState(torch.nn.Module):
    """A module whose state dict has a checkpoint's keys, which are not the names of its attributes."""

    _state_stand_in = _AnyStateName()

    def _fqn_modifiers(self) -> dict[str, str]:
        """torch.distributed.checkpoint looks up each key of a state dict as an attribute, on the object named here."""
        return _EveryNameToStandIn()


class PackedModule(SpelledState):
    packed: Tensor
    _float_scales: Mapping[str, StoredScales] = {}  # By prefix: the form in which FP8's scales came.

    def __init__(self, spec: Spec, prefixes: Sequence[str], device: Device | None, dialect: str | None) -> None:
        """`prefixes` name the matrices in the state dict."""
        super().__init__()
        self.dialect = None if dialect is None else choose(DIALECTS, dialect, "dialect")
        self._prefixes = tuple(prefixes)
        self._bias_dtype = spec.dtype
        self._carried: dict[str, Tensor] = {}
        self._clear(spec, torch.empty(0, device=device).device)
        if self.dialect is not None and not self._can_spell(self.dialect):
            raise ValueError(f"dialect is {dialect!r}, which is only for some layers of experts in one format")

    @property
    def format(self) -> str:
        return FORMAT_NAMES[self._spec.format]

    @property
    def dtype(self) -> torch.dtype:
        """Of the input and the output."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self.packed.device

    def _hold(self, spec: Spec, packed: Tensor, tag: int) -> None:
        self.register_buffer("packed", packed, persistent=False)
        self._spec = spec
        self._dtype = spec.dtype  # Quicker to reach.
        self._tag = tag  # 0 while there are no weights.
        self._key = declare(spec, packed.device, tag)

    def _clear(self, spec: Spec, device: torch.device) -> None:
        """On the meta device the buffer has about its real size, for those who plan where layers go."""
        size = 0
        make_plan(spec, torch.device("cpu") if device.type == "meta" else device)
        if device.type == "meta":
            for (rows, cols), layout in zip(spec.shapes(), map(format_of, spec.formats()), strict=True):
                size += rows * layout.bytes_for(cols)
        self._hold(spec, torch.empty(size, dtype=torch.uint8, device=device), 0)

    def _has_weights(self) -> bool:
        return self._tag != 0

    def _weights(self, top_k: int = 4) -> Packed:
        if not self._has_weights():
            raise RuntimeError("the module has no weights yet; call set_weights or load_state_dict")
        return Packed(self._spec, self.packed, self._tag, top_k)

    def _names(self) -> list[str]:
        return [f"{prefix}weight" for prefix in self._prefixes]

    def _set_parts(self, parts: Sequence[Part], dialect: str | None = None) -> None:
        if len(parts) != len(self._prefixes):
            raise ValueError(f"{len(parts)} matrices were given, but the module has {len(self._prefixes)}")
        if self.device.type == "meta":
            raise ValueError("the module is on the meta device; call to_empty first")
        divides = [getattr(part.weight, "divides", False) for part in parts]
        kinds = set(zip(divides, self._spec.formats(), strict=True))
        senses = {sense for sense, format in kinds if format_of(format).has_global_scale}
        dialect = self.dialect or dialect or ("compressed-tensors" if any(divides) else "modelopt")
        if senses - {DIALECTS[dialect].divides}:
            wanted = "divide" if DIALECTS[dialect].divides else "multiply"
            raise ValueError(f"dialect is {dialect!r}, so every global scale must {wanted}; choose its recipe")
        if self._has_weights():
            self._weights().replace(parts, self._names())
        else:
            self._hold(self._spec, *pack(self._spec, self.device, parts, self._names()))
        self.dialect = dialect
        self._bias_dtype = next((part.bias.dtype for part in parts if part.bias is not None), self.dtype)

    def _parts(self, device: Device = "cpu") -> list[tuple[Quantized, Tensor | None]]:
        weights = self._weights()
        divides = DIALECTS[self.dialect or "modelopt"].divides
        parts = (weights.unpack(index, divides, device) for index in range(len(self._prefixes)))
        return [(weight, None if bias is None else bias.to(self._bias_dtype)) for weight, bias in parts]

    def _autocast(self, input: Tensor) -> Tensor:
        return input.to(self.dtype) if torch.is_autocast_enabled(input.device.type) else input

    def _apply(self: Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Module:
        """`to`, `cuda` and the like. Each device and type has its own layout, so the weights are packed again."""
        target = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        spec = self._spec._replace(dtype=target.dtype)
        if (spec, target.device) != (self._spec, self.device):
            if self._has_weights() and not target.is_meta:
                parts = [Part(*part) for part in self._parts(target.device)]
                self._hold(spec, *pack(spec, target.device, parts, self._names()))
            else:
                self._clear(spec, target.device)
        packed = self._buffers.pop("packed")
        try:
            super()._apply(fn, recurse)  # This converts whatever a user has added to the module.
        finally:
            self._buffers["packed"] = packed
        return self

    def __getstate__(self) -> dict[str, Any]:
        buffers = {name: buffer for name, buffer in self._buffers.items() if name != "packed"}
        # A tensor stands for the device, so that torch.load's map_location moves the module too.
        state = self.__dict__ | {"_buffers": buffers, "_device": self.packed.new_zeros(1)}
        del state["_tag"], state["_key"]
        return state | {"_portable": self._parts() if self._has_weights() else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        parts, place = state.pop("_portable"), state.pop("_device")
        device = place.device if isinstance(place, Tensor) else place  # Format version 1 stored the device itself.
        super().__setstate__(state)
        self._clear(self._spec, device)
        if parts is not None and device.type != "meta":
            self._set_parts([Part(*part) for part in parts])

    def _can_spell(self, dialect: str) -> bool:
        spelling, spec = DIALECTS[dialect], self._spec
        if not isinstance(spelling, Stacks):
            return True
        return (
            spelling.format == self.format and isinstance(spec, MoeSpec) and spec.gated and not spec.shared_intermediate
        )

    def _spelling(self, dialect: str, float_scales: Mapping[str, StoredScales] | None = None) -> OneByOne | Stacks:
        spelling = DIALECTS[dialect]
        if isinstance(spelling, Stacks):
            return spelling
        return dataclasses.replace(spelling, float_scales=float_scales or self._float_scales)

    def _keys(self, dialect: str, float_scales: Mapping[str, StoredScales] | None = None) -> list[str]:
        return self._spelling(dialect, float_scales).keys(self._prefixes, self._spec.formats(), self._spec.has_bias)

    def _spell(self, parts: Sequence[Part]) -> dict[str, Tensor]:
        """The state dict that the module would have with these weights."""
        return self._spelling(self.dialect or "modelopt").write(self._prefixes, parts)

    def _float_scales_in(self, state: Mapping[str, Tensor]) -> dict[str, StoredScales]:
        found = dict(self._float_scales)
        for prefix, format, shape in zip(self._prefixes, self._spec.formats(), self._spec.shapes(), strict=True):
            for name in SCALE_NAMES if format == FP8 else ():
                if (scales := state.get(prefix + name)) is not None:
                    found[prefix] = found.get(prefix, StoredScales()).like(name, scales, shape)
        return found

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.dialect is not None and self._has_weights() and _unpacks_for_state_dict.get():
            state = self._spell([Part(*part) for part in self._parts()])
            destination.update({prefix + key: tensor for key, tensor in (state | self._carried).items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Tensor],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state = {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
        # PyTorch loads whatever a user has added to the module.
        added = {*self._parameters, *self._buffers, *self._modules} - {"packed"}
        refuse_adapter(state_dict, added, prefix)
        plain = {prefix + key: state.pop(key) for key in list(state) if key.partition(".")[0] in added}
        super()._load_from_state_dict(plain, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        dialect = self.dialect or max(
            filter(self._can_spell, DIALECTS), key=lambda name: len(state.keys() & self._keys(name))
        )
        float_scales = self._float_scales_in(state)
        keys = dict.fromkeys(self._keys(dialect, float_scales))
        carried = {key: tensor.to("cpu", copy=True) for key, tensor in state.items() if key.endswith(CARRIED)}
        unexpected_keys.extend(prefix + key for key in state if key not in keys and key not in carried)
        missing = [prefix + key for key in keys if key not in state]
        missing_keys.extend(missing)
        if missing:
            if len(missing) < len(keys):
                error_msgs.append(f"{missing[0]} is missing, and a packed module's tensors load only all together")
            return
        try:
            held = {name: scale for name in _static_scales.OPTIONS if (scale := getattr(self._spec, name, 0))}
            _static_scales.refuse_others(carried, self._carried, held, self._prefixes[-1].strip(".").split(".")[-1])
            if self.device.type == "meta" and local_metadata.get("assign_to_params_buffers"):
                self._clear(self._spec, state[next(iter(keys))].device)
            known = {key: state[key] for key in keys}
            self._set_parts(
                self._spelling(dialect, float_scales).read(self._prefixes, self._spec.formats(), known), dialect
            )
        except ValueError as error:
            error_msgs.append(f"in {prefix.rstrip('.') or 'the module'}: {error}")
        else:
            self._carried, self._float_scales = carried, float_scales
