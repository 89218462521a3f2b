"""vLLM's Marlin ops in plain PyTorch. They read scales and biases in the kernels' order, but leave codes unshuffled."""

from types import SimpleNamespace

import torch
from torch.nn.functional import gelu, silu

from bench.contenders import marlin
from bench.data import Linears

SCALE_ORDER = [i + 8 * j for i in range(8) for j in (0, 2, 1, 3, 4, 6, 5, 7)]
BIAS_ORDER = [2 * i + j for i in range(4) for j in (0, 1, 8, 9, 16, 17, 24, 25)]


def in_plain_order(values, order):
    return values.reshape(-1, len(order))[:, torch.tensor(order).argsort()].view(values.shape)


def decoded(words, scales, global_scale, type_id, n, k):
    assert (n % 64, k % 128) == (0, 0) or (n % 128, k % 64) == (0, 0)
    codes, scale_bytes = words.T.contiguous().view(torch.uint8), in_plain_order(scales.view(torch.uint8), SCALE_ORDER).T
    if scales.dtype == torch.float8_e4m3fn:
        format, factor = "nvfp4", global_scale.view(1) * 2.0**-126
        scale_bytes = (scale_bytes.short() << 7).view(torch.float16).float().div(128).to(torch.float8_e4m3fn)
        factor *= 128
    else:
        format, factor = "mxfp8" if type_id == marlin.TYPE_IDS["mxfp8"] else "mxfp4", torch.ones(1)
    return Linears(format, codes[None], scale_bytes.view(torch.uint8)[None], factor, None).decode(0).view(n, k)


def marlin_gemm(a, c, words, bias, scales, global_scale, zeros, locks, type_id, m, n, k, **_):
    return (a.view(m, k).float() @ decoded(words, scales, global_scale, type_id, n, k).T).bfloat16()


def moe_align_block_size(ids, experts, height, slots, block_experts, count, *_):
    slots.fill_(ids.numel())
    block = 0
    for expert in ids.unique():
        for own in torch.where(ids.flatten() == expert)[0].split(height):
            slots[block * height : block * height + len(own)], block_experts[block] = own, expert
            block += 1
    count.fill_(block * height)


def moe_gemm(a, c, words, bias, scales, global_scales, zeros, locks, slots, block_experts, count, weights, **named):
    for own, expert in zip(slots[:count].split(named["moe_block_size"]), block_experts, strict=False):
        own, global_scale = own[own < len(c)], None if global_scales is None else global_scales[expert]
        shape = named["size_n"], named["size_k"]
        matrix = decoded(words[expert], scales[expert], global_scale, named["b_type_id"], *shape)
        product = a[own // named["top_k"]].float() @ matrix.T
        product += 0 if bias is None else in_plain_order(bias[expert], BIAS_ORDER)
        c[own] = (product * (weights.flatten()[own, None] if named["mul_topk_weights"] else 1)).bfloat16()
    return c


def clamped(gate, up, limit, alpha, offset):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + offset)


def of_halves(function):
    return lambda output, both, *rest: output.copy_(function(*both.float().chunk(2, 1), *rest))


OPS = SimpleNamespace(
    _C=SimpleNamespace(
        gptq_marlin_repack=lambda words, k, n, bits: words.view(k * bits // 32, n),
        marlin_gemm=marlin_gemm,
        silu_and_mul=of_halves(lambda gate, up: silu(gate) * up),
        silu_and_mul_with_clamp=of_halves(clamped),
        gelu_tanh_and_mul=of_halves(lambda gate, up: gelu(gate, approximate="tanh") * up),
        situ_and_mul=of_halves(lambda g, u, beta, cap: beta * (g / beta).tanh() * g.sigmoid() * cap * (u / cap).tanh()),
        masked_moe_activation=of_halves(lambda g, u, _, __, limit: silu(g).clamp(max=limit) * u.clamp(-limit, limit)),
        swigluoai_and_mul=lambda output, both, alpha, limit: output.copy_(
            clamped(both[:, 0::2].float(), both[:, 1::2].float(), limit, alpha, 1)
        ),
        relu_squared=lambda output, values: output.copy_(values.relu().square()),
    ),
    _moe_C=SimpleNamespace(
        moe_align_block_size=moe_align_block_size,
        moe_wna16_marlin_gemm=moe_gemm,
        moe_sum=lambda slots, output, *_: output.copy_(slots.float().sum(1)),
    ),
)


def install(monkeypatch):
    monkeypatch.setattr(marlin, "ops", lambda: OPS)
    monkeypatch.setattr(marlin, "version", lambda: "fake")
    monkeypatch.setattr(marlin, "new_locks", lambda device: torch.zeros(1, dtype=torch.int32))
