"""Print a Program as one straight-line Python function."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import sympy
import torch

from gk_backend.base.errors import CompileError
from gk_backend.compat import operators, tensors
from gk_backend.ir import ops
from gk_backend.ir.extents import readings
from gk_backend.ir.graph import CPU, Node
from gk_backend.ir.ops import Operand, Policy
from gk_backend.program import steps as ir
from gk_backend.runtime import onednn
from gk_backend.symbolic import sizes
from gk_backend.symbolic.binding import solve
from gk_backend.symbolic.shape_function import variable
from gk_backend.symbolic.sizes import Size


class Launcher:
    """`source` defines `run(inputs)`. It runs in `namespace`, once that has the kernels and the planners.

    If `watched`, each launch and call runs in `with span(number):`, given its number among the steps. In the
    end, `note_sizes` is given the value of each symbol.
    """

    def __init__(self, program: ir.Program, watched: bool = False) -> None:
        self.program, self.values = program, program.values()
        self.namespace: dict[str, Any] = {
            "empty_cpu": tensors.empty_cpu,
            "empty_here": tensors.empty_cuda,
            "current_gpu": tensors.current_gpu_query(),
            "empty_strided": torch.empty_strided,
            "reinterpret": tensors.reinterpret,
            "tracked_view": tensors.tracked_view,
            "holds_alone": tensors.holds_alone,
            "conform": _conform,
            "mismatch": _mismatch,
        }
        self._lines: list[str] = []
        self._functions: dict[str, str] = {}
        self._constants: dict[int, str] = {}
        self._known: set[sympy.Symbol] = set()
        self._inferred: dict[Size, Size] = {}  # what the results of shape functions stand for
        self._equalities = [(a, b) for a, b in program.equalities if a != b]
        self._addressed = {
            name for step in program.steps if not isinstance(step, ir.Call) for name in ir.names_used(step)
        }
        self._tracked = _visibly_shared(program)
        allocated = (step.value.device for step in program.steps if isinstance(step, ir.Alloc))
        #: While it is the current device, allocating on it is several times as fast.
        self._gpu = next((device for device in allocated if device.type == "cuda" and device.index is not None), None)
        self._begin()
        for number, step in enumerate(program.steps):
            first = len(self._lines)
            self._step(step)
            if watched and isinstance(step, (ir.Launch, ir.Call, ir.Copy)):
                self._lines[first] = f"with span({number}): {self._lines[first]}"
        if watched:
            found = (f"{self._constant(symbol, 'symbol')}: {self._text(symbol)}" for symbol in self._known)
            self._lines.append(f"note_sizes({{{', '.join(found)}}})")
        self._lines.append(f"return [{', '.join(map(self._reference, program.outputs))}]")
        body = "".join(f"    {line}\n" for line in self._lines)
        self.source = "\n".join([*self._functions.values(), f"def run(inputs):\n{body}"])

    def _begin(self) -> None:
        inputs = self.program.inputs
        if self._gpu is not None:
            self.namespace["empty_anywhere"] = partial(_empty, self._gpu)
            self._lines.append(f"empty_cuda = empty_here if current_gpu() == {self._gpu.index} else empty_anywhere")
        self._lines += [f"[{', '.join(value.name for value in inputs)}] = inputs", "inputs.clear()"]
        self.namespace.update({value.name: value.op_as(ops.Constant).value for value in self.program.constants})
        # The others reveal nothing, and an effect token, traced as an empty tensor, arrives as None.
        symbolic = [value for value in inputs if sizes.symbols_in((value.shape, value.strides, value.size))]
        self._observe(symbolic, check=bool(self.program.equalities), constants_hold=self.program.guarded)
        for value in () if self.program.guarded else inputs:
            self._conform(value)

    def _step(self, step: ir.Step) -> None:
        match step:
            case ir.Alloc(value):
                self._lines.append(f"{value.name} = {self._allocation(value)}")
            case ir.Reuse(value, base, if_alone=True):
                # Once we let go of the tensor itself, whoever else has it shows as a holder of its storage.
                self._lines.append(f"{base} = reinterpret({base}, {base}.shape, {base}.stride(), 0)")
                self._view(value, self.values[base], 0)
                self._lines[-1] += f" if holds_alone({base}) else {self._allocation(value)}"
            case ir.Reuse(value, base):
                self._view(value, self.values[base], 0)
            case ir.View(value, base, offset):
                self._view(value, self.values[base], offset)
            case ir.Call(value, operands):
                self._lines.append(f"{value.name} = {self._call(value, list(map(self._reference, operands)))}")
                if value.is_barrier:
                    self._observe([value], check=True)
                if not self._is_ours(step):
                    self._conform(value)
            case ir.Launch(unit, buffers, values):
                self._lines.append(f"{unit.kernel.name}({', '.join(map(self._text, values))})({', '.join(buffers)})")
            case ir.Copy(destination, source):
                self._lines.append(f"{destination}.copy_({source})")
            case ir.InferShapes(function, results):
                self._functions[function.name] = function.source
                self._known.update(results)
                self._inferred.update(zip(results, function.results, strict=True))
                self._lines.append(
                    f"{self._text(list(results))} = {function.name}({self._text(list(function.arguments))[1:-1]})"
                )
            case ir.Free(names):
                self._lines.append(f"del {', '.join(names)}")

    def _allocation(self, value: Node) -> str:
        if value.device in (CPU, self._gpu):
            return f"empty_{value.device.type}({self._text((value.shape, value.strides, value.dtype))[1:-1]})"
        options = f"dtype={self._text(value.dtype)}, device={self._text(value.device)}"
        return f"empty_strided({self._text((value.shape, value.strides))[1:-1]}, {options})"

    def _is_ours(self, call: ir.Call) -> bool:
        """Whether it gives a plan or a list of positions, which always have the layout that was declared."""
        source = self.values[call.operands[0]] if isinstance(call.value.op, ops.TupleGetItem) else call.value
        return isinstance(source.op, ops.Plan) or ir.lists_positions(call)

    def _view(self, value: Node, base: Node, offset: Size) -> None:
        text = base.name
        layouts = [(value.shape, value.strides, offset), (base.shape, base.strides, 0)]
        ours, theirs = sizes.map_sizes(layouts, lambda size: self._inferred.get(size, size))
        if ours != theirs:
            view = "tracked_view" if value.name in self._tracked else "reinterpret"
            text = f"{view}({text}, {self._text((value.shape, value.strides, offset))[1:-1]})"
        self._lines.append(f"{value.name} = {text}" + f".view({self._text(value.dtype)})" * (value.dtype != base.dtype))

    def _call(self, value: Node, operands: list[str]) -> str:
        op = value.op
        if isinstance(op, ops.TupleGetItem):
            return f"{operands[0]}[{op.index}]"
        if isinstance(op, ops.Plan):
            settings = self._text((op.count, op.policy, op.label, op.dtype))
            if op.recipe is None:
                return f"plan({operands[0]}, {settings[1:-1]})"
            recipe = self._constant(op.recipe, "recipe")
            return f"kept_plan({recipe}, [{', '.join(operands)}], {self._text(op.sizes)}, {settings})"
        assert isinstance(op, ops.Extern)
        arguments = [self._text(arg, operands) for arg in op.args]
        arguments += [f"**{self._text(op.kwargs, operands)}"] if op.kwargs else []
        return f"{self._function(op)}({', '.join(arguments)})"

    def _function(self, call: ops.Extern) -> str:
        if call.native:
            return "positions"
        if call.is_own_attention:
            return "attention" if call.target == operators.CPU_ATTENTION else "attention_backward"
        function = onednn.PRODUCTS[call.target] if call.onednn else operators.resolve(call.target)
        return self._constant(function, call.target if isinstance(call.target, str) else "function")

    def _conform(self, value: Node) -> None:
        """Kernels address memory by the traced layout and dtype, which a library call need not keep to."""
        name = value.name
        if name in self._addressed and value.strides is not None:
            shape, strides, dtype = map(self._text, (value.shape, value.strides, value.dtype))
            differs = f"{name}.stride() != {strides} or {name}.shape != {shape} or {name}.dtype is not {dtype}"
            # Autograd has zeros with no memory, and negations that are only a flag.
            differs += f" or not {name}.data_ptr() or {name}.is_neg()"
            self._lines.append(
                f"if {differs}: {name} = conform({name}, {shape}, {strides}, {dtype}, {value.origin.op!r})"
            )

    def _observe(self, values: list[Node], check: bool, constants_hold: bool = False) -> None:
        """Define the symbols that these values reveal, and check what is assumed of them."""
        extents = [pair for value in values for pair in readings(value, value.name)]
        strides = [
            (n, f"{value.name}.stride({axis})") for value in values for axis, n in enumerate(value.strides or ())
        ]
        seen = [
            (size, sizes.symbol(f"_seen{i}", signed=True), text) for i, (size, text) in enumerate(extents + strides)
        ]
        texts = {variable(symbol): sympy.Symbol(text) for _, symbol, text in seen if not isinstance(_, int)}
        defined = []
        for symbol, definition in solve([(size, symbol) for size, symbol, _ in seen], self._known):
            renamed = {s: texts.get(variable(s), variable(s)) for s in sizes.symbols(definition)}
            defined.append((self._text(symbol), sizes.code(sizes.substitute(definition, renamed))))
        self._lines += map(" = ".join, defined)
        open_to_doubt = (pair for pair in extents if check and not (constants_hold and isinstance(pair[0], int)))
        checks = [(self._text(size), text) for size, text in open_to_doubt if sizes.symbols(size) <= self._known]
        ready = [pair for pair in self._equalities if sizes.symbols_in(pair) <= self._known]
        self._equalities = [pair for pair in self._equalities if pair not in ready]
        for a, b in checks + [(self._text(a), self._text(b)) for a, b in ready]:
            if (a, b) not in defined:
                self._lines.append(f"if {a} != {b}: mismatch({a}, {b})")

    def _reference(self, name: str) -> str:
        value = self.values[name]
        return self._text(value.op.value) if isinstance(value.op, ops.Tuple) else name

    def _text(self, tree: Any, operands: list[str] | None = None) -> str:
        if isinstance(tree, Operand) and operands is not None:
            return operands[tree.position]
        if isinstance(tree, sympy.Expr):
            if not sizes.symbols(tree) <= self._known:
                raise CompileError(f"nothing gives a value to the size {tree}")
            return sizes.code(sizes.substitute(tree, {symbol: variable(symbol) for symbol in sizes.symbols(tree)}))
        if type(tree) is dict:
            return f"{{{', '.join(f'{self._text(key)}: {self._text(item, operands)}' for key, item in tree.items())}}}"
        if type(tree) in (tuple, list):
            items = ", ".join(self._text(item, operands) for item in tree)
            return f"[{items}]" if type(tree) is list else f"({items}{',' * (len(tree) == 1)})"
        if type(tree) in (int, bool, str, type(None)) or (type(tree) is float and math.isfinite(tree)):
            return repr(tree)
        return self._constant(tree, str(tree) if isinstance(tree, (torch.dtype, Policy)) else "constant")

    def _constant(self, value: Any, stem: str) -> str:
        if id(value) not in self._constants:
            self._constants[id(value)] = f"{stem.replace('.', '_')}_c{len(self._constants)}"
            self.namespace[self._constants[id(value)]] = value
        return self._constants[id(value)]

    def load(self, callables: Mapping[str, Callable[..., Any]]) -> Callable[[list[Any]], list[Any]]:
        namespace = {**self.namespace, **callables}
        exec(compile(self.source, f"<graphkernel {self.program.name}>", "exec"), namespace)
        return namespace["run"]


def _visibly_shared(program: ir.Program) -> set[str]:
    """The views that lead from an output to memory that it shares with an input or another output.

    They need their base's version counter, or autograd would miss a write to one that changes another.
    """
    sources: dict[str, tuple[str, ...]]
    sources = {step.value.name: (step.base,) for step in program.steps if isinstance(step, ir.View)}
    for call in (step for step in program.steps if isinstance(step, ir.Call)):
        if call.value.aliases or isinstance(call.value.op, ops.TupleGetItem):
            sources[call.value.name] = call.operands
    behind = {}
    for output in program.outputs:
        behind[output] = found = {output}
        while more := {name for each in found for name in sources.get(each, ())} - found:
            found |= more
    owners = Counter([*(value.name for value in program.inputs), *(name for each in behind.values() for name in each)])
    shared = (names for names in behind.values() if any(owners[name] > 1 for name in names))
    return {name for names in shared for name in names if name in sources}


def _empty(device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _conform(
    tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, op: str
) -> torch.Tensor:
    if tensor.shape != shape:
        raise RuntimeError(f"{op or 'an input'} has shape {tuple(tensor.shape)}, but was traced with shape {shape}")
    readable = tensor.data_ptr() and not tensor.is_neg() and sizes.same_layout(shape, tensor.stride(), strides)
    if tensor.dtype == dtype and (readable or not tensor.numel()):
        return tensor
    # A hook on saved tensors may hand back an expanded one in full.
    once = tuple(slice(None if step else 1) for step in strides)
    laid_out = tensor.new_empty_strided(shape, strides, dtype=dtype)
    laid_out[once].copy_(tensor[once])
    return laid_out


def _mismatch(expected: int, actual: int) -> None:
    raise RuntimeError(f"two sizes that the program needs to be equal are {expected} and {actual}")
