"""The job that a worker runs on the GPU."""

import functools

from bench import reference
from bench.contenders import OURS
from bench.gemm import contenders
from bench.gemm.cases import Gemm
from bench.measure import Measurement, release_memory, start_cuda
from bench.timing import COPIES, MEASURE, time_burst

_problem = functools.lru_cache(maxsize=1)(contenders.seeded_problem)


def time_gemm(name: str, gemm: Gemm, device: str = "cuda") -> Measurement:
    """Every call of the burst has its own copy of the weights. They take turns on the inputs."""
    start_cuda()
    problem, calls = _problem(gemm, device), COPIES * MEASURE.draws(gemm.traffic_bytes)
    product = contenders.ours(problem, calls) if name == OURS else contenders.bf16(problem, calls)
    release_memory()
    us, outputs = time_burst(lambda index: [product.run(problem.inputs[index % COPIES], index)], calls, MEASURE)
    errors = [
        reference.checked_error(output, problem.expected[index % COPIES], product.slack)
        for index, (output,) in enumerate(outputs)
    ]
    return Measurement(us, max(errors), product.kernel)
