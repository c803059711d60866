"""Runs functions in processes of their own, which have compiled nothing and need not import PyTorch again."""

import multiprocessing
import os

import torch

SECONDS = 600  # only so that a deadlock ends


def exit_codes(*calls):
    """Start `function(*arguments)` for each `(function, *arguments)` at once, and wait for them all."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gk_backend.backend", "pytest"])
    setting = dict(os.environ), torch.compiler.config.cache_key_tag
    started = [context.Process(target=_run, args=(*setting, *call)) for call in calls]
    try:
        for process in started:
            process.start()
        for process in started:
            process.join(SECONDS)
        return [process.exitcode for process in started]
    finally:
        for process in filter(multiprocessing.Process.is_alive, started):
            process.kill()


def _run(environment, tag, function, *arguments):
    os.environ.clear()
    os.environ.update(environment)
    torch.compiler.config.cache_key_tag = tag
    function(*arguments)
