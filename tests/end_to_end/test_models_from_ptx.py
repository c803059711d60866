"""Other people's models, with their kernels executed from PTX, against eager."""

import pytest
import torch
from torch_geometric.nn import GAT, GraphSAGE

import derivatives
import pretrained
from stand_ins import from_ptx
from support import check

pytestmark = pytest.mark.slow


def counted(function, *arguments):
    from ptx import device

    with device.counting() as launches:
        function(*arguments)
    return len(launches)


@pytest.mark.parametrize("compare", [pretrained.check_inference, pretrained.check_training_step])
def test_pretrained_encoder(compare):
    layers = 6
    assert from_ptx(counted, compare, pretrained.ENCODER, "triton") > 3 * layers


def training_step(model, settings):
    net, edges = model(24, 32, num_layers=2, out_channels=7, **settings), torch.randint(299, (2, 2500))
    x = torch.randn(300, 24, requires_grad=True)
    report = check(net, x, edges, target="triton", grad=True, fullgraph=False, rtol=1e-4, atol=1e-4)
    assert {"forward", "backward"} <= {graph.kind for graph in report.graphs if graph.launches}


@pytest.mark.parametrize("model, settings", [(GraphSAGE, {}), (GAT, {"heads": 4})], ids=["GraphSAGE", "GAT"])
def test_training_step_of_a_graph_network(model, settings):
    assert from_ptx(counted, training_step, model, settings) > 4


def three_orders():
    derivatives.agree(derivatives.messages, derivatives.graph(40, 300), order=3, target="triton")


def test_higher_derivatives_of_a_graph_network():
    assert from_ptx(counted, three_orders) > 10
