"""Our linear and MoE methods for vLLM. vLLM routes, cuts layers between ranks and runs the collectives."""
