"""Quantizes a model that is already in memory."""

import collections
import contextlib
import dataclasses
import glob
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from .._dialects import WRITTEN
from .._formats import FORMATS, choose
from .._modules import QuantLinear
from .._packed_module import PackedModule
from .._static_scales import STATIC
from .._surgery import matches, warn_of_unmatched
from ..nn import Linear as TrainedLinear
from . import mxfp8_experts, qat, rules
from .experts import describe_experts, holds_experts, is_experts, outside_experts
from .layout import QUANTIZED_TYPES, Layout
from .packed_experts import pack_experts, replace_experts
from .probe import probe_experts, probe_linear
from .rounding import Rounding, largest_in
from .saving import Extras, as_text, extras_of, set_extras
from .source_search import find_source, was_loaded
from .structure import check_holds_only, holds_adapter, is_read_directly, replace_module


class Request(NamedTuple):
    """`quantize_model`'s arguments."""

    format: str
    dialect: str | None
    ignore: list[str]
    activations: str | None
    experts_only: bool = False
    search_scales: bool = False

    def as_arguments(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())


def request_for(
    format: str,
    activations: str | None,
    dialect: str | None = None,
    ignore: Sequence[str] = (),
    experts_only: bool = False,
    search_scales: bool = False,
) -> Request:
    # No config can say that MXFP8 codes are E5M2, so other loaders would take them for E4M3.
    choose({name: None for name in WRITTEN["modelopt"] if name != "mxfp8_e5m2"}, format, "format")
    choose({None: None} | {name: None for name in WRITTEN if format in WRITTEN[name]}, dialect, "dialect")
    if activations == STATIC:
        raise ValueError(f"activations is {STATIC!r}, but quantizing calibrates no input scales; use 'nvfp4'")
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    return Request(format, dialect, patterns, activations, experts_only, search_scales)


class Job(NamedTuple):
    """All that is decided before the first layer changes, so that a second call can finish an interrupted one."""

    request: Request
    dialect: str
    groups: list[list[str]]  # The paths of the modules to pack. Those in one list share a global scale.
    part_names: dict[str, tuple[str, str, str]]
    largest: dict[str, Tensor]  # By a group's first path: the magnitude that its global scale is chosen for.

    @property
    def rounding(self) -> Rounding:
        return Rounding(self.request.format, self.dialect, self.request.search_scales)


def _is_plain_linear(module: torch.nn.Module) -> bool:
    """One that was trained in MXFP8 holds plain floats too."""
    return type(module) is torch.nn.Linear or (type(module) is TrainedLinear and not module.return_bias)


def _candidates(model: Any, request: Request) -> tuple[dict[str, list[int]], dict[str, str]]:
    """The widths of each linear layer's and experts' inputs, and why some of those modules cannot be packed."""
    tied = getattr(model, "all_tied_weights_keys", {})
    uses = collections.Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    inputs: dict[str, list[int]] = {}
    obstacles: dict[str, str] = {}
    for path, module in outside_experts(model, QUANTIZED_TYPES):
        if isinstance(module, QUANTIZED_TYPES) or matches(path, request.ignore):
            continue
        if holds_experts(module, path):
            try:
                layer = describe_experts(module, path)
                inputs[path] = [layer.hidden, layer.intermediate]
            except NotImplementedError as error:
                inputs[path], obstacles[path] = [], str(error)
        elif _is_plain_linear(module) and (not request.experts_only or "experts" in path.split(".")):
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
            stacklevel=7,
        )


def _check_weights(model: Any, group: Sequence[str]) -> Tensor:
    """Returns the largest magnitude in the weights of the group's linear layers."""
    largest = []
    for path in group:
        for key, weight in model.get_submodule(path).named_parameters(path):
            if weight.is_meta or weight.dtype not in (torch.bfloat16, torch.float16, torch.float32):
                raise ValueError(f"{key} is {weight.dtype} on {weight.device}, which cannot be quantized")
            if not (own := largest_in(weight).cpu()).isfinite():
                raise ValueError(f"{key} holds a NaN or an infinity")
            largest += [own] * (key == f"{path}.weight")
    return torch.stack(largest).max() if largest else torch.zeros(())


def _probe(model: Any, paths: Iterable[str]) -> None:
    for path in paths:
        module = model.get_submodule(path)
        if is_experts(module):
            probe_experts(model, path, describe_experts(module, path))
        elif type(module) is TrainedLinear:
            check_holds_only(module, path, ["weight", "bias"], [])
        else:
            probe_linear(module, path)


