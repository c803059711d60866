"""Kernels written directly in the Kernel IR, so that the Triton tests do not depend on what fusion chooses."""

from dataclasses import replace

import sympy
import torch

from forms import Forms
from gk_backend.base.machine import H100
from gk_backend.ir import dtypes
from gk_backend.ir.primitives import PRIMITIVES, Combiner
from gk_backend.kernel.dag import Dag
from gk_backend.kernel.scalar_ops import Access, InRange, Load, Reduction
from gk_backend.kernel.values import Buffer, Kernel, Nest, Store
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import ZERO, Axis, Index, Loaded, flatten
from gk_backend.targets.triton.printer import printed
from gk_backend.targets.triton.target import TritonTarget

ROWS, EDGES, WIDTH = map(sizes.symbol, ("rows", "edges", "width"))


class Sketch:
    """Builds a kernel on dense buffers, which are numbered in the order of their first use."""

    def __init__(self, name="sketch"):
        self.name, self.dag, self.buffers, self.nests = name, Dag(), {}, []

    def axes(self, *extents):
        return [self.dag.axis(extent) for extent in extents]

    def access(self, name, shape, at, dtype, **traits):
        self.buffers.setdefault(name, Buffer(name, dtype, **traits))
        coordinates = [Index.of(index) if isinstance(index, Axis) else index for index in at]
        return Access(list(self.buffers).index(name), flatten(coordinates, sizes.dense_strides(shape)))

    def load(self, name, at, shape=None, dtype=torch.float32, guard=None, on_host=False):
        access = self.access(name, shape or [axis.extent for axis in at], at, dtype, on_host=on_host)
        return self.dag.value(Load(access), dtypes.wide(dtype), [guard])

    def store(self, name, at, value, shape=None, dtype=None, **how):
        shape = shape or [axis.extent for axis in at]
        return Store(self.access(name, shape, at, dtype or value.dtype, written=True), value, **how)

    def op(self, name, *args):
        op = PRIMITIVES[name]
        return self.dag.value(op, torch.bool if op.boolean else args[-1].dtype, args)

    def reduce(self, combiner, value, *axes):
        return self.dag.value(Reduction(Combiner(combiner), axes), value.dtype, [value])

    def checked(self, index, extent, label, wraps=False, guard=None):
        value = self.dag.value(InRange(label, extent, wraps), torch.int64, [index, guard])
        return Index.of(Loaded(value, None if guard else extent))

    def members(self, segment, count):
        """The ragged axis between two entries of the buffer `offsets`."""
        shape = [sizes.add(segment.extent, 1)]
        limits = [self.load("offsets", [Index.of(segment) + step], shape, torch.int64) for step in (0, 1)]
        return self.dag.axis(count, *(Index.of(Loaded(limit, None)) for limit in limits))

    def nest(self, owner, *stores):
        self.nests.append(Nest.of(owner, stores))
        return self

    def kernel(self, device="cpu", aliased=(), **hints):
        symbols = tuple(map(sizes.symbol, hints))
        buffers = (replace(buffer, aliased=name in aliased) for name, buffer in self.buffers.items())
        parts = tuple(buffers), tuple(self.nests), symbols, tuple(hints.values())
        return Kernel(self.name, *parts, torch.device(device), ("model.py:7: y = f(x)",))


def schedule_of(kernel, actual=None, forms=None):
    target = TritonTarget(H100)
    variant = target.variant(kernel, actual or kernel.hints)
    return (forms or Forms()).applied(target.schedule(kernel, variant), variant)


def source_of(kernel, actual=None, forms=None):
    return printed(schedule_of(kernel, actual, forms))


def built(kernel, actual=None, forms=None):
    (variant,) = TritonTarget(H100).build([source_of(kernel, actual, forms)])
    if isinstance(variant, Exception):
        raise variant
    return variant


def run(kernel, *tensors, actual=None, forms=None):
    built(kernel, actual, forms)(actual or kernel.hints)(*tensors)


def multiply_add(rows, width, dtype=torch.float32):
    """y = x * scale[row] + bias[column]"""
    s = Sketch("multiply_add")
    i, j = s.axes(rows, width)
    x, scale, bias = (s.load(name, at, dtype=dtype) for name, at in (("x", [i, j]), ("scale", [i]), ("bias", [j])))
    return s.nest([i, j], s.store("y", [i, j], s.op("add", s.op("mul", x, scale), bias), dtype=dtype))


