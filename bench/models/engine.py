"""One vLLM engine in a process of its own, which calls what the benchmark asks for."""

import contextlib
import functools
import multiprocessing
import os
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench.models.check import Sample
from bench.models.seeded import prompts

SHORT_PROMPT, LONG_PROMPT, NEW_TOKENS = 32, 1024, 128
SEQUENCES, PREFILL_PROMPTS = (1, 32), 8
BACK_ENDS: dict[str, dict[str, Any]] = {
    "blockscale": {"quantization": "blockscale"},
    "blockscale_fp8": {"quantization": "blockscale", "additional_config": {"blockscale": {"activations": "fp8"}}},
    "vllm": {},
    "vllm_marlin": {"moe_backend": "marlin"},
}


class _Calls:
    def __init__(self, folder: Path, back_end: str) -> None:
        import vllm

        self._llm = vllm.LLM(
            str(folder),
            skip_tokenizer_init=True,
            max_model_len=2 * LONG_PROMPT,
            max_num_seqs=max(SEQUENCES),
            max_num_batched_tokens=PREFILL_PROMPTS * LONG_PROMPT,
            enable_prefix_caching=False,
            gpu_memory_utilization=0.05,  # It is only checked against what is free, since the cache's size is given.
            kv_cache_memory_bytes=2 << 30,
            compilation_config={"cudagraph_capture_sizes": list(SEQUENCES)},
            worker_extension_cls="bench.models.in_worker.Meters",
            **BACK_ENDS[back_end],
        )
        self._greedy = functools.partial(vllm.SamplingParams, temperature=0, ignore_eos=True, detokenize=False)

    def _generate(self, count: int, length: int, new_tokens: int, **options: Any) -> Any:
        batch: Any = [{"prompt_token_ids": tokens} for tokens in prompts(count, length)]
        return self._llm.generate(batch, self._greedy(max_tokens=new_tokens, **options), use_tqdm=False)

    def _us(self, count: int, length: int, new_tokens: int) -> float:
        start = time.perf_counter()
        self._generate(count, length, new_tokens)
        return (time.perf_counter() - start) * 1e6

    def samples(self) -> dict[tuple[str, int], Sample]:
        def own(tokens: list[int], tops: list[Any]) -> list[float]:
            return [top[token].logprob for token, top in zip(tokens, tops, strict=True)]

        last = self._generate(PREFILL_PROMPTS, LONG_PROMPT, 1, prompt_logprobs=0)[-1]
        tail = own(last.prompt_token_ids[-256:], last.prompt_logprobs[-256:])
        made = {("prefill", PREFILL_PROMPTS * LONG_PROMPT): Sample([last.prompt_token_ids], [tail])}
        for count in SEQUENCES:
            outputs = [
                (one.prompt_token_ids, one.outputs[0]) for one in self._generate(count, SHORT_PROMPT, 32, logprobs=0)
            ]
            tokens = [[*prompt, *new.token_ids] for prompt, new in outputs]
            made["decode", count] = Sample(tokens, [own(new.token_ids, new.logprobs) for _, new in outputs])
        return made

    def times(self) -> dict[tuple[str, int], float]:
        """Of a step, by the caller's clock."""
        times = {("prefill", PREFILL_PROMPTS * LONG_PROMPT): self._us(PREFILL_PROMPTS, LONG_PROMPT, 1)}
        for count in SEQUENCES:
            whole, first = (self._us(count, SHORT_PROMPT, tokens) for tokens in (1 + NEW_TOKENS, 1))
            times["decode", count] = (whole - first) / NEW_TOKENS
        return times

    def _busy_us(self, count: int, new_tokens: int) -> float:
        self._llm.collective_rpc("start_trace")
        self._generate(count, SHORT_PROMPT, new_tokens)
        return float(self._llm.collective_rpc("busy_us")[0])

    def gpu_us(self) -> dict[tuple[str, int], float]:
        """How long the GPU is busy in a step."""
        return {("decode", count): (self._busy_us(count, 33) - self._busy_us(count, 1)) / 32 for count in SEQUENCES}

    def load_us(self) -> float:
        return float(self._llm.collective_rpc("load_us")[0])

    def shut_down(self) -> None:
        """A process waits for its children as it ends, and the engine's would not end by itself."""
        self._llm.llm_engine.engine_core.shutdown()


def _serve(pipe: Connection, folder: Path, back_end: str, log: Path) -> None:
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    calls = _Calls(folder, back_end)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pipe.send(getattr(calls, pipe.recv())())
    calls.shut_down()


class Engine:
    """It starts at once, and side by side with any others."""

    def __init__(self, folder: Path, back_end: str) -> None:
        context, self.log = multiprocessing.get_context("spawn"), folder.with_name(f"{folder.name}-{back_end}.log")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, folder, back_end, self.log))
        self._process.start()
        theirs.close()

    def ask(self, name: str) -> None:
        with contextlib.suppress(OSError):  # `answer` will tell.
            self._pipe.send(name)

    def answer(self, seconds: float) -> Any:
        """Raises EOFError or an OSError if the engine has ended, or takes longer."""
        if not self._pipe.poll(max(seconds, 0)):
            raise TimeoutError
        return self._pipe.recv()

    def close(self) -> None:
        """It then ends by itself, and takes vLLM's own processes with it."""
        self._pipe.close()
