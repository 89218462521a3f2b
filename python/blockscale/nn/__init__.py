"""Layers that train in MXFP8, by Transformer Engine's recipe."""

from . import functional
from ._layers import LayerNormLinear, Linear, swap_linears

__all__ = ["LayerNormLinear", "Linear", "functional", "swap_linears"]
