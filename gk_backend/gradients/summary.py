"""What tracing finds out about a training graph. It is cached with forward and backward."""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from gk_backend.compat import partitioner
from gk_backend.compat.ambient import Ambient, Autocast, traced_backward_autocast
from gk_backend.compat.aot_node import Calling, input_items
from gk_backend.compat.custom_functions import has_custom_function, is_one_function
from gk_backend.compat.operators import calls_foreign_code
from gk_backend.frontend.linearity import has_nonlinear_backward
from gk_backend.gradients.joint import outputs_of
from gk_backend.gradients.links import Link, find_links, repeated_results
from gk_backend.gradients.names import Names, names_of
from gk_backend.gradients.signature import Signature
from gk_backend.gradients.split import FINDINGS
from gk_backend.gradients.unused import Reach


@dataclass(frozen=True)
class Summary:
    signature: Signature
    saved: tuple[Names, ...]
    saved_inputs: frozenset[int]  # as they are, under a version check
    reach: Reach
    links: tuple[Link, ...]
    #: The results that eager saves. A gradient that is computed from one has a derivative by it.
    saved_results: tuple[int, ...]
    ambient: Ambient
    #: The state under which backward was traced. None if the graph has no custom function.
    autocast: Autocast | None
    #: Whether other passes would hand parts of a gradient to code that needs the whole.
    splits_a_gradient: bool
    #: Whether backward has only PyTorch's own formulas, so that any part of it can be left out.
    can_be_pruned: bool


def summarise(module: fx.GraphModule, forward: fx.GraphModule, calling: Calling) -> Summary | str:
    """A sentence, if the graph cannot be traced again."""
    inputs = [node for node in forward.graph.find_nodes(op="placeholder") if partitioner.is_primal(node)]
    inputs = inputs[calling.tokens :]
    values = [node.meta.get("val") for node in inputs]
    if len(values) != len(items := input_items(module)):
        return "it takes tensor subclasses, or writes to an input that overlaps another"
    if (findings := forward.meta[FINDINGS]).writes_in_backward:
        return "its backward pass writes to an input"
    if (signature := Signature.of(values, items, calling.requires_grad)) is None:
        return "it takes an input that is neither a plain tensor nor a size"
    saved = outputs_of(forward.graph)[calling.result_count :]
    checked = {node for node in saved if not partitioner.is_unchecked(node)}
    autocast = traced_backward_autocast() if has_custom_function(module) else None
    results = {at - calling.tokens for at in findings.read_results} & {*calling.differentiable} & {*calling.seeded}
    # A call's inputs are the node's only if the module has no state.
    has_state = len(items) > len(module.graph.find_nodes(op="placeholder"))
    written = [at for at in calling.seeded if at < len(calling.written) and not has_state]
    return Summary(
        signature=signature,
        saved=tuple(map(names_of, saved)),
        saved_inputs=frozenset(at for at, node in enumerate(inputs) if node in checked),
        reach=findings.reach,
        links=find_links(forward.graph, calling, [*written, *calling.differentiable]),
        saved_results=tuple(sorted(results - repeated_results(forward.graph, calling))),
        ambient=Ambient.now(),
        autocast=autocast,
        splits_a_gradient=has_nonlinear_backward(module) and not is_one_function(module),
        can_be_pruned=autocast is None and not (calling.tokens or findings.is_too_large or calls_foreign_code(module)),
    )
