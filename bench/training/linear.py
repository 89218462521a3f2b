"""A linear layer's forward and backward pass, in MXFP8 and in BF16."""

import copy
from collections.abc import Sequence

import blockscale.nn
import torch
from torch import Tensor

from bench.training.norms import relative_error

MAX_ERROR = 4.2e-2  # Against BF16. Two operands in E4M3 cost 3.8e-2 on Gaussians.


class LinearStep:
    def __init__(self, rows: int, outputs: int, inputs: int, device: str) -> None:
        plain = torch.nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16, device=device)
        self.layers = {"blockscale": copy.deepcopy(plain), "exact": copy.deepcopy(plain), "torch_bf16": plain}
        blockscale.nn.swap_linears(self.layers["blockscale"])
        blockscale.nn.swap_linears(self.layers["exact"], fold=False)
        self.x, self.grad = (torch.randn(rows, cols, dtype=torch.bfloat16, device=device) for cols in (inputs, outputs))

    def run(self, name: str, **options: bool) -> list[Tensor]:
        layer, x = self.layers[name], self.x.detach().requires_grad_()
        output = layer(x, **options)
        return [output.detach(), *torch.autograd.grad(output, (x, layer.weight), self.grad)]

    def error(self, outputs: Sequence[Tensor]) -> float:
        return max(relative_error(got, want.float()) for got, want in zip(outputs, self.run("torch_bf16"), strict=True))

    def saved_bytes(self, name: str) -> int:
        """What is kept from the forward pass to the backward one, besides the parameter."""
        saved: list[Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: self.x):
            self.layers[name](self.x.detach().requires_grad_())
        return sum(tensor.nbytes for tensor in saved if tensor.data_ptr() != self.layers[name].weight.data_ptr())

    def peak_bytes(self, name: str, **options: bool) -> int:
        """The weight, the input and the incoming gradient, plus the most that a step allocates."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.run(name, **options)
        held = self.layers[name].weight.nbytes + self.x.nbytes + self.grad.nbytes
        return int(held + torch.cuda.max_memory_allocated() - before)
