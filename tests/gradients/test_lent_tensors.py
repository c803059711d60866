"""Backward writes over what forward saved for itself, but only where nothing else holds that."""

import pytest
import torch
import torch.nn.functional as F

import gk_backend
from gk_backend.compat.tensors import holds_alone
from measure import peak_bytes
from support import both_kinds_of_size

ROWS, CLASSES = 64, 1000


def loss(logits, labels):
    return F.cross_entropy(logits, labels)


def inputs():
    return torch.randn(ROWS, CLASSES, requires_grad=True), torch.randint(CLASSES, (ROWS,))


def compiled(dynamic=False, **options):
    return torch.compile(loss, backend="graphkernel", dynamic=dynamic, options={"strict": True, **options})


@both_kinds_of_size
def test_the_gradient_of_a_loss_takes_the_place_of_what_was_saved(dynamic):
    (logits, labels), run = inputs(), compiled(dynamic)
    (got,) = torch.autograd.grad(run(logits, labels), logits)
    torch.testing.assert_close(got, torch.autograd.grad(loss(logits, labels), logits)[0])
    assert peak_bytes(lambda: torch.autograd.grad(run(logits, labels), logits), "cpu") < 1.1 * logits.nbytes
    assert gk_backend.explain(run, logits, labels).graphs[1].peak_bytes == 0


@pytest.mark.parametrize("options", [{}, {"target": "triton"}, {"verify": True}], ids=str)
def test_a_retained_graph_keeps_what_it_saved(options):
    logits, labels = inputs()
    want, result = torch.autograd.grad(loss(logits, labels), logits), compiled(**options)(logits, labels)
    for got in [torch.autograd.grad(result, logits, retain_graph=retain) for retain in (True, True, False)]:
        torch.testing.assert_close(got, want)


def on_storage(storage):
    return torch.empty(0).set_(storage, 0, (ROWS, CLASSES))


HOLDERS = {
    "the tensor": (lambda x: x, lambda x: x),
    "a view": (torch.flatten, lambda x: x.view(ROWS, CLASSES)),
    "its storage": (torch.Tensor.untyped_storage, on_storage),
    "an array": (lambda x: x.numpy().copy(), torch.from_numpy),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_a_hook_holds_is_not_overwritten(holder):
    (logits, labels), (keep, restore), kept = inputs(), HOLDERS[holder], []

    def pack(saved):
        if saved.shape != logits.shape:
            return lambda: saved
        kept.extend([keep(saved), saved.clone()])
        return lambda: restore(kept[0])

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
        result = compiled()(logits, labels)
    torch.testing.assert_close(torch.autograd.grad(result, logits), torch.autograd.grad(loss(logits, labels), logits))
    assert torch.equal(restore(kept[0]), kept[1])


def test_shared_memory_and_a_part_of_a_buffer_are_not_held_alone():
    assert holds_alone(torch.ones(4))
    assert not holds_alone(torch.ones(4).share_memory_())
    assert not holds_alone(torch.empty(0).set_(torch.ones(4).untyped_storage(), 1, (3,)))
