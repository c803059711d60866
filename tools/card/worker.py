"""Child processes for steps that may hang, crash or ruin their CUDA context."""

from __future__ import annotations

import gc
import multiprocessing
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import LifoQueue
from time import monotonic
from typing import Any

import torch

from referee import describe

Step = Callable[[], dict[str, Any]]


class Worker:
    """Runs steps one at a time, and starts a new process after one that the old process did not survive."""

    def __init__(self, set_up: Callable[[], object]) -> None:
        self.set_up = set_up
        self.process: BaseProcess | None = None

    def run(self, step: Step, timeout: float) -> dict[str, Any]:
        """The step's result, or a dictionary with the key "failed". Raises TimeoutError."""
        process = self.process or self._start()
        try:
            self.pipe.send(step)
            if not self.pipe.poll(timeout):
                self.stop()
                raise TimeoutError
            result, healthy = self.pipe.recv()
        except (EOFError, ConnectionError):
            process.join(5)
            result, healthy = {"failed": f"the process died with status {process.exitcode}"}, False
        if not healthy:
            self.stop()
        return dict(result)

    def stop(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            process.kill()
            process.join()

    def _start(self) -> BaseProcess:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        process = context.Process(target=_serve, args=(far_end, self.set_up))
        process.start()
        self.process = process
        far_end.close()
        return process


class Crew:
    """Workers that share a deadline. A process starts only when a step needs it."""

    def __init__(self, count: int, set_up: Callable[[], object], seconds: float, step_seconds: float) -> None:
        self.workers = [Worker(set_up) for _ in range(count)]
        self.deadline, self.step_seconds = monotonic() + seconds, step_seconds
        self.idle: LifoQueue[Worker] = LifoQueue()
        for worker in self.workers:
            self.idle.put(worker)

    def run(self, steps: Mapping[str, Step], alone: bool = False) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each step's result as it ends. Steps that the deadline cuts off give none."""
        pool = ThreadPoolExecutor(1 if alone else len(self.workers))
        try:
            names = {pool.submit(self._run, step): name for name, step in steps.items()}
            for ended in as_completed(names):
                if (result := ended.result()) is not None:
                    yield names[ended], result
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()

    def _run(self, step: Step) -> dict[str, Any] | None:
        if (left := self.deadline - monotonic()) <= 0:
            return None
        worker = self.idle.get()
        try:
            return worker.run(step, min(left, self.step_seconds))
        except TimeoutError:
            return {"failed": f"stopped after {self.step_seconds:.0f} s"} if left > self.step_seconds else None
        finally:
            self.idle.put(worker)


def _serve(pipe: Connection, set_up: Callable[[], object]) -> None:
    set_up()
    gc.freeze()
    while True:
        step = pipe.recv()
        try:
            result = step()
        except Exception as failure:
            result = {"failed": describe(failure, 300), "traceback": traceback.format_exc()}
        pipe.send((result, _released_the_card()))


def _released_the_card() -> bool:
    """Other workers need the memory. False if this process's CUDA context is ruined."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
