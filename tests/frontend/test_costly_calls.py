"""`flex_attention` runs unfused, and the user is told so."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from gk_backend.compat import warning
from support import compile_strictly, counting_plans, our_warnings

pytestmark = pytest.mark.usefixtures("nothing_warned_yet")


def warned(fn, **settings):
    torch.compiler.reset()
    with our_warnings() as messages:
        compile_strictly(fn, **settings)(*torch.randn(3, 1, 2, 8, 16))
    return messages()


def two_layers(q, k, v):
    return flex_attention(flex_attention(q, k, v).tanh(), k, v)


def test_it_warns_once_and_again_in_a_process_that_finds_the_graph_in_the_cache():
    (message,) = warned(two_layers)
    assert "stores every score" in message and "scaled_dot_product_attention" in message
    assert warned(two_layers) == []
    warning._warned.clear()
    with counting_plans() as planned:
        assert warned(two_layers) == [message]
    assert not planned.called


def test_it_warns_from_inside_a_subgraph():
    def fn(q, k, v):
        return torch.utils.checkpoint.checkpoint(two_layers, q, k, v, use_reentrant=False)

    assert len(warned(fn)) == 1


def test_the_advice_hands_the_call_to_another_backend():
    targets = []

    def other(module, inputs):
        targets.extend(str(step.target) for step in module.graph.nodes)
        return module

    @torch.compiler.disable
    def attend(q, k, v):
        return torch.compile(flex_attention, backend=other)(q, k, v)

    assert warned(lambda q, k, v: attend(q * 2, k, v).tanh(), fullgraph=False) == []
    assert "flex_attention" in targets
