"""The nodes of a hand-built graph: each is one call of a GraphBuilder method, as the user wrote it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gk_backend.ir.graph import Vertex

CONSTANTS = ("scalar", "tensor", "tuple")


@dataclass(eq=False, repr=False, kw_only=True)
class Written(Vertex):
    op: str  # the method's name
    attrs: dict[str, Any]  # its arguments other than the operands, by name
    inputs: tuple[Written, ...] = ()

    @property
    def is_constant(self) -> bool:
        return self.op in CONSTANTS

    def call(self) -> tuple[str, dict[str, Any]]:
        if self.is_constant:
            return self.op, self.attrs
        hidden = "shape", "dtype", "strides"
        return self.op, {key: value for key, value in self.attrs.items() if key not in hidden and value is not False}
