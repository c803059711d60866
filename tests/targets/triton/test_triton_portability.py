"""Kernels build on ROCm, and where NVIDIA's tools are missing."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget

import triton_kernels as kernels
from gk_backend.compat import triton_usage
from gk_backend.compat.triton_usage import resource_usage, spilled_bytes
from gk_backend.inspector.html.page import report_html
from gk_backend.ir.primitives import PRIMITIVES
from gk_backend.targets.triton.compiled import machine_code
from support import check
from triton_kernels import Sketch, source_of


def applying(names, dtype):
    s = Sketch()
    (i,) = s.axes(64)
    loads = [s.load(name, [i], dtype=dtype) for name in "abcd"]
    stores = [s.store(f"y_{name}", [i], s.op(name, *loads[: PRIMITIVES[name].arity])) for name in names]
    return source_of(s.nest([i], *stores).kernel())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
def test_every_primitive_compiles_for_rocm(dtype):
    source = applying([name for name, row in PRIMITIVES.items() if dtype in row.dtypes], dtype)
    compiled = machine_code(source, GPUTarget("hip", "gfx942", 64))
    assert compiled.kernel.startswith(b"\x7fELF")
    assert not re.search(r"declare .*@__(ocml|triton_hip)", compiled.asm["llir"]), "a function was not linked"


@pytest.mark.parametrize("dtype, suffix", [(torch.float32, "f32"), (torch.float64, "f64")])
def test_rounding_is_one_instruction_that_goes_to_even(dtype, suffix):
    source = applying(["round"], dtype)
    assert f"cvt.rni.{suffix}.{suffix}" in machine_code(source).asm["ptx"]
    assert f"v_rndne_{suffix}" in machine_code(source, GPUTarget("hip", "gfx942", 64)).asm["amdgcn"]


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_resources_are_those_that_cuobjdump_prints(architecture, tmp_path):
    """A float64 sine calls a function, and has an array on the stack."""
    for source, has_stack in ((applying(["sin"], torch.float64), True), (applying(["add"], torch.float32), False)):
        compiled = machine_code(source, GPUTarget("cuda", architecture, 32))
        (cubin := tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        printed = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        usage = resource_usage(compiled)
        assert usage == {name: int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", printed)}
        assert bool(usage["STACK"]) == has_stack and not spilled_bytes(compiled)


def test_a_cubin_that_cannot_be_read_has_no_known_resources():
    asm = machine_code(source_of(kernels.transpose(8, 8).kernel())).asm
    for cubin in (b"", b"not ELF", asm["cubin"][:100], asm["cubin"].replace(b".nv.info\0", b".nv.next\0")):
        unreadable = SimpleNamespace(asm={"ptx": asm["ptx"], "cubin": cubin})
        assert (resource_usage(unreadable), spilled_bytes(unreadable)) == ({}, 0)


@pytest.mark.parametrize("readable", [True, False])
def test_kernels_and_reports_need_no_cuobjdump(readable, monkeypatch):
    def missing(self):
        raise RuntimeError("Cannot find cuobjdump")

    monkeypatch.setattr(type(triton.knobs.nvidia), "cuobjdump", property(missing), raising=False)
    if not readable:
        monkeypatch.setattr(triton_usage, "_section", lambda elf, name: b"")
    report = check(lambda x: x.softmax(1), torch.randn(9, 40), target="triton").with_ptx()
    assert bool(report.graphs[0].kernels[0].machine_code.registers) == readable
    assert "widest load" in str(report)
    assert ("of stack a thread" in report_html(report)) == readable
