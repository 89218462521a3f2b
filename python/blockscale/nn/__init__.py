"""Layers that train in MXFP8, by Transformer Engine's recipe."""

from . import functional
from ._layers import LayerNormLinear, LayerNormMLP, Linear
from ._swapping import swap_linears, unquantized

__all__ = ["LayerNormLinear", "LayerNormMLP", "Linear", "functional", "swap_linears", "unquantized"]
