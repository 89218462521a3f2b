import os

import torch

if not torch.cuda.is_available():
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    import without_gpu  # noqa: F401
