"""Prove that a program's own backward code is linear in its gradient, as a derivative is.

Autograd adds up a gradient before it runs such code. A compiled graph may run it on each part and add afterwards,
which is another result for `gradient.clamp(-1, 1)`. An op that is not listed here is taken to be of that kind.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from gk_backend.compat import traced
from gk_backend.compat.custom_functions import own_backward
from gk_backend.compat.opaque_calls import hides_a_backward, is_opaque
from gk_backend.compat.operators import graphs_in, written_arguments

_ZEROS = re.compile(r"(new_)?(zeros|empty)(_like|_strided)?")
_READS_ONLY_A_SHAPE = re.compile(r"new_\w+|\w+_like|size|dim|ndimension|numel|stride|is_\w+")
_IN_PLACE = re.compile(r"\w*[a-z]_|i(add|sub|mul|truediv)|setitem")
_PRODUCT = re.compile(r"mul(tiply)?|matmul|b?mm|mv|dot|einsum|outer|(linalg_)?cross|tensordot|kron|conv\dd_\w+")
_PRODUCT_WITH_BIAS = re.compile(r"linear|conv(_transpose)?\dd")
_OF_FIRST_OPERAND = re.compile(
    r"(true)?div|neg|sum|mean|cumsum|zero|clone|contiguous|to|type|float|double|half|bfloat16|\w+_as|reshape|flatten"
    r"|getitem|gather|index_select|take\w*|masked_select|repeat\w*|flip|roll|tri[lu]|diag\w*|fft_\w+|sum_to_size"
    r"|all_\w+|reduce_scatter\w+|wait_tensor|\w+_backward(_data)?|avg_pool\dd|_constant|_differentiable_once"
)
#: Ops that add or select, and the positions of the values that they do it to.
_SUMS = {
    **dict.fromkeys(["add", "sub", "rsub", "copy", "fill"], (0, 1)),
    **dict.fromkeys(["cat", "concat", "stack", "hstack", "vstack"], (0,)),
    **dict.fromkeys(["setitem", "masked_fill", "index_put"], (0, 2)),
    **dict.fromkeys(["index_add", "index_copy", "index_fill", "scatter", "scatter_add", "pad"], (0, 3)),
    "where": (0, 1, 2),
}
_TERM_KEYWORDS = "input", "other", "src", "source", "tensors", "value", "values"


def has_nonlinear_backward(module: fx.GraphModule) -> bool:
    return any(is_nonlinear(node) for graph in graphs_in(module) for node in graph.nodes)


def is_nonlinear(call: fx.Node) -> bool:
    """Whether it is a custom function, a hook or a library's op whose backward must run once, on a whole gradient."""
    backward, count = own_backward(call)
    return hides_a_backward(call) if backward is None else not _Proof(backward.graph, count).holds()


