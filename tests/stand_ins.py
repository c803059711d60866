"""Runs a function or a script under a stand-in for a GPU. Each takes over its process, so each call starts one.

A function must stand at the top of its module. Its result is returned, and its exception is raised here.
"""

import pickle
import shutil
import sys
import tempfile
import traceback
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from processes import exit_codes, run, with_our_imports

TOOLS = Path(__file__).resolve().parent.parent / "tools"
HOLLOW = (TOOLS / "hollow", sys.executable)
ON_PTX = (sys.executable, TOOLS / "on_ptx.py")


def from_ptx(function, *arguments):
    """Kernels of `target="triton"` run from their PTX, where `ptx.device.counting()` counts what they do."""
    _require_tools()
    if torch.cuda.is_available():
        pytest.skip("the stand-in driver cannot replace a real one")
    with tempfile.TemporaryDirectory() as folder:
        (code,) = exit_codes((_answer_from_ptx, answer := Path(folder, "answer"), function, *arguments))
        assert code == 0, f"the process ended with status {code}"
        return _received(answer)


def under_hollow(function, *arguments):
    """CUDA tensors exist, and compute nothing. PyTorch is imported anew, so let one call do much.

    After `ptx.device.install()`, generated kernels do compute on them.
    """
    with tempfile.TemporaryDirectory() as folder:
        call, answer = Path(folder, "call"), Path(folder, "answer")
        call.write_bytes(pickle.dumps((function, *arguments)))
        output_of(*HOLLOW, __file__, call, answer)
        return _received(answer)


def output_of(*command, status=0):
    """What a command prints, as in `output_of(*HOLLOW, script)` or `output_of(*ON_PTX, "--counters", script)`."""
    _require_tools()
    if command[0] == HOLLOW[0] and not (torch.version.cuda or "").startswith("13."):
        pytest.skip("needs a build of torch for CUDA 13")
    return run(*command, status=status, env=with_our_imports())


def _require_tools():
    if not (shutil.which("gcc") and find_spec("triton")):
        pytest.skip("needs Triton and a C compiler")


def _answer_from_ptx(answer, function, *arguments):
    from ptx import device

    device.install()
    _answer(answer, function, *arguments)


def _answer(answer, function, *arguments):
    torch.manual_seed(0)
    try:
        outcome = pickle.dumps((function(*arguments), None))
    except Exception as failure:
        outcome = pickle.dumps((_portable(failure), traceback.format_exc()))
    answer.write_bytes(outcome)


def _portable(failure):
    try:
        return pickle.loads(pickle.dumps(failure))
    except Exception:
        return AssertionError(f"{type(failure).__name__}: {failure}")


def _received(answer):
    result, failed_at = pickle.loads(answer.read_bytes())
    if failed_at:
        raise result from ChildProcessError(failed_at)
    return result


if __name__ == "__main__":
    _answer(Path(sys.argv[2]), *pickle.loads(Path(sys.argv[1]).read_bytes()))
