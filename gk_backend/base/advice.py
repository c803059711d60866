"""What a report may tell its reader to change. `tests/inspector/test_advice.py` applies each, and sees it help."""

from __future__ import annotations

from enum import Enum, unique


@unique
class Advice(Enum):
    """No member changes a program's results."""

    def __init__(self, text: str, edits_the_line: bool = False) -> None:
        """Advice that `edits_the_line` is of no use where the line is an installed library's."""
        self.text, self.edits_the_line = text, edits_the_line

    # How it is compiled
    WHOLE = "Compile with `gk_backend.compile` in place of `torch.compile`: it keeps this in the graph."
    FULL_GRAPH = (
        "Compile with `gk_backend.compile`, which keeps this in the graph. "
        "So does `torch.compile(..., fullgraph=True)`, which raises at any other break."
    )
    DYNAMIC = "Pass `dynamic=True`, which compiles once for all sizes above 1."
    COMPILE_MORE = "Move these ops into the compiled function, or compile them too."
    # The options
    DEFAULT_LEVEL = "Use the default `opt_level`."
    ENABLE_OP = "Take it out of `disable_ops`."
    ENABLE_PASS = "Take the pass out of `disable_passes`."
    # How it is called
    NO_GRAD = "If you need no gradients from this call, make it under `torch.no_grad()`."
    CONSTANT_INDEX = "If the index never changes, declare it once with `gk_backend.constant_index(index)`."
    SPARSE_GRADIENT = "If your optimiser takes sparse gradients, as plain SGD does, make the table with `sparse=True`."
    LARGER_CALLS = "Make fewer and larger calls: batch the inputs, or compile the loop around the calls."
    # The line itself
    SELECT = "If both sides are cheap, compute both and choose with `torch.where`.", True
    MOVE_OUT = "Return the value, and print or log it outside the compiled function.", True
    ALLOW = "Remove the `graph_break()`, unless the code needs it.", True
    ISOLATE = (
        "Make that call from a function of its own, under `torch.compiler.disable`. The rest is then compiled.",
        True,
    )
    USE_TORCH = "If PyTorch has ops for it, use those, inside the compiled function.", True
    OUT_OF_PLACE = "Use ops that do not write in place between the indexing and the product.", True
