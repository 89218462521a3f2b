"""A linear layer and a mixture of experts on NVFP4 weights, compiled, and compared with plain PyTorch."""

import blockscale
import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
hidden, width, experts, top_k = 256, 128, 8, 2
input = torch.randn(16, hidden, device=device, dtype=torch.bfloat16)

linear = torch.nn.Linear(hidden, experts, device=device, dtype=torch.bfloat16)
router = blockscale.QuantLinear.from_linear(linear, "nvfp4")


def random_weight(rows: int, cols: int) -> blockscale.Quantized:
    return blockscale.quantize(torch.randn(rows, cols, device=device) / cols**0.5, "nvfp4")


weights = [
    blockscale.Expert(random_weight(width, hidden), random_weight(width, hidden), random_weight(hidden, width))
    for _ in range(experts)
]
moe = blockscale.MoE.from_weights(weights)


@torch.compile(fullgraph=True)
def layer(input: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    ids, factors = blockscale.route(router(input), top_k, renormalize=True)
    return moe(input, ids, factors), ids, factors


output, ids, factors = layer(input)

expected = torch.zeros(input.shape, device=device)
for id, expert in enumerate(weights):
    gate, up, down = (blockscale.dequantize(matrix, torch.float32) for matrix in expert[:3])
    activated = torch.nn.functional.silu(input.float() @ gate.T) * (input.float() @ up.T)
    expected += (factors * (ids == id)).sum(-1, keepdim=True) * (activated @ down.T)
error = (output - expected).norm() / expected.norm()
print(f"{moe.kernel(len(input), top_k)}: relative error {error:.1e}")
assert error < 1e-2
