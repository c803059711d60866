"""Importing a group of instructions enters its handlers in `HANDLERS`."""

from ptx.instructions import accesses, arithmetic, atomics, bits, collectives, comparisons, control, conversions
from ptx.warp import HANDLERS

__all__ = [
    "HANDLERS",
    "accesses",
    "arithmetic",
    "atomics",
    "bits",
    "collectives",
    "comparisons",
    "control",
    "conversions",
]
