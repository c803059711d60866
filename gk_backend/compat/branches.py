"""Follow a branch on a number that comes from integer inputs alone, where Dynamo would break the graph.

    if torch.bincount(index).shape[0] != count: ...

The branch is taken as this call takes it. A guard repeats the few ops behind its condition on every call.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import sympy
import torch
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, expect_true

from gk_backend.compat import patches, retrace
from gk_backend.compat.conditions import Conditions

#: Each set of outcomes compiles the whole frame again. After these, its branches break the graph.
MOST_OUTCOMES = 2
#: A larger count that steers Python, as the length of a loop does, is unlikely to come again.
LARGEST_COUNT = 16
_OUTCOMES = "graphkernel outcomes"


def following() -> AbstractContextManager[None]:
    def evaluate(original: Any, number: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(number, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if number.pytype is float or (outcome := _followed(number)) is None:
                raise
            return outcome

    return patches.EVALUATE_SIZE.replaced(evaluate)


def _followed(number: Any) -> int | None:
    tx = InstructionTranslator.current_tx()
    output = tx.output
    is_unsettled = len(output.frame_state.get(_OUTCOMES, ())) >= MOST_OUTCOMES and not tx.one_graph
    if is_unsettled or not output.is_root_tracer() or output.should_exit:
        return None
    branches = vars(output).setdefault("graphkernel_branches", _Branches(output))
    if (outcome := branches.follow(number.expr)) is None:
        return None
    if number.pytype is int:
        expect_true(torch.SymInt(number) == outcome)
    else:
        expect_true(torch.SymBool(number if outcome else number.sym_not()))
    return outcome


class _Branches:
    """Those that one trace has followed."""

    def __init__(self, output: Any) -> None:
        self._output = output
        self._expressions: list[sympy.Expr] = []

    def follow(self, expression: sympy.Expr) -> int | None:
        try:
            conditions = Conditions(self._output.graph, self._output.shape_env, [*self._expressions, expression])
            with unset_fake_temporarily(), retrace.without_modes():
                outcomes = conditions.compute(*conditions.inputs.values())
        except Exception:  # they cannot be repeated; or the program raises, which it will do in its place
            return None
        if abs(outcomes[-1]) > LARGEST_COUNT:
            return None
        if not self._expressions:
            install_guard(GlobalStateSource().make_guard(lambda builder, _: self._add_guard(builder)))
        self._expressions.append(expression)
        self._compute, self._names, self._outcomes = conditions.compute, list(conditions.inputs), outcomes
        return outcomes[-1]

    def _add_guard(self, builder: Any) -> None:
        compute, outcomes = self._compute, self._outcomes
        self._output.frame_state.setdefault(_OUTCOMES, set()).add(outcomes)

        def holds(*inputs: Any) -> bool:
            try:
                return compute(*inputs) == outcomes
            except Exception:
                return False

        code, text = f"___holds({', '.join(self._names)})", "a branch on the values of an index goes the other way"
        builder.add_python_lambda_leaf_guard_to_root([code], [text], {**_get_closure_vars(), "___holds": holds})