def _check_merged(model: Any, paths: Iterable[str], format: str) -> None:
    """Decoded weights lie on a grid, to which rounding returns them. Only NVFP4's values lie between MXFP8's."""
    for path in paths:
        before = vars(model.get_submodule(path)).get("_merged_from")
        if before is not None and (before, format) != ("nvfp4", "mxfp8"):
            raise ValueError(
                f"{path} has an adapter merged into {before} weights, and rounding them to {format} would lose much "
                "of it; serve the adapter beside the packed model, or to do so anyway, save the model and quantize that"
            )


def _dialect_beside(layout: Layout, asked: str | None) -> str | None:
    """A model has one dialect. The packed layers can change theirs, unless they hold more of a checkpoint's tensors."""
    schemes = {path: rules.scheme_of(module) for path, module in layout.quantized.items()}
    for path, (format, dialect) in schemes.items():
        if format == "fp8" or any(getattr(module, "_carried", None) for module in layout.quantized[path].modules()):
            if asked not in (None, dialect):
                raise ValueError(f"dialect is {asked!r}, but {path} can be saved only in {dialect!r}")
            asked = dialect
    return asked


def choose_layers(layout: Layout, request: Request) -> tuple[str, list[list[str]]]:
    """The dialect, and the groups of `Job`. It needs none of the model's values."""
    model = layout.model
    inputs, obstacles = _candidates(model, request)
    dialect, verdicts = rules.plan(layout, request.format, _dialect_beside(layout, request.dialect), inputs, obstacles)
    _check_experts(model, request.format, {path: verdicts[path] for path in inputs}, obstacles)
    groups: dict[str, list[str]] = {}
    for path in inputs:
        if not verdicts[path].kept and path not in obstacles:
            groups.setdefault(verdicts[path].scale_group, []).append(path)
    if not groups:
        kinds = "experts" if request.experts_only else "nn.Linear or experts"
        state = "is already quantized, and has no more" if layout.quantized else "has no"
        raise ValueError(
            f"model {state} {kinds} to quantize whose inputs are a multiple of {FORMATS[request.format].block}"
        )
    for path, module in layout.quantized.items():
        if rules.scheme_of(module).format == request.format == "nvfp4" and verdicts[path].scale_group in groups:
            raise ValueError(
                f"{groups[verdicts[path].scale_group][0]} must share its global scale with {path}, since engines join "
                "them; quantize them in one call"
            )
    return dialect, list(groups.values())


def _schemes_after(layout: Layout, job: Job) -> dict[str, rules.Scheme]:
    formats = {path: job.request.format for group in job.groups for path in group}
    formats |= {path: rules.scheme_of(module).format for path, module in layout.quantized.items()}
    return {path: rules.Scheme(format, job.dialect) for path, format in formats.items()}


def _check_model(model: Any) -> None:
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(f"model is already quantized, by transformers' {type(model.hf_quantizer).__name__}")
    if adapter := next((name for name, _ in model.named_parameters() if ".lora_" in name), None):
        raise NotImplementedError(f"model holds an adapter that is not PEFT's, such as {adapter}; merge it first")


def _plan(model: Any, request: Request, source: Path | None, has_values: bool, unfit: Mapping[str, str]) -> Extras:
    """Refuses before anything has changed. The `unfit` layers have adapters that packed ones could not keep."""
    _check_model(model)
    warn_of_unmatched(model, request.ignore, "ignore", stacklevel=5)
    before = extras_of(model)
    if before is not None and before.refusal is not None:
        raise ValueError(f"model is already quantized, and {before.refusal}")
    layout = Layout(model, None)
    is_known = before is not None and before.source is not None
    layout.source = before.source if before and is_known else find_source(model, layout.state, layout.names, source)
    dialect, groups = choose_layers(layout, request)
    qat.check_export(model, groups, Rounding(request.format, dialect, request.search_scales))
    largest = {group[0]: _check_weights(model, group) for group in groups if has_values}
    paths = [path for group in groups for path in group]
    for path in (path for path in paths if path in unfit):
        raise NotImplementedError(f"a packed {path} {unfit[path]}; merge the adapter first, or pass ignore=")
    _check_merged(model, paths, request.format)
    _probe(model, paths)
    part_names = {
        path: layout.place_of_experts(path).part_names for path in paths if is_experts(model.get_submodule(path))
    }
    job = Job(request, dialect, groups, part_names, largest)
    if layout.quantized:
        rules.declare(layout, _schemes_after(layout, job), request.dialect is not None)
    refusal = (
        "quantize_model was interrupted, so the model is half quantized; finish it by calling that again, with "
        + request.as_arguments()
    )
    return Extras(tensors=before.tensors if before else {}, source=layout.source, refusal=refusal, job=job)


