"""The table of docs/families.md. Run as a program, it sweeps every MoE family of transformers, and writes that."""

import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from any_family import all_families, auto_class, exact_model, logits, small_config
from blockscale._transformers.experts import holds_experts
from command import ROOT
from family_sweep import assert_right, sweep

PAGE = ROOT / "docs/families.md"
BEGIN, END = "<!-- families:begin -->", "<!-- families:end -->"
REFUSALS = {"common layout and call": "refused: not in transformers' common layout"}


def has_experts(family):
    try:
        config = small_config(transformers.CONFIG_MAPPING[family])
        with torch.device("meta"):
            model = auto_class(config).from_config(config)
    except Exception:
        return False
    return any(holds_experts(module, path) for path, module in model.named_modules())


def sound_model(family, scratch):
    """Raises if transformers has no tiny model of the family that survives its own save."""
    model = exact_model(family)
    model.save_pretrained(scratch / "own")
    assert_right(auto_class(model.config).from_pretrained(scratch / "own"), logits(model))
    return model


def row_of(family, outcomes):
    """None for a model whose experts, if it has any, are plain linear layers."""
    experts = REFUSALS.get(outcomes.get("refusal")) or outcomes.get("experts")
    return experts and f"| `{family}` | {experts} | {outcomes['command']} |"


def documented_row(family):
    return next((line for line in PAGE.read_text().splitlines() if line.startswith(f"| `{family}` |")), None)


def swept_row(family):
    with tempfile.TemporaryDirectory() as scratch:
        try:
            model = sound_model(family, Path(scratch))
        except Exception:
            return None
        return row_of(family, sweep(model, "nvfp4", Path(scratch)))


def main():
    warnings.simplefilter("ignore")
    rows = list(filter(None, map(swept_row, filter(has_experts, all_families()))))
    packed = sum("| refused:" not in row for row in rows)
    lines = [
        f"Of the {len(rows)} in transformers {transformers.__version__} that can be built tiny, {packed} load packed.",
        "",
        "| `model_type` | experts in Python | the command runs |",
        "| --- | --- | --- |",
    ]
    before, rest = PAGE.read_text().split(BEGIN)
    PAGE.write_text("\n".join([before + BEGIN, *lines, *rows, END + rest.split(END)[1]]))


if __name__ == "__main__":
    main()
