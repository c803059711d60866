"""A quick, seeded share of the fuzzer, and proof that it can fail; `make fuzz` runs it for longer."""

import contextlib
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fuzz_boundary
import fuzz_products
import gk_backend
from fuzz import DTYPES, CorrectedEager, Program, sanitized_environment
from gk_backend.gradients import reads
from gk_backend.ir import folding
from gk_backend.ir.composer import Composer
from gk_backend.ir.primitives import Combiner
from support import compile_strictly


def test_random_programs_match_eager(target, pytestconfig):
    graphs = 40 if pytestconfig.getoption("--slow") else 15 if target == "triton" else 30

    @settings(
        max_examples=graphs, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.randoms(use_true_random=True).map(Program))
    def matches(program):
        program.check(target)

    matches()


def test_random_programs_at_the_boundary_match_eager(target, pytestconfig):
    first, graphs = (100, 2) if target == "triton" else (0, 5)
    seeds = range(first, first + graphs * (4 if pytestconfig.getoption("--slow") else 1))
    assert sum(fuzz_boundary.Program(random.Random(seed)).check(target) for seed in seeds)


def test_random_programs_with_aliased_results_match_eager():
    assert sum(fuzz_boundary.AliasingProgram(random.Random(seed)).check("auto") for seed in range(10))


def test_random_programs_with_products_match_eager():
    with gk_backend.record() as report:
        assert sum(fuzz_products.Program(random.Random(seed)).check("auto") for seed in range(12))
    verdicts = {decision.verdict for graph in report.graphs for decision in graph.decisions}
    assert {"in tiles", "plain arithmetic"} <= verdicts


def test_the_fuzzer_finds_a_backward_that_reads_too_much(monkeypatch):
    monkeypatch.setenv("GK_CHECK", "0")
    monkeypatch.setattr(reads.Readable, "__contains__", lambda self, node: True)
    programs = (fuzz_boundary.Program(random.Random(seed)) for seed in range(100))
    with pytest.raises((AssertionError, RuntimeError), match=r"not close|inplace operation"):
        for program in programs:
            if program.writes and program.order == 1:
                program.check("auto")


def test_the_programs_reach_every_kind_of_input_and_op():
    programs = [Program(random.Random(seed)) for seed in range(300)]
    inputs = [x for program in programs for x in program.inputs.values()]
    assert {x.dtype for x in inputs} == set(DTYPES)
    assert {0, 1} <= {extent for x in inputs for extent in x.shape}
    assert any(x.storage_offset() for x in inputs) and any(0 in x.stride() and x.numel() for x in inputs)
    for flag in ("grad", "dynamic"):
        runnable = [p for p in programs if getattr(p, flag) and p.in_eager(list(map(p.resized, p.inputs.values())))]
        text = "".join(program.source for program in runnable)
        assert all(op in text for op in (" * ", ".permute(", ".sum(", ".gather(", ".scatter_add(", ".copy_("))


def test_a_half_sum_is_rounded_once_where_eager_rounds_each_threads_part(target, set_threads):
    set_threads(2)
    x = torch.ones(1 << 16, dtype=torch.bfloat16)
    x[1 << 15 :], x[0] = -1, 3
    assert x.double().sum() == 2 != x.sum()
    assert compile_strictly(lambda x: x.sum(), target=target)(x) == 2
    with CorrectedEager():
        assert x.sum() == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_expanded_index_narrower_than_the_destination_reaches_only_its_columns(target, dynamic):
    def program(x, rows, updates):
        index = rows[:, None].expand_as(updates)
        replaced = x.scatter_reduce(0, index, updates, "sum", include_self=False)
        return x.scatter_add(0, index, updates), replaced, x.gather(0, index)

    x, rows, updates = torch.ones(3, 40, requires_grad=True), torch.tensor([1, 1]), torch.arange(40.0).view(2, 20)
    total = F.pad(updates.sum(0, keepdim=True), (0, 20, 1, 1))
    compiled = compile_strictly(program, target=target, dynamic=dynamic, options={"verify": True})
    for fn, mode in (compiled, contextlib.nullcontext()), (program, CorrectedEager()):
        with mode:
            added, replaced, gathered = fn(x, rows, updates)
        assert torch.equal(added, total + 1)
        assert torch.equal(replaced, total.where(total > 0, 1))
        assert torch.equal(torch.autograd.grad(gathered, x, updates)[0], total)


_identity, _store = Combiner.identity, Composer.store
PLANTED = {
    "a flip is dropped": (folding, "_takes_all", lambda node: True),
    "a maximum starts from 0": (
        Combiner,
        "identity",
        lambda how, dtype: _identity(Combiner.SUM if how is Combiner.MAX else how, dtype),
    ),
    "results are contiguous": (
        Composer,
        "store",
        lambda b, x, strides=None, private=False: _store(b, x, None, private),
    ),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_miscompile_is_caught(fault, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="not equal|not close|strides differ"):
        patch.setattr(*PLANTED[fault])
        for seed in range(60):
            Program(random.Random(seed)).check("auto")
    with torch.compiler.config.patch(cache_key_tag="sound"):
        assert Program(random.Random(seed)).check("auto")


#: The tail of a loop reads one lane too many. Every result is still right.
OVERRUN = """
import re, sys, fuzz
from gk_backend.targets.cpu.toolchain import Toolchain
build = Toolchain.build
overrun = lambda source: re.sub(r"(load<\\d+>\\(in[^,;]*, [^;]*)\\);", r"\\1 + 1);", source)
Toolchain.build = lambda self, sources: build(self, list(map(overrun, sources)))
sys.exit(fuzz.main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the sanitizers are preloaded")
def test_the_sanitizers_catch_a_planted_overrun():
    environment = sanitized_environment()
    if not all(Path(library).is_absolute() for library in environment["LD_PRELOAD"].split()):
        pytest.skip("the compiler comes without GCC's sanitizers")
    command = [sys.executable, "-c", OVERRUN, "--sanitize", "--graphs", "20", "--seed", "0"]
    run = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode and "AddressSanitizer: heap-buffer-overflow" in run.stderr, run.stdout + run.stderr
    assert "FAILED" not in run.stdout
