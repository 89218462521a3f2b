"""Routed experts. vLLM's own loader tells dialects apart by the names of its classes, so each parameter has ours."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

from .._activations import FUNCTIONS, ExpertActivation, Situ, Swiglu
from .._formats import FORMATS, Expert, describe
from .._modules import MoE
from . import interfaces
from .staging import InputScales, Options, Scheme, retire, take

# Where gate, up and down lie in the two stacks. Gate and up alternate, as in gpt-oss's files.
PLACES = {"w1": ("w13", slice(0, None, 2)), "w3": ("w13", slice(1, None, 2)), "w2": ("w2", slice(None))}
# vLLM gives the one matrix before an activation without a gate as w1.
UNGATED_PLACES = {"w1": ("w13", slice(None)), "w2": ("w2", slice(None))}
_SOFTMAX_ROUTERS = (RoutingMethodType.Default, RoutingMethodType.Renormalize, RoutingMethodType.RenormalizeNaive)
# A larger batch may be padded to a graph's size, and only vLLM's router keeps the padding from the experts.
_MOST_UNPADDED_TOKENS = 2


def _function_of(layer: Any) -> ExpertActivation:
    activation, limit, alpha, beta = layer.activation.value, layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    if activation == "swigluoai":
        return ExpertActivation(
            swiglu=Swiglu(1.702 if alpha is None else alpha, limit or 7.0, 1.0 if beta is None else beta)
        )
    if activation == "swigluoai_uninterleave":
        return ExpertActivation(swiglu=Swiglu(1.0 if alpha is None else alpha, limit or math.inf, beta or 0.0))
    if alpha is None and beta is None:
        if activation == "swiglustep":
            return ExpertActivation(swiglu=Swiglu(limit=limit or 7.0), clamp_after=True)
        if activation == "situ" and not limit:
            config = layer.moe_config
            return ExpertActivation(
                "situ", situ=Situ(config.activation_situ_beta, max(config.activation_situ_linear_beta or 0, 0))
            )
        if activation == "relu2_no_mul" and not limit:
            return ExpertActivation("relu2", gated=False)
        if activation in FUNCTIONS and (activation == "silu" or not limit):  # vLLM clamps only SiLU.
            return ExpertActivation(activation, Swiglu(limit=limit or math.inf))
    raise NotImplementedError(f"{layer.layer_name} has the activation {activation}, which blockscale does not")


def _activation_of(layer: Any) -> ExpertActivation:
    return _function_of(layer)._replace(weights_on_input=bool(layer.apply_router_weight_on_input))


def _has_plain_softmax_router(layer: Any) -> bool:
    config = layer.moe_config
    if any(getattr(config, name) for name in interfaces.NEEDS_VLLMS_ROUTER) or config.dp_size > 1:
        return False
    has_more = layer.use_grouped_topk or layer.custom_routing_function or layer.e_score_correction_bias is not None
    is_softmax = config.routing_method in _SOFTMAX_ROUTERS and layer.scoring_func == "softmax"
    return is_softmax and not has_more and layer.routed_scaling_factor == 1


class BlockscaleMoEMethod(FusedMoEMethodBase):
    def __init__(self, scheme: Scheme, options: Options, moe_config: Any) -> None:
        interfaces.require(moe_config, interfaces.OF_MOE_CONFIG)
        super().__init__(moe_config)
        self.scheme, self._options = scheme, options
        self.experts: MoE | None = None
        self._loaded: set[tuple[int, str, str]] = set()
        self._input_scales = InputScales(options, "input_scale", "hidden_scale")
        self._takes_logits = False

    @property
    def is_monolithic(self) -> bool:
        return self._takes_logits

    def maybe_roundup_sizes(self, hidden_size: int, intermediate: int, *args: Any, **options: Any) -> tuple[int, int]:
        """A rank's share becomes whole blocks. What lies past the checkpoint's end stays zeros."""
        block = FORMATS[self.scheme.format].block
        return hidden_size, -(-intermediate // block) * block

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def _names(self) -> list[str]:
        return self.scheme.names() + ["bias"] * self.moe.has_bias

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        interfaces.require(layer, interfaces.OF_EXPERTS)
        # With two routers, a token's weights would depend on its batch.
        on_gpu = torch.get_default_device().type == "cuda"
        self._takes_logits = on_gpu and not envs.VLLM_BATCH_INVARIANT and _has_plain_softmax_router(layer)
        self._activation, self._dtype, self._count = _activation_of(layer), params_dtype, num_experts
        self._places = PLACES if self._activation.gated else UNGATED_PLACES
        width, inward = intermediate_size_per_partition, len(self._places) - 1
        for stack, rows, cols, parts in [("w13", inward * width, hidden_size, inward), ("w2", hidden_size, width, 1)]:
            tensors = self.scheme.zeros(num_experts, rows, cols)
            tensors += [torch.zeros(num_experts, parts, dtype=torch.float32)] * (self.scheme.format == "nvfp4")
            tensors += [torch.zeros(num_experts, rows, dtype=torch.float32)] * self.moe.has_bias
            unused = [(name, torch.empty(0)) for name in InputScales.NAMES]
            for name, tensor in [*zip(self._names(), tensors, strict=True), *unused]:
                parameter: Any = torch.nn.Parameter(tensor, requires_grad=False)
                parameter.weight_loader = self._loader(layer, stack, name)
                self.scheme.choose_dummy_values(name, parameter)
                layer.register_parameter(f"{stack}_{name}", parameter)

    def _loader(self, layer: Any, stack: str, name: str) -> Callable[..., bool]:
        def load(
            param: Tensor,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str | None,
            expert_id: int | None,
            return_success: bool = False,
        ) -> bool:
            if name in InputScales.NAMES:
                self._input_scales.note("input_scale" if stack == "w13" else "hidden_scale", name, loaded_weight)
                return True
            source = self.scheme.as_staged(name, loaded_weight)
            if expert_id is None:  # gpt-oss: a whole stack, already cut for this rank.
                self._fill(param.data, source, weight_name, whole=False)
                shards = [shard for shard, place in self._places.items() if place[0] == stack]
                self._loaded.update((id, shard, name) for id in range(self._count) for shard in shards)
                return True
            if shard_id not in self._places:
                raise NotImplementedError(f"{weight_name} comes as {shard_id}, which blockscale cannot load")
            local = layer._map_global_expert_id_to_local_expert_id(expert_id)
            if local >= 0:
                self._load_share(param.data[local, self._places[shard_id][1]], source, name, stack, weight_name)
                self._loaded.add((local, shard_id, name))
            return bool(local >= 0)

        load.supports_moe_loading = True  # type: ignore[attr-defined]
        return load

    def _load_share(self, target: Tensor, source: Tensor, name: str, stack: str, weight_name: str) -> None:
        rank = self.moe.tp_rank
        if name in self.scheme.names()[2:]:
            source = source.flatten()
        elif stack == "w2" and name == "bias":  # The ranks' outputs are summed.
            source = source if rank == 0 else torch.zeros_like(source)
        elif self.moe.tp_size > 1:
            axis = 0 if stack == "w13" else 1
            own = slice(rank * target.shape[axis], (rank + 1) * target.shape[axis])
            source = source[own] if axis == 0 else source[:, own]
        self._fill(target, source, weight_name, whole=self.moe.tp_size == 1)

    @staticmethod
    def _fill(target: Tensor, source: Tensor, weight_name: str, whole: bool) -> None:
        window = target[tuple(map(slice, source.shape))] if source.dim() == target.dim() and not whole else target
        if window.shape != source.shape:
            raise ValueError(f"{weight_name} is {describe(source)}, but the layer has room for {list(target.shape)}")
        if window.shape != target.shape:
            target.zero_()  # A reload starts from uninitialised memory.
        window.copy_(source)

    def process_weights_after_loading(self, layer: Any) -> None:
        """Runs again when weights are reloaded, and then replaces them in place."""
        wanted = {(id, shard, name) for id in range(self._count) for shard in self._places for name in self._names()}
        is_made_up = self._options.is_dummy and self.experts is None
        if (missing := wanted - self._loaded) and not is_made_up:
            id, shard, name = min(missing)
            raise ValueError(f"{layer.layer_name}: the checkpoint has no {name} for {shard} of this rank's expert {id}")
        self._loaded.clear()
        packed = None if self.experts is None else self.experts.packed
        parameters = {stack: [getattr(layer, f"{stack}_{name}") for name in self._names()] for stack in ("w13", "w2")}
        stacks = {stack: [take(parameter, packed) for parameter in own] for stack, own in parameters.items()}
        # For each of an expert's matrices, and each of its tensors: every expert's.
        columns = [[tensor[:, rows].unbind() for tensor in stacks[stack]] for stack, rows in self._places.values()]

        def expert(id: int) -> Expert:
            parts = [[each[id] for each in matrix] for matrix in columns]
            biases = [part.pop() if self.moe.has_bias else None for part in parts]
            return Expert.from_parts(
                [(self.scheme.weight(*part), bias) for part, bias in zip(parts, biases, strict=True)]
            )

        experts = [expert(id) for id in range(self._count)]
        options: dict[str, Any] = {"dtype": self._dtype, "activations": self._options.activations}
        options |= self._input_scales.take(layer.layer_name)
        if self.experts is None:
            self.experts = MoE.from_weights(experts, **options, **self._activation.options())
        else:
            self.experts.set_weights(experts)
        retire([*parameters["w13"][:2], *parameters["w2"][:2]], self.experts.packed)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """This rank's part of the routed sum. vLLM adds the shared experts."""
        assert self.experts is not None
        if layer.expert_map is not None:
            topk_ids = layer.expert_map[topk_ids].where(topk_ids >= 0, -1)
        output: Tensor = self.experts(x, topk_ids, topk_weights)
        return output

    def apply_monolithic(self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None) -> Tensor:
        assert self.experts is not None
        if len(x) <= _MOST_UNPADDED_TOKENS:
            return self.experts.from_logits(x, router_logits, layer.top_k, renormalize=layer.renormalize)
        return self.apply(layer, x, *fused_topk(x, router_logits, layer.top_k, layer.renormalize)[:2])
