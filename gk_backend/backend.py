from __future__ import annotations
import contextlib, types
from gk_backend.base.context import Context
from gk_backend.base.options import Options
from gk_backend.compat import aot
from gk_backend.frontend.importer import import_graph
from gk_backend.ir.interpreter import interpret
try:
    from gk_backend.frontend.decompositions import decompositions
except ModuleNotFoundError:
    decompositions = lambda _: {}
try:
    from gk_backend.frontend.recompute import partition
except ModuleNotFoundError:
    from functorch.compile import min_cut_rematerialization_partition as partition

_reports = []
@contextlib.contextmanager
def record():
    _reports.append(types.SimpleNamespace(graphs=[]))
    try:
        yield _reports[-1]
    finally:
        _reports.pop()

def graphkernel(module, inputs, options=None, mode=None):
    parsed = Options.parse(options)
    def compile_graph(gm, kind):
        graph = import_graph(gm, kind, Context(parsed))
        calls = [types.SimpleNamespace(op=n.attrs["target"], reason=n.attrs["reason"]) for n in graph.ordered_nodes() if "reason" in n.attrs]
        for r in _reports:
            r.graphs.append(types.SimpleNamespace(kind=kind, library_calls=calls, launches=1, kernels=[], lite=graph))
        return lambda args: interpret(graph, args)
    return aot.trace(module, inputs, compile_graph, partition, decompositions(parsed.disables))
