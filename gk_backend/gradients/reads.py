"""Backward reads only what eager saves too, under the same version check, and memory that is private to the graph.

Programs rely on that. `memory[ids]` saves only `ids`, so `memory` may be updated before backward:

    forward:  m = memory[ids]; save memory, ids          forward:  save memory.clone(), ids      or:  save m
    backward: memory[ids].T @ grad                ->     whichever is smaller
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from gk_backend.compat import partitioner, symbols
from gk_backend.gradients.joint import Joint, base_of, is_tensor, is_view, maker, outputs_of, packet, tensors

aten = torch.ops.aten

#: Each shows every element of its operand.
WHOLE_VIEWS = {
    *(aten.alias, aten.detach, aten.view, aten.t, aten.transpose, aten.permute),
    *(aten.squeeze, aten.unsqueeze, aten.expand),
}


class Readable:
    """The values that can be saved as they are. It must be made before duplicates are merged."""

    def __init__(self, joint: Joint) -> None:
        self._joint = joint
        readers = set(joint.backward)
        for node in reversed(joint.graph.nodes):
            if _is_repeated_by_eager(node, readers, joint):
                readers.add(node)
        read = {operand for reader in readers if tensors(reader) for operand in reader.all_input_nodes}
        # The gradient of a tensor subclass may hold a part of it, such as the offsets of a jagged tensor.
        read.update(joint.forward.intersection(joint.gradients))
        self._eager_saves = {whole_of(node) for node in read - readers if partitioner.checkpoint_of(node) is None}
        self._written_in_backward = {write.args[0] for write in joint.backward_writes}
        visible = (node for end in (*joint.inputs, *joint.results) for node in (end, base_of(end)))
        self._visible = {storage for node in visible for storage in partitioner.storages(node)}
        # Of a view that is returned without its base, AOTAutograd makes a tensor with a version counter of its own.
        # It does so too for the parts of a `split`.
        split = {base_of(node) for node in joint.results if base_of(node).op != "placeholder" and _is_a_part(node)}
        self._checked = {*joint.inputs, *joint.results} - joint.overwritten - split

    def note_merge(self, staying: fx.Node, replaced: fx.Node) -> None:
        if replaced in self._eager_saves:
            self._eager_saves.add(staying)

    def note_unread(self, node: fx.Node) -> None:
        """Eager saves it but never looks at its values, so a write through `.data` does no harm there."""
        self._eager_saves.discard(whole_of(node))

    def is_private(self, node: fx.Node) -> bool:
        return self._visible.isdisjoint(partitioner.storages(node) + partitioner.storages(base_of(node)))

    def __contains__(self, node: Any) -> bool:
        if node in self._written_in_backward or self.is_private(node):
            return True
        if base_of(node) not in self._checked:
            return False
        while node not in self._eager_saves and is_view(node) and packet(node) is not aten.as_strided:
            node = node.all_input_nodes[0]
        return node in self._eager_saves

    def replacements(self, saved: set[fx.Node], repeated: set[fx.Node]) -> set[fx.Node]:
        """The values to save in place of those that cannot be read. Any that still cannot is to be copied."""
        if all(node in self for node in saved):
            return set()
        price: dict[fx.Node, float] = {}
        later: dict[fx.Node, list[fx.Node]] = {}
        for node in reversed(self._joint.graph.nodes):
            if node in self._joint.forward and (node in saved or node in repeated):
                users = [user for user in node.users if user in repeated or user in self._joint.backward]
                users = [user for user in users if tensors(user)]
                onward = sum(price.get(user, math.inf) for user in users)
                own = self._price(node, users)
                price[node] = min(own, onward)
                if onward <= own and onward < math.inf:
                    later[node] = users
        found, pending = set(), {node for node in saved if node not in self}
        while pending:
            found |= pending
            pending = {user for node in pending for user in later.get(node, ())} - found
        return found - later.keys()

    def _price(self, node: fx.Node, users: list[fx.Node]) -> float:
        """The bytes that saving a value adds."""
        if not is_tensor(node) or (node not in self and any(packet(user) is aten.as_strided for user in users)):
            return math.inf
        if node in self and not self.is_private(node):
            return 0
        value = node.meta["val"]
        # Of equal sizes, the one with the fewest copies wins.
        return math.prod(map(partitioner.generous_hint, value.shape)) * value.element_size() + (node not in self)


def _is_repeated_by_eager(node: fx.Node, readers: set[fx.Node], joint: Joint) -> bool:
    """A checkpoint repeats what its own ops read. What leaves it may have been saved by an op outside."""
    if (region := partitioner.checkpoint_of(node)) is None:
        return False
    inside = {user for user in node.users if partitioner.checkpoint_of(user) == region}
    leaves = any(user in joint.forward and tensors(user) for user in node.users.keys() - inside)
    return not readers.isdisjoint(inside if leaves else node.users)


def _is_a_part(node: fx.Node) -> bool:
    return is_view(node) and (maker(node) is not node or _is_a_part(node.all_input_nodes[0]))


def whole_of(node: fx.Node) -> fx.Node:
    """The first value that has all the elements of a view, and no others."""
    while packet(node) in WHOLE_VIEWS:
        node = node.all_input_nodes[0]
    return node


def save_copies(forward: fx.Graph, backward: fx.Graph, result_count: int, names: set[str]) -> None:
    """In the two halves of a split, replace the saved values with these names by private copies."""
    received = {node.name: node for node in backward.find_nodes(op="placeholder")}
    outputs = outputs_of(forward)
    after_inputs = next(node for node in forward.nodes if node.op != "placeholder")
    for position, node in enumerate(outputs[result_count:], result_count):
        if node.name in names:
            with forward.inserting_before(after_inputs if node.op == "placeholder" else node.next):
                outputs[position] = partitioner.traced_call(forward, aten.clone.default, node, like=node)
            _retype(received[node.name], outputs[position].meta["val"])
    forward.output_node().args = (tuple(outputs),)


def _retype(node: fx.Node, value: object) -> None:
    """A copy has neither the gaps nor the offset of a slice, and so nor have its views."""
    node.meta = {**node.meta, "val": value}
    for user in node.users:
        if (is_view(user) or packet(user) is aten._unsafe_view) and user.args[0] is node:
            _retype(user, symbols.traced_value(user))
