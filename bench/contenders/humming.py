"""Humming's two kinds of MoE GEMM, with its own kernels for the gather, the activation and the quantizing."""

import json
import math
from collections.abc import Callable
from typing import Any, ClassVar

import humming
import torch
from humming import ops
from humming.forward import may_process_input
from humming.kernel.humming import HummingKernel
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.testing.data import generate_moe_tensors
from humming.transform import prepare_layer_config, transform_humming_tensors
from humming.tune import get_heuristics_config
from torch import Tensor

from bench import reference
from bench.cases import BLOCK, Cell, Format, Model
from bench.contenders.base import Call, Contender, Settings, Sources, Variant
from bench.data import Batch, Linears, Weights, copies_of
from bench.routing import sort_by_expert
from bench.timing import COPIES

STEPS = ("gate_up", "down")
GEMM_TYPES = ("indexed", "grouped_contiguous")
DEFAULTS: Settings = {"gemm_type": "indexed", "use_pdl": False}

Rows = tuple[Tensor, Tensor | None]  # A GEMM's input, and each row's scale if it is quantized.


def layer_config(
    format: Format, n: int, k: int, experts: int = 0, has_bias: bool = False, input_dtype: str = "bfloat16"
) -> Any:
    """A layer without experts is dense."""
    is_nvfp4 = format == "nvfp4"
    schema = HummingWeightSchema(
        b_dtype="float8e4m3" if format == "mxfp8" else "float4e2m1",
        bs_dtype="float8e4m3" if is_nvfp4 else "float8e8m0",
        weight_scale_group_size=BLOCK[format],
        weight_scale_2_type="tensor" if is_nvfp4 else None,
    )
    return prepare_layer_config(
        n,
        k,
        schema,
        HummingInputSchema(a_dtype=input_dtype),
        num_experts=experts,
        pad_n_to_multiple=256,  # as vLLM does; the codes themselves stay unpadded
        pad_k_to_multiple=128,
        has_bias=has_bias,
        torch_dtype=torch.bfloat16,
    )


def _layer_config(model: Model, step: str, input_dtype: str) -> Any:
    n, k = (model.gate_up_rows, model.hidden) if step == "gate_up" else (model.hidden, model.intermediate)
    return layer_config(model.format, n, k, model.experts, model.has_bias, input_dtype)


def pack(config: Any, linears: Linears) -> dict[str, Tensor]:
    is_nvfp4, experts = linears.format == "nvfp4", slice(None) if config.num_experts else 0
    tensors = {
        "weight": linears.codes[experts].view(torch.int32),
        "weight_scale": linears.scales[experts].view(torch.float8_e4m3fn if is_nvfp4 else torch.float8_e8m0fnu),
    }
    if is_nvfp4:
        tensors["weight_scale_2"] = linears.global_scales
    if linears.bias is not None:
        tensors["bias"] = linears.bias[experts].bfloat16()
    return dict(transform_humming_tensors(config, tensors))


def heuristic(config: Any, rows: int, gemm_type: str) -> Settings:
    return dict(json.loads(json.dumps(get_heuristics_config(config, rows, gemm_type=gemm_type))))


def _tuning(config: Any, cell: Cell, step: str, settings: Settings) -> Settings:
    chosen = settings.get(step) or heuristic(config, cell.slots, settings["gemm_type"])
    return chosen | {"use_pdl": settings["use_pdl"]}


