"""How to compile and call the function of a generated module."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import sympy
import torch

from gk_backend.symbolic import sizes
from gk_backend.symbolic.shape_function import function_of
from gk_backend.targets.triton.races import Use
from gk_backend.targets.triton.schedule import Role
from gk_backend.targets.triton.strip_scheduler import MOST_WARPS
from gk_backend.targets.triton.tiling import Tiling


@dataclass(frozen=True)
class EntryPoint:
    """The function takes a kernel's buffers, then its sizes, then the block sizes as constants."""

    name: str
    device: torch.device
    types: tuple[tuple[str, str], ...]  # of the buffers and sizes, by name; "*fp32" is a pointer
    by_value: tuple[bool, ...]  # for each buffer, whether its one element is passed instead of its address
    uses: tuple[Use, ...]  # of the buffers
    sizes: tuple[sympy.Symbol, ...]
    tilings: tuple[Tiling, ...]  # one for each nest
    warps: int
    blocks: tuple[tuple[str, int, int], ...]  # each constant's name, nest and dimension
    divisors: tuple[tuple[str, int], ...] = ()  # of sizes
    strips: int | None = None  # of a kernel that works in tiles, which has a program for each

    @property
    def constants(self) -> dict[str, int]:
        return {name: self.tilings[nest].dimensions[dim].block for name, nest, dim in self.blocks}

    @property
    def warp_counts(self) -> list[int]:
        """The registers of a kernel that works in tiles are only estimated, so it may turn out to need more warps."""
        counts = [self.warps]
        while self.strips is not None and counts[-1] < MOST_WARPS:
            counts.append(2 * counts[-1])
        return counts

    @property
    def pointers(self) -> list[int]:
        """The slots of the buffers that are passed by address."""
        return [slot for slot, passed in enumerate(self.by_value) if not passed]

    def programs(self, sizes: Sequence[int]) -> int:
        return function_of(self.sizes, self.programs_code)(*sizes)

    @property
    def programs_code(self) -> str:
        """The number of programs, as a Python expression in the sizes."""
        if self.strips is not None:
            return str(self.strips)
        grids = ([each for each in tiling.dimensions if each.role is Role.GRID] for tiling in self.tilings)
        counts = ([f"(({sizes.code(each.length)} + {each.block - 1}) // {each.block})" for each in g] for g in grids)
        return " + ".join(" * ".join(count) or "1" for count in counts) or "0"
