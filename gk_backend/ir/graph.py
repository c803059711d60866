"""LiteGraph: tensor SSA as plain data."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from gk_backend.ir import dtypes
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Shape, Size

CPU = torch.device("cpu")
CONSTANTS = ("scalar", "tensor", "tuple")


@dataclass(frozen=True)
class Origin:
    """The op of the user's program that a node came from, and its line of source."""

    op: str = ""
    source: str = ""
    adds_gradients: bool = False  # autograd wrote the op, and not the program


@dataclass(frozen=True)
class Operand:
    """Stands for a node's input inside the arguments of a library call."""

    position: int


@dataclass(eq=False, repr=False)
class Node:
    op: str
    inputs: tuple[Node, ...]
    attrs: dict[str, Any]
    shape: Shape
    dtype: Any  # a torch.dtype, or None for a value that is not a tensor
    device: torch.device = CPU
    strides: Shape | None = None  # set where the value's place in memory is fixed
    name: str = ""
    origin: Origin = Origin()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    @property
    def opaque(self) -> bool:
        """Whether only library calls can use the value."""
        return self.dtype not in dtypes.COMPUTABLE or self.attrs.get("opaque", False)

    @property
    def type(self) -> str:
        if self.dtype is None:
            return "opaque"
        return f"{dtypes.name(self.dtype)}[{', '.join(map(str, self.shape))}]"

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"


@dataclass(eq=False, repr=False)
class LiteGraph:
    name: str
    inputs: list[Node]
    ops: list[Node]
    outputs: list[Node]
    #: Library calls and checks that are never dead and keep their order.
    effects: list[Node] = field(default_factory=list)
    #: (parameter, value) pairs: the caller's tensor holds the value once the graph has run.
    writes: list[tuple[Node, Node]] = field(default_factory=list)
    hints: dict[sympy.Symbol, int] = field(default_factory=dict)
    #: Pairs of sizes that the ops take to be equal; checked when the graph runs.
    equalities: list[tuple[Size, Size]] = field(default_factory=list)

    @property
    def results(self) -> list[Node]:
        """Everything that must be computed."""
        return [*self.outputs, *self.effects, *(value for _, value in self.writes)]

    def ordered_nodes(self) -> list[Node]:
        """The ops in topological order, without dead ones."""
        live = set(self.results)
        for node in reversed(self.ops):
            if node in live:
                live.update(node.inputs)
        return [node for node in self.ops if node in live]

    def users(self) -> dict[Node, list[Node]]:
        found: dict[Node, list[Node]] = {node: [] for node in (*self.inputs, *self.ops, *self.results)}
        for node in self.ordered_nodes():
            for operand in dict.fromkeys(node.inputs):
                found.setdefault(operand, []).append(node)
        return found

    def hint(self, size: Size) -> int:
        return sizes.hint(size, self.hints)

    def dump(self) -> str:
        """A signature, then one line for each op."""
        lines = [f"{self.name}({', '.join(f'{node!r}{_placement(node)}' for node in self.inputs)}):"]
        for node in self.ordered_nodes():
            attrs = [f"{key}={_text(value)}" for key, value in node.attrs.items() if _worth_showing(key, value)]
            call = ", ".join([*_names(node.inputs), *attrs])
            lines.append(f"  {node!r}{_placement(node)} = {node.op}({call})")
        lines += [f"  {parameter.name} <- {_names([value])[0]}" for parameter, value in self.writes]
        return "\n".join([*lines, f"  return {', '.join(_names(self.outputs))}"])

    def __repr__(self) -> str:
        return self.dump()


def _worth_showing(key: str, value: Any) -> bool:
    return key not in ("shape", "dtype", "strides", "reason") and value is not False and value != {}


def _placement(node: Node) -> str:
    plain = node.strides is None or sizes.same_layout(node.shape, node.strides, sizes.dense_strides(node.shape))
    return ("" if plain else f" strides {node.strides}") + ("" if node.device == CPU else f" on {node.device}")


def _names(nodes: Iterable[Node]) -> list[str]:
    return [f"{node.op}({_text(node.attrs['value'])})" if node.op in CONSTANTS else node.name for node in nodes]


def _text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{dtypes.name(value.dtype)}{list(value.shape)}"
    if isinstance(value, Operand):
        return f"#{value.position}"
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, (torch.nn.Module, torch.Generator)):
        return type(value).__name__
    return str(value).partition("\n")[0]
