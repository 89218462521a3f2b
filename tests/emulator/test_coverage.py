"""The first-use test vouches only for the code that it runs, so it must reach every MMA and copy of every kernel."""

import json
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("BLOCKSCALE_COMMAND", "build/bin/blockscale")).parents[1]
FOLDER = BUILD / "tests/emulator"
MMAS_AND_COPIES = ("mma.", "tcgen05.", "ldmatrix.", "cp.")


@pytest.mark.parametrize("sm", [100, 120])
def test_the_first_use_test_reaches_every_mma_and_copy(sm, tmp_path):
    log = tmp_path / "coverage"
    environment = {
        "BLOCKSCALE_EMULATED_SM": str(sm),
        "BLOCKSCALE_EMULATED_SMS": "2",
        "BLOCKSCALE_EMULATED_COVERAGE": str(log),
        "BLOCKSCALE_CACHE_DIR": str(tmp_path),
    }
    command = [BUILD / "bin/blockscale_emulated_command", "doctor", "--prove=cuda", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)
    assert json.loads(result.stdout)["proofs"]["failed"] == {}

    # One child runs every kernel, so a kernel's last line holds what all its launches missed.
    unreached = {name: opcodes for name, *opcodes in map(str.split, log.read_text().splitlines())}
    files = [path for name in (f"sm{sm}_*", "*_few_tokens_cu") for path in FOLDER.glob(f"{sm}f/{name}.ptx")]
    kernels = [name for file in files for name in re.findall(r"\.entry (\w+)", file.read_text())]
    assert kernels
    missed = {name: Counter(op for op in unreached[name] if op.startswith(MMAS_AND_COPIES)) for name in kernels}
    assert {name: opcodes for name, opcodes in missed.items() if opcodes} == {}
