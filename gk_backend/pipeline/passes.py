"""The pipeline: from a LiteGraph to a Program."""

from __future__ import annotations

from collections.abc import Callable

from gk_backend.base.context import Context
from gk_backend.base.options import self_checks
from gk_backend.fusion.partition import partition
from gk_backend.ir.graph import LiteGraph
from gk_backend.ir.verifier import verify
from gk_backend.passes.checks import check_indices
from gk_backend.passes.compact_updates import compact_updates
from gk_backend.passes.integer_extremes import integer_extremes
from gk_backend.passes.join_in_place import join_in_place
from gk_backend.passes.place_convolutions import place_convolutions
from gk_backend.passes.place_products import place_products
from gk_backend.passes.segment_atomic_add import segment_atomic_add
from gk_backend.passes.split_reductions import split_reductions
from gk_backend.passes.stores import settle_stores, store_results
from gk_backend.passes.updates import absorb_updates
from gk_backend.program.assemble import assemble
from gk_backend.program.checker import check
from gk_backend.program.libraries import choose_libraries
from gk_backend.program.memory import free_values
from gk_backend.program.pack import pack
from gk_backend.program.set_infer_shape import set_infer_shape
from gk_backend.program.steps import Program
from gk_backend.program.tensor_inplace import tensor_inplace

GRAPH_PASSES = (
    place_convolutions,
    place_products,
    check_indices,
    absorb_updates,
    compact_updates,
    segment_atomic_add,
    integer_extremes,
    split_reductions,
    join_in_place,
    store_results,
    settle_stores,
)
PROGRAM_PASSES = (tensor_inplace, pack, choose_libraries, free_values, set_infer_shape)

#: Called after each pass, with its name and its result.
Observer = Callable[[str, "LiteGraph | Program"], None]


def run_passes(graph: LiteGraph, context: Context, observe: Observer = lambda name, result: None) -> Program:
    observe("input", graph)
    for graph_pass in GRAPH_PASSES:
        # With segment_atomic_add disabled, no scatter is left for it.
        if context.options.runs(graph_pass.__name__):
            graph = graph_pass(graph, context)
            if self_checks():
                verify(graph)
            observe(graph_pass.__name__, graph)
    program = assemble(graph, partition(graph, context), context)
    observe("partition", program)
    for program_pass in PROGRAM_PASSES:
        if context.options.runs(program_pass.__name__):
            program = program_pass(program, context)
            if self_checks() and program_pass.__name__ in ("tensor_inplace", "free_values"):
                check(program)
            observe(program_pass.__name__, program)
    return program
