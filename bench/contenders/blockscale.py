"""Our library, through its C API."""

import weakref
from ctypes import c_char_p, c_int64, c_void_p, pointer
from typing import Any

import torch
from torch import Tensor

from bench.contenders import c_api
from bench.contenders.base import Call, Contender, Settings, Sources
from bench.data import Batch, Linears, Weights
from bench.timing import COPIES


class _HostLinears:
    """Describes every `step`-th row of each expert, from row `first`, and keeps that host memory alive."""

    def __init__(self, linears: Linears, first: int = 0, step: int = 1) -> None:
        self._format = c_api.FORMATS[linears.format]
        self._codes, self._scales = linears.codes[:, first::step].cpu(), linears.scales[:, first::step].cpu()
        self._global_scales = linears.global_scales.cpu() if linears.format == "nvfp4" else None
        self._bias = None if linears.bias is None else linears.bias[:, first::step].contiguous().cpu()

    def describe(self, expert: int) -> Any:
        codes, scales = self._codes[expert], self._scales[expert]
        matrix = c_api.Matrix(
            format=self._format,
            rows=codes.shape[0],
            cols=2 * codes.shape[1],
            codes=codes.data_ptr(),
            codes_stride_bytes=codes.stride(0),
            scales=scales.data_ptr(),
            scales_stride_bytes=scales.stride(0),
            global_scale=None if self._global_scales is None else self._global_scales[expert].data_ptr(),
        )
        bias = None if self._bias is None else self._bias[expert].data_ptr()
        return pointer(c_api.Linear(weight=pointer(matrix), bias=bias))


class Blockscale(Contender):
    covers = "Everything from hidden_states, topk_ids and topk_weights to the summed output, the sort by expert too."

    def __init__(self, weights: Weights, sources: Sources, copies: int = COPIES, activations: str = "bf16") -> None:
        model = weights.model
        self._library = library = c_api.load(sources.library)
        self._plan = c_void_p()
        description = c_api.MoeDesc(
            device=c_api.FIRST_GPU if weights.down.codes.is_cuda else c_api.CPU,
            format=c_api.FORMATS[model.format],
            dtype=c_api.BF16,
            has_bias=model.has_bias,
            experts=model.experts,
            top_k=model.top_k,
            hidden=model.hidden,
            intermediate=model.intermediate,
            swiglu_alpha=model.swiglu.alpha,
            swiglu_limit=model.swiglu.limit or 0,
            swiglu_up_offset=model.swiglu.up_offset,
            activations=c_api.ACTIVATIONS[activations],
        )
        library.blockscale_moe_plan(description, self._plan)
        weakref.finalize(self, library.blockscale_plan_destroy, self._plan)

        gate, up = (_HostLinears(weights.gate_up, first, step=2) for first in (0, 1))
        down = _HostLinears(weights.down)
        described = [
            c_api.Expert(gate=gate.describe(expert), up=up.describe(expert), down=down.describe(expert))
            for expert in range(model.experts)
        ]
        experts = (c_api.Expert * model.experts)(*described)
        self._copies = [c_void_p() for _ in range(copies)]
        for packed in self._copies:
            library.blockscale_moe_pack(self._plan, experts, model.experts, None, packed)
            weakref.finalize(self, library.blockscale_weights_destroy, packed)

    @staticmethod
    def version(sources: Sources) -> str:
        return str(c_api.load(sources.library).blockscale_version().decode())

    def prepare(self, batch: Batch, settings: Settings) -> Call:
        inputs = batch.hidden_states
        workspace_bytes, kernel = c_int64(), c_char_p()
        self._library.blockscale_plan_workspace_bytes(self._plan, len(inputs), workspace_bytes)
        self._library.blockscale_plan_kernel(self._plan, self._copies[0], len(inputs), kernel)

        def new_workspace() -> Tensor:
            return inputs.new_empty(workspace_bytes.value + 255, dtype=torch.uint8)

        # On a GPU, as with the peers' intermediate tensors, PyTorch's allocator hands each call the last one's
        # workspace. On the CPU it would map new pages.
        kept = None if inputs.is_cuda else new_workspace()

        def run(copy: int) -> list[Tensor]:
            output, workspace = torch.empty_like(inputs), new_workspace() if kept is None else kept
            arguments = c_api.MoeArgs(
                weights=self._copies[copy],
                tokens=len(inputs),
                input=inputs.data_ptr(),
                output=output.data_ptr(),
                topk_ids=batch.topk_ids.data_ptr(),
                topk_weights=batch.topk_weights.data_ptr(),
                workspace=workspace.data_ptr() + -workspace.data_ptr() % 256,
                workspace_bytes=workspace_bytes,
                stream=torch.cuda.current_stream().cuda_stream if inputs.is_cuda else None,
            )
            self._library.blockscale_moe_run(self._plan, arguments)
            return [output]

        return Call(run, finish=lambda written: written[0], kernel=(kernel.value or b"").decode())


CONTENDER = Blockscale
