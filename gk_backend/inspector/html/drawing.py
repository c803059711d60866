"""Lay out a graph. Graphviz is given only the sizes of boxes, so it needs no font and sees none of the user's text."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import pygraphviz

from gk_backend.inspector.flow import Block, Input, Op
from gk_backend.inspector.quantities import clipped, in_number
from gk_backend.inspector.report import GraphReport
from gk_backend.ir import dtypes
from gk_backend.ir.graph import Node

#: Layout takes more than linear time, and nobody reads more.
MOST_OPS_DRAWN = 250
#: A kernel of more ops is one box, and a graph with more results marks them in the boxes of their ops.
MOST_OPS, MOST_RESULTS = 24, 6
LONGEST_TEXT = 44
#: Of monospace fonts, in pixels: the main text, and the small text of notes and shapes.
CHARACTER, SMALL_CHARACTER, LINE = 7.3, 6.4, 14
POINTS_PER_INCH = 72


@dataclass(eq=False)
class Box:
    """An op, a tensor or a shape, or a frame around some."""

    role: str  # its CSS class
    text: str
    note: str = ""
    marks: str = ""
    tooltip: str = ""
    kernel: str = ""
    module: str = ""
    x: float = 0  # of the top left corner
    y: float = 0
    width: float = 0
    height: float = 0

    @property
    def small_texts(self) -> list[tuple[str, str]]:
        """Below the main one, each with its CSS class."""
        return [pair for pair in (("module", self.module), ("note", self.note), ("mark", self.marks)) if pair[1]]

    @property
    def small_width(self) -> float:
        return _columns(self.text) * SMALL_CHARACTER


@dataclass
class Arrow:
    is_stored: bool
    tooltip: str = ""
    path: str = ""
    head: str = ""


class Drawing:
    """A shape is a box on its edge, since Graphviz would let the label of an edge overlap a frame."""

    def __init__(self, graph: GraphReport) -> None:
        self._flow, self._stand_in, self._reasons = graph.flow, graph.folding.stand_in, graph.reasons
        self._site_of = graph.site_of
        self._dot = pygraphviz.AGraph(directed=True, ranksep=0.2, nodesep=0.25, newrank=True)
        self._dot.node_attr.update(shape="box", fixedsize=True, label="")
        self._dot.edge_attr.update(arrowsize=0.6)
        self.boxes: dict[str, Box] = {}
        self.frames: dict[Box, Any] = {}
        self.arrows: dict[tuple[str, str], Arrow] = {}
        self._names: dict[Hashable, str] = {}  # of the box for each op, input and shape
        self._layers: dict[Block, Any] = {}  # the frame of a repeated layer, or else the whole graph
        self._kernels: dict[Block, Any] = {}
        self._results = [(op, value) for op, value in self._flow.results if isinstance(op, Op)]
        for fold in graph.folding.folds:
            if len(self.boxes) < MOST_OPS_DRAWN:
                layer = Box("layer", f"repeats {fold.times} times")
                parent = self._frame(self._dot, layer) if fold.times > 1 else self._dot
                for block in fold.blocks:
                    self._block(block, parent)
        self.left_out = sum(first not in self._layers for first in self._stand_in.values())
        for block in self._layers:
            self._connect(block)
        for op, value in self._results if len(self._results) <= MOST_RESULTS else ():
            if tail := self._names.get(self._drawn(op)):
                self._arrow(tail, self._box(self._dot, Box("tensor", "result", _type(value))), Arrow(True))
        self._lay_out()

    def _block(self, block: Block, parent: Any) -> None:
        self._layers[block], kernel = parent, block.name if block.kind == "kernel" else ""
        if kernel:
            frame = Box("kernel", clipped(kernel, LONGEST_TEXT), tooltip=kernel, kernel=kernel)
            parent = self._kernels[block] = self._frame(parent, frame)
        returned = {op for op, _ in self._results} if len(self._results) > MOST_RESULTS else set()
        module = ""  # is written where it changes
        for ops in [block.ops] if len(block.ops) > MOST_OPS else [[op] for op in block.ops]:
            state = [source.name for op in ops for source in op.reads if isinstance(source, Input) and source.is_state]
            marks = {str(mark) for op in ops for mark in op.marks} | {"result" for op in ops if op in returned}
            text = clipped(ops[0].name, LONGEST_TEXT) if len(ops) == 1 else in_number(len(ops), "op")
            site, reason = self._site_of(ops[0]), self._reasons.calls.get(block, "")
            tooltip = "\n".join(map(str, filter(None, [site.module, *site.lines, *state[:8], reason])))
            box = Box("op" if kernel else block.kind, text, _note(state), ", ".join(sorted(marks)), tooltip, kernel)
            box.module, module = "" if site.module == module else _end(site.module), site.module
            self._names.update(dict.fromkeys(ops, self._box(parent, box)))

    def _connect(self, block: Block) -> None:
        shown: set[str] = set()  # within a kernel, a shape is written only where it first appears
        indices: set[Op | Input] = set()  # many ops of a kernel may use an index, and it gets one arrow
        for op in block.ops:
            for source, value in op.reads.items():
                if source in indices:
                    continue
                if source not in block.ops and value.dtype in dtypes.INDICES:
                    indices.add(source)
                head, text = self._names[op], _type(value)
                if isinstance(source, Input) and not source.is_state:
                    box = Box("tensor", clipped(source.name, LONGEST_TEXT), text, tooltip=source.name)
                    self._arrow(self._shared(source, self._dot, box), head, Arrow(True))
                elif isinstance(source, Op) and (tail := self._names.get(self._drawn(source), head)) != head:
                    producer = self._flow.block_of[source]
                    is_stored = producer is not block
                    if is_stored or text not in shown:
                        layer = self._layers[self._stand_in[producer]]
                        parent = (
                            (layer if layer is self._layers[block] else self._dot)
                            if is_stored
                            else self._kernels[block]
                        )
                        shape = self._shared((tail, text, id(parent)), parent, Box("shape", text, tooltip=value.type))
                        self._arrow(tail, shape, Arrow(is_stored))
                        tail = shape
                    self._arrow(tail, head, Arrow(is_stored, str(self._reasons.boundaries.get((producer, block), ""))))
                    self._keep_below(self._layers[self._stand_in[producer]], block, head)
                shown.add(text)

    def _keep_below(self, layer: Any, block: Block, head: str) -> None:
        """What follows a repeated layer is drawn below it, not beside it."""
        if layer is not self._dot and layer is not self._layers[block]:
            *_, last = (each for each, frame in self._layers.items() if frame is layer)
            if not self._dot.has_edge(self._names[last.ops[-1]], head):
                self._dot.add_edge(self._names[last.ops[-1]], head, weight=0)

    def _drawn(self, op: Op) -> Op:
        block = self._flow.block_of[op]
        return self._stand_in[block].ops[block.ops.index(op)]

    def _shared(self, key: Hashable, parent: Any, box: Box) -> str:
        if key not in self._names:
            self._names[key] = self._box(parent, box)
        return self._names[key]

    def _box(self, parent: Any, box: Box) -> str:
        small = [_columns(text) * SMALL_CHARACTER for _, text in box.small_texts]
        box.width, box.height = 18 + max([_columns(box.text) * CHARACTER, *small]), 24 + LINE * len(small)
        if box.role == "shape":
            box.width, box.height = box.small_width + 4, LINE
        name = f"box{len(self.boxes)}"
        self.boxes[name] = box
        parent.add_node(name, width=box.width / POINTS_PER_INCH, height=box.height / POINTS_PER_INCH)
        return name

    def _frame(self, parent: Any, box: Box) -> Any:
        size = f'WIDTH="{box.small_width + 8:.0f}" HEIGHT="{LINE}"'
        label = f'<<TABLE BORDER="0" FIXEDSIZE="TRUE" {size}><TR><TD></TD></TR></TABLE>>'
        self.frames[box] = parent.add_subgraph(name=f"cluster{len(self.frames)}", label=label, margin=9)
        return self.frames[box]

    def _arrow(self, tail: str, head: str, arrow: Arrow) -> None:
        self.arrows[tail, head] = arrow
        ending = "none" if self.boxes[head].role == "shape" else "normal"
        self._dot.add_edge(tail, head, weight=2 if arrow.is_stored else 4, arrowhead=ending)

    def _lay_out(self) -> None:
        self._dot.layout("dot")
        *_, self.width, self.height = _numbers(self._dot.graph_attr["bb"])
        for name, box in self.boxes.items():
            x, y = self._point(self._dot.get_node(name).attr["pos"])
            box.x, box.y = x - box.width / 2, y - box.height / 2
        for box, cluster in self.frames.items():
            left, bottom, right, top = _numbers(cluster.graph_attr["bb"])
            box.x, box.y, box.width, box.height = left, self.height - top, right - left, top - bottom
        for ends, arrow in self.arrows.items():
            route = self._dot.get_edge(*ends).attr["pos"]
            curve = list(map(self._point, route.split()))
            if route.startswith("e,"):  # the tip comes first
                (x, y), (base_x, base_y) = curve.pop(0), curve[-1]
                dx, dy = 0.45 * (y - base_y), 0.45 * (base_x - x)
                arrow.head = _points([(x, y), (base_x + dx, base_y + dy), (base_x - dx, base_y - dy)])
            arrow.path = f"M{_points(curve[:1])} C{_points(curve[1:])}"

    def _point(self, text: str) -> tuple[float, float]:
        x, y = _numbers(text)
        return x, self.height - y


def _type(value: Node) -> str:
    """Such as "f32[s0, 64]"."""
    text = re.sub(r"^(b?f)loat|^(u)int|^(i)nt", r"\1\2\3", value.type)
    return clipped(re.sub(r"FloorDiv\(([^(),]*), (\w+)\)", r"(\1)//\2", text), LONGEST_TEXT)


def _note(names: Sequence[str]) -> str:
    """The ends of the names tell parameters apart."""
    ends = [".".join(name.split(".")[-2:]) for name in dict.fromkeys(names)]
    text = ", ".join(ends)
    if len(ends) == 2 and ends[0].partition(".")[0] == ends[1].partition(".")[0]:
        text = f"{ends[0]}, {ends[1].partition('.')[2]}"
    return clipped(f"{ends[0]} +{len(ends) - 1}" if len(ends) > 1 and len(text) > 28 else text, LONGEST_TEXT)


def _end(path: str) -> str:
    return path if len(path) <= LONGEST_TEXT else f"...{path[3 - LONGEST_TEXT :]}"


def _columns(text: str) -> int:
    """Scripts beyond Latin, Greek and Cyrillic may be twice as wide."""
    return sum(1 if ord(character) < 0x530 else 2 for character in text)


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.removeprefix("e,").split(",")]


def _points(points: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
