"""Joins pairs of launches in a step that is being captured, whichever modules make them."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..._ops import OPS, fake_route
from ..._packing import DECLARED

_ADD = torch.ops.aten.add.Tensor


def _could_be_residual(operands: tuple[Any, ...]) -> bool:
    if len(operands) != 2 or not all(isinstance(one, Tensor) and one.is_contiguous() for one in operands):
        return False
    return len({(one.shape, one.dtype, one.device) for one in operands}) == 1 and operands[0].is_floating_point()


class Joining(TorchDispatchMode):
    """An add before our norm becomes `add_rms_norm`, and `route` before a layer becomes `moe_from_logits`.

    The first of such a pair is held back, and gives empty tensors. They get their values before any other op runs.
    """

    def __init__(self) -> None:
        super().__init__()
        self._held: tuple[Any, tuple[Any, ...], tuple[Tensor, ...]] | None = None  # An op, its arguments and results.

    def __torch_dispatch__(self, op: Any, types: Any, arguments: tuple[Any, ...] = (), named: Any = None) -> Any:
        if self._held is not None:
            if op.is_view and not any(arguments[0] is result for result in self._held[2]):
                return op(*arguments, **(named or {}))
            if (output := self._run_with_held(op.overloadpacket, arguments)) is not None:
                return output
            self._release()
        if op is _ADD and not named and _could_be_residual(arguments):
            self._held = op, arguments, (torch.empty_like(arguments[0]),)
            return self._held[2][0]
        if op.overloadpacket is OPS.route:
            self._held = op, arguments, fake_route(*arguments)
            return self._held[2]
        return op(*arguments, **(named or {}))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self._held is not None and error[0] is None:
            self._release()

    def _fill(self, values: Any) -> None:
        assert self._held is not None
        for result, value in zip(self._held[2], values, strict=True):
            result.set_(value)
        self._held = None

    def _release(self) -> None:
        assert self._held is not None
        op, arguments, _ = self._held
        self._fill([op(*arguments)] if op is _ADD else op(*arguments))

    def _run_with_held(self, op: Any, arguments: tuple[Any, ...]) -> Tensor | None:
        assert self._held is not None
        held, operands, results = self._held
        if held is _ADD and op is OPS.rms_norm and arguments[0] is results[0]:
            output, *values = OPS.add_rms_norm.no_grad(*operands, *arguments[1:])
        elif held is not _ADD and op is OPS.moe and arguments[1] is results[1] and arguments[2] is results[0]:
            input, _, _, packed, key, *shared = arguments
            if operands[0].shape[-1] != DECLARED[key][0].experts:
                return None
            output, *values = OPS.moe_from_logits.no_grad(input, packed, key, *(shared or [None]), *operands)
        else:
            return None
        self._fill(values)
        return output  # type: ignore[no-any-return]
