"""The report's figures, and its sentences on what was not fused or not reused."""

import copy
import logging
import re
import time
import warnings

import pytest
import torch
from torch import nn

import gk_backend
from field_cases import CASES
from gk_backend.inspector import memory
from gk_backend.inspector.flow import Op
from inspected import text_of, whole
from scatter_programs import message_passing
from support import compile_strictly, explain_strictly


def of_kind(graph, kind):
    return [item for item in graph.why_not if item.kind == kind]


def edges():
    return torch.randn(1000, 16), torch.randint(1000, (5000,)), torch.randint(1000, (5000,))


def test_the_figures_before_and_after():
    def fn(x):
        y = x.sin().t()
        return y.cos() + y

    (graph,) = explain_strictly(fn, torch.randn(10, 100)).graphs
    size = 4000
    assert graph.before == (3, (2 + 2 + 3) * size, 3 * size)  # the view keeps the sine alive
    assert graph.after == (1, 2 * size, size)


def test_a_lookup_moves_only_the_rows_that_it_reads():
    (graph,) = explain_strictly(nn.functional.embedding, torch.tensor([1, 2]), torch.randn(1000, 25)).graphs
    assert graph.before.moved_bytes == graph.after.moved_bytes == 2 * 8 + 2 * 200


def test_a_boundary_names_both_kernels_the_users_lines_and_the_cause():
    def fn(x):
        shares = x.softmax(1)
        return shares.softmax(0)

    (graph,) = explain_strictly(fn, torch.randn(64, 64)).graphs
    (boundary,) = of_kind(graph, "boundary")
    assert all(f"`{kernel.name}`" in boundary.sentence for kernel in graph.kernels) and len(graph.kernels) == 2
    assert [line.split(": ")[1] for line in boundary.lines] == ["shares = x.softmax(1)", "return shares.softmax(0)"]
    assert "estimated to be slower" in boundary.sentence


def test_a_scatter_says_why_it_is_not_fused_with_its_consumer():
    pytest.importorskip("triton")
    (graph,) = explain_strictly(message_passing, *edges(), target="triton").graphs
    filling, finishing = of_kind(graph, "boundary")
    assert "must be filled" in filling.sentence and "after its last update" in finishing.sentence


@pytest.mark.parametrize(
    ("options", "kind", "advice"),
    [
        ({"disable_passes": ["merge"]}, "boundary", "out of `disable_passes`"),
        ({"disable_ops": ["exp"]}, "library call", "out of `disable_ops`"),
        ({"opt_level": 1}, "library call", "default `opt_level`"),
    ],
)
def test_an_option_that_prevents_fusion_is_named(options, kind, advice):
    (graph,) = explain_strictly(lambda x: x.exp() / x.exp().sum(1, True), torch.randn(8, 8), **options).graphs
    assert of_kind(graph, kind) and all(advice in item.advice for item in of_kind(graph, kind))


def test_a_refused_reuse_is_in_the_users_terms():
    def fn(x, weight):
        hidden = x @ weight
        return hidden, hidden.relu()

    (graph,) = explain_strictly(fn, torch.randn(8, 8), torch.randn(8, 8)).graphs
    (refusal,) = of_kind(graph, "reuse")
    assert refusal.sentence.startswith(
        "`relu` in `relu_0` does not write over the result of `mm` because that is returned"
    )


def test_launches_of_one_kernel_keep_their_own_lines():
    def fn(x, weight):
        first = (x @ weight).relu()
        return (first @ weight).relu()

    (graph,) = explain_strictly(fn, torch.randn(8, 8), torch.randn(8, 8)).graphs
    (kernel,) = graph.kernels
    assert kernel.launches == len(kernel.lines) == 2
    assert [item.count for item in graph.why_not] == [2]


def test_graph_breaks_are_listed_once_with_their_lines():
    def noisy(x):
        print(end="")
        return x + 1

    def fn(x):
        y = noisy(x * 2)
        if y.sum() > 0:
            y = y.sin()
        return y

    report = explain_strictly(fn, torch.ones(3))
    printing, branching = report.graph_breaks
    assert "`noisy`" in printing.sentence and printing.lines[0].endswith('print(end="")')
    assert "branches on a tensor's value" in branching.sentence and "torch.where" in branching.advice
    assert "if y.sum() > 0:" in str(report) and not report.recompiles


def test_recompiles_are_listed_with_what_changed():
    def scaled(x, name):
        return x * len(name)

    compiled = compile_strictly(scaled, dynamic=None)
    with gk_backend.record() as report:
        for size, name in [(2, "a"), (3, "a"), (4, "a"), (4, "bb")]:
            compiled(torch.ones(size), name)
    resized, renamed = report.recompiles
    assert resized.sentence == "`scaled` was compiled again because axis 0 of `x` changed from 2 to 3."
    assert "name" in renamed.sentence and "dynamic=True" in str(report)
    assert not explain_strictly(scaled, torch.ones(5, 5), "a").recompiles
    with gk_backend.record() as later:
        compiled(torch.ones(4), "bb")
    assert not later.recompiles


