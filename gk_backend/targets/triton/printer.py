"""Print a schedule as a Python module with one `@triton.jit` function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from gk_backend.ir import dtypes
from gk_backend.kernel.values import Buffer, Kernel
from gk_backend.runtime.target import Source
from gk_backend.targets.triton import formulas
from gk_backend.targets.triton.entry_point import EntryPoint
from gk_backend.targets.triton.nests import NestPrinter
from gk_backend.targets.triton.races import uses_of
from gk_backend.targets.triton.schedule import Role, Schedule
from gk_backend.targets.triton.strips import StripPrinter
from gk_backend.targets.triton.tiles import Code, Tiles
from gk_backend.targets.triton.tiling import Tiling

_IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

from gk_backend.targets.triton import device as gk
"""
_RESERVED = frozenset({"triton", "tl", "libdevice", "gk", "range", "float"})


def printed(schedule: Schedule) -> Source:
    kernel = schedule.kernel
    code = Code(_RESERVED | {buffer.name for buffer in kernel.buffers} | set(map(str, kernel.sizes)))
    buffers = [replace(b, name=code.name(b.name)) if b.name in _RESERVED else b for b in kernel.buffers]

    constants = []
    if kernel.tiles:
        StripPrinter(schedule, code, buffers).print()
    else:
        constants = _print_independent(schedule, code, buffers)

    arguments = buffers[: len(kernel.arguments)]
    types = [(buffer.name, _argument_type(buffer)) for buffer in arguments]
    types += [(str(symbol), formulas.signature_type(schedule.index_type)) for symbol in kernel.sizes]
    entry = EntryPoint(
        name=f"{kernel.name}_" if kernel.name in _RESERVED else kernel.name,
        device=kernel.device,
        types=tuple(types),
        by_value=tuple(buffer.on_host for buffer in arguments),
        uses=uses_of(kernel),
        sizes=kernel.sizes,
        tilings=tuple(Tiling.of(nest.nest, nest.axes) for nest in schedule.nests),
        warps=schedule.warps,
        blocks=tuple(constants),
        divisors=tuple((str(symbol), divisor) for symbol, divisor in schedule.divisors),
        strips=kernel.tiles.strips if kernel.tiles else None,
    )
    return Source(_module(kernel, entry, code), entry)


def _print_independent(schedule: Schedule, code: Code, buffers: Sequence[Buffer]) -> list[tuple[str, int, int]]:
    """Gives the name, nest and dimension of each block size that is a constant of the function."""
    printers, constants = [], []
    for number, nest in enumerate(schedule.nests):
        blocks = {}
        for dim, (axis, dimension) in enumerate(nest.axes.items()):
            if dimension.role is Role.WHOLE:
                blocks[axis] = str(dimension.block)
            else:
                blocks[axis] = code.name("BLOCK")
                constants.append((blocks[axis], number, dim))
        printers.append(NestPrinter(nest, Tiles(code, blocks, schedule.index_type, dict(schedule.multiples)), buffers))
    _print_nests(printers, code, schedule.index_type)
    return constants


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


def _module(kernel: Kernel, entry: EntryPoint, code: Code) -> str:
    settings = [*(f"{name}={block}" for name, block in entry.constants.items()), f"num_warps={entry.warps}"]
    parameters = [*(name for name, _ in entry.types), *(f"{name}: tl.constexpr" for name in entry.constants)]
    header = [f"# {line}" for line in (*kernel.sources, f"Scheduled with {', '.join(settings)}")]
    function = ["@triton.jit", f"def {entry.name}({', '.join(parameters)}):", *code.lines]
    return "\n".join([*header, _IMPORTS, "", *function, ""])
