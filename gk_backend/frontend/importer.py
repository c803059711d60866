"""Turn a functional ATen graph into a LiteGraph.

Expanders give values and know nothing of memory. Where memory shows, in results and in the operands of library
calls, the importer rebuilds eager's layout: it stores the base of a view and reads it through eager's strides.
"""

from __future__ import annotations

import operator
import re
from dataclasses import replace
from functools import lru_cache
from pathlib import PurePath
from typing import Any, cast

import sympy
import torch
from torch import fx

import gk_backend.frontend.expanders  # noqa: F401
from gk_backend.base.causes import Library, Reason
from gk_backend.base.context import Context
from gk_backend.base.errors import CompileError
from gk_backend.compat import gradient_sums, operators, partitioner, symbols
from gk_backend.compat.places import place_of
from gk_backend.frontend.externs import LEFT_TO_LIBRARY, library_cause, sees_storage, with_traits
from gk_backend.frontend.registry import AlwaysOneError, Expansion, Unsupported, expander_for
from gk_backend.frontend.shapes import SizeReader
from gk_backend.ir import dtypes, ops
from gk_backend.ir.extents import SELECTIONS
from gk_backend.ir.graph import CPU, LiteGraph, Node, Origin
from gk_backend.ir.ops import Operand
from gk_backend.ir.spec import NO_TENSOR, Declaration
from gk_backend.symbolic import sizes

aten = torch.ops.aten

