"""Packed experts whose products are separate grouped GEMMs, so that other code can run between them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from .._dispatch import Dispatch, grouped_mm_type, zero_where_empty
from .._formats import Expert, Part
from .._modules import GroupedLinear, MoE, with_device
from .._packed_module import SpelledState, refuse_adapter
from .._packing import ACTIVATIONS
from .._rows import activate
from .experts import Experts
from .gates import own_activation, with_config_constants
from .structure import SET_BY_ACCELERATE, bare_copy

_ROW_ALIGNMENT = 8  # grouped_mm needs rows of whole 16 bytes.


class LowRank(NamedTuple):
    """An adapter of one stack. It adds `scale * b[e] @ a[e]` to expert e's matrix."""

    a: Tensor  # [experts, rank, in]
    b: Tensor  # [experts, out, rank]
    scale: float
    targets: Mapping[int, slice]  # For each product that the stack holds, its rows there.

    def product(self, rows: Tensor, ends: Tensor) -> Tensor:
        extra, dtype = -self.a.shape[1] % _ROW_ALIGNMENT, grouped_mm_type(rows)
        padded = pad(self.a, (0, 0, 0, extra)), pad(self.b, (0, extra))
        a, b = (zero_where_empty(factor.to(dtype), ends).contiguous() for factor in padded)
        narrow = grouped_mm(rows.to(dtype), a.mT, offs=ends)
        return grouped_mm(narrow * self.scale, b.mT, offs=ends).to(rows.dtype)


