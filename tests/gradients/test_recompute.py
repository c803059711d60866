"""What forward saves for backward. The graphs run as they are partitioned, so these tests see only the split."""

import copy
from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from gk_backend.base.options import Options
from gk_backend.gradients.split import partition
from support import both_kinds_of_size, check

NODES, EDGES, WIDTH = 30, 400, 24
aten = torch.ops.aten


class Split:
    """One training step through the partitioner, with the tensors that it saves and the ops that backward runs."""

    def __init__(self, fn, *args, dynamic=False):
        self.saved, self.backward_ops = [], set()
        backend = aot_autograd(
            fw_compiler=lambda graph, _: make_boxed_func(graph),
            bw_compiler=self._note_backward,
            partition_fn=partial(partition, options=Options()),
            keep_inference_input_mutations=True,
        )
        with torch.autograd.graph.saved_tensors_hooks(self._note_saved, lambda tensor: tensor):
            self.result = torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)(*args)
        self.result.square().sum().backward()

    def _note_saved(self, tensor):
        self.saved.append(tensor)
        return tensor

    def _note_backward(self, graph, _):
        self.backward_ops = {getattr(node.target, "overloadpacket", None) for node in graph.graph.nodes}
        return make_boxed_func(graph)

    def largest(self):
        return max(tensor.untyped_storage().nbytes() // tensor.element_size() for tensor in self.saved)


def features(rows=NODES):
    return torch.randn(rows, WIDTH, requires_grad=True)


def ids(high=NODES, count=EDGES):
    return torch.randint(high, (count,))


@both_kinds_of_size
@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        ("GATConv", {"out_channels": 12, "heads": 2}),
        ("GATv2Conv", {"out_channels": 12, "heads": 2}),
        ("SAGEConv", {"out_channels": WIDTH, "aggr": "max"}),
        ("GCNConv", {"out_channels": WIDTH}),
    ],
)
def test_graph_layers_save_nothing_of_edges_by_features(layer, settings, dynamic):
    """In one graph, the edge count after the default self loops depends on data."""
    eager = getattr(pytest.importorskip("torch_geometric.nn"), layer)(WIDTH, **settings)
    compiled, x, edges = copy.deepcopy(eager), features(), torch.stack([ids(), ids()])
    split = Split(compiled, x, edges, dynamic=dynamic)
    assert split.largest() < EDGES * WIDTH // 4
    want = torch.autograd.grad(eager(x, edges).square().sum(), [x, *eager.parameters()])
    torch.testing.assert_close([x.grad, *(p.grad for p in compiled.parameters())], list(want), rtol=1e-4, atol=1e-4)


def test_a_gather_that_appears_twice_is_recomputed():
    def fn(x, weight, src, dst):
        h = x.sin()
        plain = torch.zeros_like(x).index_add(0, dst, h.index_select(0, src))
        return plain * torch.zeros_like(x).index_add(0, dst, h.index_select(0, src) * weight)

    assert Split(fn, features(), torch.randn(EDGES, 1, requires_grad=True), ids(), ids()).largest() <= NODES * WIDTH


@pytest.mark.parametrize("eager_saves_it", [False, True])
def test_messages_that_add_an_input_save_one_wide_tensor(eager_saves_it):
    def fn(x, edge_features, src, dst):
        added = edge_features.sin() if eager_saves_it else edge_features
        return torch.zeros_like(x).index_add(0, dst, (x.sin().index_select(0, src) + added).relu())

    edge_features = features(EDGES)
    split = Split(fn, features(), edge_features, ids(), ids())
    wide = [tensor.data_ptr() == edge_features.data_ptr() for tensor in split.saved if tensor.numel() == EDGES * WIDTH]
    assert wide.count(True) == eager_saves_it and wide.count(False) <= 1


def test_a_few_rows_do_not_keep_a_large_source_alive():
    def fn(x, weight, rows):
        return (x @ weight).index_select(0, rows).sin()

    x = torch.randn(EDGES, 2, requires_grad=True)
    assert Split(fn, x, features(2), ids(EDGES, 5)).largest() < EDGES * WIDTH


@pytest.mark.parametrize("overwritten", ["index", "source", "source with a gradient"])
def test_an_overwritten_input_is_not_read_again(overwritten):
    def fn(x, weight, src):
        result = (x[src + 0] * weight).sum(0)
        src.zero_() if overwritten == "index" else x[1:].mul_(2)
        return result

    leaf, weight, src = features(), torch.randn(EDGES, 1, requires_grad=True), ids()
    x = leaf * 1 if overwritten == "source with a gradient" else leaf.detach().clone()
    (want,) = torch.autograd.grad((leaf[src] * weight).sum(0).square().sum(), weight)
    Split(fn, x, weight, src)
    torch.testing.assert_close(weight.grad, want)


def test_backward_sees_the_random_mask_of_forward():
    def fn(x, weight, src):
        return torch.nn.functional.dropout(x[src], 0.5) * weight

    weight = torch.ones(EDGES, WIDTH, requires_grad=True)
    split = Split(fn, features(), weight, ids())
    torch.testing.assert_close(weight.grad, 2 * split.result.square())


def test_a_sum_under_a_max_is_saved():
    def fn(x, src, dst):
        score = (x[src] * x[dst]).view(EDGES, -1, 2).sum(-1)
        return x.new_zeros(NODES, WIDTH // 2).index_reduce(0, dst, score, "amax", include_self=False)

    assert aten.sum not in Split(fn, features(), ids(), ids()).backward_ops


def test_a_checkpoint_still_recomputes_its_sums():
    def fn(x, src):
        return checkpoint(lambda rows: rows.sum(1, keepdim=True).sin().expand(-1, 2), x.sin()[src], use_reentrant=False)

    split = Split(fn, features(), ids())
    assert not any(tensor.is_floating_point() and len(tensor) == EDGES for tensor in split.saved)


def test_recomputed_messages_still_win_their_max(target):
    def fn(x, src, dst):
        messages = (x[src] * 1.7 - x[dst]).tanh()
        index = dst[:, None].expand_as(messages)
        return [
            torch.zeros_like(x).scatter_reduce(0, index, messages, how, include_self=False) for how in ("amax", "amin")
        ]

    check(fn, torch.randn(9, 19) / 3, ids(9, 40), ids(8, 40), target=target, grad=True)


def test_backward_does_not_redo_a_chain_of_skip_connections():
    def layers(table, rows, weights):
        x = table[rows]
        for weight in weights:
            x = x + torch.nn.functional.gelu(x @ weight)
        return x

    split = Split(layers, features(), ids(), [features(WIDTH) for _ in range(3)])
    assert aten.gelu not in split.backward_ops
