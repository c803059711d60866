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
_CHANGES = "append", "extend", "insert", "pop", "remove", "clear", "reverse", "update", "add_module", "setattr"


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
    is_settled = passes >= FEWEST_PASSES and _is_settled(tx.stack[places[0]])
    return is_settled and not (_holds_an_iterator(tx) or _may_change_its_layers(tx))


def _may_change_its_layers(tx: Any) -> bool:
    """Whether the body stores an item or changes a list, in anything that the frame has not made itself."""
    (first,) = _loops(tx)
    last = max(at for at, each in enumerate(tx.instructions) if each.target is first)
    body, own = tx.instructions[tx.indexof[first] : last], _plain_containers(tx)
    for at, each in enumerate(body):
        calls_a_change = each.opname in ("LOAD_METHOD", "LOAD_ATTR", "LOAD_GLOBAL") and each.argval in _CHANGES
        if calls_a_change and body[at - 1].argval not in own:
            return True
        if each.opname in ("STORE_SUBSCR", "DELETE_SUBSCR") and body[at - 2].argval not in own:
            return True
    return False


def _plain_containers(tx: Any) -> list[str]:
    """The names of tensors, and of lists and dicts of them, such as one that collects each layer's result."""

    def is_plain(value: Any) -> bool:
        items = vars(value).get("items")
        items = list(items.values()) if isinstance(items, dict) else items
        return value.is_tensor() or (isinstance(items, list) and all(each.realize().is_tensor() for each in items))

    return [name for name, value in tx.symbolic_locals.items() if is_plain(value.unwrap())]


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
