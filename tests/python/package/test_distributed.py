"""Layers and models over several processes, against one process."""

import os
import subprocess
import sys

import blockscale
import pytest
import ranks
import torch
import torch.distributed as dist
import transformers
from blockscale import distributed
from blockscale.distributed import shares
from command import read_tensors, write_model
from layers import HIDDEN, decode, seeded_batch, seeded_experts, seeded_weight
from models import COMMON


def launch(count, scratch, *arguments):
    """Each rank's exit status, and all that they printed."""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    log = scratch / "ranks.log"
    with log.open("w") as output:
        commands = [
            [sys.executable, ranks.__file__, scratch / "store", str(rank), str(count), *arguments]
            for rank in range(count)
        ]
        processes = [subprocess.Popen(command, env=environment, stdout=output, stderr=output) for command in commands]
    try:
        return [process.wait(timeout=600) for process in processes], log.read_text()
    finally:
        for process in processes:
            process.kill()


def test_two_ranks_give_the_single_process_result_for_layers_and_models(quantized, tmp_path):
    """Gemma 3n's MLP takes a mean over its gate's outputs, and BitNet's a norm over the product."""
    folders = [quantized("deepseek_v3"), quantized("gpt_oss", "modelopt", "mxfp4")]
    gemma = {"activation_sparsity_pattern": [0.95, 0.0], "num_kv_shared_layers": 0, "head_dim": 32}
    gemma |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 32}
    gemma |= {"layer_types": ["sliding_attention", "full_attention"]}
    torch.manual_seed(0)
    for family, shape in [("gemma3n_text", gemma), ("bitnet", {})]:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **COMMON | shape)
        )
        folders.append(tmp_path / family)
        blockscale.quantize_model(model, "mxfp8", ignore="*altup*" if shape else ()).save_pretrained(folders[-1])
    statuses, log = launch(2, tmp_path, "layers", *folders)
    assert statuses == [0, 0], log


def test_four_ranks_do_so_too_though_one_holds_nothing(tmp_path):
    statuses, log = launch(4, tmp_path, "layers")
    assert statuses == [0] * 4, log


def test_a_rank_that_dies_gives_the_others_an_error(tmp_path):
    statuses, log = launch(3, tmp_path, "lose")
    assert statuses == [0, 3, 0], log


@pytest.mark.gpu
def test_one_rank_under_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        ranks.check_layers("cuda", torch.bfloat16)
    finally:
        dist.destroy_process_group()


def test_compiled_layers_keep_their_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    weight, experts, batch = (
        seeded_weight(32, HIDDEN, "mxfp4"),
        seeded_experts("mxfp4", 4),
        seeded_batch(9, "cpu", torch.float32, 4),
    )
    try:
        for layer, inputs in [
            (distributed.RowParallelLinear(weight, dtype=torch.float32), batch[:1]),
            (distributed.ColumnParallelLinear(weight, dtype=torch.float32), batch[:1]),
            (distributed.TensorParallelMoE(experts, dtype=torch.float32), batch),
            (distributed.ExpertParallelMoE(experts, tokens="sharded", dtype=torch.float32), batch),
        ]:
            ranks.assert_same_results(torch.compile(layer, backend="aot_eager"), layer, *inputs)
    finally:
        dist.destroy_process_group()


def test_shares_are_whole_blocks():
    assert shares(7, 3) == [slice(0, 3), slice(3, 5), slice(5, 7)]
    assert shares(70, 4, 32) == [slice(0, 32), slice(32, 64), slice(64, 70), slice(70, 70)]


def test_a_share_is_read_without_the_rest(quantized, tmp_path):
    tensors, name = read_tensors(quantized("llama")), "model.layers.0.mlp.up_proj.weight"
    whole = blockscale.Checkpoint(quantized("llama"))[name].matrices[0].to("cpu")
    tensors[f"{name}_scale"].view(torch.uint8)[:32] = 0xFF
    (damaged,) = blockscale.Checkpoint(write_model(tmp_path / "model", tensors))[name].matrices
    with pytest.raises(ValueError, match="NaN"):
        damaged.to("cpu")
    share = damaged.part(slice(32, None), slice(16, None)).part(slice(1, None, 2), slice(16, 48))
    assert torch.equal(decode(share), decode(whole)[33::2, 32:64])
    with pytest.raises(ValueError, match="not a run of nvfp4's blocks"):
        damaged.part(cols=slice(8, 24))
