"""A tiny model of any family of transformers, with weights that all three formats hold exactly.

Quantizing such a model loses nothing, so the unquantized model is the reference for every step.
"""

import copy
import dataclasses
import math

import torch
import transformers

# Each config takes those of these keys that it has.
SIZES = {
    0: "pad_token_id hidden_size_per_layer_input",
    1: "bos_token_id depth first_k_dense_replace num_dense_layers n_group n_groups topk_group index_num_heads",
    2: """eos_token_id num_attention_heads num_key_value_heads num_heads n_head n_heads num_layers n_layer n_layers
        num_experts_per_tok moe_k moe_topk top_k_experts index_n_heads o_groups linear_num_key_heads
        linear_num_value_heads linear_num_heads swa_num_attention_heads swa_num_key_value_heads zero_expert_num
        encoder_attention_heads""",
    4: """num_hidden_layers mamba_num_heads mamba_n_heads num_experts num_local_experts n_routed_experts
        moe_num_experts""",
    16: "ssm_state_size mamba_d_state mamba_chunk_size chunk_size",
    32: """head_dim kv_lora_rank q_lora_rank o_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim swa_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim moe_hidden_size hc_lowrank
        router_hidden_size kv_channels downsample_hidden_size""",
    64: """hidden_size d_model n_embd shared_expert_intermediate_size shared_intermediate_size share_expert_dim
        moe_shared_expert_intermediate_size dense_intermediate_size intermediate_size_mlp index_head_dim index_topk
        out_hidden_size text_hidden_size projector_hidden_size projection_hidden_size projection_intermediate_size
        position_embedding_size vision_output_dim projector_input_dim projector_output_dim
        shared_experts_intermediate_size mlp_only_intermediate_size""",
    96: "intermediate_size moe_intermediate_size expert_ffn_hidden_size ffn_hidden_size",
    128: "max_position_embeddings",
    256: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
SMALL = {key: size for size, keys in SIZES.items() for key in keys.split()} | {"use_mamba_kernels": False}


def sections(*lengths, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(lengths), **more}}


# What some families need besides, for their sizes to fit each other or for their experts to exist.
SPECIAL = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "deepseek_v4": {"num_key_value_heads": 1, "head_dim": 64},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 64, "swa_head_dim": 64},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [96, 64]} | sections(6, 6, 4),
    "gemma4": {"audio_config": None},
    "gemma4_text": {"enable_moe_block": True, "global_head_dim": 32},
    "glm4v_moe_text": sections(4, 2, 2, partial_rotary_factor=0.5),
    "glm5_next_text": {"qk_rope_head_dim": 0, "head_dim": 0},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hy_v4_vl_text": sections(8, 4, 4),
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"head_dim": 96, "num_attention_heads": 4},
    "minimax_m3_vl_text": {"rotary_dim": 16},
    "mistral4": {"head_dim": 64},
    "muse_spark_audio": {"hidden_sizes": (16,) * 4, "depths": (1,) * 4},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "moe"]},
    "qwen3_omni_moe_text": sections(8, 4, 4),
    "qwen3_vl_moe_text": sections(8, 4, 4),
    "qwen3_vl_moe_vision": {"deepstack_visual_indexes": [0]},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "step3p5": {"sliding_window": 16, "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "zaya": {"num_experts_per_tok": 1},
}
PART_TYPES = {("kimi_k25", "text_config"): "deepseek_v3"}
AUTO_NAMES = ("AutoModelForImageTextToText", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM")
TOKENS = torch.randint(8, 120, (2, 12), generator=torch.Generator().manual_seed(5))


def all_families():
    mappings = [getattr(transformers, name)._model_mapping._model_mapping for name in AUTO_NAMES]
    return sorted(set().union(*mappings))


def small_config(config_class, **changes):
    own = {field.name for field in dataclasses.fields(config_class)}
    values = {key: size for key, size in SMALL.items() if key in own}
    if "Vision" in config_class.__name__ and "num_hidden_layers" in own:
        values["num_hidden_layers"] = 1
    changes = copy.deepcopy(SPECIAL.get(config_class.model_type, {})) | changes
    for key, part_class in config_class.sub_configs.items():
        if (config_class.model_type, key) in PART_TYPES:
            part_class = transformers.CONFIG_MAPPING[PART_TYPES[config_class.model_type, key]]
        elif part_class is transformers.AutoConfig:
            part_class = type(getattr(config_class(), key))
        if key not in changes and part_class is not type(None):
            values[key] = small_config(part_class).to_dict()
    return config_class(**values | changes)


def auto_class(config):
    autos = [getattr(transformers, name) for name in AUTO_NAMES]
    fitting = [auto for auto in autos if type(config) in auto._model_mapping]
    return fitting[0 if "vision_config" in config.sub_configs else -1]


def exact_matrices(shape, step, generator):
    """Multiples of `step` by FP4 values. Every block has a 6, whichever axis it lies along."""
    values = torch.tensor([0, 0.5, -1, 1.5, -2, 3, -4, 6, -0.5, 1, -1.5, 2, -3, 4, -6])
    chosen = values[torch.randint(len(values), shape, generator=generator)]
    on_diagonal = (torch.arange(shape[-2])[:, None] - torch.arange(shape[-1])) % 16 == 0
    return step * torch.where(on_diagonal, torch.where(chosen < 0, -6.0, 6.0), chosen)


@torch.no_grad()
def exact_model(family, dtype=torch.float32, **changes):
    config = small_config(transformers.CONFIG_MAPPING[family], **changes)
    with torch.device("meta"):
        if auto_class(config).from_config(copy.deepcopy(config)).num_parameters() > 1e7:
            raise LookupError(f"{family} has sizes that are not in the table")
    torch.manual_seed(0)
    model, generator = auto_class(config).from_config(config, dtype=dtype).eval(), torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        is_matrix = weight.dim() == 2 or (weight.dim() == 3 and "conv" not in name)
        if weight.is_floating_point() and is_matrix and min(weight.shape[-2:]) > 1:
            weight.copy_(
                exact_matrices(weight.shape, 2.0 ** round(math.log2(0.3 / weight.shape[-1] ** 0.5)), generator)
            )
        elif name.endswith("bias") and "dt_" not in name:
            weight.normal_(std=0.1, generator=generator)
    return model


@torch.no_grad()
def logits(model):
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {})
    return model(**inputs, use_cache=False).logits.double()


def token_errors(model, wanted):
    return (logits(model) - wanted).norm(dim=-1) / wanted.norm(dim=-1)
