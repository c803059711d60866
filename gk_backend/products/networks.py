"""Read a chain of einsums over tiny axes as the one contraction that it is.

einsum("eub,eu->eub", tensordot(einsum("ea,euc->euca", y, x), table), w)    ->     "euc,ea,cab,eu->eub"
"""

from __future__ import annotations

from itertools import count

from torch import fx

from gk_backend.compat import traced
from gk_backend.compat.size_guards import surely
from gk_backend.products import spellings
from gk_backend.products.rewriter import Rewriter
from gk_backend.products.spellings import Einsum

#: The longest contracted axis. Harmonics of degree 7 have 15 components.
TINY = 16
#: Every order is tried.
MOST_OPERANDS = 5
#: The label of every axis of size 1.
UNIT = "."


def labelled(labels: str) -> str:
    return labels.replace(UNIT, "")


class Network:
    def __init__(self, rewriter: Rewriter, root: fx.Node, einsum: Einsum) -> None:
        self._rewriter, self.root, self._fresh = rewriter, root, map(chr, count(ord("a")))
        self.operands: list[fx.Node] = []
        self.labels: list[str] = []
        self.sizes: dict[str, int] = {}  # as they were while tracing
        self.steps: dict[fx.Node, Einsum] = {}  # as the program wrote them, in the network's labels
        self.reshapes: list[fx.Node] = []
        self._count = 1
        self.result = "".join(UNIT if _is_unit(size) else next(self._fresh) for size in traced.value(root).shape)
        self._open(root, einsum, labelled(self.result))

    @staticmethod
    def of(rewriter: Rewriter, root: fx.Node) -> Network | None:
        einsum = _tiny_einsum(rewriter, root)
        if einsum is None or len(einsum.operands) > MOST_OPERANDS:
            return None
        network = Network(rewriter, root, einsum)
        return network if len(network.operands) > 2 and labelled(network.result) else None

    @property
    def bypassed(self) -> list[fx.Node]:
        return [*(node for node in self.steps if node is not self.root), *self.reshapes]

    def _open(self, node: fx.Node, einsum: Einsum, result: str) -> None:
        shapes = [traced.value(each).shape for each in (node, *einsum.operands)]
        axes = zip([einsum.result, *einsum.labels], shapes, strict=True)
        names = {label: UNIT for own, shape in axes for label, n in zip(own, shape, strict=True) if _is_unit(n)}
        names |= zip((label for label in einsum.result if label not in names), result, strict=True)
        for label in "".join(einsum.labels):
            names[label] = names.get(label) or next(self._fresh)
        labels = ["".join(map(names.__getitem__, own)) for own in einsum.labels]
        self.steps[node] = Einsum(einsum.operands, list(map(labelled, labels)), result)
        self._count += len(einsum.operands) - 1
        for operand, own in zip(einsum.operands, labels, strict=True):
            self.sizes |= zip(own, self._rewriter.shape(operand), strict=True)
            self._add(operand, own)

    def _add(self, operand: fx.Node, labels: str) -> None:
        chain = [operand]
        while (source := _with_other_units(chain[-1])) is not None:
            chain.append(source)
        einsum = _tiny_einsum(self._rewriter, chain[-1])
        if einsum and len(_lengths(chain[-1])) == len(labelled(labels)) and self._may_take_in(chain, einsum):
            self.reshapes += chain[:-1]
            self._open(chain[-1], einsum, labelled(labels))
        else:
            self.operands.append(operand)
            self.labels.append(labels)

    def _may_take_in(self, chain: list[fx.Node], einsum: Einsum) -> bool:
        """A sum that others read too is made once. An outer product is better never made."""
        is_outer = {*"".join(einsum.labels)} == {*einsum.result}
        is_own = is_outer or all(len(spellings.readers(node)) == 1 for node in chain)
        is_alike = traced.value(chain[-1]).dtype == traced.value(self.root).dtype
        return is_own and is_alike and self._count + len(einsum.operands) - 1 <= MOST_OPERANDS


def _tiny_einsum(rewriter: Rewriter, node: fx.Node) -> Einsum | None:
    einsum = spellings.einsum_of(node)
    if einsum is None or not (rewriter.has_hints(einsum.operands) and rewriter.eager_accepts(node, einsum.operands)):
        return None
    if rewriter.hazards.is_reshaped([node, *einsum.operands]):  # the labels may not fit the traced shapes
        return None
    every = "".join(einsum.labels)
    for own, operand in zip(einsum.labels, einsum.operands, strict=True):
        for label, size in zip(own, rewriter.shape(operand), strict=True):
            if label not in einsum.result and size > 1 and (size > TINY or every.count(label) == 1):
                return None
    return einsum


def _is_unit(size: object) -> bool:
    return surely(size == 1)


def _lengths(node: fx.Node) -> list[object]:
    return [size for size in traced.value(node).shape if not _is_unit(size)]


def _with_other_units(node: fx.Node) -> fx.Node | None:
    """The operand of a reshape that only adds or drops axes of size 1."""
    source = node.args[0] if spellings.name_of(node) in spellings.RESHAPES and node.args else None
    if not isinstance(source, fx.Node) or not spellings.is_float(source):
        return None
    old, new = _lengths(source), _lengths(node)
    is_same = len(old) == len(new) and all(surely(a == b) for a, b in zip(old, new, strict=True))
    return source if is_same and traced.value(source).dtype == traced.value(node).dtype else None
