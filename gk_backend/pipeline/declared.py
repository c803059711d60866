"""Run the program that suits the indices of each call.

Dynamo cannot guard on `constant_index`. A program that relies on a kept plan would sort on every call of an index
that is not declared, and one with atomics would waste a plan that is there. So a graph gets a program for each case.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gk_backend.base.context import Declared
from gk_backend.compat.aot import Boxed
from gk_backend.runtime import plans


class ByDeclaredIndices:
    def __init__(
        self, positions: Sequence[int], first: tuple[Declared, Boxed], compile_for: Callable[[Declared], Boxed | None]
    ) -> None:
        """`positions` are those of the inputs that indices are made of. `compile_for` gives None if it fails."""
        self.positions, self.compile_for = positions, compile_for
        self.programs: dict[Declared, Boxed] = dict([first])

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        declared = plans.declared_among(inputs, self.positions)
        if declared not in self.programs:  # any of them is right for any index
            self.programs[declared] = self.compile_for(declared) or next(iter(self.programs.values()))
        return self.programs[declared](inputs)
