"""A child process for steps that may hang, crash or ruin their CUDA context."""

from __future__ import annotations

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from referee import describe


class Worker:
    """Runs steps one at a time, and starts a new process after one that the old process did not survive."""

    def __init__(self, set_up: Callable[[], None]) -> None:
        self.set_up, self.process, self.pipe = set_up, None, None

    def run(self, step: Callable[[], dict], timeout: float) -> dict:
        """The step's result, or a dictionary with the key "failed" or "timed_out_s"."""
        if self.process is None:
            self._start()
        try:
            self.pipe.send(step)
            answered = self.pipe.poll(timeout)
            result, healthy = self.pipe.recv() if answered else ({"timed_out_s": round(timeout)}, False)
        except (EOFError, ConnectionError):
            self.process.join(5)
            result, healthy = {"failed": f"the process died with status {self.process.exitcode}"}, False
        if not healthy:
            self.stop()
        return result

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, self.set_up))
        self.process.start()
        far_end.close()


def _serve(pipe: Connection, set_up: Callable[[], None]) -> None:
    set_up()
    while True:
        step = pipe.recv()
        try:
            result = step()
        except Exception as failure:
            result = {"failed": describe(failure), "traceback": traceback.format_exc()}
        pipe.send((result, _cuda_is_healthy()))


def _cuda_is_healthy() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
