"""Send large float32 matrix products on a CPU to the faster of PyTorch's two libraries.

    y = mm(a, b)     ->     y = mm(a, b) in oneDNN

Eager always calls BLAS, but on some processors oneDNN, which PyTorch also ships, takes half the time. The two round
differently, so no timing may choose between them.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from gk_backend.base.causes import Motive
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.ir import ops
from gk_backend.ir.graph import CPU, Node
from gk_backend.program.steps import Call, Program, Step
from gk_backend.symbolic import sizes

#: Multiply-adds from which a product outweighs oneDNN's set-up.
LARGE = 1 << 22
_PRODUCTS = "aten.mm.default", "aten.addmm.default"


def choose_libraries(program: Program, context: Context) -> Program:
    if context.options.opt_level < 2 or context.deterministic or not context.machine(CPU).prefers_onednn:
        return program
    values = program.values()

    def chosen(step: Step) -> Step:
        if not isinstance(step, Call) or not _is_large_product(step.value, [values[n] for n in step.operands], program):
            return step
        context.record(Decision(Rule.LIBRARY, (step.value.name,), Verdict.ONEDNN, Motive.FASTER_LIBRARY))
        op = replace(step.value.op_as(ops.Extern), onednn=True)
        return replace(step, value=replace(step.value, op=op))

    return replace(program, steps=list(map(chosen, program.steps)))


def _is_large_product(value: Node, operands: list[Node], program: Program) -> bool:
    if not isinstance(value.op, ops.Extern) or value.op.target not in _PRODUCTS or value.op.kwargs:
        return False
    if value.device != CPU or value.dtype != torch.float32 or any(operand.opaque for operand in operands):
        return False
    return sizes.hint(sizes.mul(value.numel, operands[-1].shape[0]), program.hints) >= LARGE
