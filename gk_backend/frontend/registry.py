"""The table of expanders: functions that write an ATen op in primitives.

An expander is called as `expander(b, *args, **kwargs)` with the op's own arguments. Tensors arrive as nodes,
symbolic integers as sizes, and a float known only at run time as a 0-d float64 node. It returns a node, or a
tuple with None for each absent result. The importer casts each result to the dtype that eager gives.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any, TypeVar

import sympy
import torch

from gk_backend.base.causes import Library, Reason
from gk_backend.base.options import Options
from gk_backend.ir import ops
from gk_backend.ir.composer import Composer
from gk_backend.ir.extents import likely_length
from gk_backend.ir.graph import CPU, Node
from gk_backend.ir.permissions import forbidden
from gk_backend.ir.spec import NO_TENSOR, Op
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size

Function = TypeVar("Function", bound=Callable[..., Any])

#: By overload name, such as "aten.add.Tensor", or by the name that all overloads share, such as "aten.add".
EXPANDERS: dict[str, Callable[..., Any]] = {}


class Unsupported(Exception):
    """Raised by an expander to make this call a library call. It names a known cause, or says which case it lacks."""

    def __init__(self, cause: Library | str, detail: str = "") -> None:
        self.reason = Reason(cause, detail) if isinstance(cause, Library) else Reason(Library.SPECIAL_CASE, cause)
        super().__init__(str(self.reason))


def require_valid(condition: object) -> None:
    """For a rule of eager's that tracing does not check. The library call then raises eager's own error."""
    if not condition:
        raise Unsupported(Library.MAY_BE_REFUSED)


class AlwaysOneError(Exception):
    """An op broadcasts a symbolic size, so Dynamo guards that it is 1."""


class Expansion(Composer):
    """A builder that knows what eager returns for the op being expanded."""

    #: The shape and dtype of each result; None for one that is absent.
    expected: list[tuple[Shape, torch.dtype] | None]
    #: Eager's strides of the op's first tensor, for an op whose eager formula depends on them.
    first_strides: Callable[[], Shape]
    #: The op's argument at a position, as a value that earlier kernels leave in memory.
    from_memory: Callable[[int], Node]
    #: Proves `a <= b` from what Dynamo knows about the symbols, without adding a guard.
    proves_le: Callable[[Size, Size], bool] = staticmethod(sizes.known_le)
    #: The value of a size while tracing, if it had one.
    traced: Callable[[Size], int | None] = staticmethod(lambda size: None)

    def __init__(self, name: str = "graph", options: Options | None = None) -> None:
        super().__init__(name)
        self.options = options or Options()
        #: The calls that have given lengths which depend on data, by what they were asked.
        self.revealed: dict[Hashable, Node] = {}
        self._lengths = count()

    @property
    def runs_native_code(self) -> bool:
        """Whether the op being expanded goes to the CPU target."""
        return self.device == CPU and self.options.target == "auto"

    def node(self, op: Op, inputs: Sequence[Node] = (), name: str | None = None) -> Node:
        if cause := forbidden(type(op), self.options):
            raise Unsupported(cause)
        if isinstance(op, ops.Bitcast) and op.dtype != inputs[0].dtype and op.dtype.itemsize < 4:
            raise Unsupported(Library.NARROW_BITS)
        node = super().node(op, inputs, name)
        if isinstance(op, ops.Extern) and (length := likely_length(node)) is not None:
            unhinted = sizes.symbols_in([node.shape, node.size]) - self.hints.keys()
            self.hints.update(dict.fromkeys(unhinted, self.hint(length)))
        return node

    def equate(self, a: Size, b: Size) -> None:
        for small, large in ((a, b), (b, a)) if a != b else ():
            if not isinstance(small, int) and self.traced(small) == 1 and self.traced(large) not in (1, None):
                raise AlwaysOneError(small)
        super().equate(a, b)

    def new_length(self) -> Size:
        """A symbol for a length that depends on data: tracing's own, if it has given this op's result one."""
        extents = (self.canonical(extent) for result in self.expected if result for extent in result[0])
        traced = next((n for n in extents if isinstance(n, sympy.Symbol) and not self.is_defined(n)), None)
        return sizes.symbol(f"c{next(self._lengths)}") if traced is None else traced

    def require_nonzero(self, size: Size, problem: str) -> None:
        """Raise at run time if the size is 0."""
        assertion = ops.Extern(
            NO_TENSOR,
            target="aten._assert_scalar.default",
            args=(size, f"{self.origin.op}: {problem}"),
            reason=Reason(Library.PYTHON_NUMBER),
            idle=True,
            effect=True,
            barrier=True,
        )
        self.node(assertion, (), "assertion")

    def result_shape(self, position: int = 0) -> Shape:
        return self._result(position)[0]

    def result_dtype(self, position: int = 0) -> torch.dtype:
        return self._result(position)[1]

    def _result(self, position: int) -> tuple[Shape, torch.dtype]:
        result = self.expected[position]
        assert result is not None
        return result


def expander(*names: str) -> Callable[[Function], Function]:
    """Register for ops named like "add" (every overload), "add.Tensor" or "prims.fma"."""

    def register(function: Function) -> Function:
        for name in names:
            EXPANDERS[name if name.startswith(("prims.", "graphkernel.")) else f"aten.{name}"] = function
        return function

    return register


def expander_for(overload: str) -> Callable[..., Any] | None:
    return EXPANDERS.get(overload) or EXPANDERS.get(overload.rpartition(".")[0])
