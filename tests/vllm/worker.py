"""One rank of test_plugin.py. vLLM builds and loads each model, and every packed layer is held to plain PyTorch.

vLLM's wheel has no CPU attention, so no whole forward pass is run.
"""

import os
import sys
from pathlib import Path

import blockscale
import torch
import torch.distributed as dist
import without_gpu  # noqa: F401
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.lifecycle import finish_reload, start_reload
from vllm.model_executor.models import ModelRegistry

FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
RENAMED = {".attn.": ".self_attn.", ".block_sparse_moe.": ".mlp.", ".routed_experts": ""}


def assert_close(got, want, name):
    error = (got.double() - want.double()).norm() / want.double().norm()
    assert got.shape == want.shape and error < 1e-2, (name, error)


def summed(tensor):
    tensor = tensor.float()
    dist.all_reduce(tensor)
    return tensor


def check_linear(layer, name, reference):
    parent, _, own = name.rpartition(".")
    parts = [reference.get_submodule(f"{parent}.{part}") for part in FUSED.get(own, [own])]
    input = torch.randn(5, layer.input_size).bfloat16()
    wants = [part(input.float()) for part in parts]
    rank, ranks = layer.tp_rank, layer.tp_size
    if isinstance(layer, RowParallelLinear):
        got = layer.quant_method.apply(layer, input.chunk(ranks, -1)[rank], layer.bias if rank == 0 else None)
        assert_close(summed(got), wants[0], name)
    else:
        got = layer(input)[0] if layer.return_bias else layer(input)
        assert_close(got, torch.cat([want.chunk(ranks, -1)[rank] for want in wants], -1), name)


def check_experts(layer, name, reference):
    input, weights = torch.randn(9, layer.hidden_size).bfloat16(), torch.rand(9, layer.top_k)
    ids = torch.randint(-1, layer.global_num_experts, weights.shape, dtype=torch.int32)
    want = reference.get_submodule(name)(input.float(), ids, weights)
    assert_close(summed(layer.forward_modular(input, weights, ids)), want, name)


def check_layers(model, folder):
    """Against the package's own loader, which other tests hold to plain PyTorch."""
    reference = blockscale.from_pretrained(folder, dtype=torch.float32)
    torch.manual_seed(0)
    checked = 0
    for name, layer in model.named_modules():
        if type(getattr(layer, "quant_method", None)).__module__.startswith("blockscale"):
            for theirs, ours in RENAMED.items():
                name = name.replace(theirs, ours)
            assert isinstance(layer, LinearBase | RoutedExperts)
            (check_linear if isinstance(layer, LinearBase) else check_experts)(layer, name, reference)
            checked += len(FUSED.get(name.rpartition(".")[2], [name]))
    assert checked == sum(isinstance(layer, blockscale.MoE | blockscale.QuantLinear) for layer in reference.modules())


def addresses(model):
    methods = [layer.quant_method for layer in model.modules() if isinstance(layer, LinearBase | RoutedExperts)]
    held = [module for method in methods for module in getattr(method, "pieces", [getattr(method, "experts", None)])]
    return [module.packed.data_ptr() for module in held if module is not None]


@torch.no_grad()
def check_model(store, rank, ranks, folder, other, expert_parallel):
    options = {"tensor_parallel_size": ranks, "enable_expert_parallel": expert_parallel, "max_model_len": 64}
    options["load_format"] = load_format = os.environ["LOAD_FORMAT"]
    arguments = EngineArgs(folder, quantization="blockscale", skip_tokenizer_init=True, enforce_eager=True, **options)
    config = arguments.create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(ranks, rank, f"file://{store}", rank, "gloo")
        initialize_model_parallel(ranks)
        model = get_model(vllm_config=config)
        assert os.environ["BLOCKSCALE_BATCH_INVARIANT"] == os.environ["VLLM_BATCH_INVARIANT"]
        if load_format != "dummy":
            check_layers(model, folder)

        before = addresses(model)
        start_reload(model)
        model.load_weights(load_file(f"{other}/model.safetensors").items())
        finish_reload(model, config.model_config, torch.device("cpu"))
        assert addresses(model) == before
        check_layers(model, other)
        destroy_model_parallel()
    print(f"checked {folder}", flush=True)


if __name__ == "__main__":
    store, rank, ranks, *folders = sys.argv[1:]
    # Or vLLM starts a process to look at each.
    for family in ("GptOss", "Llama", "Mixtral", "NemotronH", "Qwen3Moe"):
        name = f"{family}ForCausalLM"
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    for folder in folders:
        can_share_experts = int(ranks) > 1 and "experts" in Path(folder, "first/config.json").read_text()
        for expert_parallel in (False, True)[: 1 + can_share_experts]:
            check_model(store, int(rank), int(ranks), f"{folder}/first", f"{folder}/second", expert_parallel)
    dist.barrier()
    os._exit(0)