def alternatives(config: Any, rows: int, gemm_type: str) -> list[Settings]:
    """The heuristic's choices for fewer and for more rows, and its own choice with one switch moved."""
    own = heuristic(config, rows, gemm_type)
    tried = [heuristic(config, other, gemm_type) for other in (max(rows // 2, 1), 2 * rows)]
    tried.append(own | {"use_stream_k": not own.get("use_stream_k", True)})
    if own.get("use_tma"):
        tried.append(own | {"evict_weights_first": True})
    return [tuning for index, tuning in enumerate(tried) if tuning not in [own, *tried[:index]]]


def _input_of(config: Any, values: Tensor, use_pdl: bool, **steps: Any) -> Rows:
    """One kernel does the steps and quantizes for this GEMM. If there is nothing to do, none runs."""
    rows, _, scales = may_process_input(config, values, use_pdl=use_pdl, **steps)
    return rows, scales


def _activation_source(model: Model) -> str:
    """In C++, of the gate `a` and the up projection `b`; without a gate, of the up projection `a`."""
    form, gate, up = model.swiglu, "a", "b"
    if math.isfinite(form.limit):
        gate, up = f"fminf(a, {form.limit}f)", f"fminf(fmaxf(b, -{form.limit}f), {form.limit}f)"
    if form.up_offset:
        up = f"({up} + {form.up_offset}f)"
    match model.activation_function:
        case "silu" if model.clamp_after:
            return f"fminf(__fdividef(a, 1.0f + __expf(-a)), {form.limit}f) * {up}"
        case "silu":
            return f"__fdividef({gate}, 1.0f + __expf(-{form.alpha}f * {gate})) * {up}"
        case "gelu_tanh":
            return "0.5f * a * (1.0f + tanhf(0.7978845608f * (a + 0.044715f * a * a * a))) * b"
        case "relu2" if not model.gated:
            return "fmaxf(a, 0.0f) * fmaxf(a, 0.0f)"
        case "situ" if model.situ:
            beta, cap = map(float, model.situ)
            return f"__fdividef({beta}f * tanhf(a / {beta}f), 1.0f + __expf(-a)) * {cap}f * tanhf(b / {cap}f)"
    raise ValueError(f"no source for the activation of {model.name}")


def _activate(config: Any, gate_up: Tensor, model: Model, use_pdl: bool) -> Rows:
    kind = "binary_interleaved" if model.gated else "unary"
    return _input_of(config, gate_up, use_pdl, activation_type=kind, activation_impl=_activation_source(model))


def _gather(config: Any, hidden_states: Tensor, row_of_slot: Tensor, settings: Settings) -> Rows:
    steps = {} if settings["gemm_type"] == "indexed" else {"layout": "scatter", "scatter_idx": row_of_slot}
    return _input_of(config, hidden_states, settings["use_pdl"], **steps)


class Humming(Contender):
    covers = (
        "Both GEMMs with their biases, the activation, and the gather (fused, or its own kernel before a grouped "
        "GEMM). Not timed, since it has no kernels for them: the sort by expert and the weighted sum."
    )
    input_dtype: ClassVar[str] = "bfloat16"

    def __init__(self, weights: Weights, sources: Sources) -> None:
        self._model = weights.model
        self._configs = self._layer_configs(weights.model)
        self._copies = {step: copies_of(pack(self._configs[step], getattr(weights, step)), COPIES) for step in STEPS}
        self._locks = weights.down.codes.new_zeros(ops.get_stream_k_locks_numel(), dtype=torch.int32)

    @staticmethod
    def version(sources: Sources) -> str:
        return str(humming.__version__)

    @classmethod
    def _layer_configs(cls, model: Model) -> dict[str, Any]:
        return {step: _layer_config(model, step, cls.input_dtype) for step in STEPS}

    @classmethod
    def variants(cls, cell: Cell) -> list[Variant]:
        configs = cls._layer_configs(cell.model)
        # With about a row to an expert, a grouped GEMM has nothing to win back its extra launch with.
        gemm_types = GEMM_TYPES if 2 * cell.slots >= cell.model.experts else GEMM_TYPES[:1]
        return [
            Variant(
                {"gemm_type": gemm_type, "use_pdl": use_pdl},
                {step: alternatives(configs[step], cell.slots, gemm_type) for step in STEPS if use_pdl},
            )
            for gemm_type in gemm_types
            for use_pdl in (False, True)
        ]

    @classmethod
    def compile(cls, cell: Cell, settings: Settings, sources: Sources) -> None:
        settings, model = DEFAULTS | settings, cell.model
        configs, compute = cls._layer_configs(model), {"gemm_type": settings["gemm_type"]}
        for step, config in configs.items():
            HummingKernel.prepare_kernels(config.to_str(), compute, _tuning(config, cell, step, settings))
        token = torch.zeros(1, model.hidden, dtype=torch.bfloat16, device="cuda")
        _activate(configs["down"], token.new_zeros(1, model.gate_up_rows), model, settings["use_pdl"])
        _gather(configs["gate_up"], token, torch.arange(model.top_k, dtype=torch.int32, device="cuda")[None], settings)

    def _gemm(self, step: str, batch: Batch, settings: Settings) -> Callable[[Rows, int], Tensor]:
        cell = Cell(self._model, len(batch.topk_ids))
        tuning = _tuning(self._configs[step], cell, step, settings)
        _, expert_layout, sorted_ids, expert_ids, num_tokens_padded = generate_moe_tensors(
            batch.topk_ids, cell.model.experts, settings["gemm_type"], tuning["block_shape"][0]
        )
        arguments = {
            "layer_config": self._configs[step].to_str(),
            "compute_config": json.dumps({"gemm_type": settings["gemm_type"]}),
            "tuning_config": json.dumps(tuning),
            "expert_layout": expert_layout,
            "sorted_ids": sorted_ids,
            "expert_ids": expert_ids,
            "num_tokens_padded": num_tokens_padded,
            "locks": self._locks,
            "top_k": cell.model.top_k if step == "gate_up" and settings["gemm_type"] == "indexed" else 1,
            "valid_shape_m": cell.slots,
        }
        return lambda rows, copy: ops.humming_gemm(
            inputs=rows[0], input_scale=rows[1], **self._copies[step][copy], **arguments
        )

    def prepare(self, batch: Batch, settings: Settings) -> Call:
        settings = DEFAULTS | settings
        is_indexed, use_pdl = settings["gemm_type"] == "indexed", settings["use_pdl"]
        row_of_slot = sort_by_expert(batch.topk_ids, self._model.experts).row_of_slot
        gate_up, down = (self._gemm(step, batch, settings) for step in STEPS)
        hidden_states, topk_weights = batch.hidden_states, batch.topk_weights
        if self._model.weights_on_input:  # Such a model has one expert to a token.
            hidden_states, topk_weights = (hidden_states * topk_weights).bfloat16(), torch.ones_like(topk_weights)

        def run(copy: int) -> list[Tensor]:
            inputs = _gather(self._configs["gate_up"], hidden_states, row_of_slot, settings)
            return [down(_activate(self._configs["down"], gate_up(inputs, copy), self._model, use_pdl), copy)]

        slots = slice(None) if is_indexed else row_of_slot.flatten()
        return Call(run, finish=lambda written: reference.combine(written[0][slots], topk_weights))


class HummingFp8(Humming):
    covers = (
        "The same with FP8 activations, a scale to a row. Its quantizing is timed: fused with the activation, and "
        "with the gather if that is a kernel."
    )
    input_dtype = "float8e4m3"

    @staticmethod
    def slack(model: Model) -> float:
        return reference.FP8_LAYER_SLACK
