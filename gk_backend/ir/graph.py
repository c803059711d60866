"""LiteGraph: tensor SSA as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Generic

import sympy
import torch
from typing_extensions import TypeVar

from gk_backend.compat.places import Place
from gk_backend.ir import dtypes, ops
from gk_backend.ir.spec import Declared, Op, Type
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size

CPU = torch.device("cpu")
SomeOp = TypeVar("SomeOp", bound=Op)


@dataclass(frozen=True)
class Origin:
    """The op of the user's program that a node came from, and its line of source."""

    op: str = ""
    source: str = ""
    adds_gradients: bool = False  # autograd wrote the op, and not the program
    is_forward: bool = False  # in a backward graph, it is repeated
    place: Place | None = None  # a traced op has one only while someone watches the compiler


@dataclass(eq=False, repr=False, kw_only=True)
class Vertex(Type):
    """What a LiteGraph asks of its nodes. The compiler's are `Node`s; GraphBuilder's hold calls as written."""

    inputs: tuple[Any, ...] = ()
    device: torch.device = CPU
    name: str = ""
    origin: Origin = Origin()

    @property
    def is_constant(self) -> bool:
        raise NotImplementedError

    def call(self) -> tuple[str, dict[str, Any]]:
        """The op's name and its settings, for a dump."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"


@dataclass(eq=False, repr=False, kw_only=True)
class Node(Vertex):
    op: Op
    inputs: tuple[Node, ...] = ()

    def op_as(self, kind: type[SomeOp]) -> SomeOp:
        """The op, where the caller knows its kind."""
        assert isinstance(self.op, kind)
        return self.op

    def beneath(self, kind: type[Op]) -> Node:
        """The first operand if the op is of that kind, else the node itself."""
        return self.inputs[0] if isinstance(self.op, kind) else self

    @property
    def is_constant(self) -> bool:
        return isinstance(self.op, ops.Constant)

    @property
    def opaque(self) -> bool:
        """Whether only library calls can use the value."""
        op = self.op
        flagged = op.result.opaque if isinstance(op, Declared) else isinstance(op, ops.Tensor) and op.opaque
        return flagged or self.dtype not in dtypes.COMPUTABLE

    @property
    def size(self) -> Size | None:
        """For a Python integer, the size that it is."""
        return self.op.result.size if isinstance(self.op, Declared) else None

    @property
    def is_effect(self) -> bool:
        return self.op.effect if isinstance(self.op, (ops.Extern, ops.Store)) else self.is_barrier

    @property
    def is_barrier(self) -> bool:
        return isinstance(self.op, (ops.Extern, ops.TupleGetItem)) and self.op.barrier

    @property
    def is_final(self) -> bool:
        return isinstance(self.op, ops.Extern) and self.op.final

    @property
    def is_lent(self) -> bool:
        return isinstance(self.op, ops.Parameter) and self.op.is_lent

    @property
    def aliases(self) -> bool:
        return isinstance(self.op, ops.Extern) and self.op.aliases

    def call(self) -> tuple[str, dict[str, Any]]:
        return self.op.name, self.op.shown()


SomeNode = TypeVar("SomeNode", bound=Vertex, default=Node)


@dataclass(eq=False, repr=False)
class LiteGraph(Generic[SomeNode]):
    name: str
    inputs: list[SomeNode]
    ops: list[SomeNode]
    outputs: list[SomeNode]
    #: Library calls and checks that are never dead and keep their order.
    effects: list[SomeNode] = field(default_factory=list)
    #: (parameter, value) pairs: the caller's tensor holds the value once the graph has run.
    writes: list[tuple[SomeNode, SomeNode]] = field(default_factory=list)
    hints: dict[sympy.Symbol, int] = field(default_factory=dict)
    #: Pairs of sizes that the ops take to be equal; checked when the graph runs.
    equalities: list[tuple[Size, Size]] = field(default_factory=list)

    @property
    def results(self) -> list[SomeNode]:
        """Everything that must be computed."""
        return [*self.outputs, *self.effects, *(value for _, value in self.writes)]

    def ordered_nodes(self) -> list[SomeNode]:
        """The ops in topological order, without dead ones."""
        live = set(self.results)
        for node in reversed(self.ops):
            if node in live:
                live.update(node.inputs)
        return [node for node in self.ops if node in live]

    def users(self) -> dict[SomeNode, list[SomeNode]]:
        found: dict[SomeNode, list[SomeNode]] = {node: [] for node in (*self.inputs, *self.ops, *self.results)}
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
            op, settings = node.call()
            shown = [f"{key}={_text(value)}" for key, value in settings.items() if value != {}]
            lines.append(f"  {node!r}{_placement(node)} = {op}({', '.join([*map(_name, node.inputs), *shown])})")
        lines += [f"  {parameter.name} <- {_name(value)}" for parameter, value in self.writes]
        return "\n".join([*lines, f"  return {', '.join(map(_name, self.outputs))}"])

    def __repr__(self) -> str:
        return self.dump()


def _placement(node: Vertex) -> str:
    plain = node.strides is None or sizes.same_layout(node.shape, node.strides, sizes.dense_strides(node.shape))
    return ("" if plain else f" strides {node.strides}") + ("" if node.device == CPU else f" on {node.device}")


def _name(node: Vertex) -> str:
    if not node.is_constant:
        return node.name
    op, settings = node.call()
    return f"{op}({_text(settings['value'])})"


def _text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{dtypes.name(value.dtype)}{list(value.shape)}"
    if isinstance(value, ops.Operand):
        return f"#{value.position}"
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, (torch.nn.Module, torch.Generator)):
        return type(value).__name__
    return str(value).partition("\n")[0]
