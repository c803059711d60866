"""Trace a Dynamo graph again, after Dynamo is done with it, to the ATen ops that AOTAutograd saw."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import LocalSource
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._functorch._aot_autograd.functional_utils import from_fun, to_fun
from torch._functorch._aot_autograd.logging_utils import setup_stacktrace_preservation_hooks
from torch._guards import TracingContext, tracing
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.printers import PythonPrinter

from gk_backend.compat import symbols

__all__ = [
    "NotingSaved",
    "Symbols",
    "apart_from_the_caller",
    "compile_lock",
    "frozen",
    "functional_graph",
    "gradients",
    "guard_function",
    "number_node",
    "without_autocast",
    "without_modes",
]

without_autocast = torch._C._DisableAutocast


class Symbols:
    """Symbols of a trace's own, so that what it assumes of them is known, and can be checked in each call."""

    def __init__(self) -> None:
        self._shapes: Any = ShapeEnv(duck_shape=False, specialize_zero_one=False)
        self._fakes = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True)
        self._renamed: dict[sympy.Expr, sympy.Symbol] = {}
        self._hints: dict[sympy.Symbol, float] = {}
        self.variables: dict[sympy.Symbol, Any] = {}

    def define(self, original: sympy.Expr, value: float, has_hint: bool) -> None:
        if not has_hint:
            with self._shapes.ignore_fresh_unbacked_symbols():
                number = self._shapes.create_unbacked_symint()
            symbol = symbols.expression(number)
        else:
            source = LocalSource(f"variable{len(self.variables)}")
            # As for Dynamo's sizes, SymPy then gives a stride as `s`, and not as `max(1, s)`.
            sign = True if isinstance(value, int) and value >= 2 else None
            symbol = self._shapes.create_symbol(value, source, DimDynamic.DYNAMIC, positive=sign)
            make = self._shapes.create_symfloatnode if isinstance(value, float) else self._shapes.create_symintnode
            number, self._hints[symbol] = make(symbol, hint=value), value
            if isinstance(value, int):
                bool(number >= 2)  # a guard: Dynamo too traces sizes of 0 and 1 apart
        self._renamed[original], self.variables[symbol] = symbol, number

    def number(self, original: sympy.Expr) -> Any:
        expression = original.xreplace(self._renamed)
        if not expression.free_symbols:
            return int(expression) if expression.is_Integer else float(expression)
        if expression in self.variables:
            return self.variables[expression]
        hint = int(expression.subs(self._hints)) if expression.free_symbols <= self._hints.keys() else None
        return self._shapes.create_symintnode(expression, hint=hint)

    def tensor(
        self,
        shape: Sequence[sympy.Expr],
        strides: Sequence[sympy.Expr],
        offset: sympy.Expr,
        item: sympy.Expr | None,
        dtype: torch.dtype,
        device: torch.device,
        requires_grad: bool,
    ) -> torch.Tensor:
        layout = [list(map(self.number, sizes)) for sizes in (shape, strides)]
        with self._fakes, enable_python_dispatcher():
            made: Any = torch.empty_strided(*layout, dtype=dtype, device=device)
            if offset != 0:
                whole = made.new_empty(self.number(offset) + made.untyped_storage().nbytes() // dtype.itemsize)
                made = whole.as_strided(*layout, self.number(offset)).detach()
        if item is not None:
            made.item_memo = self.number(item)
        return made.requires_grad_(requires_grad)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with tracing(TracingContext(self._fakes)), self._fakes, enable_python_dispatcher():
            yield

    def guard(self) -> str:
        """Python for a function of the variables' values, which says whether the trace holds for them."""
        guards = dict.fromkeys(f"({PythonPrinter().doprint(guard.expr)})" for guard in self._shapes.guards)
        return f"lambda {', '.join(map(str, self.variables))}: {' and '.join(guards) or True}"


def guard_function(guard: str) -> Callable[[Sequence[float]], bool]:
    holds = _function(guard)
    return lambda values: holds(*values)


@cache
def _function(text: str) -> Callable[..., Any]:
    return eval(text, dict(SYMPY_INTERP))


def _evaluate(text: str, *values: float) -> Any:
    return _function(text)(*values)


def number_node(graph: fx.Graph, number: Any, node_of: Callable[[sympy.Symbol], fx.Node]) -> Any:
    """A node that computes a symbolic number from its symbols; the number itself if it has none."""
    expression = symbols.constant_or_expression(number) if symbols.is_number(number) else number
    if isinstance(expression, (int, float)):
        return expression
    node = expression_node(graph, expression, node_of)
    if not expression.is_Symbol:
        node.meta["val"] = number
    return node


def expression_node(graph: fx.Graph, expression: sympy.Expr, node_of: Callable[[sympy.Symbol], fx.Node]) -> fx.Node:
    if expression.is_Symbol:
        return node_of(expression)
    used = sorted(expression.free_symbols, key=str)
    text = f"lambda {', '.join(map(str, used))}: {PythonPrinter().doprint(expression)}"
    return graph.call_function(_evaluate, (text, *map(node_of, used)))


@contextmanager
def without_modes() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextmanager
def apart_from_the_caller() -> Iterator[None]:
    """Tracing may start inside a backward pass, under the user's hooks. Anomaly mode records the source lines."""
    with (
        torch._C._EnableTorchFunction(),
        _disable_saved_tensors_hooks_during_tracing(),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.set_detect_anomaly(True, check_nan=False),
        traceback.preserve_node_meta(),
    ):
        yield


def functional_graph(
    run: Callable[[fx.Graph, list[Any]], list[Any]],
    inputs: list[Any],
    made_of: Symbols,
    decompositions: Mapping[Any, Any],
) -> fx.GraphModule:
    """`run` is given the graph as it grows, and inputs whose changes stay inside it. It returns `frozen` values."""

    def functional(*arguments: Any) -> list[Any]:
        tracer = get_proxy_mode().tracer  # type: ignore[union-attr]
        twice = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)  # the mode does it already
        with torch._C._ExcludeDispatchKeyGuard(twice):
            return run(tracer.graph, list(map(to_fun, arguments)))

    with made_of.tracing(), FunctionalTensorMode(_allow_token_discovery=True):
        return make_fx(functional, decomposition_table=dict(decompositions))(*inputs)


