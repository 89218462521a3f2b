"""One engine of test_engine.py. Its log-probabilities are held to those of the package's own loader."""

import json
import os
import sys

import blockscale
import torch
import vllm
from safetensors.torch import load_file

PROMPTS = torch.randint(8, 60, (7, 20), generator=torch.Generator().manual_seed(0)).tolist()


class Reloading:
    """Joins vLLM's worker."""

    def reload_from(self, folder):
        self.reload_weights(load_file(f"{folder}/model.safetensors").items())


def decode(llm, prompts):
    """Each row's tokens, and the log-probabilities of its new ones."""
    greedy = vllm.SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, detokenize=False, logprobs=0)
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    news = [output.outputs[0] for output in outputs]
    values = [[top[token].logprob for token, top in zip(new.token_ids, new.logprobs, strict=True)] for new in news]
    return torch.tensor([[*old, *new.token_ids] for old, new in zip(prompts, news, strict=True)]), torch.tensor(values)


@torch.no_grad()
def error_from(folder, activations, tokens, values):
    model = blockscale.from_pretrained(folder, device="cuda", activations=activations)
    logits = model(tokens.cuda()).logits[:, -13:-1].float().cpu()
    return (logits.log_softmax(-1).gather(-1, tokens[:, -12:, None])[..., 0] - values).abs().median()


def check(llm, right, wrong, activations):
    together, alone = decode(llm, PROMPTS), decode(llm, PROMPTS[:1])
    for sample in (together, alone):
        error, control = (error_from(folder, activations, *sample) for folder in (right, wrong))
        print("errors", error, control)
        assert error < control / 10
    if os.environ.get("VLLM_BATCH_INVARIANT") == "1":
        assert torch.equal(together[1][:1], alone[1])


if __name__ == "__main__":
    first, second, options = f"{sys.argv[1]}/first", f"{sys.argv[1]}/second", json.loads(sys.argv[2])
    activations = options.get("additional_config", {}).get("blockscale", {}).get("activations")
    llm = vllm.LLM(first, skip_tokenizer_init=True, worker_extension_cls="engine.Reloading", **options)
    if options.get("load_format") == "dummy":
        assert decode(llm, PROMPTS)[1].isfinite().all()
    else:
        check(llm, first, second, activations)
    llm.collective_rpc("reload_from", args=(second,))
    assert llm.reset_prefix_cache()
    check(llm, second, first, activations)
