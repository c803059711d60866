"""What the interpreter cannot show: the PTX that generated kernels compile to."""

import re
import subprocess

import pytest
import torch

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget

import triton_kernels as kernels
from forms import Forms
from gk_backend.targets.triton.compiled import machine_code
from triton_kernels import EDGES, ROWS, WIDTH, Sketch, source_of

GRAPH = {"rows": 10_000, "edges": 160_000, "width": 64}
ROW_KERNELS = {
    "gather": kernels.gather(ROWS, EDGES, WIDTH).kernel(**GRAPH),
    "transpose": kernels.transpose(4096, 4096).kernel(),
    "persistent": kernels.softmax(ROWS, WIDTH).kernel(rows=10_000, width=100),
    "widest persistent": kernels.softmax(1000, 8192).kernel(),
    "looped": kernels.softmax(ROWS, WIDTH).kernel(rows=1000, width=50_000),
    "strips": kernels.centre_and_partial_sums(8192, 768, 32).kernel(),
}


def ptx_of(kernel, forms=None, **how):
    return machine_code(source_of(kernel, forms=forms), **how).asm["ptx"]


def instructions(ptx, pattern):
    """Later releases of Triton spell an `atom` whose result is unused `red`."""
    return set(re.findall(rf"\b(?:{pattern})\.[\w.]+", re.sub(r"\bred\.global", "atom.global", ptx)))


@pytest.mark.parametrize("length, aligned, odd", [(ROWS, 640_000, 640_001), ((ROWS + 1) ** 2, 799, 800)], ids=str)
def test_flat_kernel_has_vectors_while_its_length_is_divisible(length, aligned, odd):
    kernel = kernels.doublings([length.expand()]).kernel(rows=aligned)
    assert "ld.global.v4" in ptx_of(kernel)
    assert "ld.global.v4" not in machine_code(source_of(kernel, (odd,))).asm["ptx"]
    x, y = torch.randn(2, int(length.subs(ROWS, odd)))
    kernels.run(kernel, x, y, actual=(odd,))
    assert torch.equal(y, x + x)


@pytest.mark.parametrize("name", ROW_KERNELS)
def test_rows_move_as_vectors_with_no_spill(name, tmp_path):
    compiled = machine_code(source_of(ROW_KERNELS[name]))
    accesses = instructions(compiled.asm["ptx"], r"ld\.global|st\.global") - {"ld.global.b64"}  # the index
    assert accesses == {"ld.global.v4.b32", "st.global.v4.b32"}
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"])
    assert b"STACK:0 " in usage


def test_misaligned_buffer_is_read_by_element():
    ptx = ptx_of(kernels.doublings([1 << 20]).kernel(), misaligned=[0])
    assert instructions(ptx, r"ld\.global") == {"ld.global.b32"}


@pytest.mark.parametrize("runs", [False, True])
def test_atomics_are_relaxed_vectors(runs):
    ptx = ptx_of(kernels.scatter(ROWS, EDGES, WIDTH, runs=runs).kernel(**GRAPH))
    assert instructions(ptx, "atom") == {"atom.global.gpu.relaxed.add.v4.f32"}


def test_atomic_extremes_are_relaxed():
    atomics = instructions(ptx_of(kernels.scatter(ROWS, EDGES, WIDTH, "max").kernel(**GRAPH)), "atom")
    assert atomics == {"atom.global.gpu.relaxed.max.s32", "atom.global.gpu.relaxed.min.u32"}


@pytest.mark.parametrize("dtype, suffix", [(torch.float32, "f32"), (torch.float64, "f64")])
def test_arithmetic_is_not_contracted_approximated_or_flushed(dtype, suffix):
    s = Sketch()
    (i,) = s.axes(1000)
    a, b, c = (s.load(name, [i], dtype=dtype) for name in "abc")
    value = s.op("div", s.op("add", s.op("mul", a, b), c), s.op("sqrt", s.op("floor", s.op("maximum", a, b))))
    ptx = ptx_of(s.nest([i], s.store("y", [i], value)).kernel())
    assert {f"{op}.rn.{suffix}" for op in ("mul", "add", "div", "sqrt")} <= instructions(ptx, "mul|add|div|sqrt")
    assert not re.search(r"\bfma\.|\.approx|\.full|\.ftz", ptx)
    assert f"max.NaN.{suffix}" in ptx or "setp.nan" in ptx


def test_index_arithmetic_is_32_bit_unless_it_must_be_wider():
    kernel = kernels.softmax(ROWS, WIDTH).kernel(rows=10_000, width=100)
    assert not instructions(ptx_of(kernel), "mul|mad|setp") & {"mul.lo.s64", "mad.lo.s64", "setp.lt.s64"}
    assert "setp.lt.s64" in ptx_of(kernel, Forms(wide=True))


def test_assertion_names_the_op_and_only_checked_kernels_have_one():
    assert "index_select: index out of range" in machine_code(source_of(ROW_KERNELS["gather"])).asm["ttir"]
    assert "__assertfail" in ptx_of(ROW_KERNELS["gather"])
    assert "__assertfail" not in ptx_of(ROW_KERNELS["persistent"])


@pytest.mark.parametrize("gpu", [("cuda", 80, 32), ("cuda", 100, 32), ("hip", "gfx942", 64)], ids=str)
def test_other_gpus(gpu):
    for kernel in (
        kernels.segment_attention(ROWS, EDGES, 4, 16).kernel(**GRAPH),
        kernels.scatter(ROWS, EDGES, WIDTH, "max", runs=True).kernel(**GRAPH),
    ):
        assert machine_code(source_of(kernel), GPUTarget(*gpu)).kernel.startswith(b"\x7fELF")