def _pack(model: Any, path: str, job: Job, largest: Tensor) -> None:
    module = model.get_submodule(path)
    weight = module.down_proj if is_experts(module) else module.weight
    options = {
        "dialect": job.dialect,
        "activations": job.request.activations,
        "device": weight.device,
        "dtype": weight.dtype,
    }
    if is_experts(module):
        layer = describe_experts(module, path)
        packed = pack_experts(module, layer, job.rounding.experts(module, layer), job.part_names[path], **options)
        replace_experts(model, path, layer, packed)
    else:
        rounded = job.rounding.matrix(weight, largest)
        replace_module(model, path, QuantLinear.from_weights(rounded, module.bias, **options))


def _is_packed(model: Any, path: str) -> bool:
    return isinstance(model.get_submodule(path), QUANTIZED_TYPES)


def _finish(model: Any, extras: Extras, fetch: Callable[[str], None] | None) -> None:
    job: Job = extras.job
    set_extras(model, extras)
    for group in tqdm(job.groups, desc="Quantizing"):
        if fetch is not None:
            for path in group:
                fetch(path)
            job.largest[group[0]] = _check_weights(model, group)
        for path in group:
            if not _is_packed(model, path):
                _pack(model, path, job, job.largest[group[0]])
            qat.forget(model.get_submodule(path))  # The packed layer has taken over the hooks.

    layout = Layout(model, extras.source)
    for module in model.modules():
        if isinstance(module, PackedModule) and rules.scheme_of(module).dialect != job.dialect:
            module.dialect = job.dialect
    schemes = _schemes_after(layout, job)
    declared = rules.declare(layout, schemes, job.request.dialect is not None)
    if extras.source is not None and extras.source.is_quantized:
        # The checkpoint's own spelling goes only with its own config, whose KV-cache settings a save still needs.
        done = dataclasses.replace(extras, warning=declared.warning, schemes={}, refusal=None, job=None)
    else:
        model.config.quantization_config = declared.quantization_config
        done = Extras(as_text(declared.modelopt_config), declared.warning, extras.tensors, extras.source, schemes)
    done.has_lost_source = extras.source is None and was_loaded(model)
    set_extras(model, done)


@contextlib.contextmanager
def _as_transformers_built_it(model: Any, request: Request) -> Iterator[tuple[Any, Request, dict[str, str]]]:
    """Gives the model without PEFT's wrappers or our training's.

    With it come a request that spares what PEFT trains whole, and the layers whose adapters need them unpacked.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not hasattr(model, "save_pretrained"):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be from transformers; see QuantLinear.from_linear"
        )
    with contextlib.ExitStack() as stack:
        whole, unfit = list[str](), dict[str, str]()
        if holds_adapter(model):
            from .adapters.removal import set_aside

            whole, unfit = stack.enter_context(set_aside(model))
        stack.enter_context(mxfp8_experts.set_aside(model))
        yield model, request._replace(ignore=list(dict.fromkeys([*request.ignore, *map(glob.escape, whole)]))), unfit


@torch.no_grad()
def quantize_model(given: Any, asked: Request, source: Path | None, fetch: Callable[[str], None] | None = None) -> None:
    """`fetch` gives a module its values, if the model was loaded without them."""
    with _as_transformers_built_it(given, asked) as (model, request, unfit):
        before = extras = extras_of(model)
        if extras is None or extras.job is None:
            extras = _plan(model, request, source, fetch is None, unfit)
            extras.modelopt_config = before.modelopt_config if before else None
        elif extras.job.request != request:
            raise ValueError(extras.refusal)
        try:
            _finish(model, extras, fetch)
        except BaseException:
            if not any(_is_packed(model, path) for group in extras.job.groups for path in group):
                set_extras(model, before)  # The model is still as it was.
            raise


def prepare_qat(given: Any, asked: Request) -> None:
    if isinstance(given, torch.nn.Module) and holds_adapter(given):
        raise NotImplementedError("model holds adapters; merge them first, or train them on the packed model")
    with _as_transformers_built_it(given, asked) as (model, request, _):
        _check_model(model)
        warn_of_unmatched(model, request.ignore, "ignore", stacklevel=3)
        for _, hook in qat.prepared(model):
            raise ValueError(f"model is prepared already, with {hook.call}")
        dialect, groups = choose_layers(Layout(model, None), request)
        _probe(model, [path for group in groups for path in group])
        qat.prepare(model, groups, Rounding(request.format, dialect), asked.as_arguments())
