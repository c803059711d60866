"""Where a CPU's own attention is faster than PyTorch's. The limits were measured on a Zen 3."""

from __future__ import annotations

from typing import NamedTuple

import torch

from gk_backend.base.machine import Machine

#: Of the scores. With fewer, a call is mostly overhead.
FEWEST_MULTIPLY_ADDS = 1 << 20
#: Each thread copies one head's keys and values. The keys may have this many elements.
MOST_KEY_ELEMENTS = 1 << 18
#: This many queries repay that copy. So do fewer, if there are only a few keys for each.
MANY_QUERIES, FEW_KEYS = 48, 8


class Attention(NamedTuple):
    batch: int
    heads: int
    groups: int  # the heads of the keys
    queries: int
    keys: int
    width: int

    def suits_own_routine(self, dtype: torch.dtype, is_backward: bool, threads: int) -> bool:
        """In backward each group is one thread's work. The library is slow enough in half types for that to do."""
        scores = self.batch * self.heads * self.queries * self.keys
        if scores * self.width < FEWEST_MULTIPLY_ADDS or self.keys * self.width > MOST_KEY_ELEMENTS:
            return False
        idles = is_backward and dtype == torch.float32 and self.batch * self.groups < threads
        return not idles and (self.queries >= MANY_QUERIES or self.keys <= FEW_KEYS * self.queries)


def has_own_attention(dtype: torch.dtype, machine: Machine) -> bool:
    """Wherever a CPU's own products are faster than its library's. The routine computes in float32."""
    if machine.is_gpu or not machine.has_fma or dtype in machine.native_halves:
        return False
    return dtype in (torch.float16, torch.bfloat16) or (dtype == torch.float32 and machine.slab_cost < 1)
