"""Runs commands and functions in processes of their own, which have compiled nothing."""

import multiprocessing
import os
import subprocess
import sys

import torch

SECONDS = 600  # only so that a deadlock ends


def run(*command, status=0, cwd=None, env=None):
    """What a command prints. It must end with this status."""
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=6 * SECONDS, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def with_our_imports(**variables):
    """An environment in which Python finds the modules that the tests find."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables


def exit_codes(*calls):
    """Start `function(*arguments)` for each `(function, *arguments)` at once, and wait for them all.

    The processes need not import PyTorch again.
    """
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
