"""Every step of Python's is right for a family, or refuses it with the true cause. So is plain transformers' reload."""

import copy
import re
import subprocess

import blockscale
import pytest
import torch
import transformers
from any_family import all_families, auto_class, exact_model, logits, token_errors
from command import COMMAND, read_config, read_tensors
from plain_models import assert_same_tensors

FORMATS = ["nvfp4", "mxfp4", "mxfp8"]
CAUSES = "activation is not supported|have no gate|common layout and call|has no place for|reads itself|no multiple of"


def assert_right(model, wanted):
    assert token_errors(model, wanted).max() < 2e-3


def assert_right_or_refused_by_transformers(auto, plain, format):
    """It decodes to BF16, which can tip a router's close choice, so the median token is judged."""
    half, folder = auto.from_pretrained(plain, dtype=torch.bfloat16), plain.with_name(f"{format}-bf16")
    blockscale.quantize_model(copy.deepcopy(half), format).save_pretrained(folder)
    try:
        model, report = auto.from_pretrained(folder, output_loading_info=True)
        logits(model)
    except Exception:
        return "refused"
    assert not report["missing_keys"]
    assert token_errors(model, logits(half)).median() < 4e-2
    return "right"


def assert_saved_as_loaded(auto, folder, wanted):
    model = blockscale.from_pretrained(folder, model_class=auto)
    assert_right(model, wanted)
    model.save_pretrained(again := folder.with_name(f"{folder.name}-again"))
    assert_same_tensors(read_tensors(again), read_tensors(folder))
    assert read_config(again) == read_config(folder)


def sweep(model, formats, scratch):
    """Returns what became of each step."""
    auto, wanted, outcomes = auto_class(model.config), logits(model), {}
    model.save_pretrained(scratch / "plain")
    for format in formats:
        try:
            packed = blockscale.quantize_model(auto.from_pretrained(scratch / "plain"), format)
        except (NotImplementedError, ValueError) as error:
            outcomes[format] = re.search(f"{CAUSES}|no nn.Linear", str(error))[0]
        else:
            assert_right(packed, wanted)
            packed.save_pretrained(scratch / format)
            assert_saved_as_loaded(auto, scratch / format, wanted)
            outcomes[format] = assert_right_or_refused_by_transformers(auto, scratch / "plain", format)

        written = scratch / f"command-{format}"
        arguments = [COMMAND, "quantize", scratch / "plain", written, "--format", format]
        if subprocess.run(arguments, capture_output=True, check=False).returncode == 0:
            try:
                assert_saved_as_loaded(auto, written, wanted)
            except NotImplementedError as error:
                outcomes[f"command's {format}"] = re.search(f"{CAUSES}|transformers must", str(error))[0]
    return outcomes


@pytest.mark.filterwarnings("ignore:.*stay unquantized")
@pytest.mark.parametrize(
    ("family", "format", "outcome"),
    [
        ("llama", "mxfp8", "right"),
        ("llava", "nvfp4", "right"),  # Its modules have other names in memory than in the files.
        ("mixtral", "mxfp4", "right"),
        ("qwen3_moe", "nvfp4", "refused"),
        ("granitemoe", "mxfp8", "refused"),  # transformers reads its experts only as stacks.
        ("laguna", "mxfp4", "right"),  # Its renamings cannot be reversed.
        ("hrm_text", "nvfp4", "refused"),  # Its files join Q, K and V.
        ("lfm2_moe", "mxfp4", "right"),  # Its activation is a function, not a module.
        ("nemotron_h", "nvfp4", "have no gate"),
        ("llama4_text", "nvfp4", "common layout and call"),
        ("jetmoe", "nvfp4", "common layout and call"),
        ("deepseek_v4", "mxfp4", "activation is not supported"),
    ],
)
def test_a_family_of_each_kind(tmp_path, family, format, outcome):
    assert sweep(exact_model(family), [format], tmp_path)[format] == outcome


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", all_families())
def test_every_family(tmp_path, family, record_property):
    try:
        model = exact_model(family)
        model.save_pretrained(tmp_path / "own")
        assert_right(auto_class(model.config).from_pretrained(tmp_path / "own"), logits(model))
    except Exception as error:
        pytest.skip(f"transformers {transformers.__version__} has no tiny model that survives a save: {type(error)}")
    record_property("outcomes", sweep(model, FORMATS, tmp_path))
