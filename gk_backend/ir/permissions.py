"""Which ops the options keep out of kernels."""

from __future__ import annotations

from gk_backend.base.causes import Library
from gk_backend.base.options import Options
from gk_backend.ir import ops
from gk_backend.ir.spec import Op


def forbidden(kind: type[Op], options: Options) -> Library | None:
    if options.opt_level == 1 and issubclass(kind, (*ops.COMBINING, ops.Take, ops.Spread)):
        return Library.ONLY_ELEMENTWISE
    if kind is ops.Scatter and not options.runs("segment_atomic_add"):
        return Library.DISABLED_SCATTERS
    return None
