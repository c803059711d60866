"""Whatever is wrong with the cache or the C++ compiler, a program gives the right result and at most one warning."""

import errno
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter
from unittest.mock import Mock

import pytest
import torch

import gk_backend
from gk_backend.compat import partitioner, versions
from gk_backend.pipeline import cache_key, driver
from gk_backend.runtime import cache
from gk_backend.targets import registry
from gk_backend.targets.cpu import toolchain
from processes import exit_codes
from support import check, launches, our_warnings

pytestmark = pytest.mark.usefixtures("nothing_warned_yet", "empty_cache")

COMPILER = shutil.which("g++") or shutil.which("clang++")


@pytest.fixture
def work(monkeypatch, target):
    """Counts what a hit in the cache saves: graphs that are "planned", and "built" code."""
    done = Counter()

    def count(owner, name, label):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: done.update([label]) or function(*args, **kwargs))

    count(driver, "run_passes", "planned")
    if target == "auto":
        count(toolchain.Toolchain, "_build_unit", "built")
    else:
        count(pytest.importorskip("gk_backend.compat.triton_compiler")._Source, "make_ir", "built")
    return done


def program(x):
    return (x.sin() @ x).tanh()


def warnings_of_a_run(target="auto", fn=program, grad=False):
    """Compile as a new process would, and compare with eager."""
    torch.compiler.reset()
    x = torch.randn(4, 4, requires_grad=grad)
    with our_warnings() as messages:
        got, want = torch.compile(fn, backend="graphkernel", options={"target": target})(x), fn(x)
    torch.testing.assert_close(got, want)
    if grad:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))
    return messages()


def runs_silently(target="auto"):
    assert not warnings_of_a_run(target)


def install_compiler(monkeypatch, path, before):
    """A compiler that runs a shell command before each build."""
    path.write_text(f'#!/bin/sh\ncase "$*" in *-shared*) {before};; esac\nexec {shlex.quote(COMPILER)} "$@"\n')
    path.chmod(0o755)
    monkeypatch.setenv("CXX", str(path))


# The cache


@pytest.mark.parametrize("damage", ["truncated", "one bit", "missing"])
def test_damaged_entries_are_made_again(empty_cache, target, work, damage, capfd):
    runs_silently(target)
    for path in list(empty_cache.glob("*-content")):
        data, middle = path.read_bytes(), path.stat().st_size // 2
        path.unlink()  # this process has mapped the libraries
        if damage != "missing":
            path.write_bytes(data[:middle] + (bytes([data[middle] ^ 1]) + data[middle + 1 :]) * (damage == "one bit"))
    cold = work.copy()
    for _ in ("mends the cache", "hits"):
        runs_silently(target)
        assert work == cold + cold and len(cold) == 2
    assert not capfd.readouterr().err


def refuse_writes(monkeypatch, folder, number):
    """As a file system does; permissions would not stop root."""

    def refusing(function):
        def call(path, *args, **kwargs):
            if str(path).startswith(str(folder)):
                raise OSError(number, os.strerror(number))
            return function(path, *args, **kwargs)

        return call

    for name in ("open", "utime") if number == errno.EROFS else ("replace",):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC], ids=["read-only", "full"])
def test_a_folder_that_takes_no_more_still_serves_and_costs_no_kernel(
    empty_cache, target, work, monkeypatch, number, capfd
):
    runs_silently(target)
    files, cold = set(empty_cache.iterdir()), work.copy()
    refuse_writes(monkeypatch, empty_cache, number)
    runs_silently(target)
    assert work == cold
    (message,) = warnings_of_a_run(target, lambda x: (x.cos() @ x).exp())
    assert os.strerror(number) in message and "GK_CACHE_DIR" in message
    assert set(empty_cache.iterdir()) == files and not capfd.readouterr().err


@pytest.mark.parametrize(
    ("opened", "mode"), [("folder", 0o707), ("folder", 0o770), ("parent", 0o707), ("files", 0o664)]
)
def test_nothing_is_loaded_that_another_user_could_have_written(empty_cache, target, work, opened, mode):
    runs_silently(target)
    cold = work.copy()
    for path in {"folder": [empty_cache], "parent": [empty_cache.parent], "files": list(empty_cache.iterdir())}[opened]:
        path.chmod(mode)
    messages = warnings_of_a_run(target)
    assert work == cold + cold
    assert ["other users can write" in message for message in messages] == [True] * (opened != "files")


