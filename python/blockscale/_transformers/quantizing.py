"""Quantizes a model that is already in memory."""

import collections
import fnmatch
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from .._dialects import WRITTEN, recipe_for
from .._formats import FORMATS, Expert, Quantized, choose
from .._modules import MoE, QuantLinear
from .._ops import quantize
from .._packed_module import PackedModule
from . import rules
from .experts import describe_experts, holds_experts, is_experts
from .layout import Layout, quantized_modules
from .probe import probe_experts, probe_linear
from .saving import Extras, as_text, extras_of, set_extras
from .source_search import find_source, was_loaded
from .structure import is_read_directly, replace_module


class Request(NamedTuple):
    """`quantize_model`'s arguments."""

    format: str
    dialect: str | None
    ignore: list[str]
    activations: str | None


class Job(NamedTuple):
    """All that is decided before the first layer changes, so that a second call can finish an interrupted one."""

    request: Request
    dialect: str
    paths: list[str]
    largest: dict[str, Tensor]  # The magnitude that each linear layer's global scale is chosen for.
    part_names: dict[str, tuple[str, str, str]]


def _largest(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, float("inf"))  # type: ignore[no-any-return]


def _quantize(weight: Tensor, format: str, dialect: str, largest: Tensor) -> Quantized:
    recipe = recipe_for(dialect, format, weight.dtype)
    scale = quantize(largest.to(weight.device).expand(32), format, recipe=recipe).global_scale
    return quantize(weight, format, recipe=recipe, global_scale=scale)


def _matches(path: str, pattern: str) -> bool:
    """Whether the pattern matches the module's path, or a parent's."""
    return fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"{pattern}.*")


def _candidates(model: Any, ignore: Sequence[str]) -> tuple[dict[str, list[int]], dict[str, str]]:
    """The widths of each linear layer's and experts' inputs, and why some of those modules cannot be packed."""
    tied = getattr(model, "all_tied_weights_keys", {})
    uses = collections.Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    inputs: dict[str, list[int]] = {}
    obstacles: dict[str, str] = {}
    for path, module in model.named_modules():
        if any(_matches(path, pattern) for pattern in ignore):
            continue
        if holds_experts(module, path):
            try:
                layer = describe_experts(module, path)
                inputs[path] = [layer.hidden, layer.intermediate]
            except NotImplementedError as error:
                inputs[path], obstacles[path] = [], str(error)
        elif type(module) is torch.nn.Linear:
            inputs[path] = [module.weight.shape[1]]
            if uses[id(module.weight)] > 1 or f"{path}.weight" in (*tied, *tied.values()):
                obstacles[path] = f"{path} shares its weight with another module"
            elif is_read_directly(model, path, in_training=True):
                obstacles[path] = f"{path} has a weight that the model's code reads itself"
    return inputs, obstacles


def _check_experts(
    model: Any, format: str, verdicts: Mapping[str, rules.Verdict], obstacles: Mapping[str, str]
) -> None:
    """Experts are most of a model, so none stays unquantized without the user knowing."""
    causes: dict[str, str] = {}
    by_rule = []
    for path, verdict in verdicts.items():
        is_stack = holds_experts(model.get_submodule(path), path)
        if verdict.kept == "rule":
            by_rule += [path] * is_stack
        elif (is_stack or "experts" in path.split(".")) and (path in obstacles or verdict.kept):
            too_narrow = f"{path} has inputs that are no multiple of {format}'s block of {FORMATS[format].block}"
            causes[path] = obstacles.get(path, too_narrow)
    if causes:
        first, more = next(iter(causes)), f", and so are {len(causes) - 1} more modules" * (len(causes) > 1)
        pattern = ".".join("*" if part.isdigit() else part for part in first.split("."))
        raise NotImplementedError(
            f"{causes[first]}. It is among the model's experts{more}; to quantize the rest of the model and leave "
            f"these as they are, pass ignore=[{pattern!r}]"
        )
    if by_rule:
        warnings.warn(
            f"{len(by_rule)} modules of experts, such as {by_rule[0]}, stay unquantized, like the rest of a tower or "
            "a draft layer",
            stacklevel=6,
        )


def _check_weights(model: Any, groups: Mapping[str, str]) -> dict[str, Tensor]:
    """Gives each linear layer the largest magnitude in its group, whose layers share one global scale."""
    largest: dict[str, Tensor] = {}
    for path, group in groups.items():
        for key, weight in model.get_submodule(path).named_parameters(path):
            if weight.is_meta or weight.dtype not in (torch.bfloat16, torch.float16, torch.float32):
                raise ValueError(f"{key} is {weight.dtype} on {weight.device}, which cannot be quantized")
            if not (own := _largest(weight).cpu()).isfinite():
                raise ValueError(f"{key} holds a NaN or an infinity")
            if key == f"{path}.weight":
                largest[group] = torch.maximum(own, largest.get(group, own))
    return {path: largest[group] for path, group in groups.items() if not is_experts(model.get_submodule(path))}


