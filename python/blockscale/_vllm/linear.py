"""Linear layers. vLLM's own loaders cut and fuse the checkpoint's tensors."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.parameter import ModelWeightParameter, PerTensorScaleParameter

from .._modules import QuantLinear
from .staging import Arrivals, InputScales, Options, Scheme, retire, take

_ALIGNMENT = 256
_method_at: "weakref.WeakValueDictionary[int, BlockscaleLinearMethod]" = weakref.WeakValueDictionary()


def _linear(input: Tensor, handle: Tensor, out_features: int) -> Tensor:
    outputs: list[Tensor] = [piece(input) for piece in _method_at[handle.data_ptr()].pieces]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)


# vLLM keeps compiled graphs on disk, and uses them for any weights of that model. So a graph may hold nothing that the
# weights' values decide, such as their layout or the number of pieces. It holds their address, as a tensor of one byte.
_library = torch.library.Library("blockscale_vllm", "DEF")
_library.define("linear(Tensor input, Tensor handle, int out_features) -> Tensor")
_library.impl("linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake("blockscale_vllm::linear", lambda input, _, size: input.new_empty(*input.shape[:-1], size))


def _in_one_storage(pieces: list[QuantLinear]) -> Tensor:
    if len(pieces) == 1:
        return pieces[0].packed
    sizes = [-(-len(piece.packed) // _ALIGNMENT) * _ALIGNMENT for piece in pieces]
    whole = pieces[0].packed.new_empty(sum(sizes))
    for piece, room in zip(pieces, whole.split(sizes), strict=True):
        piece.packed = room[: len(piece.packed)].copy_(piece.packed)
    return whole


@register_weight_loader_v2_supported_method
class BlockscaleLinearMethod(LinearMethodBase):
    def __init__(self, scheme: Scheme, options: Options) -> None:
        self.scheme, self._options = scheme, options
        self._packed: Tensor | None = None
        self._input_scales = InputScales(options, "input_scale")
        # One for each run of fused layers that share a global scale: as both producers write them, just one.
        self.pieces: list[QuantLinear] = []

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self._sizes, self._dtype = output_partition_sizes, params_dtype
        self._arrivals = Arrivals(self._sizes)
        layer.input_size_per_partition = input_size_per_partition
        names, load = self.scheme.names(), attributes["weight_loader"]
        for name, data in zip(names, self.scheme.zeros(sum(self._sizes), input_size_per_partition), strict=False):
            parameter = ModelWeightParameter(
                data=data, input_dim=1, output_dim=0, weight_loader=self._loader(name, load)
            )
            layer.register_parameter(name, parameter)
        for name in names[2:]:
            data = torch.zeros(len(self._sizes), dtype=torch.float32)
            layer.register_parameter(name, PerTensorScaleParameter(data=data, weight_loader=self._loader(name, load)))
        for name in InputScales.NAMES:
            data = torch.empty(0, dtype=torch.float32)
            layer.register_parameter(name, PerTensorScaleParameter(data=data, weight_loader=self._scale_loader(name)))
        for name in names:
            self.scheme.choose_dummy_values(name, getattr(layer, name))

    def _loader(self, name: str, load: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(load)
        def load_bytes(param: Tensor, loaded_weight: Tensor, *args: Any, **options: Any) -> None:
            load(param, self.scheme.as_staged(name, loaded_weight), *args, **options)
            self._arrivals.note(name, args[0] if args else options.get("loaded_shard_id", options.get("shard_id")))

        return load_bytes

    def _scale_loader(self, name: str) -> Callable[..., None]:
        def load(param: Tensor, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
            self._input_scales.note("input_scale", name, loaded_weight)

        return load

    def process_weights_after_loading(self, layer: Any) -> None:
        """Runs again when weights are reloaded, and then replaces them in place."""
        staged = {name: take(getattr(layer, name), self._packed) for name in self.scheme.names()}
        if self.pieces or not self._options.is_dummy:
            self._arrivals.check(layer.prefix, staged, began_as_zeros=not self.pieces)
        codes, scales, *rest = staged.values()
        global_scales = rest[0].tolist() if rest else [None] * len(self._sizes)
        runs = itertools.groupby(zip(global_scales, self._sizes, strict=True), lambda pair: pair[0])
        weights, start = [], 0
        for scale, members in runs:
            rows = slice(start, start + sum(size for _, size in members))
            value = None if scale is None else torch.tensor(scale, dtype=torch.float32, device="cpu")
            weights.append(self.scheme.weight(codes[rows], scales[rows], value))
            start = rows.stop
        options: dict[str, Any] = {"dtype": self._dtype, "activations": self._options.activations}
        options |= self._input_scales.take(layer.prefix)
        if self._packed is None:
            self.pieces = [QuantLinear.from_weights(weight, device=codes.device, **options) for weight in weights]
            self._packed = _in_one_storage(self.pieces)
            self._handle, _method_at[self._packed.data_ptr()] = self._packed[:1].detach(), self
        elif [weight.shape[0] for weight in weights] == [piece.out_features for piece in self.pieces]:
            for piece, weight in zip(self.pieces, weights, strict=True):
                piece.set_weights(weight)
        else:
            raise ValueError(f"{layer.prefix}: the new weights share their global scales otherwise than the old")
        retire([getattr(layer, name) for name in self.scheme.names()[:2]], self._packed)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        output: Tensor = torch.ops.blockscale_vllm.linear(x, self._handle, sum(self._sizes))
        return output if bias is None else output + bias
