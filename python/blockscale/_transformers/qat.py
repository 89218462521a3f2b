"""Quantization-aware training: a layer computes with its weights as exported, and trains the unrounded ones."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

from .._formats import FORMATS
from .._ops import dequantize
from .experts import Experts, describe_experts, is_experts
from .rounding import Rounding, largest_in


@dataclasses.dataclass(eq=False)
class RoundedWeights:
    """A hook that hides a module's parameters behind their rounded values for one call. The state dict stays plain."""

    rounding: Rounding
    call: str  # The arguments that export the model as it was trained.
    group: list[Any]  # The modules that share a global scale.
    layer: Experts | None
    dtype: torch.dtype | None = None  # The type that the weights were last trained in.

    def _rounded(self, module: Any) -> dict[str, Tensor]:
        if (layer := self.layer) is None:
            largest = torch.stack([largest_in(one.weight).to(module.weight.device) for one in self.group]).max()
            return {"weight": dequantize(self.rounding.matrix(module.weight, largest), module.weight.dtype)}
        stacks = {name: getattr(module, name) for name in layer.stacks}
        if FORMATS[self.rounding.format].has_global_scale:
            each = list(self.rounding.stacks(module, layer))
            found = {name: torch.stack([dequantize(own[name], stacks[name].dtype) for own in each]) for name in stacks}
        else:  # Every block stands alone, so one launch serves all experts.
            found = {
                name: dequantize(self.rounding.matrix(layer.oriented(one), one.new_ones(())), one.dtype)
                for name, one in stacks.items()
            }
        return {name: layer.oriented(values).contiguous() for name, values in found.items()}

    def __call__(self, module: Any, _: Any) -> None:
        if is_parametrized(module):
            raise NotImplementedError(f"a {type(module).__name__} is parametrized, which would hide its rounding")
        for one in self.group:  # Ctrl-C may have ended a call before its last hook.
            _show_parameters(one)
        with torch.no_grad():
            rounded = self._rounded(module)
        for name, values in rounded.items():
            weight = getattr(module, name)
            self.dtype = weight.dtype if torch.is_grad_enabled() and weight.requires_grad else self.dtype
            vars(module)[name] = values + (weight - weight.detach())  # The gradient passes straight through.


def _show_parameters(module: Any, *_: Any) -> None:
    for name in module._parameters:
        vars(module).pop(name, None)


def prepare(model: Any, groups: Sequence[Sequence[str]], rounding: Rounding, call: str) -> None:
    for paths in groups:
        group = [model.get_submodule(path) for path in paths]
        for path, module in zip(paths, group, strict=True):
            layer = describe_experts(module, path) if is_experts(module) else None
            module.register_forward_pre_hook(RoundedWeights(rounding, call, group, layer))
            module.register_forward_hook(_show_parameters, always_call=True)
            vars(module)["_rounds_weights"] = True


def prepared(model: Any) -> Iterator[tuple[Any, RoundedWeights]]:
    for module in model.modules():
        yield from ((module, hook) for hook in module._forward_pre_hooks.values() if isinstance(hook, RoundedWeights))


def check_export(model: Any, groups: Sequence[Sequence[str]], rounding: Rounding) -> None:
    hooks = dict(prepared(model))
    for module, hook in hooks.items():
        _show_parameters(module)
        if hook.dtype not in (None, now := (module.weight if hook.layer is None else module.down_proj).dtype):
            raise ValueError(
                f"the model was trained in {hook.dtype}, but is now {now}, in which some weights round otherwise; "
                f"export it in {hook.dtype}, and cast the packed model"
            )
    trained = {module: (hook.rounding, hook.group) for module, hook in hooks.items()}
    modules = [[model.get_submodule(path) for path in paths] for paths in groups]
    if trained and trained != {module: (rounding, group) for group in modules for module in group}:
        raise ValueError(
            "this would not compute what the model was trained for; call quantize_model with prepare_qat's arguments: "
            + next(iter(hooks.values())).call
        )


def forget(module: Any) -> None:
    vars(module).pop("_rounds_weights", None)
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for id in [id for id, hook in hooks.items() if isinstance(hook, RoundedWeights) or hook is _show_parameters]:
            del hooks[id]
            module._forward_hooks_always_called.pop(id, None)