def _probe(model: Any, paths: Iterable[str]) -> None:
    for path in paths:
        module = model.get_submodule(path)
        if is_experts(module):
            probe_experts(module, path, describe_experts(module, path))
        else:
            probe_linear(module, path)


def _plan(model: Any, request: Request, source: Path | None) -> Extras:
    """Refuses before anything has changed."""
    if already := next(quantized_modules(model), None):
        raise ValueError(f"model is already quantized: {already[0]} is {rules.scheme_of(already[1]).format}")
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(f"model is already quantized, by transformers' {type(model.hf_quantizer).__name__}")
    for pattern in request.ignore:
        if not any(_matches(path, pattern) for path, _ in model.named_modules()):
            warnings.warn(f"ignore has {pattern!r}, which matches no name in model.named_modules()", stacklevel=5)
    layout = Layout(model, None)
    layout.source = find_source(model, layout.state, layout.names, source)
    inputs, obstacles = _candidates(model, request.ignore)
    dialect, verdicts = rules.plan(layout, request.format, request.dialect, inputs, obstacles)
    _check_experts(model, request.format, verdicts, obstacles)
    groups = {path: one.scale_group for path, one in verdicts.items() if not one.kept and path not in obstacles}
    if not groups:
        block = FORMATS[request.format].block
        raise ValueError(f"model has no nn.Linear or experts to quantize whose inputs are a multiple of {block}")
    largest = _check_weights(model, groups)
    _probe(model, groups)
    part_names = {path: layout.place_of_experts(path).part_names for path in groups if path not in largest}
    call = ", ".join(f"{name}={value!r}" for name, value in request._asdict().items())
    refusal = (
        f"quantize_model was interrupted, so the model is half quantized; finish it by calling that again, with {call}"
    )
    return Extras(source=layout.source, refusal=refusal, job=Job(request, dialect, list(groups), largest, part_names))


def _quantize_experts(module: Any, path: str, format: str, **options: Any) -> MoE:
    layer = describe_experts(module, path)

    def quantized(stack: Tensor, expert: int) -> Quantized:
        weight = stack[expert].T if module.is_transposed else stack[expert]
        return _quantize(weight, format, options["dialect"], _largest(weight)).to("cpu")

    experts = []
    for id in range(layer.experts):
        gate_up, biases = quantized(module.gate_up_proj, id), []
        if layer.has_bias:
            biases = [module.gate_up_proj_bias[id, rows] for rows in (layer.gate_rows, layer.up_rows)]
            biases.append(module.down_proj_bias[id])
        down = quantized(module.down_proj, id)
        experts.append(Expert(gate_up.part(layer.gate_rows), gate_up.part(layer.up_rows), down, *biases))
    stack = module.down_proj
    return MoE.from_weights(experts, device=stack.device, dtype=stack.dtype, **layer.activation.options(), **options)


def _pack(module: Any, path: str, job: Job) -> PackedModule:
    format, options = job.request.format, {"dialect": job.dialect, "activations": job.request.activations}
    if is_experts(module):
        return _quantize_experts(module, path, format, part_names=job.part_names[path], **options)
    weight = _quantize(module.weight, format, job.dialect, job.largest[path])
    return QuantLinear.from_weights(weight, module.bias, dtype=module.weight.dtype, **options)


def _finish(model: Any, extras: Extras) -> None:
    job: Job = extras.job
    set_extras(model, extras)
    for path in tqdm(job.paths, desc="Quantizing"):
        if not isinstance(model.get_submodule(path), PackedModule):
            replace_module(model, path, _pack(model.get_submodule(path), path, job))
    schemes = dict.fromkeys(job.paths, rules.Scheme(job.request.format, job.dialect))
    declared = rules.declare(Layout(model, extras.source), schemes, job.request.dialect is not None)
    model.config.quantization_config = declared.quantization_config
    done = Extras(as_text(declared.modelopt_config), declared.warning, source=extras.source, schemes=schemes)
    done.has_lost_source = extras.source is None and was_loaded(model)
    set_extras(model, done)


@torch.no_grad()
def quantize_model(
    model: Any, format: str, dialect: str | None, ignore: Sequence[str], activations: str | None, source: Path | None
) -> None:
    # No config can say that MXFP8 codes are E5M2, so other loaders would take them for E4M3.
    choose({name: None for name in FORMATS if name != "mxfp8_e5m2"}, format, "format")
    choose({None: None} | {name: None for name in WRITTEN if format in WRITTEN[name]}, dialect, "dialect")
    if not hasattr(model, "save_pretrained"):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be from transformers; see QuantLinear.from_linear"
        )
    request = Request(format, dialect, [ignore] if isinstance(ignore, str) else list(ignore), activations)
    extras = extras_of(model)
    if extras is None or extras.job is None:
        extras = _plan(model, request, source)
    elif extras.job.request != request:
        raise ValueError(extras.refusal)
    try:
        _finish(model, extras)
    except BaseException:
        if next(quantized_modules(model), None) is None:  # The model is still as it was.
            set_extras(model, None)
        raise
