"""The fused norm and the MXFP8 linear layer, beside PyTorch."""
