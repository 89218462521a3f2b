"""The few FP8 layers that no kernel takes: E5M2, an odd K, or scales for small groups. Each call decodes them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._activations import ExpertActivation
from .._float_scales import SCALE_NAMES, repeated, tile_of
from .._formats import describe
from .._packed_module import SpelledState

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


class Fp8Linear(SpelledState):
    """Holds each of the layer's tensors as bytes, which `to(dtype)` leaves alone."""

    def __init__(self, name: str, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        super().__init__()
        self._scale_name = next(key for key in SCALE_NAMES if key in tensors)
        weight, scale = tensors["weight"], tensors[self._scale_name]
        self.out_features, self.in_features = weight.shape
        tile = tile_of(weight.shape, scale.shape)
        if tile is None or not (scale.float().isfinite() & (scale.float() >= 0)).all():
            raise ValueError(
                f"{name}.{self._scale_name} is {describe(scale)}, but must tile {describe(weight)} with numbers"
            )
        self._tile = tile
        self._kinds = {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}
        for key, tensor in tensors.items():
            self.register_buffer(f"{key}_bytes", tensor.flatten().view(torch.uint8).to(device, copy=True), False)

    @property
    def device(self) -> torch.device:
        return self.get_buffer("weight_bytes").device

    def _tensor(self, key: str) -> Tensor:
        dtype, shape = self._kinds[key]
        return self.get_buffer(f"{key}_bytes").view(dtype).view(shape)

    def decoded(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        scale = repeated(self._tensor(self._scale_name), (self.out_features, self.in_features), self._tile, block=1)
        bias = self._tensor("bias").to(dtype) if "bias" in self._kinds else None
        return (self._tensor("weight").float() * scale).to(dtype), bias

    def forward(self, input: Tensor) -> Tensor:
        return torch.nn.functional.linear(input, *self.decoded(input.dtype))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: self._tensor(key) for key in self._kinds})

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *lists: Any) -> None:
        *_, missing_keys, unexpected_keys, error_msgs = lists
        unexpected_keys.extend(key for key in state_dict if key.removeprefix(prefix) not in self._kinds)
        for key, kind in self._kinds.items():
            if (new := state_dict.get(prefix + key)) is None:
                missing_keys.append(prefix + key)
            elif (new.dtype, new.shape) != kind:
                error_msgs.append(f"{prefix}{key} is {describe(new)}, but must be {describe(self._tensor(key))}")
            else:
                self._tensor(key).copy_(new)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"


class Fp8Experts(torch.nn.ModuleList):
    """Runs one expert at a time."""

    _beside_swiglu: Mapping[str, Any] = {}  # A module that was pickled without these has the defaults.

    def __init__(self, experts: Sequence[Mapping[str, torch.nn.Module]], activation: ExpertActivation) -> None:
        super().__init__(torch.nn.ModuleDict(parts) for parts in experts)
        self.swiglu, self._beside_swiglu = activation.swiglu, activation._asdict()

    @property
    def gated(self) -> bool:
        return bool(self._beside_swiglu.get("gated", True))

    def forward(self, input: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        activation = ExpertActivation(**{**self._beside_swiglu, "swiglu": self.swiglu})
        output = torch.zeros_like(input, dtype=torch.float32)
        for id in topk_ids.unique().tolist():
            if 0 <= id < len(self):
                *inward, down = self[id].children()
                tokens, slots = torch.where(topk_ids == id)
                rows = down(activation.apply([linear(input[tokens]) for linear in inward]))
                output.index_add_(0, tokens, rows.float() * topk_weights[tokens, slots, None])
        return output.to(input.dtype)
