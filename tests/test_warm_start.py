"""A graph that was compiled before comes from AOTAutograd's cache, but only where that is right."""

import logging
import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import gk_backend
from gk_backend.base.machine import H100
from gk_backend.base.options import Options
from gk_backend.pipeline import cache_key, driver
from gk_backend.pipeline.compiled import CompiledGraph
from support import compile_strictly


@pytest.fixture
def planned(monkeypatch):
    """Counts the graphs that go through the pipeline."""
    monkeypatch.setattr(driver, "plan", Mock(wraps=driver.plan))
    return driver.plan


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


SECOND_PROCESS = """
import pickle, sys, torch
import test_warm_start
from gk_backend.pipeline import driver

torch.set_num_threads(int(sys.argv[2]))
torch.compiler.config.cache_key_tag = sys.argv[3]
driver.plan = None
test_warm_start.train_anew(dynamic=False)
test_warm_start.train_anew(dynamic=True)
compiled, x, want = pickle.loads(open(sys.argv[1], "rb").read())
torch.testing.assert_close(compiled([x]), [want])
assert "torch._inductor.lowering" not in sys.modules, "Inductor is slow to import"
"""


def test_a_second_process_skips_the_pipeline_and_rebuilds_missing_kernels(tmp_path):
    train_anew(dynamic=False)
    train_anew(dynamic=True)
    x = torch.randn(5)
    with gk_backend.record() as report:
        want = compile_strictly(lambda x: x.exp() + 1)(x)
    compiled = CompiledGraph(report.graphs[0].program)
    compiled.load()
    (tmp_path / "graph").write_bytes(pickle.dumps((compiled, x, want)))
    arguments = [tmp_path / "graph", str(torch.get_num_threads()), torch.compiler.config.cache_key_tag]
    done = subprocess.run(
        [sys.executable, "-c", SECOND_PROCESS, *arguments],
        env={**os.environ, "GK_CACHE_DIR": str(tmp_path / "moved")},
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert any((tmp_path / "moved").iterdir())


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
    changes = [
        (torch, "get_num_threads", lambda: 77),
        (torch, "are_deterministic_algorithms_enabled", lambda: True),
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


def test_a_damaged_entry_is_compiled_again(planned, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    train_anew()
    (entry,) = tmp_path.glob("aotautograd/*/*")
    entry.write_bytes(entry.read_bytes()[:1000])
    train_anew()
    assert planned.call_count == 4
