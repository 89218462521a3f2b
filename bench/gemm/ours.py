"""Our library: the kernel that it chooses, and its portable kernels."""

import functools
from typing import Any

import blockscale
import torch
from blockscale import _library, _packing
from blockscale._formats import Part
from torch import Tensor

from bench import command, reference
from bench.contenders.base import Settings
from bench.contenders.blockscale import activations_option, matrices
from bench.data import Linears
from bench.gemm.base import Contender, Packed, Product
from bench.gemm.cases import Gemm


class Blockscale(Contender):
    def __init__(self, linears: Linears) -> None:
        self._matrices, self._device = matrices(linears), linears.codes.device
        self._modules: dict[str, tuple[Any, Packed]] = {}  # by kind of activations

    @staticmethod
    def version() -> str:
        return blockscale.__version__

    def _module(self, gemm: Gemm) -> tuple[Any, Packed]:
        if gemm.activations not in self._modules:
            options = {"device": self._device, "activations": activations_option(gemm.activations)}
            module = (
                blockscale.GroupedLinear.from_weights(self._matrices, None, **options)
                if gemm.groups > 1
                else blockscale.QuantLinear.from_weights(self._matrices[0], None, **options)
            )
            self._modules[gemm.activations] = module, {"packed": module.packed}
        return self._modules[gemm.activations]

    def prepare(self, gemm: Gemm, settings: Settings) -> Product:
        module, packed = self._module(gemm)
        sizes = [torch.full((gemm.groups,), gemm.m, dtype=torch.int32, device=self._device)] * (gemm.groups > 1)

        def run(rows: Tensor, copy: Packed) -> Tensor:
            module.packed = copy["packed"]
            output: Tensor = module(rows, *sizes)
            return output

        is_fp8 = gemm.activations == "fp8"
        slack = reference.fp8_slack(reference.FP8_PRODUCT_SLACK, gemm.format) if is_fp8 else 1
        return Product(run, packed, module.kernel(gemm.rows), slack)


@functools.cache
def _forced(spec: _packing.Spec, device: torch.device, kernel: str, tag: int) -> tuple[int, object]:
    """A key of the ops, and the description that must outlive it."""
    key, description = hash((spec, kernel, tag)) % 2**56, _packing._desc(spec, device, kernel=kernel)
    _library.declare(key, description, tag)
    return key, description


def _portable_choice(gemm: Gemm) -> str:
    """A typical GPU of this architecture is asked, since the command would take long to start CUDA for every cell."""
    major, minor = torch.cuda.get_device_capability()
    flags = f"--arch={major}{minor}", f"--format={gemm.format}", f"--m={gemm.m}", f"--n={gemm.n}", f"--k={gemm.k}"
    return str(command.report("explain", "--operation=gemm", *flags)["portable_choice"])


class Portable(Blockscale):
    """The modules cannot force a kernel, so this reaches inside the package."""

    def __init__(self, linears: Linears) -> None:
        super().__init__(linears)
        self._tags: dict[str, int] = {}  # by kernel
        self._layouts: dict[int, Packed] = {}  # by tag

    @staticmethod
    def choices(gemm: Gemm, searching: bool) -> list[Settings]:
        return [{"kernel": _portable_choice(gemm)}]

    def prepare(self, gemm: Gemm, settings: Settings) -> Product:
        kernel, spec = settings["kernel"], self._module(gemm)[0]._spec
        if kernel not in self._tags:
            plan = _packing.make_plan(spec, self._device, kernel=kernel)
            storage = _packing._allocate(plan, self._device)
            self._tags[kernel] = _packing._pack_into(storage, plan, spec, [Part(self._matrices[0], None)], ["weight"])
            self._layouts.setdefault(self._tags[kernel], {"packed": storage})
        key, linear = _forced(spec, self._device, kernel, self._tags[kernel])[0], torch.ops.blockscale.linear.no_grad
        return Product(
            lambda rows, copy: linear(rows, None, copy["packed"], key), self._layouts[self._tags[kernel]], kernel
        )
