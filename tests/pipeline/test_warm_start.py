"""A graph that was compiled before comes from AOTAutograd's cache, but only where that is right."""

import importlib
import logging
import os
import pickle
import shutil
import sys
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

import gk_backend
from gk_backend.base.machine import H100
from gk_backend.base.options import Options
from gk_backend.pipeline import cache_key
from gk_backend.pipeline.compiled import CompiledGraph
from processes import run, with_our_imports
from support import compile_strictly, counting_plans, deterministic


@pytest.fixture
def planned():
    with counting_plans() as plans:
        yield plans


def message_passing(x, source, destination):
    messages = x[source].sin() * torch.tensor([1.0, 2.0, 3.0, 4.0])
    return torch.zeros_like(x).index_add(0, destination, messages).softmax(-1)


def train_anew(rows=6, **settings):
    """As a new process would, and twice through one graph."""
    torch.compiler.reset()
    x, edges = torch.randn(rows, 4, requires_grad=True), torch.randint(rows, (2, 20))
    got, want = compile_strictly(message_passing, **settings)(x, *edges), message_passing(x, *edges)
    torch.testing.assert_close(got, want)
    for _ in range(2):
        torch.testing.assert_close(*(torch.autograd.grad(y[0, 0], x, retain_graph=True) for y in (got, want)))


def test_what_inductor_has_registered_is_no_part_of_the_key(planned, monkeypatch):
    train_anew()
    count = planned.call_count
    monkeypatch.setitem(importlib.import_module("torch._inductor.codecache").custom_backend_passes, "novel", None)
    train_anew()
    assert planned.call_count == count > 0


SECOND_PROCESS = """
import pickle, sys, torch
import test_warm_start
from gk_backend.pipeline import driver

torch.set_num_threads(int(sys.argv[2]))
torch.compiler.config.cache_key_tag = sys.argv[3]
driver.run_passes = None
test_warm_start.train_anew(dynamic=False)
test_warm_start.train_anew(dynamic=True)
compiled, x, want = pickle.loads(open(sys.argv[1], "rb").read())
torch.testing.assert_close(compiled([x]), [want])
assert "torch._inductor.lowering" not in sys.modules, "Inductor is slow to import"
"""


def test_a_second_process_skips_the_pipeline_and_rebuilds_missing_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("GK_CACHE_DIR", str(tmp_path / "first"))
    train_anew(dynamic=False)
    train_anew(dynamic=True)
    x = torch.randn(5)
    with gk_backend.record() as report:
        want = compile_strictly(lambda x: x.exp() + 1)(x)
    compiled = CompiledGraph(report.graphs[0].program)
    compiled.load()
    (tmp_path / "graph").write_bytes(pickle.dumps((compiled, x, want)))
    arguments = [tmp_path / "graph", str(torch.get_num_threads()), torch.compiler.config.cache_key_tag]
    moved = shutil.copytree(os.environ["GK_CACHE_DIR"], tmp_path / "moved")
    for path in list(moved.glob("*-content")):
        if not path.read_bytes().startswith(pickle.PROTO):
            path.unlink()
    kept = set(moved.iterdir())
    run(sys.executable, "-c", SECOND_PROCESS, *arguments, env=with_our_imports(GK_CACHE_DIR=str(moved)))
    assert set(moved.iterdir()) > kept


def test_a_warm_dynamic_graph_serves_other_sizes(planned, target):
    train_anew(6, dynamic=True, target=target)
    train_anew(9, dynamic=True, target=target)
    assert planned.call_count == 2


def test_other_options_compile_anew(planned):
    train_anew()
    train_anew(options={"disable_ops": ["sin"]})
    assert planned.call_count == 4


