"""Has transformers load a model's plain tensors around placeholders, which stand where packed layers will."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .experts import STACK_NAMES, is_experts
from .names import parent_of


class _Hook(QuantizationConfigMixin):
    """A quantizer is the one way to be called between the making of a model and its loading."""

    def __init__(self, prepare: Callable[[Any], None]) -> None:
        self.quant_method = "blockscale"  # type: ignore[assignment]
        self.prepare = prepare

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


@register_quantizer("blockscale")
class _HookCaller(HfQuantizer):
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.quantization_config.prepare(model)  # type: ignore[attr-defined]


class Placeholder(torch.nn.Module):
    """Has the size of the module that will replace it, so that a device map counts that size."""

    def __init__(self, original: torch.nn.Module, size: int) -> None:
        super().__init__()
        # Experts may have more than their stacks, such as a norm, which is loaded as usual.
        is_kept = {name: is_experts(original) and not name.startswith(STACK_NAMES) for name in original._parameters}
        self._parameters.update({name: value for name, value in original._parameters.items() if is_kept[name]})
        self._buffers.update(original._buffers)
        self._non_persistent_buffers_set.update(original._non_persistent_buffers_set)
        self._modules.update(original._modules)
        # An initialiser of a module around it may fill these. They are on the meta device, and in no state dict.
        vars(self).update({name: value for name, value in original._parameters.items() if not is_kept[name]})
        vars(self)["_original"] = original
        self.register_buffer("room", torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)

    def original(self) -> Any:
        """The module that it stands for, with what has been loaded."""
        original = vars(self)["_original"]
        original._parameters.update(self._parameters)
        original._buffers.update({name: value for name, value in self._buffers.items() if name != "room"})
        return original


def _in_type_of_input(_: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    """In transformers 5.17, DeepSeek-V4's norms give float32, which the next layer of a 16-bit model refuses."""
    return output.to(inputs[0].dtype)


def _is_new_head(model: Any, key: str) -> bool:
    """Whether `key` is in the head of another class than the checkpoint's, such as a classifier."""
    is_other = bool(model.config.architectures) and type(model).__name__ not in model.config.architectures
    has_head = model.base_model is not model and not model.can_generate()
    return is_other and has_head and not key.startswith(f"{model.base_model_prefix}.")


def _check_loading(
    model: Any, shapes: Mapping[str, torch.Size], report: Mapping[str, Any], unused: Collection[str], folder: Path
) -> None:
    """transformers would fill a missing tensor with noise, and some versions take a tensor of any shape."""
    if missing := [key for key in report["missing_keys"] if not _is_new_head(model, key)]:
        more = f" or {len(missing) - 1} more" * (len(missing) > 1)
        hint = f"; its quantized {min(unused)} fits no module of the model" if unused else ""
        raise ValueError(f"{folder}: has no tensor for {min(missing)}{more}{hint}")
    loaded = [(key, tensor.shape, shapes[key]) for key, tensor in model.state_dict().items()]
    for key, found, wanted in (*sorted(report["mismatched_keys"]), *loaded):
        if found != wanted:
            raise ValueError(f"{folder}: {key} is {list(found)}, but the model's config needs {list(wanted)}")


# Given the model on the meta device, it takes tensors away from those to load. It returns each placeholder's size by
# its path, and the names of any quantized weights that fit no module.
Choose = Callable[[Any], tuple[Mapping[str, int], Collection[str]]]


def load_around_placeholders(
    model_class: Any, folder: Path, tensors: dict[str, Any], choose: Choose, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Also returns transformers' report."""
    shapes: dict[str, torch.Size] = {}
    unused: list[str] = []
    chooser = [choose]

    def prepare(model: Any) -> None:
        # This closure is left in garbage that only the cycle collector frees, and must not keep the model alive.
        with torch.device("cpu"):  # transformers has made the meta device the default.
            sizes, names = chooser.pop()(model)
        unused.extend(names)
        for path, size in sizes.items():
            model.set_submodule(path, Placeholder(model.get_submodule(path), size if options["device_map"] else 0))
            parent = model.get_submodule(parent_of(path))
            # Some initialisers use attributes of their children that a placeholder lacks.
            parent._is_hf_initialized = not parent._buffers
        shapes.update({key: tensor.shape for key, tensor in model.state_dict().items()})

    options["ignore_mismatched_sizes"] = True  # Its error would not name the tensor, and ours below does.
    model, report = model_class.from_pretrained(
        None, state_dict=tensors, quantization_config=_Hook(prepare), output_loading_info=True, **options
    )
    conversions = model._weight_conversions
    model.hf_quantizer.remove_quantization_config(model)
    model._weight_conversions = conversions
    _check_loading(model, shapes, report, unused, folder)
    if report["missing_keys"]:
        model.config.architectures = [type(model).__name__]
    for module in model.modules():
        if type(module).__name__ == "DeepseekV4RMSNorm":
            module.register_forward_hook(_in_type_of_input)
    return model, report


def free_rooms(model: Any, paths: Collection[str], device: Any) -> None:
    """They are all freed before any is filled, so that the allocator can return their blocks."""
    for path in paths:
        placeholder = model.get_submodule(path)
        placeholder.room = placeholder.room.new_empty(0)
    torch.cuda.empty_cache()
    if device is not None:
        model.to(device)
