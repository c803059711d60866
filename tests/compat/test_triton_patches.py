"""Other Triton code in the process notices nothing of ours, and a release that does not fit costs one feature."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.compiler import ASTSource

import triton_kernels as kernels
from gk_backend.compat import patches, triton_compiler
from gk_backend.compat.triton_interpreter import interpret
from gk_backend.targets.triton.compiled import machine_code
from support import our_warnings

each_of = {"ids": lambda patch: patch.name}


@triton.jit
def theirs(x, y):
    at = tl.arange(0, 8)
    tl.store(y, tl.sum(tl.load(x + at) * 2, 0))


def compile_theirs():
    return triton.compile(ASTSource(theirs, {"x": "*fp32", "y": "*fp32"}), target=triton_compiler.SM_90)


def compiled_in_another_thread():
    with ThreadPoolExecutor(1) as other:
        return other.submit(compile_theirs).result(timeout=300)


@pytest.fixture
def tritons_cache(tmp_path, monkeypatch):
    """Gives a function that lists the kernels in it."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    return lambda: sorted(path.stem for path in tmp_path.glob("triton/*/*.cubin"))


@pytest.fixture
def warned(nothing_warned_yet):
    with our_warnings() as messages:
        yield messages


def test_importing_and_using_the_package_leave_triton_as_it_was():
    command = [sys.executable, str(Path(__file__).with_name("state_of_triton.py"))]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_kernel_that_another_thread_compiles_during_ours_keeps_tritons_cache(tritons_cache):
    kept = {}
    store = SimpleNamespace(read=lambda key: compiled_in_another_thread() and None, write=kept.__setitem__)
    text = "import triton\n\n\n@triton.jit\ndef ours(x):\n    pass\n"
    function = triton_compiler.define(text, "ours")
    triton_compiler.compile_function(function, {"x": "*fp32"}, {}, {}, [1], triton_compiler.SM_90, store)
    assert tritons_cache() == ["theirs"] and len(kept) == 1


def test_another_thread_compiles_while_a_kernel_is_interpreted(tritons_cache):
    x, y, meanwhile = torch.arange(8.0), torch.zeros(1), []
    watcher = SimpleNamespace(order=range, barrier=lambda: None)
    watcher.touch = lambda *_: meanwhile.append(compiled_in_another_thread())
    interpret(theirs, 1, [x, y], ["*fp32", "*fp32"], {}, watcher)
    assert y == 56 and tritons_cache() == ["theirs"] and "tt.reduce" in meanwhile[0].asm["ttir"]


def runs_right():
    x = torch.randn(9, 40)
    for fn in lambda x: x.softmax(1), lambda x: x.sin():
        assert_close(torch.compile(fn, backend="graphkernel", options={"target": "triton"})(x), fn(x))


@pytest.mark.parametrize("patch", patches.KERNEL_CACHE.patches[:2], **each_of)
def test_a_cache_manager_that_does_not_fit_costs_only_our_cache(patch, warned, tritons_cache, monkeypatch):
    monkeypatch.setattr(patch, "target", f"{patch.target}_of_old")
    runs_right()
    (message,) = warned()
    assert patch.name in message and patch.feature.loss in message
    assert len(tritons_cache()) == 2


def test_a_cache_manager_that_takes_other_parameters(warned, tritons_cache, monkeypatch):
    owner, name = patches.FIND_CACHE_MANAGER.place()
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda key, novel=None: stock(key))
    runs_right()
    assert ["takes (key, novel), not (key)" in message for message in warned()] == [True]
    assert len(tritons_cache()) == 2


def test_an_interpreter_that_does_not_fit_costs_only_interpreted_kernels(warned, monkeypatch):
    monkeypatch.delattr("triton.runtime.interpreter.TensorHandle")
    runs_right()
    (message,) = warned()
    assert "interpreter.TensorHandle is gone" in message and "runs as ordinary ops" in message
    assert machine_code(kernels.source_of(kernels.softmax(9, 40).kernel())).asm["cubin"]


def test_kernels_for_a_gpu_need_nothing_of_the_interpreter():
    script = "import sys, gk_backend.targets.triton.target; assert 'triton.runtime.interpreter' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600)


@triton.jit
def of_a_user(x, y, whole):
    """What generated kernels do not use."""
    tl.static_assert(x.dtype.element_ty == tl.float32)
    block = tl.make_tensor_descriptor(x, [4, 4], [4, 1], [4, 4]).load([0, 0])
    total = tl.zeros([4], tl.float32)
    for step in tl.range(1, 6, step=2, num_stages=2):
        total += tl.sum(block.T, 1) * step
    at = tl.max_contiguous(tl.arange(0, 4), 4)
    tl.store(y + at, tl.cumsum(total.abs(), -1, reverse=True))
    tl.store(whole + at, (tl.full([4], 3e9, tl.float32).to(tl.uint32) + (at - 1).to(tl.uint32) // 4).to(tl.int64))


def test_the_language_is_interpreted_beyond_what_generated_kernels_use():
    x, y, whole = torch.randn(4, 4), torch.empty(4), torch.empty(4, dtype=torch.int64)
    interpret(of_a_user, 1, [x, y, whole], ["*fp32", "*fp32", "*i64"], {})
    assert_close(y, 9 * x.sum(0).abs().flip(0).cumsum(0).flip(0))
    assert whole.tolist() == [3 * 10**9 + 2**30 - 1, *[3 * 10**9] * 3]