def test_dynamos_reasons_are_put_in_the_users_terms():
    recurrent, logger = nn.LSTM(4, 4), logging.getLogger("quiet")

    def fn(x, weight):
        x = x[x > 0]
        x = x + x.sum().item()
        logger.debug("a")
        x = hidden(x * 2)
        x = x * time.time()
        x = x + torch.unique(x).sum()
        torch.autograd.grad((weight * 2).sum(), weight)
        x = copy.deepcopy(x * 2)
        return x * 2, recurrent(torch.ones(2, 1, 4))

    hidden = torch.compiler.disable(lambda x: x.sin())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        report = explain_strictly(fn, torch.ones(3), torch.ones(3, requires_grad=True))
    said = "\n".join(map(str, report.graph_breaks))
    assert not re.search(r"0x|config|Variable|step_unsupported|aten\.|Hint|issue|None", said)
    causes = ["a mask selects", "Python number", "it logs", "under `torch.compiler.disable`", "`time.time`"]
    assert [cause for cause in (*causes, "`unique`", "autograd.grad", "deepcopy", "LSTM") if cause not in said] == []
    assert all(each.lines[0].startswith("test_why_not.py") for each in report.graph_breaks)


def test_moved_and_fused_products_are_explained_with_their_estimates():
    def fn(x, source, destination, first, second):
        hidden = (x[source] @ first).relu()
        return torch.zeros_like(x).index_add(0, destination, (hidden @ second).tanh())

    edges, weights = torch.randint(1000, (2, 20_000)), torch.randn(2, 32, 32)
    (graph,) = explain_strictly(fn, torch.randn(1000, 32), *edges, *weights).graphs
    (moved,) = (each for each in graph.products if "is moved before its gather" in each.sentence)
    assert re.search(r"Estimates: as written [\d.]+ .s, rewritten [\d.]+ .s", moved.sentence)
    assert list(map(text_of, moved.lines)) == ["hidden = (x[source] @ first).relu()"]
    fused = [each for each in graph.products if "tile by tile" in each.sentence and "hidden @ second" in each.lines[0]]
    assert len(fused) == 1 and "a library call" in fused[0].sentence


def test_what_backward_saves_and_repeats_is_explained_with_its_estimates():
    def fn(x, source, destination, weight):
        hidden = x @ weight
        return torch.zeros_like(x).index_add(0, destination, hidden[source].sin())

    x, weight = torch.randn(1024, 16, requires_grad=True), torch.randn(16, 16)
    forward, backward = explain_strictly(fn, x, *torch.randint(1024, (2, 16_384)), weight).graphs
    (saved,) = forward.for_backward
    assert "saves the result of `mm`, 64.0 KiB. Estimates" in saved.sentence and "x @ weight" in saved.lines[0]
    (repeated,) = backward.for_backward
    assert "repeats `index`, so that 1.0 MiB need not be saved. Estimates" in repeated.sentence


def test_guessed_sizes_are_shown_as_guesses():
    def fn(x, keep):
        return x[keep].sin().sum()

    report = gk_backend.explain(whole(fn), torch.randn(1000, 16, requires_grad=True), torch.arange(1000) < 10)
    assert [list(graph.guessed_sizes.values()) for graph in report.graphs] == [[1000], [1000]]
    assert "Bytes moved about" in str(report) and "are guessed: u" in str(report)
    assert "1,000 is a guess" in report._repr_mimebundle_()["text/html"]
    assert "about" not in str(explain_strictly(torch.sin, torch.ones(5), dynamic=True))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow("triton")
def test_every_boundary_and_call_has_a_sentence_and_the_chart_has_the_peak(name, target):
    if CASES[name].raises:
        pytest.skip("the program is meant to fail")
    fn, (args, *_) = CASES[name].build()
    report = explain_strictly(fn, *args, target=target, dynamic=target == "triton")
    for graph in report.graphs:
        blocks, block_of = graph.flow.blocks, graph.flow.block_of
        assert sum(len(launch.unit.parts) for launch in graph.program.launches) == sum(
            b.kind == "kernel" for b in blocks
        )
        pairs = {(block_of[s], b) for b in blocks for op in b.ops for s in op.reads if isinstance(s, Op)}
        crossings = {(a, b) for a, b in pairs if a is not b and a.kind == b.kind == "kernel"}
        assert crossings <= graph.reasons.boundaries.keys()
        assert sum(item.count for item in of_kind(graph, "library call")) == len(graph.library_calls)
        lifetimes = memory.lifetimes(graph.program)
        held = [sum(each.nbytes for each in lifetimes if each.start <= first.start < each.stop) for first in lifetimes]
        assert max(held, default=0) == graph.peak_bytes
    assert "gk-report" in report._repr_mimebundle_()["text/html"]