def test_the_cache_is_bounded_and_the_only_one(empty_cache, target, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    runs_silently(target)
    first = set(empty_cache.iterdir())
    monkeypatch.setattr(cache, "MAX_BYTES", sum(path.stat().st_size for path in first))
    assert not warnings_of_a_run(target, lambda x: (x.cos() @ x).exp())
    assert sum(path.stat().st_size for path in empty_cache.iterdir()) <= cache.MAX_BYTES
    assert first - set(empty_cache.iterdir())
    assert not [path for name in ("inductor", "triton") for path in (tmp_path / name).rglob("*") if path.is_file()]


def test_paths_with_spaces_and_other_alphabets(tmp_path, target, work, monkeypatch):
    odd = tmp_path / "mój 'folder' 缓存 $HOME"
    odd.mkdir()
    install_compiler(monkeypatch, odd / "c + +", "true")
    monkeypatch.setattr("tempfile.tempdir", str(odd))
    monkeypatch.setenv("GK_CACHE_DIR", str(odd / "ça che"))
    runs_silently(target)
    cold = work.copy()
    runs_silently(target)
    assert work == cold and any((odd / "ça che").iterdir())


@pytest.mark.parametrize(
    ("target", "other", "redone"),
    [("auto", "cpu", "built"), ("auto", "torch", "planned"), ("auto", "us", "planned"), ("triton", "triton", "built")],
)
def test_what_another_machine_or_version_left_is_not_used(target, other, redone, work, monkeypatch, tmp_path):
    with monkeypatch.context() as elsewhere:
        if other == "cpu":
            baseline = "-march=x86-64" if os.uname().machine == "x86_64" else "-mcpu=generic"
            # The command line stays the same, as it does on two machines.
            (tmp_path / "cxx").write_text(f'#!/bin/sh\nexec {COMPILER} "$@" $AIM\n')
            (tmp_path / "cxx").chmod(0o755)
            monkeypatch.setenv("CXX", str(tmp_path / "cxx"))
            elsewhere.setenv("AIM", baseline)
        elif other == "torch":
            elsewhere.setattr(torch.version, "git_version", "another")
        elif other == "us":
            elsewhere.setattr(cache_key, "_source_hash", lambda _: "another")
        else:
            elsewhere.setattr("triton.runtime.cache.triton_key", lambda: "another")
        runs_silently(target)
    toolchain._find_toolchain.cache_clear()
    work.clear()
    runs_silently(target)
    assert set(work) == {redone}


@pytest.mark.slow("triton")
def test_eight_processes_compile_one_graph_at_once(empty_cache, target, work):
    assert exit_codes(*[(runs_silently, target)] * 8) == [0] * 8
    runs_silently(target)
    assert not work and not list(empty_cache.glob("*-partial"))


def dies_while_storing(target):
    os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    runs_silently(target)


def test_a_process_that_is_killed_leaves_nothing_in_the_way(empty_cache, target, work, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert exit_codes((dies_while_storing, target)) == [-signal.SIGKILL]
    assert list(empty_cache.glob("*-partial"))
    if target == "auto":
        with monkeypatch.context() as patch:
            install_compiler(patch, tmp_path / "cxx", "kill -9 $PPID; exit")
            assert exit_codes((runs_silently,)) == [-signal.SIGKILL]
    runs_silently(target)
    assert set(work) == {"planned", "built"}


# The compiler


def many_kernels(x):
    for function in (torch.sin, torch.tanh, torch.erf, torch.cos):
        x = function(x) @ x
    torch._dynamo.graph_break()
    return x.softmax(0)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("echo out of cheese >&2; exit 1", "out of cheese"),
        ("kill -SEGV $$", "status -11"),
        ("exit 0", "could not be written and loaded"),
        ("sleep 600", "did not finish"),
    ],
    ids=["fails", "crashes", "writes nothing", "hangs"],
)
def test_a_broken_compiler(monkeypatch, tmp_path, fault, said):
    install_compiler(monkeypatch, tmp_path / "cxx", f"echo >> {tmp_path}/calls; {fault}")
    toolchain.find_toolchain()
    monkeypatch.setattr(toolchain, "_cores", lambda: 1)
    monkeypatch.setattr(toolchain, "TIMEOUT_SECONDS", 1 if "sleep" in fault else 120)
    (message,) = warnings_of_a_run(fn=many_kernels, grad=True)
    assert said in message
    # Each of the four graphs tries once, and checks with an empty source. Nobody waits for a hung compiler again.
    assert (tmp_path / "calls").read_text().count("\n") <= (2 if "sleep" in fault else 8)


