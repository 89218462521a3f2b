"""Trained models that the producers' packages exported, on the hidden states of real text."""

import functools

import producers
import pytest
import torch
import transformers
from command import ROOT, TOLERANCE, relative_error, run_layer
from models import feed_forward

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 3  # The first few are enough, and each takes as long to quantize as the next.
TOKENS = 128


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model's folder, some text's tokens, and what each feed-forward layer is given for them."""

    @functools.cache
    def load(name):
        folder = tmp_path_factory.mktemp("trained")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=LAYERS)
        model.save_pretrained(folder)
        text = " ".join((ROOT / "LICENSE").read_text().split())
        tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :TOKENS]
        inputs = []
        for number in range(LAYERS):
            feed_forward(model, number).register_forward_pre_hook(lambda _, args: inputs.append(args[0][0].clone()))
        with torch.no_grad():
            model(tokens)
        return folder, tokens, inputs

    return load


@pytest.fixture(scope="module")
def cases(trained, tmp_path_factory):
    """The exported folder, and each layer's input with the output that the producer's decoded weights give."""

    @functools.cache
    def export(name, dialect):
        source, tokens, inputs = trained(name)
        folder = tmp_path_factory.mktemp(f"{name.split('/')[1]}-{dialect}")
        producers.EXPORTERS[dialect](source, folder, "nvfp4", tokens)
        return folder, [(states, producers.decoded_layer(folder, n)(states)) for n, states in enumerate(inputs)]

    return export


@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize("name", [pytest.param(GRANITE, marks=pytest.mark.full), SMOL_LM])
def test_run_matches_the_producers_layers(cases, tmp_path, record_property, name, dialect, target):
    device, dtype = target
    folder, layers = cases(name, dialect)
    errors = [
        relative_error(run_layer(folder, tmp_path, states.to(dtype), "--layer", number, device=device), want)
        for number, (states, want) in enumerate(layers)
    ]
    record_property("relative_errors", errors)
    assert len(errors) == LAYERS
    assert all(error < TOLERANCE[dtype] for error in errors), errors