#: A key in the `meta` of a placeholder whose parameter `is_lent`.
LENT = "graphkernel_lent"
_STRIDED_VIEWS = (aten.as_strided.default, aten.diagonal.default, aten.unfold.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
#: Eager refuses these an empty operand, but tracing asserts nothing of a size that depends on data.
_UNCHECKED_EXTREMES = (aten.max.default, aten.min.default, aten.max.dim, aten.min.dim)
#: Their expanders define a length that depends on data.
_GIVE_LENGTHS = (*SELECTIONS, "aten.repeat_interleave.Tensor", "aten.bincount.default")


def import_graph(module: fx.GraphModule, name: str, context: Context, hints: sizes.Hints | None = None) -> LiteGraph:
    """`hints` are for the sizes that have none from tracing."""
    ones: set[sizes.Size] = set()
    while True:
        try:
            importer = _Importer(module, name, context, ones)
            importer.b.hints.update(hints or {})
            return importer.run()
        except AlwaysOneError as found:
            if found.args[0] in ones:
                raise CompileError(f"the size {found.args[0]} is both symbolic and broadcast") from None
            ones.add(found.args[0])


class _Importer:
    def __init__(self, module: fx.GraphModule, name: str, context: Context, ones: set[sizes.Size]) -> None:
        self.module, self.context, self.ones = module, context, ones
        self.b = Expansion(name, context.options)
        self.reader = SizeReader(self.b.hints, ones)
        self.b.proves_le, self.b.traced = self.reader.proves_le, self.reader.traced
        self.values: dict[fx.Node, Any] = {}
        self.bases: dict[fx.Node, fx.Node] = {}  # of views
        self.memory: dict[fx.Node, Node] = {}  # of the values that are not views
        # These get storage of their own, as in eager, even where the same numbers are in memory already.
        exposing = [step for step in module.graph.nodes if step.op == "output" or sees_storage(step)]
        self.exposed = {view_chain(operand)[-1] for step in exposing for operand in step.all_input_nodes}
        self.replayed: set[fx.Node] = set()
        for result in module.graph.output_node().all_input_nodes:
            *views, base = view_chain(result)
            if views and base.op == "placeholder" and self.reader.overlaps_itself(base.meta.get("val")):
                self.replayed.update(views)

    def run(self) -> LiteGraph:
        for step in self.module.graph.nodes:
            self.b.origin = _origin(step)
            self.b.device = next((tensor.device for tensor in _results(step) if torch.is_tensor(tensor)), CPU)
            if step.op == "output":
                self.b.set_outputs(map(self._output, step.args[0]))
            else:
                self.values[step] = getattr(self, f"_{step.op}")(step)
        return self.b.get()

    def _placeholder(self, step: fx.Node) -> Node | sizes.Size:
        parameter = ops.Parameter(self._declaration(step.meta.get("val")), LENT in step.meta)
        self.memory[step] = self.b.node(parameter, (), step.name)
        return _size_or_node(self.memory[step])

    def _get_attr(self, step: fx.Node) -> Any:
        value = operator.attrgetter(str(step.target))(self.module)
        if not isinstance(value, torch.Tensor):
            return value
        self.b.device = value.device
        self.memory[step] = self.b.node(ops.Tensor(value, _is_opaque(value)))
        return self.memory[step]

    def _call_function(self, step: fx.Node) -> Any:
        value = step.meta.get("val")
        if step.target is operator.getitem and isinstance(self.values[_operand(step)], (list, tuple)):
            return self._item(step)
        if (isinstance(value, int) or symbols.is_size(value)) and _is_size_arithmetic(step):
            size = self.reader.size(value)
            if self.b.is_defined(size):
                return size
        if self._always_holds(step):
            return None
        if operators.written_arguments(step.target):
            return self._mutation(step)
        if step in self.replayed:
            # Autograd differentiates a returned view as we made it; `as_strided` would average over shared elements.
            return self._library_call(step, Reason(Library.OVERLAPPING_VIEW))
        try:
            return self._expand(step)
        except Unsupported as refusal:
            return self._strided_view(step) or self._library_call(step, refusal.reason)

    def _always_holds(self, step: fx.Node) -> bool:
        """Tracing asserts that each new length is not negative. That would keep the kernels around it apart."""
        test = step.args[0] if step.target is aten._assert_scalar.default else None
        if not isinstance(test, fx.Node) or test.target is not operator.ge or test.args[1] != 0:
            return False
        length = fx.map_arg(test.args[0], self.values.__getitem__)
        lengths = [extent for call in self.b.revealed.values() for extent in call.shape if call.is_barrier]
        return isinstance(length, sympy.Expr) and self.b.canonical(length) in lengths

    def _item(self, step: fx.Node) -> Any:
        source = _operand(step)
        item = self.values[source][cast(int, step.args[1])]
        if source in self.bases:
            self.bases[step] = self.bases[source]
        elif source in self.memory and isinstance(item, Node):
            self.memory[step] = item
            return _size_or_node(item)
        return item

    def _expand(self, step: fx.Node) -> Any:
        name, results = self.b.origin.op, _results(step)
        expander = expander_for(name)
        if self.context.options.opt_level == 0:
            raise Unsupported(Library.NO_KERNELS)
        if self.context.options.disables(name):
            raise Unsupported(Library.DISABLED_OP)
        if LEFT_TO_LIBRARY in step.meta:
            raise Unsupported(step.meta[LEFT_TO_LIBRARY])
        if expander is None:
            raise Unsupported(library_cause(name))
        tensors = [result for result in results if result is not None]
        if not all(isinstance(tensor, torch.Tensor) and not _is_opaque(tensor) for tensor in tensors):
            raise Unsupported(Library.OPAQUE, "its result")
        if name not in _GIVE_LENGTHS and not self.b.is_defined([self.reader.size(s) for s in _unbacked(step)]):
            raise Unsupported(Library.UNKNOWN_SIZE)
        self.b.expected = [None if r is None else (self.reader.shape(r), r.dtype) for r in results]
        self.b.first_strides = lambda: self.reader.strides(_operand(step).meta["val"])
        self.b.from_memory = lambda position: self._from_memory(cast(fx.Node, step.args[position]))
        args, kwargs = fx.map_arg((step.args, step.kwargs), self._argument)
        made = expander(self.b, *_plain(args), **_plain(kwargs))
        several = isinstance(step.meta["val"], (list, tuple))
        nodes = [self._conformed(*pair) for pair in zip(made if several else [made], self.b.expected, strict=True)]
        if operators.is_view(step.target):
            self.bases[step] = self._base(_operand(step))
        if step.target in _UNCHECKED_EXTREMES:
            self._require_elements(*_plain(args[:2]))
        return nodes if several else nodes[0]

    def _require_elements(self, x: Node, dim: int | None = None) -> None:
        count = x.numel if dim is None or not x.rank else x.shape[dim]
        if not self.b.proves_le(1, count):
            self.b.require_nonzero(count, "there are no elements to reduce")

    def _argument(self, step: fx.Node) -> Any:
        value = self.values[step]
        if isinstance(value, Node) and value.device != self.b.device and not value.opaque:
            if value.rank or value.device != CPU:
                raise Unsupported(Library.SEVERAL_DEVICES)
            # A GPU kernel takes CPU tensors by value, so it cannot pick an element of one.
            return value if _is_scalar_arithmetic(value) else self._in_memory(step)
        if not isinstance(value, Node) or not value.opaque:
            return value
        if not isinstance(step.meta.get("val"), torch.SymFloat):
            raise Unsupported(Library.OPAQUE, "an operand")
        device, self.b.device = self.b.device, CPU
        call = ops.Extern(
            Declaration.dense((), torch.float64),
            target="aten.scalar_tensor.default",
            args=(Operand(0),),
            kwargs={"dtype": torch.float64},
            reason=Reason(Library.PYTHON_NUMBER),
            idle=True,
        )
        number = self.b.node(call, [value], "number")
        self.b.device = device
        return number

    def _conformed(self, node: Node | None, expected: tuple[sizes.Shape, torch.dtype] | None) -> Node | None:
        if node is None or expected is None:
            return None
        shape, dtype = expected
        if node.rank != len(shape):
            raise CompileError(f"{self.b.origin.op} was expanded to {node.type}, but its shape is {shape}")
        for ours, traced in zip(node.shape, shape, strict=True):
            self.b.equate(ours, traced)
        if not self.b.is_defined(node.shape):
            raise Unsupported(Library.IRREGULAR_SIZE)
        shape = tuple(
            1 if traced == 1 or ours in self.ones else ours for ours, traced in zip(node.shape, shape, strict=True)
        )
        return self.b.cast(self.b.reshape(node, shape), dtype)

    def _strided_view(self, step: fx.Node) -> Node | None:
        """A view that only strides describe."""
        if step.target not in _STRIDED_VIEWS or _is_opaque(step.meta["val"]) or self.context.options.opt_level == 0:
            return None
        base = self._base(_operand(step))
        # An absolute offset cannot be made relative: the offset of an input may change from call to call.
        absolute = step.target is aten.as_strided.default and (len(step.args) > 3 or "storage_offset" in step.kwargs)
        if (absolute and base.op == "placeholder") or self.values[base].opaque or _unbacked(step):
            return None
        self.bases[step] = base
        return self._in_memory(step)

    def _mutation(self, step: fx.Node) -> Any:
        written = [
            step.args[i] if i < len(step.args) else step.kwargs[key]
            for i, key in operators.written_arguments(step.target)
        ]
        targets: list[fx.Node] = []
        fx.map_arg(written, targets.append)
        if any(target.op != "placeholder" for target in targets) or any(user.op != "output" for user in step.users):
            raise CompileError(f"{self.b.origin.op} changes a tensor in the middle of the graph")
        if step.target is aten.copy_.default and self.context.options.opt_level:
            destination, source = (self.values[cast(fx.Node, arg)] for arg in step.args[:2])
            if not (destination.opaque or source.opaque or source.device != destination.device):
                value = self.b.broadcast_to(self.b.cast(source, destination.dtype), destination.shape)
                self.b.writes[destination] = value
                self.memory[step] = destination
                return destination
        return self._library_call(step, Reason(Library.OPAQUE_WRITE))

    def _library_call(self, step: fx.Node, reason: Reason) -> Any:
        operands: list[Node] = []

        def template(argument: fx.Node) -> Any:
            value = self.values[argument]
            if not isinstance(value, Node) and argument not in self.memory:
                return value
            operands.append(self._in_memory(argument))
            return Operand(len(operands) - 1)

        args, kwargs = _plain(fx.map_arg((step.args, step.kwargs), template))
        value, target = step.meta.get("val"), operators.operator_name(step.target) or step.target
        result = self._declaration(value)
        call = ops.Extern(result, target=target, args=args, kwargs=kwargs, reason=reason, private=True)
        call = with_traits(call, step)
        call = replace(call, effect=True, barrier=True) if self._reveals_sizes(result) else call
        node = self.memory[step] = self.b.node(call, operands, step.name)
        if not isinstance(value, (list, tuple)):
            return _size_or_node(node)
        return [
            self.b.node(ops.TupleGetItem(item, index, self._reveals_sizes(item)), [node], step.name)
            for index, item in enumerate(map(self._declaration, value))
        ]

    def _reveals_sizes(self, result: Declaration) -> bool:
        return result.size is not None or not self.b.is_defined([result.shape, result.strides])

    def _declaration(self, value: Any) -> Declaration:
        """The nodes that follow are on the value's device."""
        if not isinstance(value, torch.Tensor):
            return replace(NO_TENSOR, size=self.reader.size(value)) if symbols.is_size(value) else NO_TENSOR
        self.b.device, opaque = value.device, _is_opaque(value)
        strides = None if opaque else self.reader.strides(value)
        sparse = value.layout != torch.strided or value.is_nested
        return Declaration(self.reader.shape(value), value.dtype, strides, opaque, sparse)

    def _base(self, step: fx.Node) -> fx.Node:
        return self.bases.get(step, step)

    def _in_memory(self, step: fx.Node) -> Node:
        """The value as eager lays it out."""
        base, device = self._base(step), self.b.device
        whole, view = (cast(torch.Tensor, node.meta.get("val")) for node in (base, step))
        if base not in self.memory:
            self.b.device = whole.device
            self.memory[base] = self.b.store(self.values[base], self.reader.strides(whole), base in self.exposed)
        found = self.memory[base]
        if step is not base:
            offset = sizes.sub(self.reader.size(view.storage_offset()), self.reader.size(whole.storage_offset()))
            found = self.b.node(ops.AsStrided(self._declaration(view), offset), [found], step.name)
        self.b.device = device
        return found

    def _from_memory(self, step: fx.Node) -> Node:
        """A copy that is only reshaped, as when heads are repeated, is read from its source."""
        *views, base = view_chain(step)
        if base.target is aten.clone.default and all(view.target in _RESHAPES for view in views):
            return self.b.reshape(self._from_memory(_operand(base)), self.values[step].shape)
        found = self._in_memory(step)
        whole = Declaration(found.shape, found.dtype, found.strides)
        return self.b.node(ops.AsStrided(whole, 0), [found]) if isinstance(found.op, ops.Store) else found

    def _output(self, result: Any) -> Node:
        value = self.values[result] if isinstance(result, fx.Node) else result
        if isinstance(value, Node):
            return self._in_memory(result)
        return self.b.node(ops.Tuple(value))


def _size_or_node(node: Node) -> Node | sizes.Size:
    return node if node.size is None else node.size


def _operand(step: fx.Node) -> fx.Node:
    return step.all_input_nodes[0]


def view_chain(step: fx.Node) -> list[fx.Node]:
    """A step, what it is a view of, and so on to the first that is no view."""
    chain = [step]
    while operators.is_view(step.target) or (
        step.target is operator.getitem and operators.is_view(_operand(step).target)
    ):
        chain.append(step := _operand(step))
    return chain


def _results(step: fx.Node) -> list[Any]:
    value = step.meta.get("val")
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _unbacked(step: fx.Node) -> list[int | torch.SymInt]:
    """The sizes, strides and offsets of the results, if the op introduces a size that depends on data."""
    if not step.meta.get("unbacked_bindings"):
        return []
    tensors = [result for result in _results(step) if torch.is_tensor(result)]
    return [size for tensor in tensors for size in (*tensor.shape, *tensor.stride(), tensor.storage_offset())]


def _is_size_arithmetic(step: fx.Node) -> bool:
    name = operators.operator_name(step.target)
    return name is None or name.startswith("aten.sym_")


def _is_scalar_arithmetic(value: Node) -> bool:
    """Whether everything that a kernel would load to compute the value has a single element."""
    pending, seen = [value], set()
    while pending:
        node = pending.pop()
        if node.numel != 1:
            return False
        if node not in seen and isinstance(node.op, ops.INLINED):
            seen.add(node)
            pending += node.inputs
    return True


def _is_opaque(tensor: torch.Tensor) -> bool:
    plain = tensor.layout == torch.strided and not (tensor.is_neg() or tensor.is_nested)
    return not (plain and tensor.dtype in dtypes.COMPUTABLE and tensor.device.type in ("cpu", "cuda"))


def _plain(tree: Any) -> Any:
    """FX's immutable containers as ordinary ones."""
    if isinstance(tree, dict):
        return {key: _plain(item) for key, item in tree.items()}
    if isinstance(tree, list) or type(tree) is tuple:
        return (list if isinstance(tree, list) else tuple)(map(_plain, tree))
    return sizes.size(tree) if isinstance(tree, sympy.Expr) else tree


def _target_name(target: Any) -> str:
    return operators.operator_name(target) or getattr(target, "__name__", "")


def _origin(step: fx.Node) -> Origin:
    source = _source_line(step.meta.get("stack_trace") or "")
    kinds = gradient_sums.adds_gradients(step), partitioner.is_traced_in_forward(step)
    return Origin(_target_name(step.target), source, *kinds, place_of(step))


@lru_cache(maxsize=1024)
def _source_line(stack_trace: str) -> str:
    """The innermost frame, as "model.py:12: y = x + 1"."""
    frames = re.findall(r'File "(.*)", line (\d+).*\n(.*)', stack_trace)
    return f"{PurePath(frames[-1][0]).name}:{frames[-1][1]}: {frames[-1][2].strip()}" if frames else ""
