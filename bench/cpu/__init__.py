"""The MoE layer on the CPU, beside ggml and PyTorch."""
