"""What the runtime asks of a code generator."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from gk_backend.base.errors import CompileError
from gk_backend.kernel.values import Kernel

#: Runs a kernel on one tensor for each of its buffers.
Run = Callable[..., None]
#: A built variant: takes the kernel's sizes, and does once whatever depends on them alone.
Variant = Callable[[tuple[int, ...]], Run]


class DeclinedError(Exception):
    """A kernel leaves one call to ordinary ops. It has stages, so `tensor_inplace` spared its operands."""


@dataclass(frozen=True)
class Source:
    """The text of one variant of a kernel, and what its target needs to launch it."""

    text: str
    launch: Any


class Fit(Enum):
    """How closely a variant is made for its sizes. The looser, the more sizes share it."""

    CLOSE = auto()
    SHARED = auto()  # narrow widths that have changed are not told apart
    LOOSE = auto()  # for calls so small that speed does not matter


class Schedule(Protocol):
    """Every choice of how one variant runs, as plain records. Each target has its own."""

    def dump(self) -> str: ...


class Target(Protocol):
    suffix: str  # of its source files

    def variant(self, kernel: Kernel, sizes: tuple[int, ...], fit: Fit = Fit.CLOSE) -> Hashable:
        """The coarse bucket of these sizes. All sizes in a bucket share one build, so buckets must be few."""

    def classifier(self, kernel: Kernel) -> Callable[..., Hashable]:
        """A fast function of the sizes, one an argument. Those with equal results have the same variant."""

    def schedule(self, kernel: Kernel, variant: Any) -> Schedule:
        """Choose the loops, tiles and threads of a variant."""

    def generate(self, kernel: Kernel, variant: Any) -> Source:
        """Print a variant's schedule. Needs no compiler and no device."""

    def build(self, sources: Sequence[Source]) -> list[Variant | CompileError]:
        """Compile, in parallel or from the cache."""
