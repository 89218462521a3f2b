"""The operations that need no packed weights."""

from typing import Any

import torch
from torch import Tensor

from ._autograd import call, needs_backward, register
from ._float_scales import BLOCK, FP8, by_block
from ._formats import FORMAT_NAMES, FORMATS, Quantized, choose, format_of
from ._library import TABLES

OPS = torch.ops.blockscale
_quantize, _quantize_no_grad = OPS.quantize.default, OPS.quantize.no_grad

RECIPES: dict[str, int] = {row["name"]: row["value"] for row in TABLES["recipes"]}
DIVIDING_RECIPES = tuple(row["name"] for row in TABLES["recipes"] if row["global_scale_divides"])
ROUTERS: dict[str, int] = {row["name"]: row["value"] for row in TABLES["routers"]}
SCORE_FUNCTIONS: dict[str, int] = {row["name"]: row["value"] for row in TABLES["score_functions"]}
GROUP_SCORES: dict[str, int] = {row["name"]: row["value"] for row in TABLES["group_scores"]}
_ROUTER_PRESETS = {row["value"]: row for row in TABLES["routers"]}


def recipe_or_usual(format: str, recipe: str | None) -> str:
    usual = format_of(format).usual_recipe
    if usual is None:
        raise ValueError(f"format is {format!r}, which is only read; for 8 bits, quantize to 'mxfp8'")
    return choose(RECIPES, recipe, "recipe") if recipe else usual


def quantize(
    input: Tensor, format: str, *, recipe: str | None = None, global_scale: Tensor | None = None, tiled: bool = False
) -> Quantized:
    """Quantizes along the last dimension, by default as ModelOpt does. NVFP4 computes a missing global scale."""
    number, recipe = format_of(format).number, recipe_or_usual(format, recipe)
    divides = recipe in DIVIDING_RECIPES
    tracked = _needs_grad(input, "input") or (global_scale is not None and _needs_grad(global_scale, "global_scale"))
    op = _quantize if tracked else _quantize_no_grad
    if global_scale is None and format == "nvfp4":
        op = OPS.quantize_nvfp4.default if tracked else OPS.quantize_nvfp4.no_grad
        global_scale, codes, scales = call(op, input, RECIPES[recipe], tiled, divides)
    elif global_scale is None and not tiled:
        codes, scales = call(op, input, number, RECIPES[recipe])
    else:
        codes, scales = call(op, input, number, RECIPES[recipe], tiled, global_scale, divides)
    return Quantized(format, codes, scales, global_scale, divides, tiled)


