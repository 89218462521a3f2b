"""Holds what an engine made of a seeded checkpoint to float32 transformers on the decoded weights, beside a control."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from bench.models.seeded import layer_tensors, outer_tensors, skeleton

Key = TypeVar("Key")

# Of the control's error. FP8 activations come to about an eighth of it.
MOST_ERROR_SHARE = 0.25


class Sample(NamedTuple):
    tokens: list[list[int]]
    log_probabilities: list[list[float]]  # The engine's, of the last tokens of each row.


class Verdict(NamedTuple):
    error: float  # The median absolute error of a log-probability.
    control_error: float  # The same for the reference without its experts.
    experts_used: float  # By the sample's checked tokens together, in the mean over the layers.

    @property
    def is_right(self) -> bool:
        return self.error < MOST_ERROR_SHARE * self.control_error


def _by_layers(model: Any, states: list[Tensor], has_experts: list[bool]) -> list[Tensor]:
    """Takes each batch through every layer, in place. Returns its expert ids [layers, rows, tokens, top_k]."""
    config, layer, device = model.config, model.model.layers[0], states[0].device
    rotary = type(model.model.rotary_emb)(config).to(device)
    routings: list[list[Tensor]] = [[] for _ in states]
    own_forward = layer.mlp.experts.forward
    for number in range(config.num_hidden_layers):
        tensors = layer_tensors(model, number, device.type, decode=True)
        layer.load_state_dict({name: tensor.float() for name, tensor in tensors.items()}, assign=True)
        slides = config.model_type == "gpt_oss" and config.layer_types[number] == "sliding_attention"
        pending: list[tuple[Tensor, Tensor, Tensor]] = []
        # The experts run once for all the batches, since transformers' own loop over them is slow.
        layer.mlp.experts.forward = lambda *given, pending=pending: pending.append(given) or torch.zeros_like(given[0])
        for index, hidden in enumerate(states):
            places = torch.arange(hidden.shape[1], device=device)
            ages = places[:, None] - places
            mask = torch.where((ages >= 0) & (ages < (config.sliding_window if slides else len(places))), 0, -torch.inf)
            angles = rotary(hidden, places[None])
            states[index] = layer(hidden, attention_mask=mask[None, None], position_embeddings=angles)
        outputs = own_forward(*map(torch.cat, zip(*pending, strict=True))).split([len(rows) for rows, _, _ in pending])
        for hidden, output, (_, ids, _), routing, has in zip(
            states, outputs, pending, routings, has_experts, strict=True
        ):
            hidden += output.view_as(hidden) * has
            routing.append(ids.view(*hidden.shape[:2], -1))
    return [torch.stack(routing) for routing in routings]


@torch.no_grad()
def check(config: Any, samples: Mapping[Key, Sample], device: str) -> dict[Key, Verdict]:
    model = skeleton(config)
    outer = {name: tensor.float() for name, tensor in outer_tensors(model, device).items()}
    model.model.norm.load_state_dict({"weight": outer["model.norm.weight"]}, assign=True)
    batches = [torch.tensor(sample.tokens, device=device) for sample in samples.values()]
    states = [outer["model.embed_tokens.weight"][batch] for batch in batches * 2]
    routings = _by_layers(model, states, [True] * len(batches) + [False] * len(batches))

    def log_probabilities(hidden: Tensor, tokens: Tensor, count: int) -> Tensor:
        logits = model.model.norm(hidden[:, -count - 1 : -1]) @ outer["lm_head.weight"].T
        chosen: Tensor = logits.log_softmax(-1).gather(-1, tokens[:, -count:, None])[..., 0]
        return chosen

    verdicts = {}
    for index, (key, sample) in enumerate(samples.items()):
        got = torch.tensor(sample.log_probabilities, device=device)
        want, control = (
            log_probabilities(states[at], batches[index], got.shape[1]) for at in (index, index + len(batches))
        )
        used = [len(ids[:, -got.shape[1] :].unique()) for ids in routings[index]]
        error, control_error = (round(float((one - want).abs().median()), 4) for one in (got, control))
        verdicts[key] = Verdict(error, control_error, round(sum(used) / len(used), 1))
    return verdicts
