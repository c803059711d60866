"""Declare temporaries, and print the loops that treat all the elements of one alike."""

from __future__ import annotations

from gk_backend.kernel.values import Value
from gk_backend.symbolic import sizes
from gk_backend.targets.cpu.printing.code import Code
from gk_backend.targets.cpu.printing.expressions import Variable, compute_type, literal
from gk_backend.targets.cpu.schedule import Blocks, Temporary, element_bytes


def identity(reduction: Value) -> str:
    return literal(reduction.combiner.identity(reduction.dtype), reduction.dtype)


def declare(code: Code, temporary: Temporary, blocks: Blocks) -> Variable:
    """One that accumulates starts at its identity."""
    value, kind = temporary.value, compute_type(temporary.value.dtype)
    if not temporary.axes:
        scalar = Variable(temporary, code.fresh("total"), {}, 1)
        code.line(f"{kind} {scalar.name} = {identity(value)};")
        return scalar
    name, shape = code.fresh("table"), temporary.shape(blocks)
    length = sizes.product(shape)
    if not temporary.on_stack:
        offset = code.reserve(sizes.mul(length, element_bytes(value)))
        code.line(f"{kind}* {name} = ({kind}*)(scratch + {code.size(offset)});")
    elif isinstance(length, int):
        code.line(f"alignas(64) {kind} {name}[{max(length, 1)}];")
    else:
        raise ValueError(f"the table {temporary.name} has a symbolic size, so it cannot be on the stack")
    steps = [str(step) if isinstance(step, int) else code.let(code.size(step)) for step in sizes.dense_strides(shape)]
    table = Variable(temporary, name, dict(zip(temporary.axes, steps, strict=True)), length)
    if temporary.role.accumulates:
        code.unroll(temporary.unroll)
        for_each_vector(
            code, table, f"store<{temporary.width}>({name} + i, splat<{temporary.width}>({identity(value)}));"
        )
    return table


def for_each_vector(code: Code, variable: Variable, statement: str) -> None:
    """The statement finds the vector's offset in `i`."""
    code.line(f"for (i64 i = 0; i < {code.size(variable.length)}; i += {variable.temporary.width}) {statement}")