def test_a_compiler_that_hangs_on_its_first_question_is_asked_once(monkeypatch):
    monkeypatch.setenv("CXX", "sh -c 'sleep 600'")
    monkeypatch.setattr(toolchain, "TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(toolchain, "_run", Mock(wraps=toolchain._run))
    (message,) = warnings_of_a_run(fn=many_kernels, grad=True)
    assert "did not finish" in message and toolchain._run.call_count == 1


@pytest.mark.parametrize(("cxx", "said"), [("'g++", "is not a command"), ("true", "neither GCC nor Clang")])
def test_a_cxx_that_is_no_compiler(monkeypatch, cxx, said):
    monkeypatch.setenv("CXX", cxx)
    (message,) = warnings_of_a_run()
    assert said in message


def test_a_warm_start_survives_the_loss_of_the_compiler(monkeypatch):
    runs_silently()
    monkeypatch.setenv("CXX", "no-such-compiler")
    (message,) = warnings_of_a_run()
    assert "Install g++" in message


# The program

ODD_PROGRAM = '''
def größe(self, int, tl, 名前):
    double = self.sin() * \\
        int  # */ ??/ """ \\x00 \x0c #error planted \\
    return double.exp() + tl.cos()[名前]  # \u2028 #error planted ??/
'''


@pytest.mark.parametrize("dynamic", [False, True])
def test_names_reach_generated_source_only_in_comments(tmp_path, target, dynamic):
    path = tmp_path / 'mo"del \r#error planted \\.py'
    path.write_text(ODD_PROGRAM, encoding="utf-8")
    scope = {}
    exec(compile(ODD_PROGRAM, str(path), "exec"), scope)
    args = *torch.randn(3, 5), torch.arange(5)
    (kernel,) = check(scope["größe"], *args, target=target, dynamic=dynamic).graphs[0].kernels
    lines = kernel.source.splitlines()
    assert kernel.source.isascii() and all(line.isprintable() and not line.endswith("\\") for line in lines)
    assert {line[:2] for line in lines if "planted" in line} == {"//" if target == "auto" else "# "}


@pytest.mark.parametrize("grad", [False, True])
def test_a_graph_past_the_size_limit_runs_unfused(monkeypatch, grad):
    assert driver.MOST_OPS >= 50_000
    monkeypatch.setattr(driver, "MOST_OPS", 2)
    monkeypatch.setattr(partitioner, "min_cut", None)
    monkeypatch.setattr(driver, "import_graph", Mock(side_effect=AssertionError))
    with gk_backend.record() as report:
        (message,) = warnings_of_a_run(grad=grad)
    assert "more than 2 ops" in message and report.graphs and not launches(report)
    with pytest.raises(RuntimeError, match="more than 2 ops"):
        check(program, torch.ones(4, 4))


# Versions


def test_an_old_torch_is_named_on_import():
    script = "import torch; torch.__version__ = '2.9.1+cpu'; torch.compile(abs, backend='graphkernel')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "supports torch 2.11 and later, but torch 2.9.1+cpu is installed" in done.stderr


def test_an_old_triton_is_named_in_the_warning(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.5.1")
    monkeypatch.setattr(registry, "_triton", registry._triton.__wrapped__)
    (message,) = warnings_of_a_run("triton")
    assert "supports triton 3.6 and later, but triton 3.5.1 is installed" in message


@pytest.mark.parametrize("version", ["2.11.0", "2.11.0a0+git1234", "2.100.0.dev20300101+cu140", "3.0"])
def test_later_versions_are_accepted_and_the_package_asks_for_the_same(version):
    versions.require("torch", version, versions.OLDEST_TORCH)
    asked = re.findall(r"(torch|triton)>=(\d+)\.(\d+)", (cache_key.PACKAGE.parent / "setup.py").read_text())
    assert [(int(major), int(minor)) for _, major, minor in asked] == [versions.OLDEST_TORCH, versions.OLDEST_TRITON]
