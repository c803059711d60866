"""Go on after a graph break in a loop over layers, where Dynamo would give up the frame and compile each layer alone.

Dynamo can resume from an iterator over a tuple. So the loop's own iterator is traded for one over what is left.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch._dynamo.variables import VariableTracker

from gk_backend.compat import patches

#: A call that has passed this often without a break does not break in every layer. Those are better compiled once.
FEWEST_PASSES = 2
#: Each break nests the rest of the loop one call deeper.
MOST_STEPS = 256


@contextmanager
def resuming() -> Iterator[None]:
    def is_stuck(maybe_has_backedge: Any, tx: Any) -> bool:
        return maybe_has_backedge(tx) and not _can_resume(tx)

    def compile_so_far(compile_subgraph: Any, output: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        for frame in _looping(tx) if _can_resume(tx) else ():
            (at,) = _iterators(frame)
            for builtin in tuple, iter:
                frame.stack[at] = VariableTracker.build(tx, builtin).call_function(tx, [frame.stack[at]], {})
        return compile_subgraph(output, tx, *args, **kwargs)

    with patches.IS_IN_A_LOOP.replaced(is_stuck), patches.COMPILE_SO_FAR.replaced(compile_so_far):
        yield


def _can_resume(tx: Any) -> bool:
    return bool(frames := _looping(tx)) and all(map(_is_over_layers, frames))


def _looping(tx: Any) -> list[Any]:
    return [frame for frame in _frames(tx) if _loops(frame)]


def _frames(tx: Any) -> list[Any]:
    """A frame and its callers."""
    return [] if tx is None else [tx, *_frames(tx.parent)]


def _loops(tx: Any) -> set[Any]:
    """The first instruction of each loop around the current one."""
    here = tx.indexof.get(tx.current_instruction, -1)
    targets = (later.target for later in tx.instructions[here:] if later.target is not None)
    return {target for target in targets if tx.indexof[target] <= here}


def _is_over_layers(tx: Any) -> bool:
    if len(_loops(tx)) != 1 or len(places := _iterators(tx)) != 1:
        return False
    log, here = tx.speculation_log, (tx.f_code.co_filename, tx.lineno, tx.instruction_pointer - 1)
    calls = ((entry.filename, entry.lineno, entry.instruction_pointer) for entry in log.entries[: log.index])
    passes = sum(call == here for call in calls) - 1
    return passes >= FEWEST_PASSES and _is_settled(tx.stack[places[0]]) and not _holds_an_iterator(tx)


def _holds_an_iterator(tx: Any) -> bool:
    """Whether the program could reach one by a name. It may be the loop's, which the trade would use up."""
    held = [[*frame.symbolic_locals.values()] for frame in _frames(tx)]
    held += [[*attributes.values()] for attributes in tx.output.side_effects.store_attr_mutations.values()]
    reached: list[Any] = []
    VariableTracker.visit(reached.append, held)
    return any(map(_is_iterator, reached))


def _iterators(tx: Any) -> list[int]:
    return [at for at, value in enumerate(tx.stack) if _is_iterator(value)]


def _is_iterator(value: Any) -> bool:
    kinds = {kind.__name__ for kind in type(value).__mro__}
    return not kinds.isdisjoint({"IteratorVariable", "LocalGeneratorObjectVariable"})


def _is_settled(iterator: Any) -> bool:
    """Whether it does nothing but give items, which are few and are known by now. Only layers are sure to stay."""
    match type(iterator).__name__:
        case "RangeIteratorVariable":
            return iterator.len <= MOST_STEPS
        case "TupleIteratorVariable":
            return len(iterator.items) <= MOST_STEPS
        case "DictValuesIterator" | "DictItemsIterator":
            rest = [entry[1] if isinstance(entry, tuple) else entry for entry in copy(iterator._iter)]
            return len(rest) <= MOST_STEPS and all(map(_is_layer, rest))
        case "ListIteratorVariable":
            return len(iterator.items) <= MOST_STEPS and all(map(_is_layer, iterator.items))
        case "ZipVariable":  # `iterables` in torch 2.11
            return all(map(_is_settled, getattr(iterator, "iterables", None) or iterator.iterable.items))
        case "LocalGeneratorObjectVariable" if iterator.get_code() is patches.ENUMERATE.get().__code__:
            return all(_is_settled(each) for each in iterator.inline_tracer.stack if _is_iterator(each))
    return False


def _is_layer(item: Any) -> bool:
    return isinstance(getattr(item.realize(), "value", None), torch.nn.Module)