def dequantize(input: Quantized, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    if not hasattr(input, "divides"):
        raise TypeError(f"input is a {type(input).__name__}, but must be Quantized; see blockscale.quantize")
    number, scale = format_of(input.format).number, input.global_scale
    if input.format == FP8:
        scales = by_block(input.scales, input.shape, "scales")
        elements = input.codes.view(FORMATS[FP8].code_dtype).float().view(*scales.shape, BLOCK)
        return (elements * scales[..., None]).flatten(1).to(dtype)
    op = OPS.dequantize.default if _needs_grad(scale, "global_scale") else OPS.dequantize.no_grad
    scaling = () if scale is None else (scale, input.divides)
    output: Tensor = call(op, input.codes, input.scales, number, dtype, input.tiled, *scaling)
    return output


def route(
    logits: Tensor,
    top_k: int,
    router: str = "softmax_topk",
    *,
    score: str | None = None,
    renormalize: bool = False,
    choice_bias: Tensor | None = None,
    groups: int = 1,
    groups_kept: int | None = None,
    group_score: str = "best_two",
    scaling: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` expert ids in int32 and their weights in float32, best first.

    `router` is a preset of the other choices, and `score` takes the place of its score function.
    """
    choices = router_arguments(router, score, renormalize, choice_bias, groups, groups_kept, group_score, scaling)
    tracked = _needs_grad(logits, "logits") or _needs_grad(choice_bias, "choice_bias")
    weights, ids = call(OPS.route.default if tracked else OPS.route.no_grad, logits, top_k, *choices)
    return ids, weights


def router_arguments(
    router: str = "softmax_topk",
    score: str | None = None,
    renormalize: bool = False,
    choice_bias: Tensor | None = None,
    groups: int = 1,
    groups_kept: int | None = None,
    group_score: str = "best_two",
    scaling: float = 1.0,
) -> tuple[Any, ...]:
    """`route`'s choices, as the ops take them after `top_k`. PyTorch takes long over each, so defaults are left off."""
    kind = ROUTERS[choose(ROUTERS, router, "router")]
    if (
        score is None
        and choice_bias is None
        and (groups, groups_kept, group_score, scaling) == (1, None, "best_two", 1)
    ):
        return kind, renormalize
    function = 0 if score is None else SCORE_FUNCTIONS[choose(SCORE_FUNCTIONS, score, "score")]
    ranking = GROUP_SCORES[choose(GROUP_SCORES, group_score, "group_score")]
    return kind, renormalize, choice_bias, groups, groups_kept or groups, scaling, function, ranking


def _needs_grad(tensor: Tensor | None, name: str) -> bool:
    if tensor is None:
        return False
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a Tensor")
    return needs_backward(tensor.requires_grad)


def _fake_quantize(input: Tensor, format: int, recipe: int, tiled: bool = False, *_: Any) -> tuple[Tensor, Tensor]:
    layout = FORMATS[FORMAT_NAMES[format]]
    *rows, cols = input.shape
    blocks = cols // layout.block
    count = 1
    for size in rows:
        count *= size
    scales = (512 * ((count + 127) // 128) * ((blocks + 3) // 4),) if tiled else (*rows, blocks)
    return input.new_empty(*rows, cols // layout.per_byte, dtype=torch.uint8), input.new_empty(
        scales, dtype=torch.uint8
    )


def _fake_quantize_nvfp4(input: Tensor, recipe: int, tiled: bool, divides: bool) -> tuple[Tensor, ...]:
    return input.new_empty((), dtype=torch.float32), *_fake_quantize(input, FORMATS["nvfp4"].number, recipe, tiled)


def _fake_dequantize(codes: Tensor, scales: Tensor, format: int, dtype: torch.dtype, *_: Any) -> Tensor:
    return codes.new_empty(*codes.shape[:-1], codes.shape[-1] * FORMATS[FORMAT_NAMES[format]].per_byte, dtype=dtype)


def fake_route(logits: Tensor, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _keep_route(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, _, ctx.router, ctx.renormalize, *_, ctx.scaling, ctx.score, _ = inputs
    ctx.save_for_backward(logits, *output)


def _route_backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    """A weight is a score, perhaps over a sum of scores. `to_log` is the gradient for each chosen score's logarithm."""
    logits, weights, ids = ctx.saved_tensors
    values, ids = logits.float(), ids.long()
    to_log = grad * weights
    total = to_log.sum(-1, keepdim=True)
    preset = _ROUTER_PRESETS[ctx.router]
    over_chosen = ctx.renormalize or preset["renormalize"]
    if over_chosen:
        to_log = to_log - total * weights / ctx.scaling
    result = torch.zeros_like(values).scatter(-1, ids, to_log)
    score = ctx.score or SCORE_FUNCTIONS[preset["score"]]
    if score == SCORE_FUNCTIONS["sigmoid"]:
        result = result * torch.sigmoid(-values)
    elif score == SCORE_FUNCTIONS["sqrtsoftplus"]:
        values = values.clamp(min=-30)  # Below this the ratio is 1, and its terms would underflow.
        result = result * torch.sigmoid(values) / (2 * torch.nn.functional.softplus(values))
    elif not over_chosen:
        result = result - total * values.softmax(-1)
    return (result.to(logits.dtype), *[None] * (len(ctx.needs_input_grad) - 1))


def _keep_quantize(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output)


register("quantize", _fake_quantize, setup_context=_keep_quantize)
register("quantize_nvfp4", _fake_quantize_nvfp4, setup_context=_keep_quantize)
register("dequantize", _fake_dequantize)
register("route", fake_route, _route_backward, _keep_route)
register("rms_norm", lambda input, *_: input.new_empty(input.shape))
register("add_rms_norm", lambda input, *_: (input.new_empty(input.shape), input.new_empty(input.shape)))
