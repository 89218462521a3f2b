"""PyTorch's fused attention where transformers has no way to it: with sinks, and for one token over a static cache."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

WITH_SINKS = "blockscale_sinks"
ONE_TOKEN = "blockscale_one_token"
# Nothing but their sinks keeps these families from transformers' own "sdpa".
SINK_FAMILIES = ("gpt_oss", "granite_swa", "granitemoe_swa", "mimo_v2_flash")
# These compute plain attention. One that a user has registered may compute anything.
_PLAIN_IMPLEMENTATIONS = ("sdpa", WITH_SINKS, "flex_attention", *(f"flash_attention_{number}" for number in (2, 3, 4)))
SEGMENT_KEYS = 256
_WINDOW_QUERIES = 1024
_SINK_COLUMNS = 8  # The kernels take heads whose size is a multiple of this.


def _eager(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Any:
    if mask is None:
        queries, keys = query.shape[2], key.shape[2]
        mask = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(0 if queries > 1 else keys)
    if mask.dtype is torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, torch.finfo(query.dtype).min)
    return sys.modules[type(module).__module__].eager_attention_forward(module, query, key, value, mask, **options)


def _attend_with_sink(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """Puts one more key first. It is 1 in the columns that hold the queries' sinks, and its value is zeros."""
    key, value = pad(key, (0, _SINK_COLUMNS, 1, 0)), pad(value, (0, query.shape[3] - value.shape[3], 1, 0))
    key[:, :, 0, -_SINK_COLUMNS:] = 1
    if mask is not None:  # No fused kernel takes both a mask and fewer heads of keys.
        key, value = (one.repeat_interleave(query.shape[1] // one.shape[1], 1) for one in (key, value))
        mask = pad(mask, (1, 0), value=mask.dtype is torch.bool)
        return scaled_dot_product_attention(query, key, value, mask, **options)
    if query.shape[2] == 1:
        return scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
    query = pad(query, (0, 0, 1, 0))  # So that the causal triangle takes the new key in.
    key, value = key[:, :, : query.shape[2]], value[:, :, : query.shape[2]]
    return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True, **options)[:, :, 1:]


def with_sinks(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """A sink is a logit that takes part in each softmax, and adds nothing to the output."""
    is_causal = options.get("is_causal") is not False and getattr(module.config, "is_causal", True) is not False
    if attention_mask is None and not is_causal:
        attention_mask = query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool)
    if options.get("output_attentions") or getattr(module.config, "output_attentions", False):
        return _eager(module, query, key, value, attention_mask, **options)  # type: ignore[no-any-return]
    if (sinks := options.get("s_aux")) is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    count, window = query.shape[2], options.get("sliding_window") if is_causal else None
    common = {"scale": options.get("scaling") or query.shape[3] ** -0.5, "dropout_p": options.get("dropout", 0.0)}
    exact = sinks.float() / common["scale"]
    rounded = exact.to(query.dtype)
    columns = pad(torch.stack([rounded, (exact - rounded).to(query.dtype)], 1), (0, _SINK_COLUMNS - 2))
    query = torch.cat([query, columns[:, None].expand(*query.shape[:3], -1)], 3)
    if window and count == key.shape[2] and attention_mask is not None and attention_mask.dtype is torch.bool:
        parts = []
        for first in range(0, count, _WINDOW_QUERIES):  # Or a sliding window would cost as much as full attention.
            own, seen = (
                slice(first, first + _WINDOW_QUERIES),
                slice(max(first - window + 1, 0), first + _WINDOW_QUERIES),
            )
            operands = query[:, :, own], key[:, :, seen], value[:, :, seen], attention_mask[:, :, own, seen]
            parts.append(_attend_with_sink(*operands, **common))
    else:
        parts = [_attend_with_sink(query, key, value, attention_mask, **common)]
    return torch.cat([part[..., : value.shape[3]].transpose(1, 2) for part in parts], 1), None


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """Also gives the logarithm of each softmax's denominator, which the public function keeps to itself."""
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    output, totals, *_ = attend(query, key, value, mask, True, scale=scale)
    return output, totals[:, :, : query.shape[2]]


def one_token(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The heads that share their keys become the queries of one head, so that the keys are read once.

    The kernel gives a head one SM. So a long cache goes in segments, which their softmaxes' denominators then weigh.
    """
    (batch, heads, count, _), (_, key_heads, keys, _), mask = query.shape, key.shape, attention_mask
    is_step = count == 1 and mask is not None and mask.is_floating_point() and mask.shape == (batch, 1, 1, keys)
    if options.get("softcap") is not None:
        raise NotImplementedError("its attention caps the logits")
    if not is_step or options.get("position_bias") is not None or key.shape[3] % 8 or value.shape[3] % 8:
        return with_sinks(module, query, key, value, mask, **options)
    assert mask is not None
    is_long = keys > 2 * SEGMENT_KEYS and keys % SEGMENT_KEYS == 0
    segments, sharing = keys // SEGMENT_KEYS if is_long else 1, heads // key_heads
    query = query.reshape(batch, 1, key_heads, sharing, -1).expand(-1, segments, -1, -1, -1).flatten(0, 1)
    key, value = (
        one.transpose(1, 2).unflatten(1, (segments, -1)).flatten(0, 1).transpose(1, 2) for one in (key, value)
    )
    mask = mask.view(batch * segments, 1, 1, -1).to(query.dtype).expand(-1, key_heads, sharing, -1)
    output, totals = _attend(query, key, value, mask, options.get("scaling"))
    if (sinks := options.get("s_aux")) is not None:
        sinks = sinks.view(1, key_heads, sharing)
    if is_long:
        totals = totals.unflatten(0, (batch, segments))
        totals = totals if sinks is None else torch.cat([totals, sinks.expand(batch, 1, -1, -1)], 1)
        shares = totals.softmax(1)[:, :segments, :, :, None]
        output = (output.unflatten(0, (batch, segments)) * shares).sum(1).to(query.dtype)
    elif sinks is not None:
        output = torch.mul(output, (totals - sinks).sigmoid()[..., None], out=output.new_empty(output.shape))
    return output.reshape(batch, 1, heads, -1), None


def register() -> None:
    for name, function in ((WITH_SINKS, with_sinks), (ONE_TOKEN, one_token)):
        transformers.AttentionInterface.register(name, function)
        transformers.AttentionMaskInterface.register(name, sdpa_mask)


def fuse_sinks(model: Any) -> None:
    config = model.config.get_text_config()
    if config.model_type in SINK_FAMILIES and config._attn_implementation == "eager" and not config.output_attentions:
        config._attn_implementation = WITH_SINKS


@contextlib.contextmanager
def one_token_attention(model: Any) -> Iterator[None]:
    """Eager attention stays, since it may do what no kernel does."""
    config = model.config.get_text_config()
    before = config._attn_implementation
    if before not in ("eager", *_PLAIN_IMPLEMENTATIONS):
        raise NotImplementedError(f"its attention is {before!r}")
    # Another thread may be calling the model, and must not meet this refusal.
    if before != "eager" and getattr(config, "attn_logit_softcapping", None):
        raise NotImplementedError("its attention caps the logits")
    try:
        config._attn_implementation_internal = before if before == "eager" else ONE_TOKEN
        yield
    finally:
        config._attn_implementation_internal = before
