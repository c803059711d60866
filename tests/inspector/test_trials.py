"""What `explain` and `profile` take: compiled objects with their settings, and the model's own keywords."""

import copy
import itertools
import warnings
import weakref
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

import gk_backend
from gk_backend.base.decisions import Rule
from gk_backend.pipeline import tuning
from inspected import whole
from scatter_programs import message_passing
from support import compile_strictly, library_ops

each_tool = pytest.mark.parametrize(
    "inspect", [gk_backend.explain, partial(gk_backend.profile, repeats=1)], ids=["explain", "profile"]
)
STRICT = {"strict": True}


def masked(x):
    return x[x > 0].exp() + 1


@each_tool
def test_a_compiled_object_keeps_its_options_and_dynamic(inspect):
    compiled = compile_strictly(nn.Sequential(nn.Tanh()), dynamic=True, options={"disable_ops": ["tanh"]})
    report = inspect(compiled, torch.ones(5))
    assert library_ops(report) == {"aten.tanh.default"} and report.graphs[0].program.hints
    report = inspect(compiled, torch.ones(5), options={"disable_ops": []}, dynamic=False)
    (graph,) = report.graphs
    assert not library_ops(report) and not graph.program.hints and graph.program.options.strict


@each_tool
def test_a_compiled_object_keeps_fullgraph(inspect):
    assert len(inspect(compile_strictly(masked, fullgraph=False), torch.randn(9)).graphs) == 2
    assert len(inspect(compile_strictly(masked), torch.randn(9)).graphs) == 1


@each_tool
def test_a_step_around_a_compiled_model_is_taken_as_it_is(inspect):
    class Calculator:
        model = None

    calculator = Calculator()
    calculator.model = whole(masked)
    report = inspect(lambda x: calculator.model(x.cos()).sin(), torch.randn(9))
    (graph,) = report.graphs
    assert not report.graph_breaks and not any("sin" in k.name or "cos" in k.name for k in graph.kernels)


@each_tool
def test_a_function_that_only_holds_a_compiled_one_is_compiled(inspect):
    unused = compile_strictly(masked)
    (graph,) = inspect(lambda x: x.sin() if len(x) else unused(x), torch.ones(3), options=STRICT).graphs
    assert graph.kernels[0].name == "sin_0"


def test_a_profile_times_the_plan_that_autotuning_chose(monkeypatch):
    monkeypatch.setattr(tuning.TunedGraph, "_race", lambda self, _: {t: 9 - n for n, t in enumerate(self.candidates)})
    compiled = compile_strictly(message_passing, options={"mode": "max-autotune"})
    profile = gk_backend.profile(compiled, torch.randn(999, 16), *torch.randint(999, (2, 5001)), repeats=1)
    (graph,) = profile.graphs
    (choice,) = (each for each in graph.decisions if each.rule is Rule.AUTOTUNE)
    assert choice.verdict != "the default" and graph.calls == 1
    assert {kernel.name for kernel in graph.kernels} <= {timing.name for timing in profile.timings}


@each_tool
def test_other_keywords_go_to_the_model_and_are_put_back(inspect):
    def fn(x, *, total, scale=1):
        return total.add_(x).sin() if scale == 1 else total.add_(x).cos()

    total = torch.zeros(3)
    (graph,) = inspect(fn, torch.ones(3), total=total, scale=2, options=STRICT).graphs
    assert "cos" in graph.kernels[0].name and not total.any()


@each_tool
@pytest.mark.slow("profile")
def test_a_model_from_e3nn(inspect):
    o3 = pytest.importorskip("e3nn.o3")
    model = nn.Sequential(o3.Linear("2x0e + 2x1o", "2x0e + 2x1o"), nn.Tanh())
    report = inspect(whole(model), torch.randn(5, 8))
    assert "0" in {path[0] for graph in report.graphs for each in graph.kernels for path in each.modules}


@each_tool
def test_a_model_that_dynamo_refuses_changes_no_later_compilation(inspect):
    def outline(asks):
        torch.compiler.reset()
        if asks:
            inspect(recurrent, x, options=STRICT)
        with gk_backend.record() as report:
            for model in nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.GELU():
                compile_strictly(model, fullgraph=False)(x)
        return [(graph.kind, graph.launches) for graph in report.graphs]

    recurrent, x = nn.LSTM(4, 4), torch.ones(2, 1, 4)
    assert outline(asks=True) == outline(asks=False) == [("forward", 1), ("inference", 1)]


@each_tool
def test_a_compiled_model_is_found_in_a_default_argument(inspect):
    compiled = whole(masked)
    report = inspect(lambda x, model=compiled: model(x).sin(), torch.randn(9))
    assert len(report.graphs) == 1 and not report.graph_breaks


def test_a_report_says_when_it_has_only_the_compiled_parts():
    model = nn.Sequential(nn.Linear(4, 4), compile_strictly(nn.Tanh()))
    partly, wholly = (gk_backend.explain(each, torch.ones(4)) for each in (model, whole(model)))
    assert "only the compiled parts" in str(partly) and not library_ops(partly)
    assert "only the compiled parts" not in str(wholly) and library_ops(wholly)


@pytest.mark.parametrize("inspect", [gk_backend.explain, gk_backend.profile])
def test_a_schedule_and_a_step_that_comes_only_sometimes_are_taken_back(inspect):
    class Trainer:
        def __init__(self):
            self.model = compile_strictly(nn.Linear(4, 4))
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
            self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 1, total_steps=5)

    def step():
        trainer.model(torch.ones(2, 4)).sum().backward()
        if next(counter) % 4 == 3:
            trainer.optimizer.step()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # that it steps before the optimiser
            trainer.schedule.step()

    def state():
        return copy.deepcopy([each.state_dict() for each in vars(trainer).values()])

    trainer, counter = Trainer(), itertools.count()
    weights, *others = state()
    inspect(step)
    torch.testing.assert_close(state()[0], weights, rtol=0, atol=0)
    assert state()[1:] == others


@each_tool
def test_whatever_else_a_model_holds_is_asked_nothing(inspect):
    class Touchy:
        def __getattribute__(self, name):
            raise AssertionError(f"{name} was asked for")

    @dataclass
    class Unhashable(nn.Module):
        def __post_init__(self):
            super().__init__()
            self.act = compile_strictly(nn.Tanh())

        def forward(self, x):
            return self.act(x)

    model = Unhashable()
    model.trainer = SimpleNamespace(gone=weakref.proxy(nn.ReLU()), touchy=Touchy(), data=[[n] for n in range(10**5)])
    assert inspect(model, torch.ones(3)).graphs[0].kernels[0].modules == ("act",)


def test_a_table_in_read_only_memory_is_not_written(tmp_path):
    numpy.save(tmp_path / "table.npy", numpy.array([1, numpy.nan], numpy.float32))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that it is not writable
        table = torch.from_numpy(numpy.load(tmp_path / "table.npy", mmap_mode="r"))
    assert gk_backend.profile(lambda x: x + table, torch.ones(2), options=STRICT, repeats=1).timings
