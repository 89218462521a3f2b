"""Lets the CPU decode as a GPU does. A recording of a step's ops takes the place of its CUDA graph."""

import contextlib
import logging
from unittest import mock

import torch
from blockscale._transformers.fast import attention, generation, graphs, norms
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Recording(TorchDispatchMode):
    """Like a graph, it builds in every Python value, and the address of every tensor that was made before it."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        by_mask = op is torch.ops.aten.index.Tensor and any(
            index is not None and index.dtype is torch.bool for index in arguments[1]
        )
        has_own_shape = torch.Tag.dynamic_output_shape in op.tags and op is not torch.ops.aten.index.Tensor
        if torch.Tag.data_dependent_output in op.tags or has_own_shape or by_mask:
            raise NotImplementedError(f"it waits for the GPU, at {op}")
        operands = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, named or {}))
        result = op(*arguments, **(named or {}))
        # In inference mode `reshape` comes here whole, and it may copy.
        is_view = op.is_view and tree_leaves(result)[0].untyped_storage() is arguments[0].untyped_storage()
        if not is_view and torch.Tag.inplace_view not in op.tags:
            self.calls.append((op, *operands, tree_map_only(torch.Tensor, torch.Tensor.detach, result)))
        return result

    def replay(self):
        for op, arguments, named, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*arguments, **named)), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def capture(step, device):
    with Recording() as recording:
        result = step()
    capture.latest = recording
    return recording.replay, result


def attend(query, key, value, mask, scale):
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5) + mask
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


@contextlib.contextmanager
def decoding_as_on_a_gpu():
    with (
        mock.patch.multiple(graphs, capture=capture, rehearse=lambda step, _: step()),
        mock.patch.object(attention, "_attend", attend),
        mock.patch.object(norms, "_runs_on", lambda _: True),
        mock.patch.object(generation, "_is_on_gpu", lambda _: True),
    ):
        yield


@contextlib.contextmanager
def watching():
    """Gives a record of the captures, the replays, and the causes for decoding without a graph."""
    step = generation.Step
    with (
        mock.patch.object(step, "__call__", autospec=True, side_effect=step.__call__) as replays,
        mock.patch.object(graphs, "capture", side_effect=graphs.capture) as captures,
        mock.patch.object(logging.getLogger("blockscale.generate"), "info") as log,
    ):
        yield lambda: {
            "captures": captures.call_count,
            "replays": replays.call_count,
            "causes": [str(call.args[2]) for call in log.call_args_list],
        }
