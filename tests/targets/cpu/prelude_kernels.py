"""Small C++ kernels around the headers' functions, and operands to try them on."""

import ctypes
import functools
import math
import platform

import pytest
import torch

from gk_backend.targets.cpu.toolchain import Toolchain, find_toolchain

DTYPES = {
    "f32": torch.float32,
    "f64": torch.float64,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i16": torch.int16,
    "i8": torch.int8,
    "u8": torch.uint8,
    "b8": torch.bool,
}
FLOATS, INTEGERS = ("f32", "f64"), ("i32", "i64")
SIZE = 4096


@functools.cache
def toolchains():
    """The host's instruction set, and the older ones that it can run."""
    host = find_toolchain()
    older = {"haswell": 32, "x86-64": 16} if platform.machine() == "x86_64" else {}
    return {"host": host} | {
        name: Toolchain.probe([host.command[0], f"-march={name}"])
        for name, vector_bytes in older.items()
        if vector_bytes < host.vector_bytes
    }


class Kernels:
    """Functions of (a, b, c, out, n), each built at several widths N from (body, input type, output type)."""

    def __init__(self, isa, table):
        if isa not in toolchains():
            pytest.skip(f"{isa} is not older than the host")
        toolchain = toolchains()[isa]
        self.widths, sources = {}, {}
        for number, (key, (body, source, result)) in enumerate(table.items()):
            full = toolchain.vector_bytes // (8 if "64" in f"{key}{source}{result}" else 4)
            self.widths[key] = [n for n in (1, 2, 4, 8, 16) if n <= full and (isa == "host" or n in (1, full))]
            parameters = f"const {source}* a, const {source}* b, const {source}* c, {result}* out, i64 n"
            sources[key] = '#include "maths.h"\n#include "memory.h"\nusing namespace gk;\n' + "\n".join(
                f'extern "C" void k{number}_{n}({parameters}) {{ constexpr int N = {n}; {body} }}'
                for n in self.widths[key]
            )
        self.functions = {}
        for number, (key, library) in enumerate(zip(table, toolchain.build(list(sources.values())), strict=True)):
            if isinstance(library, Exception):
                raise library
            self.functions[key] = {n: library[f"k{number}_{n}"] for n in self.widths[key]}

    def call(self, key, width, inputs, out, n):
        pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (*(inputs * 3)[:3], out)]
        self.functions[key][width](*pointers, ctypes.c_int64(n))
        return out

    def map(self, key, inputs, dtype):
        """Run a pointwise kernel at every width, check that the bits agree, and give the result."""
        n = len(inputs[0])
        assert n % 16 == 0
        first, *others = (self.call(key, width, inputs, torch.empty(n, dtype=dtype), n) for width in self.widths[key])
        for other in others:
            assert_same_bits(other, first)
        return first


def pointwise(expression):
    loads = "auto x = load<N>(a + i), y = load<N>(b + i), z = load<N>(c + i);"
    return f"for (i64 i = 0; i < n; i += N) {{ {loads} store<N>(out + i, {expression}); }}"


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if actual.is_floating_point():
        assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


def edge_values(dtype):
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        values = [0, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 255.9, 65519.9, 65520, 2**23 + 1, 2**31, 2**52 + 1, 2**63, 2**-25]
        values += [info.max, info.tiny, info.tiny * info.eps, math.inf, math.nan]
        positive = torch.tensor(values, dtype=torch.float64).to(dtype)
        return torch.cat([positive, -positive])
    info = torch.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 31, 32, 33, 63, 64, 127, 128, 255, 256, 32768, 2**24 + 1, 2**31, 2**53 + 1, info.max]
    positive = torch.tensor(values).to(dtype)
    return torch.cat([positive, -positive, torch.tensor([info.min], dtype=dtype)])


def random_bits(dtype, n, seed=0):
    generator = torch.Generator().manual_seed(seed)
    high = 2 if dtype == torch.bool else 256
    return torch.randint(high, (n * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)


def operands(dtype):
    """Every pair of edge values, then random bits."""
    pairs = torch.cartesian_prod(edge_values(dtype), edge_values(dtype)).T
    return [torch.cat([column, random_bits(dtype, SIZE - len(column), seed)]) for seed, column in enumerate(pairs)]
