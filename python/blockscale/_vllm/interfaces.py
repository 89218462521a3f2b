"""What the plug-in uses of vLLM's objects. It asks for that, and not for a release's number."""

from typing import Any

OF_MODELOPT = ("is_layer_excluded",)
OF_MIXED_MODELOPT = (*OF_MODELOPT, "_resolve_quant_algo", "quantized_layers")
OF_COMPRESSED_TENSORS = (
    *("get_scheme_dict", "target_scheme_map", "_add_fused_moe_to_target_scheme_map"),
    *("_is_nvfp4_format", "_is_mxfp4", "_is_mxfp8"),
)
OF_EXPERTS = (
    *("activation", "swiglu_limit", "swiglu_alpha", "swiglu_beta", "apply_router_weight_on_input", "expert_map"),
    *("_map_global_expert_id_to_local_expert_id", "ckpt_down_proj_name", "top_k", "renormalize", "scoring_func"),
    *("use_grouped_topk", "custom_routing_function", "e_score_correction_bias", "routed_scaling_factor"),
)
# If any of these is set, something in vLLM needs the routing, or changes it.
NEEDS_VLLMS_ROUTER = (
    *("is_lora_enabled", "has_hash_routing", "require_decomposed_backend", "require_partial_expert_execution"),
    *("require_routing_replay_capture", "use_ep"),
)
OF_MOE_CONFIG = (*NEEDS_VLLMS_ROUTER, "has_bias", "tp_rank", "tp_size", "dp_size", "routing_method")


def require(owner: Any, names: tuple[str, ...]) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise NotImplementedError(
            f"this vLLM's {type(owner).__name__} has no {', '.join(missing)}, which blockscale's plug-in needs; "
            "upgrade the older of the two"
        )
