"""After `quantize_model`, a save takes unused tensors from the very files that transformers loaded, or refuses."""

import blockscale
import pytest
import torch
import transformers
from command import read_config, read_tensors, write_model
from safetensors.torch import load_file, save_file

Auto = transformers.AutoModelForCausalLM


@pytest.fixture
def with_draft(plain):
    def write(folder, value):
        tensors = {name: tensor * value for name, tensor in read_tensors(plain("llama")).items()}
        config = read_config(plain("llama")) | {"num_nextn_predict_layers": 1}
        return write_model(folder, tensors | {"mtp.fc.weight": torch.full((64, 64), value)}, config)

    return write


def saved_draft(model, folder, **options):
    blockscale.quantize_model(model, "nvfp4", **options).save_pretrained(folder)
    return read_tensors(folder)["mtp.fc.weight"][0, 0].item()


def test_a_subfolder_is_told_from_the_folder_above(with_draft, tmp_path):
    root = with_draft(tmp_path / "root", 1.0)
    with_draft(root / "second", 2.0)
    assert saved_draft(Auto.from_pretrained(root, subfolder="second"), tmp_path / "a") == 2
    assert saved_draft(Auto.from_pretrained(root), tmp_path / "b") == 1


def test_a_trained_subclass_keeps_its_source(with_draft, tmp_path):
    class Own(transformers.LlamaForCausalLM):
        pass

    model = Own.from_pretrained(with_draft(tmp_path / "model", 1.0))
    for weight in model.parameters():
        weight.data *= 2
    assert saved_draft(model, tmp_path / "saved") == 1


def test_a_source_that_cannot_be_found_must_be_named_or_given_up(with_draft, tmp_path):
    folder = with_draft(tmp_path / "model", 2.0)
    first, second = Auto.from_pretrained(folder), Auto.from_pretrained(folder)
    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="holds no unquantized safetensors checkpoint"):
        blockscale.quantize_model(first, "nvfp4", source=folder)
    assert saved_draft(first, tmp_path / "whole", source=moved) == 2

    with pytest.raises(FileNotFoundError, match="num_nextn_predict_layers"):
        saved_draft(second, tmp_path / "part")
    second.config.num_nextn_predict_layers = 0
    second.save_pretrained(tmp_path / "part")
    assert "mtp.fc.weight" not in read_tensors(tmp_path / "part")


def test_a_file_that_transformers_did_not_load_is_left_alone(plain, tmp_path):
    folder = write_model(tmp_path / "model", {}, read_config(plain("llama")))
    (folder / "model.safetensors").unlink()
    torch.save(read_tensors(plain("llama")), folder / "pytorch_model.bin")
    save_file({"summary.weight": torch.ones(1, 64)}, folder / "value_head.safetensors")
    blockscale.quantize_model(Auto.from_pretrained(folder), "nvfp4").save_pretrained(folder)
    assert "summary.weight" in load_file(folder / "value_head.safetensors")
    assert "summary.weight" not in load_file(folder / "model.safetensors")
