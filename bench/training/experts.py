"""Both passes through SwiGLU experts: in MXFP8, packed and frozen, and on PyTorch's grouped product in BF16."""

from collections.abc import Callable, Sequence

import blockscale
import torch
import transformers
from blockscale.nn._grouped import grouped_linear
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

from bench.cases import Model
from bench.models.seeded import config_of
from bench.training.norms import relative_error

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]

# Against BF16. A gradient lies behind up to four products, each of which costs 3.8e-2 in MXFP8.
MAX_ERROR = {"mxfp8": 9e-2, "packed": 1.5e-2}


def plain_experts(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    sorted_ids, order = ids.flatten().sort()
    experts, tokens = torch.arange(len(down), dtype=ids.dtype, device=ids.device), order // ids.shape[1]
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    gate, up = grouped_mm(x[tokens], gate_up.mT, offs=ends).chunk(2, 1)
    rows = grouped_mm(silu(gate) * up, down.mT, offs=ends) * weights.flatten()[order, None].to(x.dtype)
    return torch.zeros_like(x).index_add(0, tokens, rows)


def _mxfp8_experts(model: Model, device: str) -> torch.nn.Module:
    sizes = {"hidden_size": model.hidden, "moe_intermediate_size": model.intermediate, "vocab_size": 32}
    routing = {"num_experts": model.experts, "num_experts_per_tok": model.top_k}
    config = config_of("qwen3-30b", num_hidden_layers=1, **sizes, **routing)
    with torch.device(device):
        whole = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    blockscale.nn.swap_linears(whole)
    experts: torch.nn.Module = whole.model.layers[0].mlp.experts
    return experts


def _packed_experts(model: Model, device: str) -> tuple[blockscale.MoE, list[Tensor]]:
    """The layer, and the stacks that its weights stand for."""
    shapes = [(model.intermediate, model.hidden)] * 2 + [(model.hidden, model.intermediate)]
    experts = [
        [blockscale.quantize(torch.randn(shape, device=device) / shape[1] ** 0.5, model.format) for shape in shapes]
        for _ in range(model.experts)
    ]
    gate, up, down = (torch.stack(list(map(blockscale.dequantize, part))) for part in zip(*experts, strict=True))
    layer = blockscale.MoE.from_weights([blockscale.Expert(*parts) for parts in experts], device=device)  # type: ignore[arg-type]
    return layer, [torch.cat([gate, up], 1), down]


class ExpertsStep:
    """`kind` is a key of MAX_ERROR. Routing is uniform, and its weights get a gradient too."""

    def __init__(self, model: Model, kind: str, tokens: int, device: str) -> None:
        self.ours: Layer
        if kind == "packed":
            self.ours, self.stacks = _packed_experts(model, device)
        else:
            self.ours = module = _mxfp8_experts(model, device)
            self.stacks = [module.get_parameter(name) for name in ("gate_up_proj", "down_proj")]
        self.x, self.grad = torch.randn(2, tokens, model.hidden, dtype=torch.bfloat16, device=device)
        self.ids, self.weights = blockscale.route(torch.randn(tokens, model.experts, device=device), model.top_k)

    def plain(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return plain_experts(x, ids, weights, *self.stacks)

    def run(self, layer: Layer) -> list[Tensor]:
        x, weights = self.x.detach().requires_grad_(), self.weights.detach().requires_grad_()
        output = layer(x, self.ids, weights)
        trained = [x, weights, *(stack for stack in self.stacks if stack.requires_grad)]
        return [output.detach(), *torch.autograd.grad(output, trained, self.grad)]

    def error(self, outputs: Sequence[Tensor]) -> float:
        return max(relative_error(got, want.float()) for got, want in zip(outputs, self.run(self.plain), strict=True))


class ProductsStep:
    """The six products of an MXFP8 step, with all their quantizing and nothing around them."""

    def __init__(self, step: ExpertsStep) -> None:
        counts = torch.bincount(step.ids.flatten(), minlength=len(step.stacks[0])).int()
        self._stacks, self._sizes = step.stacks, (counts + 31) // 32 * 32
        self._ends, rows = self._sizes.cumsum(0, dtype=torch.int32), int(self._sizes.sum())
        self._inputs = [step.x.new_empty(rows, stack.shape[2]).normal_().requires_grad_() for stack in step.stacks]
        self._grads = [step.x.new_empty(rows, stack.shape[1]).normal_() for stack in step.stacks]

    def run(self, in_mxfp8: bool) -> list[Tensor]:
        outputs = [
            grouped_linear(x, stack, None, self._sizes, "mxfp8", True)
            if in_mxfp8
            else grouped_mm(x, stack.mT, offs=self._ends)
            for x, stack in zip(self._inputs, self._stacks, strict=True)
        ]
        return [
            *map(Tensor.detach, outputs),
            *torch.autograd.grad(outputs, [*self._inputs, *self._stacks], self._grads),
        ]

    def error(self, outputs: Sequence[Tensor]) -> float:
        return max(relative_error(got, want.float()) for got, want in zip(outputs, self.run(False), strict=True))
