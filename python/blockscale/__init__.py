"""Block-scaled (NVFP4, MXFP4, MXFP8) layers for PyTorch, on NVIDIA GPUs and the CPU."""

from . import _ddp, _library, _peft, distributed, nn
from . import _products as _products  # Importing it registers its ops.
from ._activations import Situ, Swiglu
from ._checkpoint import Checkpoint
from ._formats import Expert, Quantized
from ._models import from_pretrained, prepare_qat, quantize_model
from ._modules import GroupedLinear, MoE, QuantLinear
from ._ops import dequantize, quantize, route

__all__ = [
    "Checkpoint",
    "Expert",
    "GroupedLinear",
    "MoE",
    "QuantLinear",
    "Quantized",
    "Situ",
    "Swiglu",
    "cmake_prefix_path",
    "dequantize",
    "distributed",
    "from_pretrained",
    "nn",
    "prepare_qat",
    "quantize",
    "quantize_model",
    "route",
]

__version__ = _library.VERSION

# With this on CMAKE_PREFIX_PATH, find_package(blockscale) finds the package's library and headers.
cmake_prefix_path = str(_library.FOLDER)

_ddp.install()
_peft.install()
