"""Seeded layers, and what they should compute: in float64, from a decoder that shares nothing with the package."""

import blockscale
import torch

FORMATS = ["nvfp4", "mxfp4", "mxfp8", "mxfp8_e5m2"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
GPT_OSS = blockscale.Swiglu(alpha=1.702, limit=0.75, up_offset=1)
HIDDEN, WIDTH, EXPERTS, TOP_K = 128, 96, 5, 3


def spread(scales, shape):
    """Each element's float scale, where the tiles divide the matrix."""
    grid = scales.double().reshape(len(scales) if scales.dim() else 1, -1)
    return grid.repeat_interleave(shape[0] // grid.shape[0], 0).repeat_interleave(shape[1] // grid.shape[1], 1)


def decode(weight):
    weight = weight.to("cpu")
    if weight.format == "fp8":
        return weight.codes.view(torch.float8_e4m3fn).double() * spread(weight.scales, weight.codes.shape)
    codes, scales = weight.codes.view(torch.uint8), weight.scales.view(torch.uint8)
    if weight.format.endswith("fp4"):
        elements = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    else:
        elements = codes.view(torch.float8_e4m3fn if weight.format == "mxfp8" else torch.float8_e5m2).double()
    scales = scales.view(torch.float8_e4m3fn).double() if weight.format == "nvfp4" else 2 ** (scales.double() - 127)
    values = (elements.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)
    if weight.global_scale is None:
        return values
    return values * weight.global_scale.double() ** (-1 if weight.divides else 1)


def seeded_weight(rows, cols, format="nvfp4", **options):
    if format == "fp8":
        scales = (0.5 + torch.rand(options.get("grid", (rows // 32, cols // 32)))) / cols**0.5
        return blockscale.Quantized(format, torch.randn(rows, cols).to(torch.float8_e4m3fn), scales)
    return blockscale.quantize(torch.randn(rows, cols) / cols**0.5, format, **options)


def seeded_expert(format="nvfp4", width=WIDTH, bias=True, **options):
    shapes = [(width, HIDDEN), (width, HIDDEN), (HIDDEN, width)]
    weights = [seeded_weight(*shape, format, **options) for shape in shapes]
    return blockscale.Expert(*weights, *[torch.randn(rows).bfloat16() / 4 for rows, _ in shapes if bias])


def seeded_experts(format="nvfp4", count=EXPERTS, **options):
    return [seeded_expert(format, **options) for _ in range(count)]


def seeded_batch(tokens, device="cpu", dtype=torch.bfloat16, experts=EXPERTS):
    """Some ids repeat, and some are outside the layer."""
    ids = torch.randint(-1, experts + 1, (tokens, TOP_K))
    return torch.randn(tokens, HIDDEN).to(device, dtype), ids.to(device), torch.rand(tokens, TOP_K).to(device)


def linear(input, weight, bias=None):
    return input.cpu().double() @ decode(weight).T + (0 if bias is None else bias.cpu().double())


def grouped_linear(input, sizes, weights):
    pieces = input.split([*sizes, len(input) - sum(sizes)])
    rest = torch.zeros(len(pieces[-1]), weights[0].shape[0], dtype=torch.float64)
    return torch.cat([*map(linear, pieces[:-1], weights), rest])


def moe(input, ids, factors, experts, shared=None, swiglu=None):
    alpha, limit, offset = swiglu or blockscale.Swiglu()

    def through(expert):
        g = linear(input, expert.gate, expert.gate_bias).clamp(max=limit)
        u = linear(input, expert.up, expert.up_bias).clamp(-limit, limit)
        return linear(g * torch.sigmoid(alpha * g) * (u + offset), expert.down, expert.down_bias)

    shares = [(factors.cpu().double() * (ids.cpu() == id)).sum(-1, keepdim=True) for id in range(len(experts))]
    routed = sum(share * through(expert) for share, expert in zip(shares, experts, strict=True))
    return routed + (through(shared) if shared else 0)


def assert_close(got, want):
    assert got.shape == want.shape
    error = (got.detach().cpu().double() - want.cpu()).norm() / want.cpu().norm()
    assert error < (1e-5 if got.dtype == torch.float32 else 1e-2), error.item()


def assert_same_gradients(got, want, inputs):
    grad = torch.randn_like(got)
    ours, theirs = torch.autograd.grad(got, inputs, grad), torch.autograd.grad(want, inputs, grad.cpu().double())
    for one, other in zip(ours, theirs, strict=True):
        assert_close(one.to(got.dtype), other.double())


def replayed(action, tensors, later):
    """What a CUDA graph of `action` gives once `tensors` hold the values of `later`."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        action()
    with torch.cuda.graph(graph, stream=stream):
        results = action()
    for tensor, values in zip(tensors, later, strict=True):
        tensor.detach().copy_(values)
    graph.replay()
    return results


def odd_views(tensor):
    """The same values with gaps between rows, at an odd address, and with gaps between elements."""
    rows, cols = tensor.shape
    views = [
        tensor.new_zeros(rows, cols + 3)[:, :cols],
        tensor.new_zeros(rows * cols + 1)[1:].view(rows, cols),
        tensor.new_zeros(cols, rows).T,
        tensor.new_zeros(2 * rows, cols)[::2],
    ]
    return [view.copy_(tensor) for view in views]
