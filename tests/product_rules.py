"""Small graphs for the tests of the products' rewrites, and what a report says of the rules."""

from types import SimpleNamespace
from unittest import mock

import torch

import support
from gk_backend.base.decisions import Verdict
from gk_backend.base.options import Options
from gk_backend.products.rewrite import rewrite_products
from support import check, explain_strictly

NODES, EDGES, WIDTH = 60, 2400, 16
SPLIT, HOIST, SINK = "split_products", "hoist_products", "sink_products"
MERGE, ORDER, TURN = "merge_products", "order_contractions", "turn_channels"


def floats(*shape):
    """In float64, a sum in another order agrees closely."""
    return torch.randn(shape, dtype=torch.float64)


def ids(count=EDGES, nodes=NODES):
    """The last five nodes have no edge."""
    return torch.randint(nodes - 5, (count,))


def applied(report):
    return [d.stage for graph in report.graphs for d in graph.decisions if d.outcome is Verdict.REWRITTEN]


def refusals(report):
    return {d.cause for graph in report.graphs for d in graph.decisions if d.outcome is Verdict.AS_WRITTEN}


def checked(fn, *args, **settings):
    """The rules that were applied, once values and gradients have agreed with eager's."""
    return applied(check(fn, *args, **{"grad": True, "gradient_strides": True, **settings}))


def check_rewritten(fn, *args, **settings):
    """`check` of the rewritten graph run by eager, which builds no kernel. Gives the decisions' report."""
    graphs = []

    def backend(module, _):
        graphs.append(SimpleNamespace(decisions=rewrite_products(module, Options.parse(settings.get("options")))))
        return module

    def compiled(fn, dynamic, fullgraph, **_):
        return torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=fullgraph)

    with mock.patch.object(support, "compile_strictly", compiled):
        check(fn, *args, **{"grad": True, "gradient_strides": True, **settings})
    return SimpleNamespace(graphs=graphs)


def planned(fn, *args, **options):
    return applied(explain_strictly(fn, *args, **options))
