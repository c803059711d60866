#!/usr/bin/env python3
"""Time the CPU's matrix microkernel and `torch.mm` on one thread, as shares of the core's measured peak.

    python benchmarks/microkernel.py [--widths 32 64] [--edges 96] [--dtype float64]

`rows` is a tile of edges times a square weight. `gradient` is that weight's gradient, added to what is there.
"""

from __future__ import annotations

import argparse
import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from tabulate import tabulate

from checkout import use_this_checkout
from measure import seconds

#: One timing is about this many operations: short enough that some run undisturbed.
OPERATIONS = 20_000_000
#: Independent sums in the loop that finds the peak.
CHAINS = 12
SOURCE = f"""
#include "product.h"
using namespace gk;

extern "C" int vector_bytes() {{ return detail::register_bytes; }}

extern "C" void peak(i64 repeats, T* out) {{
    constexpr int N = detail::register_bytes / sizeof(T);
    Vec<T, N> sums[{CHAINS}], factor = load<N>(out);
#pragma GCC unroll {CHAINS}
    for (int i = 0; i < {CHAINS}; ++i) sums[i] = load<N>(out + i * N);
    for (; repeats > 0; --repeats) {{
#pragma GCC unroll {CHAINS}
        for (int i = 0; i < {CHAINS}; ++i) sums[i] = fma(factor, factor, sums[i]);
    }}
#pragma GCC unroll {CHAINS}
    for (int i = 0; i < {CHAINS}; ++i) store<N>(out + i * N, sums[i]);
}}

extern "C" void products(i64 repeats, T* c, T* a, i64 a_row, i64 a_depth, T* b, i64 m, i64 k, i64 n, i64 adds) {{
    while (repeats--) product(c, n, a, a_row, a_depth, b, n, m, k, n, adds);
}}
"""


@dataclass(frozen=True)
class Task:
    """`run(repeats)` does `operations` that many times."""

    run: Callable[[int], object]
    operations: int

    def rate(self) -> float:
        repeats = OPERATIONS // self.operations + 1
        return repeats * self.operations / seconds(partial(self.run, repeats), "cpu")


def native(function: Callable[..., object], *arguments: torch.Tensor | int) -> Callable[[int], object]:
    def run(repeats: int) -> None:
        function(*(ctypes.c_int64(x if isinstance(x, int) else x.data_ptr()) for x in (repeats, *arguments)))

    return run


def tasks_of(library: ctypes.CDLL, a: torch.Tensor, b: torch.Tensor, adds: bool) -> list[Task]:
    """The same product by the microkernel and by PyTorch, whose time includes the call from Python."""
    (m, k), n = a.shape, b.shape[1]
    c = a.new_zeros(m, n)
    once = partial(c.addmm_, a, b) if adds else partial(torch.mm, a, b, out=c)
    ours = native(library.products, c, a, *a.stride(), b, m, k, n, adds)
    return [Task(run, 2 * m * k * n) for run in (ours, lambda repeats: [once() for _ in range(repeats)])]


def built(dtype: torch.dtype) -> ctypes.CDLL:
    from gk_backend.targets.cpu.toolchain import find_toolchain

    (library,) = find_toolchain().build([f"using T = {'float' if dtype == torch.float32 else 'double'};{SOURCE}"])
    if isinstance(library, Exception):
        raise library
    return library


def peak_task(library: ctypes.CDLL, dtype: torch.dtype) -> Task:
    sums = torch.zeros(CHAINS, library.vector_bytes() // dtype.itemsize, dtype=dtype)
    return Task(native(library.peak, sums), 2 * sums.numel())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--widths", type=int, nargs="+", default=[8, 16, 20, 32, 64, 100, 112, 128, 256, 512])
    parser.add_argument("--edges", type=int, default=96, help="in a tile")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--rounds", type=int, default=50, help="the best one counts")
    options = parser.parse_args()
    use_this_checkout()
    torch.set_num_threads(1)
    dtype = getattr(torch, options.dtype)
    library = built(dtype)
    tasks = [peak_task(library, dtype)]
    for width in options.widths:
        tile, gradient, weight = (
            torch.randn(rows, width, dtype=dtype) for rows in (options.edges, options.edges, width)
        )
        tasks += tasks_of(library, tile, weight, adds=False) + tasks_of(library, tile.T, gradient, adds=True)
    rounds = [[task.rate() for task in tasks] for _ in range(options.rounds)]
    peak, *rates = map(max, zip(*rounds, strict=True))
    print(f"peak: {peak / 1e9:.1f} GFLOP/s in {options.dtype}; tiles of {options.edges} edges")
    shares = [f"{rate / peak:.0%}" for rate in rates]
    rows = [[width, *shares[4 * i : 4 * i + 4]] for i, width in enumerate(options.widths)]
    print(tabulate(rows, ["width", "rows", "torch.mm", "gradient", "torch.addmm"], stralign="right"))


if __name__ == "__main__":
    main()
