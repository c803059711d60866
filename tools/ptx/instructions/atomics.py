"""Atomics. Lanes that name the same address take turns."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ptx.formats import Array, bits_in, decoded, encoded, flushed
from ptx.instructions.accesses import ACCESS_FLAGS
from ptx.instructions.bits import LOGIC
from ptx.memory import SPACES
from ptx.syntax import Instruction, listed
from ptx.warp import Warp, handles

COMBINERS: dict[str, Callable[[Array, Array], Array]] = {**LOGIC, "add": np.add, "min": np.minimum, "max": np.maximum}


def _turns(addresses: Array) -> list[Array]:
    """Positions, in groups that hold no address twice."""
    order = np.argsort(addresses, kind="stable")
    rank = np.arange(len(order)) - np.searchsorted(addresses[order], addresses[order])
    return np.split(order[np.argsort(rank, kind="stable")], np.cumsum(np.bincount(rank))[:-1])


@handles("atom red", ACCESS_FLAGS + "noftz exch cas " + " ".join(COMBINERS))
def _atomic(warp: Warp, op: Instruction) -> None:
    targets, where, *operands = op.operands if op.name == "atom" else ([], *op.operands)
    kind, lanes, bits = op.types[0], warp.active(), bits_in(op.types[0])
    given = [np.stack([warp.each(part, f"b{bits}")[lanes] for part in listed(each)], 1) for each in operands]
    memory, index = warp.reach(op, op.flag(SPACES), where, lanes, bits, given[0].shape[1])
    seen = np.empty_like(given[0])
    for turn in _turns(index[:, 0]):
        old = seen[turn] = memory[index[turn]]
        new = given[-1][turn]
        if "cas" in op.flags:
            new = np.where(old == given[0][turn], new, old)
        elif kind == "f32" and "shared" not in op.flags:  # in global memory, this add flushes subnormals
            new = encoded(flushed(flushed(decoded(old, kind)) + flushed(decoded(new, kind))), kind)
        elif "exch" not in op.flags:
            new = encoded(COMBINERS[op.flag(COMBINERS)](decoded(old, kind), decoded(new, kind)), kind)
        memory[index[turn]] = new
    for target, value in zip(listed(targets), seen.T, strict=False):
        warp.set_active(target, value)
