"""Send a CPU's library calls to whatever is fastest on this processor.

    y = mm(a, b)               ->     y = mm(a, b) in oneDNN
    y = attention(q, k, v)     ->     y = attention(q, k, v) in the CPU target's own routine

Eager always calls BLAS, but on some processors oneDNN, which PyTorch also ships, takes half the time. They all round
differently, so no timing may choose between them.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from gk_backend.base.attention_places import Attention, has_own_attention
from gk_backend.base.causes import Library, Motive, Reason
from gk_backend.base.context import Context
from gk_backend.base.decisions import Decision, Rule, Verdict
from gk_backend.base.machine import Machine
from gk_backend.compat.operators import CPU_ATTENTION, CPU_ATTENTION_BACKWARD
from gk_backend.ir import ops
from gk_backend.ir.graph import CPU, Node
from gk_backend.program.steps import Call, Program, Step
from gk_backend.symbolic import sizes

#: Multiply-adds from which a product outweighs oneDNN's set-up.
LARGE = 1 << 22
_PRODUCTS = "aten.mm.default", "aten.addmm.default"


def choose_libraries(program: Program, context: Context) -> Program:
    if context.options.opt_level < 2:
        return program
    values, machine = program.values(), context.machine(CPU)

    def chosen(step: Step) -> Step:
        if not isinstance(step, Call) or not isinstance(op := step.value.op, ops.Extern):
            return step
        operands = [values[name] for name in step.operands]
        if any(operand.opaque or operand.device != CPU for operand in operands):
            return step
        if machine.prefers_onednn and not context.deterministic and _is_large_product(step.value, operands, program):
            op, verdict, motive = replace(op, onednn=True), Verdict.ONEDNN, Motive.FASTER_LIBRARY
        elif _suits_own_attention(op, operands, program, machine):
            op = replace(op, reason=Reason(Library.OWN_ATTENTION))
            verdict, motive = Verdict.OWN_ATTENTION, Motive.FASTER_ATTENTION
        else:
            return step
        context.record(Decision(Rule.LIBRARY, (step.value.name,), verdict, motive))
        return replace(step, value=replace(step.value, op=op))

    return replace(program, steps=list(map(chosen, program.steps)))


def _is_large_product(value: Node, operands: list[Node], program: Program) -> bool:
    call = value.op_as(ops.Extern)
    if call.target not in _PRODUCTS or call.kwargs or value.dtype != torch.float32:
        return False
    return sizes.hint(sizes.mul(value.numel, operands[-1].shape[0]), program.hints) >= LARGE


def _suits_own_attention(call: ops.Extern, operands: list[Node], program: Program, machine: Machine) -> bool:
    if call.target not in (CPU_ATTENTION, CPU_ATTENTION_BACKWARD) or call.reason.cause is not Library.ATTENTION:
        return False
    is_backward = call.target == CPU_ATTENTION_BACKWARD
    query, key = operands[is_backward:][:2]
    if not (query.rank == key.rank == 4 and has_own_attention(query.dtype, machine)):
        return False
    shape = *query.shape[:2], key.shape[1], query.shape[2], *key.shape[2:]
    hinted = Attention(*(sizes.hint(extent, program.hints) for extent in shape))
    # Sizes that change may come to suit it. The routine asks again at each call.
    return bool(sizes.symbols_in(shape)) or hinted.suits_own_routine(query.dtype, is_backward, machine.workers)