class _Proof:
    """The sets hold the node that made a tensor's memory, so that a write through a view counts."""

    def __init__(self, graph: fx.Graph, seed_count: int) -> None:
        self.graph = graph
        self.linear: set[fx.Node] = set(graph.find_nodes(op="placeholder")[:seed_count])
        self.zero: set[fx.Node] = set()

    def holds(self) -> bool:
        calls = (node for node in self.graph.nodes if node.op.startswith("call"))
        gradients = filter(_is_inexact, self.graph.output_node().all_input_nodes)
        return all(map(self._step, calls)) and all(map(self._is_term, gradients))

    def _step(self, node: fx.Node) -> bool:
        if is_opaque(node):
            return self._opaque_step(node)
        spelled = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
        name, written = re.sub(r"^i(?=add|sub|mul|truediv)|_$", "", spelled), _written_by(spelled, node)
        made = _maker(node if written is None else written)
        if made.op == "placeholder" and written is not None and made not in self.linear:
            return False  # state that counts the passes
        if _ZEROS.fullmatch(name) or (name == "tensor" and node.args[:1] == (0,)):
            self.zero.add(made)
        elif written is None and (made is not node or _READS_ONLY_A_SHAPE.fullmatch(name) or _is_a_property(node)):
            pass
        elif self._keeps_linear(name, node) and (written is None or self._is_term(written) or _is_whole(written)):
            self.linear.add(made)
        elif made in self.linear or any(map(self._carries, _operands(name, node))):
            return False
        elif _OF_FIRST_OPERAND.fullmatch(name) and self._is_term(_operands(name, node)[0]):
            self.zero.add(made)
        else:
            self.zero.discard(made)
        return True

    def _opaque_step(self, node: fx.Node) -> bool:
        """A library's op or a Triton kernel may do anything with what it is given, whatever its name."""
        made = {_maker(operand) for operand in node.all_input_nodes}
        self.zero -= made
        given = dict[Any, Any](enumerate(node.args)) | node.kwargs
        written = tree_leaves([given.get(at, given.get(name)) for at, name in written_arguments(node.target)])
        counts_passes = any(_maker(each).op == "placeholder" for each in written if each is not None)
        return not (counts_passes or made & self.linear)

    def _keeps_linear(self, name: str, node: fx.Node) -> bool:
        operands = _operands(name, node)
        count = sum(map(self._carries, operands))
        if not count or {"rounding_mode", "reduce"} & {*node.kwargs} or not (name == "setitem" or _is_inexact(node)):
            return False
        if name in _SUMS:
            terms = [node.args[at] for at in _SUMS[name] if at < len(node.args)]
            terms = tree_leaves([*terms, *map(node.kwargs.get, _TERM_KEYWORDS)])
            return all(self._is_term(term) for term in terms if not (name == "where" and _is_mask(term)))
        if name in ("addcmul", "addmm", "baddbmm"):
            return self._is_term(operands[0]) and sum(map(self._carries, operands[1:])) == 1
        if _PRODUCT.fullmatch(name) or (_PRODUCT_WITH_BIAS.fullmatch(name) and len(traced.tensors(operands)) == 2):
            return count == 1
        return count == 1 and bool(_OF_FIRST_OPERAND.fullmatch(name)) and self._carries(operands[0])

    def _carries(self, operand: Any) -> bool:
        return isinstance(operand, fx.Node) and _maker(operand) in self.linear

    def _is_term(self, operand: Any) -> bool:
        if isinstance(operand, fx.Node):
            return self._carries(operand) or _maker(operand) in self.zero
        return not operand


def _operands(name: str, node: fx.Node) -> list[Any]:
    """Those whose values are read, with the main one first."""
    keywords = sorted((key for key in node.kwargs if key != "out"), key=lambda key: key != "input")
    operands = tree_leaves([*node.args, *map(node.kwargs.get, keywords)])
    return operands[:1] if name == "to" or name.endswith("_as") else operands


def _written_by(name: str, node: fx.Node) -> Any:
    """An op that returns its very operand may have written it, as `relu(x, inplace=True)` does."""
    first = next(iter(node.all_input_nodes), None)
    returns_it = traced.tensors([node]) and traced.value(node) is traced.value(first)
    writes = _IN_PLACE.fullmatch(name) or (returns_it and not _OF_FIRST_OPERAND.fullmatch(name))
    return tree_leaves(node.kwargs.get("out") or (first if writes else None))[0]


def _is_a_property(node: fx.Node) -> bool:
    return node.target is getattr and not traced.tensors([node])


def _is_whole(node: fx.Node) -> bool:
    return traced.value(node) is traced.value(_maker(node))


def _maker(node: Any) -> fx.Node:
    while (operand := traced.aliased(node)) is not None:
        node = operand
    return node


def _is_inexact(node: fx.Node) -> bool:
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in traced.tensors([node]))


def _is_mask(operand: Any) -> bool:
    return any(tensor.dtype == torch.bool for tensor in traced.tensors([operand]))
