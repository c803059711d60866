"""A sample of the workloads passes the audit, and each of its checks catches a planted fault."""

import re
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import gk_backend
import triton_kernels as kernels
from audit import portability, unfused
from forms import Forms
from gk_backend.compat import triton_compiler
from gk_backend.runtime.target import Source
from gk_backend.symbolic.index import Index
from gk_backend.targets.triton.compiled import machine_code
from gk_backend.targets.triton.printer import printed
from machine_code import MachineCode
from stand_ins import HOLLOW, TOOLS, output_of
from triton_kernels import EDGES, ROWS, WIDTH, Sketch, schedule_of, source_of

SCATTER = kernels.scatter(ROWS, EDGES, WIDTH).kernel(rows=10_000, edges=160_000, width=64)
SOFTMAX = kernels.softmax(10_000, 128).kernel()
MULTIPLY_ADD = kernels.multiply_add(10_000, 128).kernel()


def faults(kernel, source=None, largest=1 << 24, **how):
    source = source or source_of(kernel)
    return "\n".join(MachineCode(kernel, source, machine_code(source, **how), largest).faults())


def edited(kernel, old, new):
    source = source_of(kernel)
    return Source(source.text.replace(old, new), source.launch)


def unary(op):
    s = Sketch()
    (i,) = s.axes(1 << 20)
    return s.nest([i], s.store("y", [i], s.op(op, s.load("x", [i])))).kernel()


def run_script(name, *arguments):
    return output_of(*HOLLOW, TOOLS / name, *arguments)


def test_sample_of_the_workloads():
    sample = "gcn_train", "layer_norm_train", "masked_softmax"
    printed = run_script("audit.py", *sample, "--dtype=bfloat16", "--shapes=dynamic", "--sm90-only")
    assert "registers" in printed
    assert printed.endswith(" 0 faults\n")


@pytest.mark.slow
def test_counted_plans_are_within_budget_and_run_right():
    rows = {name: cells for name, *cells in map(str.split, run_script("launches.py", "--run").splitlines())}
    assert rows["bias_gelu"] == ["1", "0", f"{(2 * 16 * 2048 + 1) * 3072 * 4 / 1e6:.1f}"]


@pytest.mark.parametrize("kernel", [SCATTER, SOFTMAX, MULTIPLY_ADD, unary("sin")], ids=lambda kernel: kernel.name)
def test_sound_kernel_has_no_fault(kernel):
    assert faults(kernel) == ""


def test_spill():
    kernel = kernels.softmax(1000, 8192).kernel()
    assert "spills" in faults(kernel, printed(replace(schedule_of(kernel), warps=1)))


def test_kernel_that_spills_under_a_low_register_limit_is_compiled_again(monkeypatch):
    monkeypatch.setitem(triton_compiler._OPTIONS, "maxnreg", 24)
    assert faults(kernels.softmax(1000, 8192).kernel()) == ""


@pytest.mark.parametrize(
    "kernel, old, new, fault",
    [
        (SOFTMAX, "tl.div_rn", "tl.fdiv", "inexact arithmetic: div.full"),
        (unary("sqrt"), "tl.sqrt_rn", "tl.sqrt", "inexact arithmetic: sqrt.approx"),
        (SCATTER, ', sem="relaxed"', "", "atomic is not relaxed"),
        (unary("sqrt"), "tl.sqrt_rn(v0)", "libdevice.exp(v0.to(tl.float64))", "float64 arithmetic"),
    ],
    ids=["division", "root", "fenced atomic", "float64"],
)
def test_fault_in_the_source(kernel, old, new, fault):
    assert fault in faults(kernel, edited(kernel, old, new))


@pytest.mark.parametrize(
    "option, kernel, fault", [("enable_fp_fusion", MULTIPLY_ADD, "fma"), ("enable_reflect_ftz", unary("floor"), ".ftz")]
)
def test_fault_in_the_compiler_options(option, kernel, fault, monkeypatch):
    monkeypatch.setitem(triton_compiler._OPTIONS, option, True)
    assert fault in faults(kernel)


@pytest.mark.parametrize(
    "kernel, slot, fault",
    [(SOFTMAX, 0, "x: ld"), (SOFTMAX, 1, "y: st"), (SCATTER, 2, "y: (atom|red)")],
    ids=["ld", "st", "atom"],
)
def test_scalar_access(kernel, slot, fault):
    assert re.search(f"scalar access to the aligned rows of {fault}", faults(kernel, misaligned=[slot]))


@pytest.mark.parametrize("count", [1_000_002, 1_000_004])
def test_an_even_number_of_int64_is_moved_in_vectors(count):
    s = Sketch()
    (i,) = s.axes(EDGES)
    nest = s.nest([i], s.store("y", [i], s.load("x", [i], dtype=torch.int64)))
    assert faults(nest.kernel(edges=count)) == ""


def test_64_bit_indices_are_for_large_buffers():
    wide = source_of(SOFTMAX, forms=Forms(wide=True))
    assert faults(SOFTMAX, wide) == "64-bit index arithmetic"
    assert faults(SOFTMAX, wide, largest=1 << 32) == ""


def test_division_that_a_split_avoids(monkeypatch):
    s = Sketch()
    (i,) = s.axes(ROWS * WIDTH)
    kernel = s.nest([i], s.store("y", [i], s.load("x", [Index.of(i) // WIDTH], [ROWS]))).kernel(rows=999, width=99)
    assert faults(kernel) == ""
    monkeypatch.setattr("gk_backend.kernel.axes.without_divisions", lambda nest: nest)
    assert "division by width" in faults(kernel)


def test_kernel_that_only_compiles_for_one_gpu():
    kernel = unary("sqrt")
    assert not list(portability(source_of(kernel)))
    only_nvidia = edited(kernel, "tl.sqrt_rn(v0)", "v0 + tl.extra.cuda.smid()")
    assert ["gfx942" in fault for fault in portability(only_nvidia)] == [True]


def test_softmax_left_to_the_library():
    def plan(**options):
        return gk_backend.explain(lambda x: x.softmax(1), torch.randn(4, 8), options={"target": "triton", **options})

    assert not unfused(plan().graphs)
    assert unfused(plan(opt_level=0).graphs) == ["aten._softmax.default is a library call"]
