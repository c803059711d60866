"""The text of tiles: their shapes, the positions and masks of their axes, and index arithmetic on those."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gk_backend.kernel.scalar_ops import InRange
from gk_backend.kernel.values import Value, loaded_in
from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import Atom, Axis, Divided, Index
from gk_backend.symbolic.sizes import Size
from gk_backend.targets.triton import formulas
from gk_backend.targets.triton.buckets import range_of


class Code:
    """A function body. No name is used twice, since Triton would carry it through a loop or out of a branch."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.lines: list[str] = []
        self._taken, self._counts, self._depth = set(taken), Counter[str](), 1

    def name(self, stem: str) -> str:
        while (name := f"{stem}{self._counts[stem]}") in self._taken:
            self._counts[stem] += 1
        self._taken.add(name)
        return name

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def insert(self, position: int, texts: Iterable[str]) -> None:
        self.lines[position:position] = ["    " * self._depth + text for text in texts]

    def assign(self, stem: str, text: str) -> str:
        name = self.name(stem)
        self.line(f"{name} = {text}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1


class Tile(NamedTuple):
    """An expression, and the axes that it spans. With none it is a scalar; otherwise it has every dimension."""

    text: str
    axes: frozenset[Axis] = frozenset()


def joined(text: str, *parts: Tile | None) -> Tile:
    """An expression in which the parts broadcast."""
    return Tile(text, frozenset().union(*(part.axes for part in parts if part)))


def grouped(text: str) -> str:
    return text if text.isidentifier() or text.isdigit() else f"({text})"


@dataclass
class Scope:
    """What is at hand at one place in the code."""

    values: dict[Value, Tile] = field(default_factory=dict)
    positions: dict[Axis, Tile] = field(default_factory=dict)
    #: The lanes that lie within an axis, and those in which a checked index is in range.
    masks: dict[Value | Axis, Tile] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)

    def without(self, axis: Axis) -> Scope:
        """The scope of a loop over an axis, which may be open already."""

        def current(tiles: dict[Any, Tile]) -> dict[Any, Tile]:
            return {key: tile for key, tile in tiles.items() if axis not in key.axes}

        return Scope(current(self.values), current(self.positions), current(self.masks), dict(self.names))


