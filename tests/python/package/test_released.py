"""What users stored with an earlier release still opens, and gives its old values."""

from pathlib import Path

import blockscale
import pytest
import torch
from command import blockscale as run_command
from safetensors.torch import load_file, save_file

RELEASES = sorted(path.parent for path in Path(__file__).parents[2].glob("released/*/answers.safetensors"))
MODELS = [path for release in RELEASES for path in sorted(release.iterdir()) if path.is_dir()]
IDS = torch.arange(3, 15)[None]
ROWS = torch.sin(torch.arange(4 * 64.0)).view(4, 64)
ROUTING = torch.tensor([[0, 1], [1, 0], [1, -1], [0, 0]]), torch.full((4, 2), 0.5)

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def expect_old_value(now, release, name):
    then = load_file(release / "answers.safetensors")[name]
    assert (now - then).norm() / then.norm() < 1e-4


def test_every_stored_answer_is_checked():
    assert RELEASES
    for release in RELEASES:
        models = {path.name for path in MODELS if path.parent == release}
        assert load_file(release / "answers.safetensors").keys() == models | {"single", "modules", "state_dicts"}


@pytest.mark.parametrize("folder", MODELS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_models(folder):
    with torch.no_grad():
        logits = blockscale.from_pretrained(folder, dtype=torch.float32)(IDS).logits
    expect_old_value(logits, folder.parent, folder.name)


@each_release
def test_a_single_file(release, tmp_path):
    given, made = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    save_file({"hidden_states": ROWS}, given)
    run_command("run", release / "single.safetensors", "--device", "cpu", "--input", given, "--output", made)
    expect_old_value(load_file(made)["output"], release, "single")


@each_release
def test_pickled_modules(release):
    linear, layer = torch.load(release / "modules.pt", weights_only=False)
    expect_old_value(linear(ROWS) + layer(ROWS, *ROUTING), release, "modules")


@each_release
def test_state_dicts(release):
    linear = blockscale.QuantLinear(64, 64, format="nvfp4", dtype=torch.float32)
    layer = blockscale.MoE(2, 64, 64, format="nvfp4", dtype=torch.float32)
    for module, state in zip((linear, layer), torch.load(release / "state_dicts.pt"), strict=True):
        module.load_state_dict(state)
    expect_old_value(linear(ROWS) + layer(ROWS, *ROUTING), release, "state_dicts")
