"""Lets vLLM's GPU wheel build and load models on the CPU. VLLM_TARGET_DEVICE must be cpu."""

from unittest.mock import Mock, patch

from vllm import triton_utils
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe import config as fused_moe_config
from vllm.platforms.cpu import CpuPlatform

_check = CpuPlatform.check_and_update_config


def _check_without_triton(config):
    """vLLM asks for Triton's CPU back end, which only its model runner uses."""
    with patch.object(triton_utils, "HAS_TRITON", True):
        _check(config)


CpuPlatform.check_and_update_config = staticmethod(_check_without_triton)
# On a CPU with AMX, vLLM's own plain layers would call an op that its wheel lacks.
layer_utils.check_cpu_sgl_kernel = lambda *_: False
# vLLM refuses experts without a gate on a CPU, where its own kernels have none.
fused_moe_config.current_platform = Mock(wraps=fused_moe_config.current_platform, is_cuda_alike=lambda: True)
