"""Prove a Program's use of memory safe, by replaying it and tracking which value each storage holds.

This shares no logic with the passes that plan memory, so that one mistake cannot hide in both.
It runs before `set_infer_shape`, which renames sizes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce

from gk_backend.base.errors import CompileError
from gk_backend.ir import ops
from gk_backend.ir.graph import Node
from gk_backend.kernel.scalar_ops import Access, Load, Reduction
from gk_backend.kernel.values import Nest, Store, Value, reachable
from gk_backend.program.steps import Alloc, Call, Copy, Free, Launch, Piece, Program, Reuse, Step, View
from gk_backend.symbolic import sizes
from gk_backend.symbolic.sizes import Size


class UnsafeProgram(CompileError):
    """A program could read the wrong value, or write where it must not."""


@dataclass(eq=False)
class _Storage:
    name: str
    holds: str | None  # the value that was last written there
    writable: bool
    pieces: list[_Tensor] = field(default_factory=list)
    whole: _Tensor | None = None  # of a piece


@dataclass(frozen=True)
class _Tensor:
    node: Node
    storage: _Storage
    means: str  # the value that a reader expects in the storage
    offset: Size = 0
    #: Where a library call's result may be a view, all that it may be a view of.
    borrows: tuple[_Tensor, ...] = ()


def check(program: Program) -> None:
    """Raise UnsafeProgram, naming the first step at fault."""
    replay = _Replay(program)
    for number, step in enumerate([*program.steps, None]):
        try:
            replay.finish() if step is None else replay.run(step)
        except UnsafeProgram as error:
            where = "its end" if step is None else f"step {number}"
            raise UnsafeProgram(f"{program.name} is unsafe at {where}: {error}\n{program.dump()}") from None


def _demand(condition: object, complaint: str) -> None:
    if not condition:
        raise UnsafeProgram(complaint)


def _demand_intact(name: str, tensor: _Tensor) -> None:
    holds = tensor.storage.holds
    _demand(holds is not None, f"{name} is read before it is written")
    _demand(holds == tensor.means, f"{name} is still needed, but {holds} has overwritten it")


class _Replay:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.tensors: dict[str, _Tensor] = {}
        self.freed: set[str] = set()
        self.items: dict[tuple[str, int], _Tensor] = {}
        for node in (*program.inputs, *program.constants):
            self.tensors[node.name] = _Tensor(
                node, _Storage(node.name, node.name, node.name in program.writes), node.name
            )

    def run(self, step: Step) -> None:
        match step:
            case Alloc(node):
                self.tensors[node.name] = _Tensor(node, _Storage(node.name, None, True), node.name)
            case Piece(node, base, offset):
                self.piece(node, self.find(base), offset)
            case View(node, base, offset):
                whole = self.find(base)
                start = sizes.add(whole.offset, offset)
                self.tensors[node.name] = _Tensor(node, whole.storage, whole.means, start, whole.borrows)
            case Reuse(node, base, as_is, if_alone):
                if if_alone:
                    self.borrow(self.find(base).storage, as_is)
                self.reuse(node, self.read(base) if as_is else self.find(base), as_is)
            case Call(node, operands):
                self.call(node, operands)
            case Launch(unit) if unit.kernel.staged:
                self.launch_in_tiles(step)
            case Launch():
                self.launch(step)
            case Copy(destination, source):
                self.write(self.find(destination), self.read(source).means)
            case Free(names):
                for name in names:
                    self.find(name)
                    self.freed.add(name)

    def finish(self) -> None:
        for name, value in self.program.writes.items():
            holds = self.tensors[name].storage.holds
            _demand(holds == self.tensors[value].means, f"the input {name} holds {holds} instead of {value}")
        for name in self.program.outputs:
            # An input that the program changes is returned with its new value, and so are its views.
            tensor = self.find(name)
            for each in (tensor, *tensor.borrows):
                if each.means not in self.program.writes:
                    _demand_intact(name, each)

    def find(self, name: str) -> _Tensor:
        _demand(name in self.tensors, f"{name} is used before it is defined")
        _demand(name not in self.freed, f"{name} is used after it is freed")
        return self.tensors[name]

    def read(self, name: str) -> _Tensor:
        tensor = self.find(name)
        for each in (tensor, *tensor.borrows):
            _demand_intact(name, each)
        return tensor

    def write(self, tensor: _Tensor, value: str) -> None:
        _demand(tensor.storage.writable, f"{value} overwrites {tensor.storage.name}, which is not the program's own")
        tensor.storage.holds = value
        if (whole := tensor.storage.whole) and all(piece.storage.holds for piece in whole.storage.pieces):
            _demand(
                _covered(whole) == whole.node.shape[whole.node.op_as(ops.Joined).axis],
                f"the pieces of {whole.node.name} do not fill it",
            )
            self.write(whole, whole.means)

    def piece(self, node: Node, whole: _Tensor, offset: Size) -> None:
        """It counts as a storage of its own, once it is known to start where the piece before it ends."""
        axis, strides = whole.node.op_as(ops.Joined).axis, whole.node.strides or ()
        fits = node.strides == strides and offset == sizes.mul(_covered(whole), strides[axis])
        _demand(fits, f"{node.name} is not the next piece of {whole.node.name}")
        self.tensors[node.name] = _Tensor(node, _Storage(node.name, None, True, whole=whole), node.name)
        whole.storage.pieces.append(self.tensors[node.name])

    def borrow(self, storage: _Storage, as_is: bool) -> None:
        _demand(self.tensors[storage.name].node.is_lent, f"{storage.name} is not lent to the program")
        _demand(not as_is, f"new memory would not have the contents of {storage.name}")
        storage.writable = True

    def reuse(self, node: Node, old: _Tensor, as_is: bool) -> None:
        fits = (node.device, node.dtype.itemsize, _extent(node)) == (
            old.node.device,
            old.node.dtype.itemsize,
            _extent(old.node),
        )
        if old.means in self.program.writes:
            fits &= node.shape == old.node.shape and _steps(node) == _steps(old.node)
        _demand(
            fits and (node.dtype == old.node.dtype or not as_is), f"{node!r} does not fit the memory of {old.node!r}"
        )
        self.tensors[node.name] = _Tensor(node, old.storage, node.name, old.offset)
        if as_is:
            self.write(old, node.name)

    def call(self, node: Node, operands: tuple[str, ...]) -> None:
        if isinstance(node.op, ops.TupleGetItem):
            results = self.find(operands[0])
            item = _Tensor(
                node, _Storage(node.name, node.name, results.storage.writable), node.name, 0, results.borrows
            )
            self.tensors[node.name] = self.items.setdefault((operands[0], node.op.index), item)
            return
        given = [self.read(name) for name in operands]
        if isinstance(node.op, ops.Extern) and node.op.overwrites is not None:
            changed = given[node.op.overwrites]
            shared = sum(tensor.storage is changed.storage for tensor in given) > 1
            _demand(not shared, f"{node.name} overwrites {changed.node.name}, which it also reads as another operand")
            self.write(changed, node.name)
        aliases = node.aliases
        borrows = {id(each): each for tensor in given for each in (tensor, *tensor.borrows) if aliases}
        # A plan may be kept for later calls.
        storage = _Storage(node.name, node.name, writable=not aliases and not isinstance(node.op, ops.Plan))
        self.tensors[node.name] = _Tensor(node, storage, node.name, 0, tuple(borrows.values()))

    def launch_in_tiles(self, step: Launch) -> None:
        """Its stages run at their own pace, so none of its results shares memory with another operand."""
        for name in step.reads:
            self.read(name)
        for name in step.writes:
            target, others = self.find(name), [self.find(other) for other in step.buffers if other != name]
            shared = any(each.storage is target.storage for other in others for each in (other, *other.borrows))
            _demand(not shared, f"the stages of one launch race on {target.storage.name}")
            self.write(target, target.means)

    def launch(self, step: Launch) -> None:
        nests, tensors = step.unit.kernel.nests, [self.find(name) for name in step.buffers]
        for nest in nests:
            updated = [store.access.slot for store in nest.stores if store.combiner]
            for slot in (*(load.slot for load in nest.loads()), *updated):
                self.read(step.buffers[slot])
        for nest in nests:
            for store in nest.stores:
                target = tensors[store.access.slot]
                aliased = {
                    slot
                    for slot, tensor in enumerate(tensors)
                    if any(each.storage is target.storage for each in (tensor, *tensor.borrows))
                }
                for other in nests:
                    written = {each.access.slot for each in other.stores} & aliased
                    loaded = {load.slot for load in other.loads()} & aliased
                    where = target.storage.name
                    _demand(other is nest or not (written | loaded), f"two parts of one launch race on {where}")
                    _demand(written <= {store.access.slot}, f"two outputs of one kernel are written to {where}")
                    for slot in loaded:
                        _check_overlap(nest, store, target, slot, tensors[slot])
                        if step.unit.machine.is_gpu:
                            _check_inner_reductions(nest, store, slot, tensors[slot].node.name)
                self.write(target, target.means)


def _covered(whole: _Tensor) -> Size:
    """How far its pieces reach along the joined axis."""
    axis = whole.node.op_as(ops.Joined).axis
    return reduce(sizes.add, (piece.node.shape[axis] for piece in whole.storage.pieces), 0)


def _extent(node: Node) -> Size | None:
    return None if node.strides is None else sizes.span(node.shape, node.strides)


def _steps(node: Node) -> list[Size]:
    return [stride for extent, stride in zip(node.shape, node.strides or (), strict=False) if extent != 1]


def _check_overlap(nest: Nest, store: Store, target: _Tensor, slot: int, source: _Tensor) -> None:
    """Each element must be read by the one thread that overwrites it, and before it does so."""
    name, address = source.node.name, store.access.address
    _demand(store.combiner is None, f"a scatter reads {name} while it updates that memory")
    same_origin = (source.offset, source.node.dtype.itemsize) == (target.offset, target.node.dtype.itemsize)
    same_origin &= source.storage is target.storage
    _demand(address.axes.issuperset((*nest.owner, *store.axes)), f"several threads store to one element of {name}")
    for sink in nest.stores:
        for load, in_sweep, spread in _loads_for(sink, nest, store):
            if load.slot == slot:
                _demand(same_origin and load.address == address, f"{name} is read at another address than is written")
                _demand(not spread, f"{name} is broadcast, so several threads read an element that one overwrites")
                _demand(not in_sweep or set(sink.axes) == set(store.axes), f"another sweep reads {name}")


def _check_inner_reductions(nest: Nest, store: Store, slot: int, name: str) -> None:
    """Triton keeps no table of results, so it repeats a reduction in each step of the loops around it."""
    dense = {axis for axis in nest.inner if not axis.ragged}
    for total in nest.values:
        if isinstance(total.op, Reduction) and total.axes & dense and set(total.reduced) & set(store.axes):
            slots = {value.access.slot for value in reachable([total]) if isinstance(value.op, Load)}
            _demand(slot not in slots, f"a reduction may read {name} again after part of it is overwritten")


def _loads_for(sink: Store, nest: Nest, store: Store) -> Iterator[tuple[Access, bool, bool]]:
    """Each load that a sink needs; whether it runs in the sink's own loops; and whether it feeds wider work."""
    owner, covered = set(nest.owner), store.access.address.axes
    pending: list[tuple[Value, bool, bool]] = [(value, True, False) for value in sink.operands]
    seen = set(pending)
    while pending:
        value, in_sweep, spread = pending.pop()
        if value.reduced and value.axes <= owner:
            in_sweep = spread = False  # it is complete before any store runs
        spread |= not value.axes <= covered
        if isinstance(value.op, Load):
            yield value.access, in_sweep, spread
        fresh = {(operand, in_sweep, spread) for operand in value.operands} - seen
        seen |= fresh
        pending += fresh