def frozen(values: Sequence[Any]) -> list[Any]:
    """What the tensors of `functional_graph` hold now."""
    return list(map(from_fun, values))


def gradients(
    results: list[torch.Tensor], inputs: list[Any], seeds: list[torch.Tensor], create_graph: bool
) -> list[Any]:
    """No gradient flows on past one of `inputs`."""
    setup_stacktrace_preservation_hooks([result.grad_fn for result in results if result.grad_fn is not None])
    with ExitStack() as stops:
        for stop in (each for each in inputs if each.grad_fn is not None):
            stops.enter_context(stop.grad_fn.register_prehook(partial(_without, stop.output_nr)))
        return list(torch.autograd.grad(results, inputs, seeds, True, create_graph, allow_unused=True))


def _without(position: int, seeds: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(None if at == position else seed for at, seed in enumerate(seeds))


class NotingSaved(fx.Interpreter):
    """Collects what autograd saves. Where hooks cannot see, an op is taken to save its operands and its results."""

    def __init__(self, module: fx.GraphModule, saved: list[Any]) -> None:
        super().__init__(module)
        self._saved = saved

    def run_node(self, node: fx.Node) -> Any:
        hooks: Any = torch._C._autograd
        if not node.op.startswith("call") or node.target is hooks._saved_tensors_hooks_disable:
            return super().run_node(node)
        if isinstance(node.target, HigherOrderOperator) or not hooks._saved_tensors_hooks_is_enabled():
            result = super().run_node(node)
            self._saved += tree_leaves((self.fetch_args_kwargs_from_env(node), result))
            return result
        was_tracing = hooks._saved_tensors_hooks_set_tracing(False)
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._note, lambda saved: saved):
                return super().run_node(node)
        finally:
            hooks._saved_tensors_hooks_set_tracing(was_tracing)

    def _note(self, tensor: torch.Tensor) -> torch.Tensor:
        self._saved.append(tensor)
        return tensor