class Tiles:
    def __init__(
        self, code: Code, blocks: Mapping[Axis, str], index_type: torch.dtype, multiples: Mapping[Size, int]
    ) -> None:
        """`blocks` gives the size of each dimension, in order, and `multiples` a divisor of some sizes."""
        self.code, self.blocks, self.index_type = code, blocks, index_type
        self.order, self._multiples = list(blocks), multiples
        self.scope = Scope()

    def named(self, stem: str, tile: Tile) -> Tile:
        """Gives a name to a pure expression, once."""
        if grouped(tile.text) == tile.text:
            return tile
        if tile.text not in self.scope.names:
            self.scope.names[tile.text] = self.code.assign(stem, tile.text)
        return Tile(self.scope.names[tile.text], tile.axes)

    def shape(self, axes: frozenset[Axis]) -> str:
        return f"[{', '.join(block if axis in axes else '1' for axis, block in self.blocks.items())}]" if axes else "[]"

    def spread(self, tile: Tile, axes: frozenset[Axis]) -> Tile:
        if axes <= tile.axes:
            return tile
        return Tile(f"tl.broadcast_to({tile.text}, {self.shape(tile.axes | axes)})", tile.axes | axes)

    def lanes(self, axis: Axis) -> str:
        """0, 1, 2, ... along an axis's dimension."""
        text = formulas.cast(f"tl.arange(0, {self.blocks[axis]})", torch.int32, self.index_type)
        if len(self.order) == 1:
            return text
        return f"{text}[{', '.join(':' if other is axis else 'None' for other in self.order)}]"

    def size(self, size: Size) -> str:
        """Triton would read a literal just above 2**31 as unsigned."""
        return formulas.constant(size, torch.int64) if isinstance(size, int) and size >> 31 > 0 else self._code(size)

    def _code(self, size: Size) -> str:
        """Triton infers a divisor from a product. `tl.multiple_of` is lost on whatever folds to an argument."""
        divisor = None if isinstance(size, int) else self._multiples.get(size)
        return f"({sizes.code(size)} // {divisor} * {divisor})" if divisor else sizes.code(size)

    def place(self, axis: Axis, first: str | None, padded: bool = True) -> None:
        """Put a dense axis's block at a position."""
        lanes = self.lanes(axis) if first is None else f"{first} + {self.lanes(axis)}"
        position = self.scope.positions[axis] = Tile(self.code.assign("i", lanes), frozenset([axis]))
        if padded:
            self.scope.masks[axis] = self.named("mask", joined(f"{position.text} < {self.size(axis.extent)}", position))

    @contextmanager
    def loop(self, axis: Axis) -> Iterator[None]:
        """Open a loop over an axis, in a new scope. Ragged rows advance together, until the longest ends."""
        outer, step = self.scope, self.code.name("step")
        if axis.ragged:
            start, stop = (
                self._limit(limit, axis, is_start) for limit, is_start in zip(axis.limits, (True, False), strict=True)
            )
            count = self.named("count", joined(f"{stop.text} - {start.text}", start, stop))
            end = f"tl.max({count.text})" if count.axes else count.text
        else:
            end = self.size(axis.extent)
        self.scope = outer.without(axis)
        with self.code.block(f"for {step} in range(0, {end}, {self.blocks[axis]})"):
            if axis.ragged:
                offset = Tile(self.code.assign("offset", f"{step} + {self.lanes(axis)}"), frozenset([axis]))
                self.scope.positions[axis] = self.named("i", joined(f"{start.text} + {offset.text}", start, offset))
                self.scope.masks[axis] = self.named("mask", joined(f"{offset.text} < {count.text}", offset, count))
            else:
                self.place(axis, step)
            yield
        self.scope = outer

    def _limit(self, limit: Index, axis: Axis, is_start: bool) -> Tile:
        tile = self.index(limit)
        if not limit.terms and isinstance(limit.constant, int):
            tile = Tile(formulas.constant(limit.constant, self.index_type))
        elif loaded_in([limit]) or limit.bounds is None or not sizes.known_le(0, limit.bounds[0]):
            clamped = f"gk.clamp({tile.text}, {self.size(axis.extent)}).to({formulas.type_name(self.index_type)})"
            return self.named("start" if is_start else "stop", joined(clamped, tile))
        if is_start:
            return self.named("start", tile)
        return self.named("stop", joined(f"tl.minimum({tile.text}, {self.size(axis.extent)})", tile))

    def index(self, index: Index) -> Tile:
        atoms = [self._atom(atom) for atom, _ in index.terms]
        scales = [scale for _, scale in index.terms]
        parts = [
            a.text if scale == 1 else f"{a.text} * {self._code(scale)}" for a, scale in zip(atoms, scales, strict=True)
        ]
        if index.constant != 0 or not parts:
            parts.append(self._code(index.constant) if parts else self.size(index.constant))
        return joined(" + ".join(parts), *atoms)

    def _atom(self, atom: Atom) -> Tile:
        if isinstance(atom, Axis):
            return self.scope.positions[atom]
        if isinstance(atom, Divided):
            inner, divisor = self.index(atom.index), grouped(sizes.code(atom.divisor))
            return self.named("i", joined(f"{grouped(inner.text)} {'%' if atom.remainder else '//'} {divisor}", inner))
        tile = self.scope.values[atom.value]
        held = self.index_type if isinstance(atom.value.op, InRange) else atom.value.dtype
        wanted = torch.int64 if range_of(atom) is None else self.index_type
        return self.named("i", joined(formulas.cast(tile.text, held, wanted), tile))

    def conditions(self, axes: frozenset[Axis], guard: Value | None = None, address: Index | None = None) -> list[Tile]:
        """What must hold for a lane to take part: it is no padding, its guard is true and its address is valid."""
        keys: list[Value | Axis] = [axis for axis in self.order if axis in axes]
        keys += loaded_in([address] if address else [])
        found = [self.scope.masks[key] for key in keys if key in self.scope.masks]
        return list(dict.fromkeys(found + ([self.scope.values[guard]] if guard else [])))

    def mask(self, conditions: Sequence[Tile]) -> Tile | None:
        if not conditions:
            return None
        return self.named("mask", joined(" & ".join(condition.text for condition in conditions), *conditions))
