"""The text of one C++ function as it grows: its lines, its variables and the parameters that it uses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

import sympy

from gk_backend.base.errors import CompileError
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size


class Code:
    def __init__(self, anonymous: bool = False) -> None:
        """Anonymous code numbers its parameters, so two functions that differ only in their operands read alike."""
        self.lines: list[str] = []
        self.parameters: dict[str, str] = {}  # how each that is used is written
        self.scratch_bytes: Size = 0
        self._anonymous = anonymous
        self._sizes: dict[sympy.Expr, str] = {}
        self._depth = 1
        self._variables = 0
        self._suffix = ""

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def braces(self, head: str = "", end: str = "}") -> Iterator[None]:
        self.line(f"{head} {{" if head else "{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line(end)

    @contextmanager
    def on_each_thread(self, count: int | str, work: str, declarations: Iterable[str]) -> Iterator[None]:
        """The body of a kernel with stages, which starts with `own` scratch memory. All of that must be reserved."""
        with self.braces(f"parallel({count}, 0, {work}, threads, [&](i64 begin, i64 end, i64 thread)", "});"):
            self.line(f"char* own = scratch + thread * {self.size(self.scratch_bytes)};")
            for line in declarations:
                self.line(line)
            yield

    def unroll(self, times: int) -> None:
        """Applies to the loop on the next line."""
        if times > 1:
            self.line(f"#pragma GCC unroll {times}")

    def fresh(self, stem: str = "v") -> str:
        self._variables += 1
        return f"{stem}{self._variables - 1}{self._suffix}"

    def let(self, expression: str) -> str:
        name = self.fresh()
        self.line(f"auto {name} = {expression};")
        return name

    def side_by_side(self, copies: int, write: Callable[[int], None]) -> None:
        """Have each copy of some straight-line code written, and let their statements take turns."""
        before, first_variable, written = self.lines, self._variables, []
        for copy in range(copies):
            self.lines, self._variables, self._suffix = [], first_variable, f"_{copy}" if copy else ""
            write(copy)
            written.append(self.lines)
        self.lines, self._suffix = before, ""
        self.lines += chain.from_iterable(zip(*written, strict=True))

    def reserve(self, nbytes: Size) -> Size:
        """The offset of some more scratch memory."""
        offset = self.scratch_bytes
        self.scratch_bytes = sizes.add(offset, sizes.mul(sizes.ceil_div(nbytes, 64), 64))
        return offset

    def parameter(self, name: str) -> str:
        return self.parameters.setdefault(name, f"${len(self.parameters)}" if self._anonymous else name)

    def size(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        if (text := self._sizes.get(size)) is None:
            text = self._sizes[size] = self._symbolic(size)
        return text

    def _symbolic(self, size: sympy.Expr) -> str:
        if size.is_Integer:
            return str(size.p)
        if size.is_Symbol:
            return self.parameter(size.name)
        if size.is_Pow:
            return "*".join([self.size(size.base)] * int(size.exp))
        if size.is_Mul:
            return "*".join(map(self.size, size.args))
        if size.is_Add:
            return f"({' + '.join(map(self.size, sorted(size.args, key=sizes.code, reverse=True)))})"
        if isinstance(size, sizes.FloorDiv):  # only sizes that are not negative are divided
            return f"(({self.size(size.args[0])}) / ({self.size(size.args[1])}))"
        raise CompileError(f"the size {size} is no polynomial")
