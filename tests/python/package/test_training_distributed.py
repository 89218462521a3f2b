import os
import subprocess
import sys
from pathlib import Path


def test_ddp_and_fsdp2_average_the_ranks_gradients(tmp_path):
    command = [sys.executable, Path(__file__).with_name("training_ranks.py"), tmp_path / "rendezvous"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [subprocess.Popen([*command, str(rank), "2"], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
