"""A kernel asserts its checks at its end: from PTX, each still fails, and no bad index touches memory."""

import re

import pytest
import torch
import torch.nn.functional as F

from gk_backend.ir.primitives import Combiner

pytest.importorskip("triton")

from forms import Forms
from gk_backend.targets.triton.compiled import machine_code
from stand_ins import from_ptx
from support import check, compile_strictly
from triton_kernels import Sketch, source_of

FAR = 1 << 40


def difference(x, at):
    return x[at] - x[at.flip(0)]


def bag_sums(x, at):
    return F.embedding_bag(at, x, torch.arange(0, len(at), 20), mode="sum")


#: Each takes 9 rows and 60 indices. The bad value, and the message that it must cause.
PROGRAMS = [
    (difference, -10, "index: index out of range"),
    (lambda x, at: x.index_add(0, at, x[at.clamp(0, 8)]), FAR, "index_add: index out of range"),
    (lambda x, at: x.index_select(0, at.flip(0)[at]), FAR, "index: index out of range"),
    (lambda x, at: x.index_select(0, at).sum(0), -1, "index_select: index out of range"),
    (lambda x, at: x[at[17:18]] * 2, 9, "index: index out of range"),
    (bag_sums, 9, "embedding_bag: index out of range"),
    (lambda x, at: (100 // (at + 1)).sum(), -1, "ZeroDivisionError"),
]


@Forms(looped=True).everywhere()
def messages():
    """An access outside the tensors would be a fault of the executor, and no RuntimeError."""
    found = []
    for fn, bad, _ in PROGRAMS:
        x, at = torch.randn(9, 12), torch.randint(9, (60,))
        check(fn, x, at, target="triton", atol=1e-4)
        at[17] = bad  # in neither the first nor the last step of a loop
        with pytest.raises(RuntimeError, match="device-side assert triggered") as failure:
            compile_strictly(fn, target="triton")(x, at)
        found.append(str(failure.value))
    return found


def test_each_check_fails_from_ptx_and_names_its_op():
    for message, (_, _, expected) in zip(from_ptx(messages), PROGRAMS, strict=True):
        assert expected in message


def test_checks_of_one_op_share_an_assertion_that_comes_last():
    (kernel,) = check(difference, torch.randn(9, 64), torch.randint(9, (6000,)), target="triton").graphs[0].kernels
    assert kernel.source.count("gk.check_index") == 2
    assert kernel.source.count("device_assert") == 1 and "device_assert" in kernel.source.splitlines()[-1]


def test_no_barrier_stands_between_a_gather_and_its_scatter():
    s = Sketch()
    e, j = s.axes(160_000, 64)
    source, target = (s.checked(s.load(name, [e], dtype=torch.int64), 10_000, name) for name in ("src", "dst"))
    rows = s.load("x", [source, j], [10_000, 64])
    s.nest([e, j], s.store("y", [target, j], rows, [10_000, 64], combiner=Combiner.SUM, atomic=True))
    compiled = machine_code(source_of(s.kernel()))
    steps = re.findall(r"\b(ld|atom|red|bar)\.(?:global|sync)", compiled.asm["ptx"])
    assert steps[steps.index("bar") :] == ["bar", "bar"] and compiled.metadata.shared == 0


def test_a_loop_has_no_assertion_inside():
    s = Sketch()
    e, j = s.axes(5000, 64)
    rows = s.load("x", [s.checked(s.load("index", [e], dtype=torch.int64), 9, "gather"), j], [9, 64])
    kernel = s.nest([j], s.store("y", [j], s.reduce("sum", rows, e))).kernel()
    ir = machine_code(source_of(kernel, forms=Forms(looped=True))).asm["ttgir"]
    loop = ir[ir.index("scf.for") : ir.rindex("scf.yield")]
    assert "tt.assert" in ir and "tt.assert" not in loop and "convert_layout" not in loop
