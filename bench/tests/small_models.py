from bench.cases import CLAMPED_SWIGLU, Model

SMALL_MODELS = [
    Model("clamped", 6, 2, 128, 64, "mxfp4", has_bias=True, swiglu=CLAMPED_SWIGLU),
    Model("plain", 6, 3, 128, 64, "nvfp4"),
]
