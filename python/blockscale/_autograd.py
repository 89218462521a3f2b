"""Which of an op's two overloads a call takes, and what both need beside their kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._library import last_refusal


def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


# The compiler then asks while it traces. In PyTorch 2.11 it would take the answer to be yes.
_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def needs_backward(requires_grad: bool) -> bool:
    """Whether a call must take the overload that has a backward. The other saves microseconds, and records nothing."""
    if forward_ad._current_level >= 0:  # Either overload would drop the tangents.
        raise NotImplementedError("blockscale's ops have no forward-mode gradient; use backward or torch.autograd.grad")
    if requires_grad and torch.is_grad_enabled():
        return True
    # A traced program may be given other inputs later. Only torch.compile traces again when one needs a gradient.
    if torch.compiler.is_dynamo_compiling():
        return _is_exporting()
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def call(op: Callable[..., Any], *arguments: Any) -> Any:
    """A bad argument is a ValueError, which PyTorch 2.16 no longer makes of the shim's exception."""
    try:
        return op(*arguments)
    except RuntimeError as error:
        if str(error) == last_refusal():
            raise ValueError(str(error)) from None
        raise


def register(
    name: str,
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
) -> None:
    """Completes both overloads of one of the shim's ops. With no `backward`, asking for a gradient raises."""

    def refuse(*_: Any) -> None:
        raise RuntimeError(f"blockscale.{name} has no gradient; detach its arguments")

    def fake_on_one_device(*arguments: Any) -> Any:
        """One meta tensor sends a call here, and its real tensors would then get uninitialised results."""
        devices = {argument.device for argument in arguments if isinstance(argument, Tensor)}
        if len(devices) > 1:
            found = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"the tensors and weights of {name} are on {found}, but must be on one device")
        return fake(*arguments)

    for overload in (name, f"{name}.no_grad"):
        torch.library.register_fake(f"blockscale::{overload}", fake_on_one_device)
    torch.library.register_autograd(f"blockscale::{name}", backward or refuse, setup_context=setup_context)
