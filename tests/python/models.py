"""Tiny models of each family, built by transformers."""

import torch
import transformers

COMMON = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
FAMILIES = {
    "gpt_oss": {"num_local_experts": 6, "num_experts_per_tok": 3, "head_dim": 32},
    # Twelve, so that experts 10 and 11 sort before expert 2 by name.
    "qwen3_moe": {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "norm_topk_prob": False},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "n_shared_experts": 2,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "moe_intermediate_size": 64,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.75,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 32,
    },
    "granitemoe": {"num_local_experts": 5, "num_experts_per_tok": 2},
    "llama": {"mlp_bias": True},
}


def tiny_model(family, **changes):
    """Weights are large enough to reach gpt-oss's clamp, and biases, which start as zeros, large enough to matter."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(COMMON | FAMILIES[family] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if "norm" not in name:
            tensor.normal_(std=0.3 if "bias" in name or "gate_up" in name else 0.12)
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):  # Loading makes it F32, as DeepSeek's files have it.
            module.e_score_correction_bias = module.e_score_correction_bias.float()
    return model.eval()


def feed_forward(model, number):
    layer = model.model.layers[number]
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