def transpose(rows, width):
    s = Sketch("transpose")
    i, j = s.axes(rows, width)
    return s.nest([i, j], s.store("y", [j, i], s.load("x", [i, j])))


def softmax(rows, width):
    s = Sketch("softmax")
    i, j = s.axes(rows, width)
    x = s.load("x", [i, j])
    weight = s.op("exp", s.op("sub", x, s.reduce("max", x, j)))
    return s.nest([i], s.store("y", [i, j], s.op("div", weight, s.reduce("sum", weight, j)), axes=(j,)))


def reduction(combiner, shape, reduced, dtype=torch.float32):
    s = Sketch("reduction")
    axes = s.axes(*shape)
    kept = [axis for position, axis in enumerate(axes) if position not in reduced]
    total = s.reduce(combiner, s.load("x", axes, dtype=dtype), *(axes[position] for position in reduced))
    return s.nest(kept, s.store("y", kept, total))


def gather(rows, edges, width, wraps=False, dtype=torch.int64, guarded=False):
    s = Sketch("gather")
    e, j = s.axes(edges, width)
    index = s.load("index", [e], dtype=dtype)
    guard = s.load("wanted", [e], dtype=torch.bool) if guarded else None
    row = s.checked(index, rows, "index_select", wraps, guard)
    return s.nest([e, j], s.store("y", [e, j], s.load("x", [row, j], [rows, width], guard=guard)))


def scatter(rows, edges, width, combiner="sum", dtype=torch.float32, runs=False, guarded=False):
    s = Sketch("scatter")
    e, j = s.axes(edges, width)
    x, index = s.load("x", [e, j], dtype=dtype), s.load("index", [e], dtype=torch.int64)
    guard = s.load("wanted", [e], dtype=torch.bool) if guarded else None
    row = s.checked(index, rows, "scatter_reduce", guard=guard)
    how = {"combiner": Combiner(combiner), "atomic": combiner != "replace", "runs": runs, "guard": guard}
    return s.nest([e, j], s.store("y", [row, j], x, [rows, width], **how))


def segment_attention(rows, edges, heads, width):
    """A softmax of `score` within each segment, stored as `share`, and the sum of `x` that it weights."""
    s = Sketch("segment_attention")
    n, h, j = s.axes(rows, heads, width)
    e = s.members(n, edges)
    score, x = s.load("score", [e, h]), s.load("x", [e, h, j])
    weight = s.op("exp", s.op("sub", score, s.reduce("max", score, e)))
    share = s.op("div", weight, s.reduce("sum", weight, e))
    total = s.reduce("sum", s.op("mul", share, x), e)
    return s.nest([n, h], s.store("share", [e, h], share, axes=(e,)), s.store("y", [n, h, j], total, axes=(j,)))


def centre_and_partial_sums(rows, width, chunk):
    """Shaped like the backward of a layer norm: y = x - x.sum(1), and the column sums of y for each strip of rows."""
    s = Sketch("centre")
    strip, j = s.axes(-(-rows // chunk), width)
    i = s.dag.axis(rows, Index.of(strip) * chunk, Index.of(strip) * chunk + chunk)
    x = s.load("x", [i, j])
    y = s.op("sub", x, s.reduce("sum", x, j))
    stores = s.store("y", [i, j], y, axes=(i, j)), s.store("partial", [strip, j], s.reduce("sum", y, i), axes=(j,))
    return s.nest([strip], *stores)


def doublings(lengths):
    """One nest for each tensor, as in an optimiser's step; a length of None is a tensor with no axis."""
    s = Sketch("doublings")
    for number, length in enumerate(lengths):
        axes = [] if length is None else s.axes(length)
        x = s.load(f"x{number}", axes)
        s.nest(axes, s.store(f"y{number}", axes, s.op("add", x, x)))
    return s


def scaled_by_host(length, dtype):
    s = Sketch("scaled")
    (i,) = s.axes(length)
    x, factor = s.load("x", [i], dtype=dtype), s.load("factor", [], dtype=dtype, on_host=True)
    return s.nest([i], s.store("y", [i], s.op("bit_and" if dtype == torch.bool else "mul", x, factor), dtype=dtype))


def size_as_value(size):
    s = Sketch("size")
    return s.nest([], s.store("y", [], s.dag.position(ZERO + sympy.expand(size))))
