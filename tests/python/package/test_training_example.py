import json
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples/train_language_model.py"


@pytest.mark.parametrize(
    ("flags", "learnt"),
    [
        # Small, because PyTorch's BF16 is very slow on a CPU without AVX-512.
        ("--device=cpu --steps=60 --batch=8 --context=32 --width=64", 3.2),
        pytest.param("--device=cuda", 2.0, marks=pytest.mark.gpu),
    ],
)
def test_mxfp8_trains_as_bf16_does(flags, learnt, tmp_path):
    command = [sys.executable, EXAMPLE, *flags.split(), f"--plot={tmp_path}/losses.png"]
    losses = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert losses["BF16"] < learnt
    assert losses["MXFP8"] != losses["BF16"]
    assert losses["MXFP8"] == pytest.approx(losses["BF16"], rel=0.02)
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")
