"""The README's first Python example runs as it is written, on the CPU."""

import re
from pathlib import Path

import blockscale
import torch

README = Path(__file__).resolve().parents[3] / "README.md"


def test_the_first_example_prints_what_it_says(capsys):
    example = re.search(r"```python\n(.*?)```", README.read_text(), flags=re.DOTALL)[1]
    names = {}
    exec(example, names)
    assert capsys.readouterr().out == example.rpartition("# ")[2]
    assert isinstance(names["layer"], blockscale.MoE)
    assert names["output"].device == torch.device("cpu")
    assert names["output"].isfinite().all() and names["output"].any()