def test_the_key_covers_what_decides_the_program(monkeypatch, tmp_path):
    def key():
        return cache_key.cache_key(Options(), [])

    keys = [key()]
    assert key() == keys[0]
    for setting in deterministic(), torch.autocast("cpu", torch.float16), torch.autocast("cpu", torch.bfloat16):
        with setting:
            keys.append(key())
    changes = [
        (torch, "get_num_threads", lambda: 77),
        (os, "environ", {**os.environ, "CXX": str(tmp_path / "missing")}),
        (cache_key, "machine_for", lambda *_: H100),
    ]
    for name in ("old", "new"):
        (tmp_path / name / "passes").mkdir(parents=True)
        (tmp_path / name / "passes" / "some.py").write_text(name)
        changes.append((cache_key, "PACKAGE", tmp_path / name))
    for change in changes:
        monkeypatch.setattr(*change)
        keys.append(key())
    assert len(set(keys)) == len(keys)


def test_watchers_see_as_much_with_a_warm_cache(planned, tmp_path):
    train_anew()
    with gk_backend.record() as report:
        train_anew()
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]
    for _ in range(2):
        train_anew(options={"dump_dir": tmp_path})
    assert len(list(tmp_path.iterdir())) == 4


def test_a_graph_that_cannot_be_pickled_is_silently_not_cached(planned, monkeypatch):
    warning = Mock()
    monkeypatch.setattr(logging.Logger, "warning", warning)
    monkeypatch.setattr(CompiledGraph, "__getstate__", lambda _: {"local": lambda: None})
    train_anew()
    train_anew()
    assert planned.call_count == 4
    warning.assert_not_called()


def test_entries_that_differ_in_their_guards_on_sizes_are_kept_apart(planned):
    def fn(x):
        return x[:8].sin() + 1

    for rows in (5, 20, 6, 30):
        torch.compiler.reset()
        x = torch.randn(rows)
        torch.testing.assert_close(compile_strictly(fn, dynamic=True)(x), fn(x))
    assert planned.call_count <= 2


def test_a_guard_with_an_or_voids_no_other_guard():
    def fn(x):
        """The view guards that a size is 10, or a multiple of it. The padding guards that the last size is 2."""
        return F.pad(x, [-1, -1, 3, 1], value=2), x.sin().unflatten(1, (10, -1))

    for last in (2, 5):
        torch.compiler.reset()
        x = torch.randn(3, 40, last)
        torch.testing.assert_close(compile_strictly(fn, dynamic=True)(x), fn(x))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("fn", "is_shared"),
    [
        (lambda x, rate: x.sin() * rate + rate, True),
        (lambda x, rate: F.leaky_relu(x, rate), False),
        (lambda x, rate: F.leaky_relu(x * rate, rate), False),
        (lambda x, rate: torch.add(x * rate, x, alpha=rate), False),
        (lambda x, rate: (x * rate).clamp(max=rate * 2), False),
        (lambda x, rate: x * rate if rate > 0.4 else x / rate, False),
    ],
    ids=["an operand", "a constant", "both", "alpha", "derived", "a branch"],
)
def test_a_python_float_is_shared_only_if_no_value_is_assumed(planned, fn, is_shared, grad):
    x = torch.randn(50, requires_grad=grad)
    for rates in ([0.5], [0.25, 0.5], [0.75]):
        torch.compiler.reset()
        compiled = compile_strictly(fn, dynamic=True)
        for rate in rates:
            got, want = compiled(x, rate), fn(x, rate)
            torch.testing.assert_close(got, want)
            if grad:
                torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))
    assert not is_shared or planned.call_count == 1 + grad


def test_an_edited_library_op_is_traced_again():
    x = torch.randn(3, requires_grad=True)
    for factor in (2, 3):
        torch.compiler.reset()
        with torch.library._scoped_library("gk_edited", "FRAGMENT") as library:
            library.define("scale(Tensor x) -> Tensor")
            library.impl("scale", lambda x, factor=factor: x * factor, "CompositeImplicitAutograd")
            torch.testing.assert_close(compile_strictly(lambda x: torch.ops.gk_edited.scale(x))(x), x * factor)


def test_a_graph_with_subgraphs_is_right_on_a_second_start():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() * torch.tensor([1.0, 2.0]), lambda x: x.cos(), (x * 2,))

    for sign in (1, -1, 1):
        torch.compiler.reset()
        x = sign * torch.rand(4, 2)
        torch.testing.assert_close(compile_strictly(fn, dynamic=True)(x), fn(x))
