from blockscale import Swiglu

from bench.cases import Model

SMALL_MODELS = [
    Model("clamped", 6, 2, 128, 64, "mxfp4", has_bias=True, swiglu=Swiglu(1.702, 7.0, 1.0)),
    Model("plain", 6, 3, 128, 64, "nvfp4"),
]
