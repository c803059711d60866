"""Print a kernel as a Python module with one `@triton.jit` function, and describe how to launch it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import sympy
import torch

from gk_backend.base.machine import Machine
from gk_backend.ir import dtypes
from gk_backend.kernel.axes import memory_order
from gk_backend.kernel.values import Buffer, Kernel
from gk_backend.runtime.target import Source
from gk_backend.symbolic import sizes
from gk_backend.symbolic.shape_function import function_of
from gk_backend.targets.triton import formulas
from gk_backend.targets.triton.buckets import Bucket
from gk_backend.targets.triton.nests import NestPrinter
from gk_backend.targets.triton.races import Use, uses_of
from gk_backend.targets.triton.tiles import Code, Tiles
from gk_backend.targets.triton.tiling import Tiling, evened, tiled

_IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

from gk_backend.targets.triton import device as gk
"""
_RESERVED = frozenset({"triton", "tl", "libdevice", "gk", "range", "float"})


@dataclass(frozen=True)
class Launch:
    """The function takes a kernel's buffers, then its sizes, then the block sizes as constants."""

    name: str
    device: torch.device
    types: tuple[tuple[str, str], ...]  # of the buffers and sizes, by name; "*fp32" is a pointer
    sizes: tuple[sympy.Symbol, ...]
    divisors: tuple[tuple[str, int], ...]  # of sizes
    tilings: tuple[Tiling, ...]  # one for each nest
    blocks: tuple[tuple[str, int, int], ...]  # each constant's name, nest and dimension
    uses: tuple[Use, ...]  # of the buffers

    @property
    def warps(self) -> int:
        return max((tiling.warps for tiling in self.tilings), default=1)

    @property
    def constants(self) -> dict[str, int]:
        return {name: self.tilings[nest].dimensions[dim].block for name, nest, dim in self.blocks}

    @property
    def by_value(self) -> list[bool]:
        """For each buffer, whether its one element is passed instead of its address."""
        return [not kind.startswith("*") for _, kind in self.types[: len(self.types) - len(self.sizes)]]

    def programs(self, sizes: Sequence[int]) -> int:
        return function_of(self.sizes, self.programs_code)(*sizes)

    @property
    def programs_code(self) -> str:
        """The number of programs, as a Python expression in the sizes."""
        grids = ([each for each in tiling.dimensions if each.role == "grid"] for tiling in self.tilings)
        counts = ([f"(({sizes.code(each.length)} + {each.block - 1}) // {each.block})" for each in g] for g in grids)
        return " + ".join(" * ".join(count) or "1" for count in counts) or "0"


def printed(kernel: Kernel, bucket: Bucket, machine: Machine) -> Source:
    kernel = bucket.applied(kernel)
    index_type = torch.int64 if bucket.forms.wide else torch.int32
    taken = _RESERVED | {buffer.name for buffer in kernel.buffers} | set(map(str, kernel.sizes))
    code = Code(taken)
    buffers = [replace(b, name=code.name(b.name)) if b.name in _RESERVED else b for b in kernel.buffers]

    orders = {nest: memory_order(nest, kernel) for nest in kernel.nests}
    tilings = evened([tiled(nest, orders[nest], kernel, bucket, machine) for nest in kernel.nests], kernel)
    multiples = {sizes.substitute(size, bucket.fixed): divisor for size, divisor in bucket.multiples}
    printers, blocks = [], []
    for number, (nest, tiling) in enumerate(zip(kernel.nests, tilings, strict=True)):
        names = [str(d.block) if d.role == "whole" else code.name("BLOCK") for d in tiling.dimensions]
        blocks += [(name, number, dim) for dim, name in enumerate(names) if not name.isdigit()]
        tiles = Tiles(code, dict(zip(orders[nest], names, strict=True)), index_type, multiples)
        printers.append(NestPrinter(nest, tiling, tiles, buffers, bucket))
    _print_nests(printers, code, index_type)

    types = [(buffer.name, _argument_type(buffer)) for buffer in buffers]
    types += [(str(symbol), formulas.signature_type(index_type)) for symbol in kernel.sizes]
    divisors = tuple((str(width.symbol), width.divisor) for width in bucket.widths if width.divisor > 1)
    name = f"{kernel.name}_" if kernel.name in _RESERVED else kernel.name
    launch = Launch(
        name, kernel.device, tuple(types), kernel.sizes, divisors, tuple(tilings), tuple(blocks), uses_of(kernel)
    )
    return Source(_module(kernel, launch, code), launch)


def _print_nests(printers: Sequence[NestPrinter], code: Code, index_type: torch.dtype) -> None:
    """Each nest takes the next range of program ids."""
    program = code.assign("program", formulas.cast("tl.program_id(0)", torch.int32, index_type))
    if len(printers) == 1:
        printers[0].print(program)
        return
    for printer in printers:
        count = " * ".join(printer.program_counts().values()) or "1"
        with code.block(f"if ({program} >= 0) & ({program} < {count})"):
            printer.print(program)
        if printer is not printers[-1]:
            program = code.assign("program", f"{program} - {count}")


def _argument_type(buffer: Buffer) -> str:
    if not buffer.on_host:
        return f"*{formulas.signature_type(buffer.dtype)}"
    return formulas.signature_type(torch.int32 if buffer.dtype == torch.bool else dtypes.wide(buffer.dtype))


def _module(kernel: Kernel, launch: Launch, code: Code) -> str:
    settings = [*(f"{name}={block}" for name, block in launch.constants.items()), f"num_warps={launch.warps}"]
    parameters = [*(name for name, _ in launch.types), *(f"{name}: tl.constexpr" for name in launch.constants)]
    header = [f"# {line}" for line in (*kernel.sources, f"Scheduled with {', '.join(settings)}")]
    function = ["@triton.jit", f"def {launch.name}({', '.join(parameters)}):", *code.lines]
    return "\n".join([*header, _IMPORTS, "", *function, ""])
