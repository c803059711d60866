"""The race check catches planted races, and lets the harmless ones pass."""

import pytest
import torch

pytest.importorskip("triton")

import triton_kernels as kernels
from gk_backend.runtime.target import Source
from gk_backend.symbolic.index import Index
from gk_backend.targets.triton.interpreted import InterpretedVariant
from gk_backend.targets.triton.races import RaceError, RaceWatcher
from triton_kernels import EDGES, ROWS, Sketch, source_of

SCATTER = {"rows": 4, "edges": 4}


def run(kernel, *tensors, edit=None):
    source = source_of(kernel)
    text = source.text.replace(*edit) if edit else source.text
    assert not edit or text != source.text
    InterpretedVariant(Source(text, source.launch))(kernel.hints)(*tensors)


def test_writing_over_what_another_program_reads():
    s = Sketch("flip")
    (i,) = s.axes(ROWS)
    kernel = s.nest([i], s.store("y", [i], s.load("x", [Index.of(i) * -1 + (ROWS - 1)], [ROWS]))).kernel(rows=8)
    x, y = torch.arange(8.0), torch.empty(8)
    run(kernel, x, y)
    assert torch.equal(y, x.flip(0))
    with pytest.raises(RaceError, match=r"flip, program . reads element . of x/y, which program . writes"):
        run(kernel, x, x)


def test_writing_over_what_only_the_same_program_reads_takes_a_barrier():
    kernel, x = kernels.doublings([ROWS]).kernel(aliased=("x0", "y0"), rows=8), torch.arange(8.0)
    run(kernel, x, x)
    assert torch.equal(x, 2 * torch.arange(8.0))
    with pytest.raises(RaceError, match="reads and writes element . of x0/y0 with no barrier"):
        run(kernel, x, x, edit=("tl.debug_barrier()", "pass"))


def test_sum_that_lost_its_atomic():
    kernel = kernels.scatter(ROWS, EDGES, 2).kernel(**SCATTER)
    x, index, y = torch.ones(4, 2), torch.tensor([0, 1, 2, 0]), torch.zeros(4, 2)
    run(kernel, x, index, y)
    assert y[:, 0].tolist() == [2, 1, 1, 0]
    with pytest.raises(RaceError, match=r"program 0 writes element 0 of y, which program 1 writes"):
        run(kernel, x, index, y, edit=("tl.atomic_add(", "(lambda *operands, sem: tl.store(*operands))("))


@pytest.mark.parametrize("index", [[0, 1, 2, 0], [0, 0, 1, 2]], ids=["two programs", "two lanes"])
def test_replacing_duplicates_must_agree(index):
    kernel, y = kernels.scatter(ROWS, EDGES, 2, "replace").kernel(**SCATTER), torch.zeros(4, 2)
    run(kernel, torch.ones(4, 2), torch.tensor(index), y)
    assert y[:, 0].tolist() == [1, 1, 1, 0]
    with pytest.raises(RaceError, match="element 0 of y is given two different values"):
        run(kernel, torch.randn(4, 2), torch.tensor(index), y)


def test_only_an_atomic_maximum_may_read_its_target():
    kernel, index = kernels.scatter(ROWS, EDGES, 2, "max").kernel(**SCATTER), torch.tensor([0, 1, 2, 0])
    x, y = torch.arange(8.0).view(4, 2), torch.zeros(4, 2)
    run(kernel, x, index, y)
    assert y[:, 0].tolist() == [6, 2, 4, 0]
    with pytest.raises(RaceError, match=r"reads element . of x/y, which program . updates"):
        run(kernel, y, index, y, edit=("gk.atomic_", "tl.debug_barrier(); gk.atomic_"))


def test_writing_an_input():
    with pytest.raises(RaceError, match="writes an input"):
        run(kernels.doublings([8]).kernel(), torch.ones(8), torch.ones(8), edit=("tl.store(y0", "tl.store(x0"))


def test_element_that_no_program_writes_is_poisoned():
    y = torch.full([8], 2.0)
    run(kernels.doublings([ROWS]).kernel(rows=8), torch.ones(8), y, edit=("i0 < ", "i0 + 1 < "))
    assert y.isnan().tolist() == [False] * 7 + [True]


@pytest.mark.parametrize("programs", [2, 3, 8])
def test_programs_never_run_in_order(programs):
    order = RaceWatcher([]).order(programs)
    assert order != sorted(order) == list(range(programs))
