"""Whatever fails in the compiler, the program runs: with one warning or, under `strict`, not at all."""

import shutil

import pytest
import torch
from torch._dynamo.utils import counters

import gk_backend
from gk_backend.base import errors
from gk_backend.pipeline import driver, passes
from gk_backend.runtime.kernels import KernelRunner
from support import compile_strictly, launches, library_ops, our_warnings

pytestmark = pytest.mark.usefixtures("nothing_warned_yet")


@pytest.fixture
def warned():
    with our_warnings() as messages:
        yield messages


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))


def two_graphs(x):
    y = (x @ x).sin()
    torch._dynamo.graph_break()
    return y.tanh().softmax(-1)


def trains_as_eager_does(fn):
    x = torch.randn(4, 4, requires_grad=True)
    got, want = torch.compile(fn, backend="graphkernel")(x), fn(x)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, want)))


def fail(*_):
    raise ZeroDivisionError("planted")


def test_without_a_compiler_one_warning_says_what_to_install(no_compiler, warned):
    with gk_backend.record() as report:
        trains_as_eager_does(two_graphs)
    (message,) = warned()
    assert "Install g++" in message
    assert len(report.graphs) == 4 and launches(report) == 0


def test_explain_works_without_a_compiler(no_compiler, warned):
    report = gk_backend.explain(two_graphs, torch.randn(4, 4))
    (message,) = warned()
    assert "Install g++" in message and "Install g++" in str(report)
    assert "aten.sin.default" in library_ops(report)


def test_strict_needs_a_compiler(no_compiler):
    with pytest.raises(RuntimeError, match="Install g"):
        compile_strictly(torch.sin)(torch.ones(3))


@pytest.fixture
def compiler_that_rejects_tanh(monkeypatch, tmp_path):
    script = tmp_path / "cxx"
    script.write_text(
        '#!/bin/sh\ntext=$(cat)\ncase "$text" in *tanh*) echo planted >&2; exit 1;; esac\n'
        f'printf "%s\\n" "$text" | {shutil.which("g++") or shutil.which("clang++")} "$@"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))


def test_only_the_kernel_that_fails_to_build_runs_as_ordinary_ops(compiler_that_rejects_tanh, warned, monkeypatch):
    failed, accept = {}, KernelRunner.accept

    def watch(runner, key, built):
        failed[runner.unit.kernel.name] = isinstance(built, errors.CompileError)
        accept(runner, key, built)

    def fn(x):
        y = x.sin() @ x
        return y.tanh()

    monkeypatch.setattr(KernelRunner, "accept", watch)
    trains_as_eager_does(fn)
    (message,) = warned()
    assert "planted" in message and "tanh" in message
    assert set(failed.values()) == {True, False}


def test_strict_raises_if_a_kernel_fails_to_build(compiler_that_rejects_tanh):
    with pytest.raises(RuntimeError, match=r"(?s)tanh\w* failed to build.*planted"):
        compile_strictly(lambda x: x.tanh() + 1)(torch.ones(3))


def test_a_failing_pass_leaves_library_calls(monkeypatch, warned):
    monkeypatch.setattr("gk_backend.program.units.Units.of", fail)
    with gk_backend.record() as report:
        trains_as_eager_does(two_graphs)
    (message,) = warned()
    assert "ZeroDivisionError: planted" in message
    assert all("planted" in graph.failure and graph.program for graph in report.graphs)
    with pytest.raises(RuntimeError, match="planted"):
        compile_strictly(lambda x: x + 1)(torch.ones(3))


def test_if_every_plan_fails_the_traced_graph_runs(monkeypatch, warned):
    monkeypatch.setattr(passes, "assemble", fail)
    with gk_backend.record() as report:
        trains_as_eager_does(two_graphs)
    assert len(warned()) == 1
    assert [call.op for call in report.graphs[0].library_calls] == ["aten.mm.default", "aten.sin.default"]
    assert "planted" in str(report)


def test_a_write_in_the_middle_of_a_graph_runs_as_traced(warned):
    def fn(x):
        return [x.sin().add_(1).cos()]

    x = torch.randn(3)
    module = torch.fx.experimental.proxy_tensor.make_fx(fn)(x)
    inputs = [x]
    torch.testing.assert_close(driver.compile_fx(module, "inference", driver.Options())(inputs), fn(x))
    (message,) = warned()
    assert "in the middle of the graph" in message and not inputs


@pytest.mark.parametrize("broken", ["gk_backend.program.units.Units.of", "gk_backend.pipeline.passes.assemble"])
def test_a_fallback_is_never_cached(monkeypatch, warned, broken):
    counters.clear()
    with monkeypatch.context() as patch:
        patch.setattr(broken, fail)
        trains_as_eager_does(lambda x: x.sin() * x)
    assert len(warned()) == 1
    assert counters["aot_autograd"]["autograd_cache_miss"] == 1
    assert counters["aot_autograd"]["autograd_cache_saved"] == 0
