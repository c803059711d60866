"""Where a Dynamo graph is cut, because AOTAutograd would get the whole of it wrong.

Between the pieces the program runs as in eager. So the allocator and autograd see the streams that it chose, and a
tensor that passes from piece to piece has a place of its own in autograd's graph.
"""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any, Literal

import torch
from torch import fx

from gk_backend.compat import autograd, custom_functions, streams, traced
from gk_backend.frontend.linearity import has_nonlinear_backward, is_nonlinear
from gk_backend.pipeline.aliases import Aliases, renamed_views

#: Only a piece that computes is compiled. State, such as autocast's, must outlast any one piece.
Job = Literal["steer", "compute", "set state"]
#: In the `meta` of a piece's result that only other pieces see.
PRIVATE = "is_private"
_COMPUTED = torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, tuple, list
#: These need to see every use of a tensor, or wrap tensors in what a backend cannot take.
_SPANS_PIECES = re.compile(r"functorch\.(?!autograd_function)|_dual|hook|retain_grad|autograd\.(grad|backward)$")


def must_be_cut(module: fx.GraphModule) -> bool:
    calls, aliases = _calls(module), Aliases(module)
    if uses_streams(module) or any(map(_loses_its_gradient, calls)) or _first_uses(_unlinkable(module, aliases)):
        return True
    if renamed_views(module) or any(map(aliases.is_tangled, calls)):
        return True
    # Left whole, these are right in an ordinary backward pass, and raise an error in any other.
    is_mixed = any(map(_runs_in_eager, calls)) or bool(_starts(module, aliases) - {*calls[:1]})
    return is_mixed and not spans_pieces(module)


def pieces(module: fx.GraphModule) -> Iterator[tuple[int | None, Job, list[fx.Node]]]:
    """The stream, the job and the calls of each."""
    calls, aliases = _calls(module), Aliases(module)
    starts = _starts(module, aliases)
    stretch = dict(zip(calls, accumulate(int(node in starts) for node in calls), strict=True))
    for (stream, job, _), nodes in groupby(calls, lambda x: (streams.stream_number(x), _job(x, aliases), stretch[x])):
        yield stream, job, list(nodes)


def spans_pieces(module: fx.GraphModule) -> bool:
    calls = (node for node in _calls(module) if not custom_functions.is_hook(node))
    return any(_SPANS_PIECES.search(_full_name(node)) for node in calls)


def _calls(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op.startswith("call_")]


def _full_name(node: fx.Node) -> str:
    return f"{getattr(node.target, '__module__', '')}.{getattr(node.target, '__name__', node.target)}"


def _job(node: fx.Node, aliases: Aliases) -> Job:
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    is_hook = custom_functions.is_hook(node)  # it must see the uses of its tensor in every piece
    if is_hook or _steers(node) or _loses_its_gradient(node) or _runs_in_eager(call) or aliases.is_tangled(node):
        return "steer"
    values = map(traced.value, (node, *node.all_input_nodes))
    return "compute" if any(isinstance(value, _COMPUTED) for value in values) else "set state"


# Streams


def uses_streams(module: fx.GraphModule, around: int | None = None) -> bool:
    """`around` is the stream on which the module is called."""
    return any(streams.stream_number(node) not in (None, around) or _steers(node) for node in _calls(module))


def has_streams_of_its_own(value: Any, caller: fx.Node) -> bool:
    return isinstance(value, fx.GraphModule) and uses_streams(value, streams.stream_number(caller))


def _steers(node: fx.Node) -> bool:
    return streams.handles_a_stream(node) or any(has_streams_of_its_own(body, node) for body in _bodies(node))


def _bodies(node: fx.Node) -> list[fx.GraphModule]:
    held = (held_by(operand) for operand in node.all_input_nodes if operand.op == "get_attr")
    return [value for value in held if isinstance(value, fx.GraphModule)]


def held_by(node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


# Gradients


def _loses_its_gradient(node: fx.Node) -> bool:
    """A new leaf that is returned; or a custom function that returns a view, which is rebuilt without it."""
    if node.kwargs.get("requires_grad") is True:
        return any(user.op == "output" for user in node.users)
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    if not custom_functions.is_custom_function(call):
        return False
    results = (tensor for tensor in traced.tensors([call]) if tensor.requires_grad)
    viewed = traced.storages_of(*results) & traced.storages_of(*call.all_input_nodes)
    return bool(viewed and viewed & traced.storages_of(*traced.results(node.graph)))


def _runs_in_eager(call: fx.Node) -> bool:
    return is_nonlinear(call) and not custom_functions.is_entered_once(call)


def _starts(module: fx.GraphModule, aliases: Aliases) -> set[fx.Node]:
    """The calls that begin a piece. A backward that is not linear has one to itself, and so gets a whole gradient."""
    calls = _calls(module)
    alone = {node for node in calls if is_nonlinear(node)}
    inside = alone | {user for node in alone for user in node.users if user.target is operator.getitem}
    after = (node for earlier, node in pairwise(calls) if earlier in inside and node not in inside)
    hides_one = any(has_nonlinear_backward(body) for node in calls for body in _bodies(node))
    whole = _visible(module) if hides_one or autograd.is_compiled() else _unlinkable(module, aliases)
    return {*alone, *after, *_first_uses(whole)}


def _unlinkable(module: fx.GraphModule, aliases: Aliases) -> list[fx.Node]:
    """The results that no link of `gradients/links.py` can tie to their later uses."""
    visible, results = _visible(module), traced.results(module.graph)
    if not visible:
        return []
    inputs = traced.tensors(module.graph.find_nodes(op="placeholder"))
    counts, written = Counter(traced.storages(inputs)), traced.storages(filter(traced.is_written, inputs))
    if not all(map(traced.is_plain, [*inputs, *traced.tensors(results)])) or any(counts[each] > 1 for each in written):
        return visible
    viewed = aliases.viewed_views()
    return [node for node in visible if id(traced.value(node)) in viewed]


def _visible(module: fx.GraphModule) -> list[fx.Node]:
    """The results whose gradients the program may read, under each of their names."""
    made = (x for x in traced.results(module.graph) if x.op != "placeholder" and not x.meta.get(PRIVATE))
    values = {id(traced.value(node)) for node in made if traced.has_gradient(node)}
    return [node for node in _calls(module) if id(traced.value(node)) in values]


def _first_uses(results: Sequence[fx.Node]) -> set[fx.Node]:
    uses = ([user for user in result.users if _passes_a_gradient_to(result, user)] for result in results)
    return {min(users) for users in uses if users}


def _passes_a_gradient_to(result: fx.Node, user: fx.Node) -> bool:
    """A write to the result itself comes before the gradient that the program can read."""
    if user.target is operator.setitem:
        return user.args[0] is not result
    return user.op != "output" and traced.has_gradient(user) and traced.value(user) is not traced.value(result)
