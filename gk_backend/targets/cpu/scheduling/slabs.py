"""Choose the size of a kernel's slabs, so that a band of its weights and the slab itself stay in a core's cache."""

from __future__ import annotations

from gk_backend.ir import ops
from gk_backend.kernel.values import Kernel
from gk_backend.targets.cpu.schedule import SlabSize

#: What the packed weights of a band should take, and may take to have `FEWEST_PANELS`.
BAND_BYTES, MOST_BAND_BYTES = 192 << 10, 512 << 10
#: The left operand is read once for each band.
FEWEST_PANELS = 4
SLAB_BYTES = 96 << 10
#: Rows that the microkernel takes together; see `GROUP` in panels.h.
GROUP = 6
#: Groups that a slab should have at least.
FEWEST_GROUPS = 8
#: A slice of the weights is packed for each slab, and not once for each band. Such a slab is tall, to repay that.
SLICE, SLICE_BYTES, TALL = 256, 256 << 10, 86 * GROUP


def choose_slabs(kernel: Kernel, vector_bytes: int) -> SlabSize:
    assert kernel.slabs
    products, hint = kernel.slabs.products, kernel.hint
    itemsize = kernel.buffers[products[0].result].dtype.itemsize
    panel, panel_bytes = 2 * vector_bytes // itemsize, 2 * vector_bytes
    all_panels = max(1, -(-hint(kernel.slabs.columns) // panel))
    tallest = min(TALL, max(FEWEST_GROUPS, -(-hint(kernel.slabs.rows) // GROUP)) * GROUP)
    depth = max(1, sum(hint(each.depth) for each in products))
    if _is_sliced(kernel, depth, min(all_panels, FEWEST_PANELS) * panel_bytes):
        width = panel * min(all_panels, max(1, SLICE_BYTES // (len(products) * SLICE * panel_bytes)))
        return SlabSize(tallest, width, width + panel, SLICE)
    panels = max(BAND_BYTES // (depth * panel_bytes), min(FEWEST_PANELS, MOST_BAND_BYTES // (depth * panel_bytes)), 1)
    panels = min(panels, all_panels, SLAB_BYTES // (FEWEST_GROUPS * GROUP * panel_bytes))
    groups = max(1, SLAB_BYTES // (len(products) * GROUP * panels * panel_bytes))
    return SlabSize(min(tallest, groups * GROUP), panels * panel, (panels + 1) * panel, None)


def _is_sliced(kernel: Kernel, depth: int, narrowest_bytes: int) -> bool:
    """Whether bands of the whole depth would be too narrow. A left operand that is copied needs the widest."""
    assert kernel.slabs
    products = kernel.slabs.products
    if any(isinstance(each.op, ops.SlabConvolution) for each in products):
        return isinstance(products[0].op, ops.SlabFilterGradient)
    is_copied = any(each.copies_left(kernel.buffers) for each in products)
    return depth > SLICE if is_copied else depth * narrowest_bytes > MOST_BAND_BYTES