def _name_by_expert(module: "SplitExperts", state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for at in range(len(module.products)):
        inner = f"{prefix}products.{at}."
        for key in [key for key in state if key.startswith(inner)]:
            state[prefix + key.removeprefix(inner)] = state.pop(key)


class SplitExperts(SpelledState):
    """Its state dict names the matrices as `MoE`'s does."""

    _weighs_input = False

    def _make_products(self, experts: Sequence[Expert], part_names: Sequence[str], **options: Any) -> None:
        self.gated = experts[0].gate is not None
        self._part_names = part_names[-2 - self.gated :]
        self.products: Any = torch.nn.ModuleList()
        of_down = {"input_scale": options.pop("hidden_scale", None)}
        for name, parts in zip(
            self._part_names, zip(*(expert.parts() for expert in experts), strict=True), strict=True
        ):
            first, bias = parts[0]
            rows, cols = first.shape
            own = with_device(first, options | (of_down if name == part_names[-1] else {}))
            product = GroupedLinear(len(parts), cols, rows, bias is not None, format=first.format, **own)
            product._prefixes = tuple(f"{id}.{name}." for id in range(len(parts)))
            product._set_parts(parts)
            self.products.append(product)
        self._register_state_dict_hook(_name_by_expert)

    @property
    def format(self) -> str:
        return str(self.products[0].format)

    @property
    def dialect(self) -> str:
        return str(self.products[0].dialect)

    @property
    def dtype(self) -> torch.dtype:
        return self.products[0].dtype  # type: ignore[no-any-return]

    @property
    def device(self) -> torch.device:
        return self.products[0].device  # type: ignore[no-any-return]

    def _keys(self, dialect: str) -> list[str]:
        return [key for product in self.products for key in product._keys(dialect)]

    def _spell(self, parts: Sequence[Part]) -> dict[str, Tensor]:
        states = [product._spell(parts[at :: len(self.products)]) for at, product in enumerate(self.products)]
        return {key: tensor for state in states for key, tensor in state.items()}

    def _parts(self, device: torch.device) -> list[Any]:
        """In `MoE`'s order."""
        by_expert = zip(*(product._parts(device) for product in self.products), strict=True)
        return [part for parts in by_expert for part in parts]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        refuse_adapter(state_dict, self._modules, prefix)
        for key in [key for key in state_dict if key.startswith(prefix)]:
            id, _, rest = key.removeprefix(prefix).partition(".")
            if id.isdigit() and (name := rest.partition(".")[0]) in self._part_names:
                state_dict[f"{prefix}products.{self._part_names.index(name)}.{id}.{rest}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _activate(self, products: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def _after_down(self, rows: Tensor, slots: Dispatch) -> Tensor:
        return rows

    def _multiply(
        self, which: Sequence[int], rows: Tensor, slots: Dispatch, updates: Sequence[LowRank]
    ) -> list[Tensor]:
        results = {at: self.products[at](rows, slots.sizes) for at in which}
        for update in updates:
            if update.targets.keys() <= results.keys():
                change = update.product(rows, slots.ends())
                results |= {at: results[at] + change[:, own] for at, own in update.targets.items()}
        return list(results.values())

    def forward(
        self, input: Tensor, topk_ids: Tensor, topk_weights: Tensor, *, updates: Sequence[LowRank] = ()
    ) -> Tensor:
        *inward, down = range(len(self.products))
        slots = Dispatch(topk_ids, self.products[0].groups)
        rows = slots.gather(self.products[0]._autocast(input))
        products = self._multiply(inward, rows, slots, updates)
        if self._weighs_input:
            factors, topk_weights = slots.of_slots(topk_weights), torch.ones_like(topk_weights)
            products = [product * factors for product in products]
        (rows,) = self._multiply([down], self._activate(products).to(self.dtype), slots, updates)
        return slots.combine(self._after_down(rows, slots), topk_weights).to(self.dtype).view(input.shape)


class GroupedExperts(SplitExperts):
    """It runs the code of the module that it replaces, and has that module's other attributes and children."""

    def __init__(
        self, original: Any, layer: Experts, experts: Sequence[Expert], part_names: Sequence[str], **options: Any
    ) -> None:
        super().__init__()
        vars(self).update(
            {name: value for name, value in with_config_constants(original).items() if name not in vars(self)}
        )
        for name in SET_BY_ACCELERATE:
            vars(self).pop(name, None)
        stacks = layer.tensor_names()
        self._parameters.update({name: value for name, value in original._parameters.items() if name not in stacks})
        self._buffers.update(original._buffers)
        self._non_persistent_buffers_set.update(original._non_persistent_buffers_set)
        self._modules.update(original._modules)
        self._kind, self._interleaves = type(original), layer.interleaves
        self._make_products(experts, part_names, **options)

    def _activate(self, products: Sequence[Tensor]) -> Tensor:
        return own_activation(self, self._kind, products, self._interleaves)

    def _after_down(self, rows: Tensor, slots: Dispatch) -> Tensor:
        if getattr(self, "has_post_expert_norm", False):
            rows = self._kind._apply_post_expert_norm(self, rows, slots.experts_of_rows())
        return rows


def every_expert(input: Tensor, weights: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The routing by which each token takes all experts."""
    shape = (*input.shape[:-1], experts)
    return torch.arange(experts, dtype=torch.int32, device=input.device).expand(shape), weights.reshape(shape)


def keep_beside(module: MoE | SplitExperts, carried: Mapping[str, Tensor], float_scales: Mapping[str, Any]) -> None:
    """Gives the module what the checkpoint had beside each matrix, so that its state dict has that too."""
    if isinstance(module, MoE):
        module._carried, module._float_scales = dict(carried), float_scales
        return
    for product in module.products:
        product._carried = {key: tensor for key, tensor in carried.items() if key.startswith(product._prefixes)}
        product._float_scales = float_scales


class UnfusedMoE(SplitExperts):
    """A `MoE` while it has adapters, whose terms must be added before the activation. Its weights are packed anew."""

    def __init__(self, fused: MoE) -> None:
        super().__init__()
        spec = fused._spec
        self._activation, self._weighs_input = spec.activation(), spec.weights_on_input
        self._make_products(
            [Expert.from_parts(parts) for parts in spec.by_expert(fused._parts(fused.device))],
            [prefix.split(".")[1] for prefix in fused._prefixes[: spec.matrices_per_expert]],
            dtype=fused.dtype,
            activations=next(name for name, number in ACTIVATIONS.items() if number == spec.activations),
            input_scale=spec.input_scale or None,
            hidden_scale=spec.hidden_scale or None,
        )
        keep_beside(self, fused._carried, fused._float_scales)
        vars(self)["_emptied"] = _without_weights(fused, fused.dtype, fused.device)  # It is no child.

    def _activate(self, products: Sequence[Tensor]) -> Tensor:
        return activate(self._activation, products)

    def fused(self) -> MoE:
        module = _without_weights(vars(self)["_emptied"], self.dtype, self.device)
        module._set_parts([Part(*part) for part in self._parts(self.device)])
        return module


class UnfusedAllExperts(UnfusedMoE):
    def forward(self, input: Tensor, gammas: Tensor, **options: Any) -> Tensor:  # type: ignore[override]
        return super().forward(input, *every_expert(input, gammas, self.products[0].groups), **options)


def _without_weights(module: MoE, dtype: torch.dtype, device: torch.device) -> MoE:
    other = bare_copy(module)
    other._clear(module._spec._replace(dtype=dtype), device)
    return other  # type: ignore[no-any-return]
