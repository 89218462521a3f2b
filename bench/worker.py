"""Runs functions in a child process, so that a crash, a hang or a CUDA fault costs one measurement and no more."""

import multiprocessing
import queue
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import ParamSpec, Self, TypeVar, cast

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo"])  # Seconds of imports; neither starts CUDA.


class WorkerError(Exception):
    def __init__(self, reason: str, trace: str = "") -> None:
        super().__init__(reason)
        self.trace = trace


def _cuda_works() -> bool:
    """A fault in a kernel makes every later CUDA call of the process fail, and a broken capture every random draw."""
    try:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.rand(1, device="cuda")
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _serve(connection: Connection) -> None:
    while True:
        try:
            function, args, kwargs = connection.recv()
        except EOFError:
            return
        try:
            connection.send((function(*args, **kwargs), None))
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            connection.send((None, (reason, traceback.format_exc(), _cuda_works())))


class Worker:
    """A child process that keeps its state between calls, and is replaced when it is of no more use."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._child: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self._child is not None:
            process, connection = self._child
            process.kill()
            process.join()
            connection.close()
            self._child = None

    def call(self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        process, connection = self._child = self._child or self._start()
        try:
            connection.send((function, args, kwargs))
            if not connection.poll(self._timeout_s):
                self.stop()
                raise WorkerError(f"no answer in {self._timeout_s:g} s")
            result, failure = connection.recv()
        except (EOFError, ConnectionError):
            self.stop()
            raise WorkerError(f"the process died with status {process.exitcode}") from None
        if failure is None:
            return cast("Result", result)
        reason, trace, usable = failure
        if not usable:
            self.stop()
        raise WorkerError(reason, trace)

    @staticmethod
    def _start() -> tuple[BaseProcess, Connection]:
        ours, theirs = _CONTEXT.Pipe()
        process = _CONTEXT.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        return process, ours


class Pool:
    """Workers that take jobs in the order given, while the caller goes on."""

    def __init__(self, workers: int, timeout_s: float) -> None:
        self._workers = [Worker(timeout_s) for _ in range(workers)]
        self._threads = ThreadPoolExecutor(workers)
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        with ThreadPoolExecutor(len(self._workers)) as threads:
            list(threads.map(Worker.stop, self._workers))

    def submit(self, job: Callable[[], object]) -> Future[WorkerError | None]:
        """Its result is how the job failed, if it did."""
        return self._threads.submit(self._run, job)

    def _run(self, job: Callable[[], object]) -> WorkerError | None:
        worker = self._idle.get()
        try:
            worker.call(job)
        except WorkerError as error:
            return error
        finally:
            self._idle.put(worker)
        return None


def run_in_parallel(jobs: Sequence[Callable[[], None]], workers: int, timeout_s: float) -> list[WorkerError | None]:
    """How each job failed, if it did."""
    with Pool(workers, timeout_s) as pool:
        return [future.result() for future in [pool.submit(job) for job in jobs]]
