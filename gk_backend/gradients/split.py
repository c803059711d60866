"""Split a joint graph into forward and backward.

PyTorch's partitioner proposes what to save, with the hints of `recompute.py`. It heeds no hint under a checkpoint or
a memory budget, so the rules of `reads.py` and `repeats.py` are enforced here, on whatever it proposes.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from torch import fx

from gk_backend.base.options import Options
from gk_backend.compat import operators, partitioner, patches, symbols
from gk_backend.compat.traced import ancestors
from gk_backend.frontend.importer import LENT
from gk_backend.gradients.cheap_values import without_cheap_values
from gk_backend.gradients.dropout import seed_dropouts
from gk_backend.gradients.extras import read_extras, stop_reading_extras
from gk_backend.gradients.joint import Joint, is_tensor, is_view, maker, outputs_of, reads_a_size, tensors
from gk_backend.gradients.names import Namer, add_names, names_of
from gk_backend.gradients.reads import Readable, save_copies, whole_of
from gk_backend.gradients.recompute import advise
from gk_backend.gradients.repeats import branches, pin_originals, pin_repeats, repeat_exactly
from gk_backend.gradients.saved_images import save_channels_last
from gk_backend.gradients.unused import Reach
from gk_backend.pipeline.driver import is_too_large

#: The key of the `Findings` in the `meta` of a forward graph.
FINDINGS = "graphkernel_findings"


class Findings(NamedTuple):
    reach: Reach
    read_results: tuple[int, ...]  # the outputs that the formulas of backward read
    writes_in_backward: bool
    is_too_large: bool


def partition(
    module: fx.GraphModule, inputs: Any, options: Options, **settings: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """AOTAutograd's `partition_fn`."""
    patches.TRAINING.require()
    graph, count = module.graph, settings["num_fwd_outputs"]
    partitioner.rename_size_inputs(graph)
    seed_dropouts(graph, options, ancestors(outputs_of(graph)[:count]))
    joint = Joint(graph, count)
    reach = Reach.of(joint)
    if read_extras(joint):
        joint = Joint(graph, count)
    for position, node in enumerate(joint.inputs):
        add_names(node, f"input {position}")
    Namer().name([node for node in graph.nodes if node in joint.forward], ancestors(joint.results))
    readable = Readable(joint)
    read = {whole_of(operand) for node in joint.backward if tensors(node) for operand in node.all_input_nodes}
    results = enumerate(outputs_of(graph)[:count])
    read_results = tuple(at for at, node in results if isinstance(node, fx.Node) and whole_of(node) in read)
    findings = Findings(reach, read_results, bool(joint.backward_writes), too_large := is_too_large(module))
    if not too_large:
        for staying, replaced in partitioner.merge_duplicates(module, apart=joint.backward):
            add_names(staying, *names_of(replaced))
            readable.note_merge(staying, replaced)
        advise(Joint(graph, count), readable, options)
    if static := settings.get("static_lifetime_input_indices"):
        # The partitioner takes it that saving a parameter costs nothing.
        free = [position for position, node in enumerate(joint.inputs) if node in readable]
        settings["static_lifetime_input_indices"] = sorted({*static} & {*free})
    copied: set[str] = set()
    private: set[str] = set()
    settle = partial(_settled, count=count, readable=readable, options=options, copied=copied, private=private)
    with partitioner.amending(settle):
        forward, backward = (partitioner.default_partition if too_large else partitioner.min_cut)(
            module, inputs, **settings
        )
    stop_reading_extras(backward.graph)
    save_copies(forward.graph, backward.graph, count, copied)
    for node in backward.graph.find_nodes(op="placeholder"):
        if node.name in copied or node.name in private:
            node.meta = {**node.meta, LENT: True}
    # The partitioner leaves forward's draws in backward too, where they would only advance the generator.
    backward.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    save_channels_last(forward.graph, backward.graph, count, options)
    forward.meta[FINDINGS] = findings
    for half in forward, backward:
        half.recompile()
    return forward, backward


def _settled(
    graph: fx.Graph,
    proposed: list[fx.Node],
    count: int,
    readable: Readable,
    options: Options,
    copied: set[str],
    private: set[str],
) -> list[fx.Node]:
    """The values to save. The names of those that need a copy go into `copied`, and of private ones into `private`."""
    joint = Joint(graph, count)
    # A higher derivative needs the program's own values: not cos(x) for sin(x), nor a float turned into a tensor.
    own = (node for node in proposed if not is_tensor(node) or node in joint.forward)
    stops = {_unviewed(node, readable) for node in own if not symbols.stands_for_a_float(node)}
    saved, repeated = _cut(joint, stops)
    if replacements := readable.replacements(saved, repeated):
        saved, repeated = _cut(joint, {node for node in saved if node in readable} | replacements)
    if (kept := without_cheap_values(joint, saved, repeated, readable, options)) != saved:
        joint = Joint(graph, count)
        saved, repeated = _cut(joint, kept)
    unseeded = repeated | (joint.backward - joint.seeded.keys())
    pinned = pin_repeats([node for node in graph.nodes if node in repeated or node in joint.backward], unseeded)
    pin_originals(joint.forward, pinned & joint.backward)
    copied.update(node.name for node in saved if is_tensor(node) and node not in readable)
    private.update(node.name for node in saved if is_tensor(node) and readable.is_private(node))
    others = {node for node in proposed if not is_tensor(node)}
    return [node for node in graph.nodes if node in saved or node in others]


def _unviewed(node: fx.Node, readable: Readable) -> fx.Node:
    """A view is cheap to make again. Its base has the version counter, and serves any view that a stage takes."""
    whole = whole_of(node)
    return whole if whole in readable and not partitioner.is_unchecked(node) else node


def _cut(joint: Joint, stops: set[fx.Node]) -> tuple[set[fx.Node], set[fx.Node]]:
    """Walk back from the gradients to `stops`, or to what cannot be repeated. Gives the saved and the repeated."""
    needed = {node for node in (*joint.gradients, *joint.backward_writes) if isinstance(node, fx.Node)}
    inputs, saved, repeated = set(joint.inputs), set(), set()
    compared: set[fx.Node] = set()
    for node in reversed(joint.graph.nodes):
        if node not in needed:
            continue
        if node in stops or node in inputs or (node in joint.forward and _must_be_saved(node, node in compared)):
            saved.add(node)
            continue
        needed.update(node.all_input_nodes)
        if node in joint.forward:
            repeated.add(node)
        if node in compared or branches(node):
            compared.update(operand for operand in node.all_input_nodes if operand not in joint.seeded)
    return saved, repeated


def _must_be_saved(node: fx.Node, is_compared: bool) -> bool:
    if not is_tensor(node):
        return reads_a_size(node)
    source = maker(node)
    if operators.draws(source) or partitioner.defines_a_size(source):
        return True
    # What a custom function keeps on its `ctx` is not checked for changes.
    if not is_view(node) and any(
        each.op == "placeholder" and partitioner.is_unchecked(each) for each in _whole(source)
    ):
        return True
    return is_compared and not repeat_exactly(source)


def _whole(node: fx.Node) -> list[fx.Node]:
    return [whole_of(operand) for operand in node.all_input_nodes]
