"""A result that the loss does not use gets no seed. Backward takes zeros for it, which is not always the same.

Zero times an infinite slope is NaN, where eager never runs that part. And an input that reaches only unused results
has no gradient in eager, which an optimiser tells from a zero one. So it does with the rows of a sparse gradient.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from gk_backend.gradients.joint import Joint, is_inexact, tensors


@dataclass(frozen=True)
class Reach:
    """Sets of seeds, each as an integer with a bit for every seed."""

    gradients: tuple[int, ...]  # for each input, those that its gradient depends on
    scaled: frozenset[int]  # those that together make up a value which backward combines with forward's
    sparse_terms: frozenset[int]  # those of each term of a sum that has a sparse one

    @staticmethod
    def of(joint: Joint) -> Reach:
        def is_factor(operand: torch.fx.Node) -> bool:
            is_float = is_inexact(operand) or isinstance(operand.meta.get("val"), torch.SymFloat)
            return is_float and operand not in joint.seeded

        scaled = (seeds for node, seeds in joint.seeded.items() if any(map(is_factor, node.all_input_nodes)))
        sums = ([each for each in node.all_input_nodes if each in joint.seeded] for node in joint.seeded)
        sparse = (terms for terms in sums if len(terms) > 1 and any(x.is_sparse for t in terms for x in tensors(t)))
        return Reach(
            tuple(joint.seeded.get(node, 0) for node in joint.gradients),
            frozenset(scaled),
            frozenset(joint.seeded[term] for terms in sparse for term in terms),
        )

    def takes_zeros(self, given: int) -> bool:
        """Whether zeros for the other seeds stay zeros until they meet one that is given."""
        return all(seeds & given for seeds in self.scaled) and self.keeps_sparse_sums(given)

    def keeps_sparse_sums(self, given: int) -> bool:
        """Without one of its terms, such a sum lists other rows, or has another layout."""
        return all(seeds & given for seeds in self.sparse_terms)

    def unreached(self, given: int) -> list[int]:
        return [position for position, seeds in enumerate(self.gradients) if seeds and not seeds & given]
