"""The microkernels of tiles and slabs: values, bits and bounds, on every instruction set at hand."""

import ctypes
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from gk_backend.targets.cpu.toolchain import INCLUDE_DIR, Toolchain, find_toolchain
from prelude_kernels import DTYPES, FLOATS

SOURCE = """
#include "product.h"
using namespace gk;
extern "C" void product_{T}({T}* c, i64 c_step, {T}* a, i64 a_row, i64 a_depth, {T}* b, i64 b_step, i64 m, i64 k, i64 n,
                            i64 adds) {{ product(c, c_step, a, a_row, a_depth, b, b_step, m, k, n, adds); }}
extern "C" void pack_{T}({T}* to, {T}* from, i64 row_step, i64 column_step, i64 rows, i64 n) {{
    pack(to, from, row_step, column_step, rows, n);
}}
"""
#: Programs beside this file, and how many cases each tries.
CHECKS = {"product_check": 16136, "slab_check": 900, "attention_check": 120}
each_check = pytest.mark.parametrize("name", CHECKS)
ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")


@pytest.fixture(scope="module")
def library():
    (built,) = find_toolchain().build(["".join(SOURCE.format(T=name) for name in FLOATS)])
    if isinstance(built, Exception):
        raise built
    return built


def call(function, *arguments):
    function(*(ctypes.c_int64(x.data_ptr() if isinstance(x, torch.Tensor) else x) for x in arguments))


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize(("m", "k", "n"), [(96, 128, 128), (50, 100, 112), (20, 192, 20), (49, 3, 8), (48, 512, 3)])
@pytest.mark.parametrize("adds", [False, True])
def test_product_matches_float64(library, name, m, k, n, adds):
    a, b, c = (torch.randn(shape, dtype=DTYPES[name]) for shape in ((m, k), (k, n), (m, n)))
    expected = a.double() @ b.double() + (c if adds else 0)
    if adds:
        a = a.T.contiguous().T
    else:
        c.fill_(torch.nan)
    call(library[f"product_{name}"], c, n, a, *a.stride(), b, n, m, k, n, adds)
    torch.testing.assert_close(c.double(), expected, rtol=0, atol=8 * k * torch.finfo(c.dtype).eps)


@pytest.mark.parametrize("name", FLOATS)
def test_pack_makes_rows_contiguous(library, name):
    matrix = torch.randn(37, 43, dtype=DTYPES[name])
    for view in (matrix, matrix.T, matrix[1::2, ::3], matrix[:1].expand(5, 43), matrix.T[:3], matrix[:0]):
        packed = torch.zeros(view.numel() + 1, dtype=matrix.dtype)
        call(library[f"pack_{name}"], packed, view, *view.stride(), *view.shape)
        assert torch.equal(packed, torch.cat([view.flatten(), torch.zeros(1)]))


def build_check(name, folder, compiler, *flags):
    """With the flags that kernels get, but as a program."""
    command = [word for word in Toolchain.probe(compiler).command if word not in ("-shared", "-fopenmp")]
    source = Path(__file__).with_name(f"{name}.cpp")
    subprocess.run([*command, *flags, "-iquote", INCLUDE_DIR, source, "-o", folder / name], check=True)
    return folder / name


def assert_agrees(*command):
    result = subprocess.run(command, capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert (result.returncode, result.stdout) == (0, f"{CHECKS[command[-1].name]} cases agree\n"), result.stderr


@each_check
def test_bits_and_bounds_on_the_host(name, tmp_path):
    assert_agrees(build_check(name, tmp_path, find_toolchain().command[:1]))


@pytest.mark.slow
@each_check
def test_bits_and_bounds_under_the_sanitizers(name, tmp_path):
    flags = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    assert_agrees(build_check(name, tmp_path, find_toolchain().command[:1], *flags))


@ON_X86
@each_check
def test_the_blocks_of_avx512_on_any_x86(name, tmp_path):
    assert_agrees(build_check(name, tmp_path, [find_toolchain().command[0], "-march=x86-64"], "-DLANE_BYTES=64"))


@ON_X86
@each_check
def test_avx512_builds_and_is_right_where_it_runs(name, tmp_path):
    program = build_check(name, tmp_path, [find_toolchain().command[0], "-march=skylake-avx512"])
    if find_toolchain().vector_bytes < 64:
        pytest.skip("it builds, but this processor cannot run it")
    assert_agrees(program)


@each_check
def test_neon_under_qemu(name, tmp_path):
    compiler, emulator = shutil.which("aarch64-linux-gnu-g++"), shutil.which("qemu-aarch64")
    if not (compiler and emulator):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    assert_agrees(emulator, build_check(name, tmp_path, [compiler, "-march=armv8-a"], "-static"))
