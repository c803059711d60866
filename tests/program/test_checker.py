"""The checker accepts a safe reuse of memory, and catches each kind of unsafe one that is planted in a Program."""

from dataclasses import replace

import pytest
import torch

from gk_backend.base.causes import Library, Reason
from gk_backend.base.context import Context
from gk_backend.base.options import Options
from gk_backend.ir import ops
from gk_backend.ir.composer import Composer
from gk_backend.ir.ops import Policy
from gk_backend.ir.primitives import Combiner
from gk_backend.pipeline import passes
from gk_backend.program.checker import UnsafeProgram, check
from gk_backend.program.pack import _as_one
from gk_backend.program.steps import Alloc, Call, Copy, Free, Launch, Piece, Reuse
from gk_backend.symbolic import sizes

F32, N = torch.float32, sizes.symbol("n")


def planned(body, phase="partition", shape=(N, N)):
    """The Program of `body(b, x, h)`, where x is the caller's and h is an intermediate in memory."""
    b, phases = Composer(), {}
    x = b.parameter(shape, F32, "x")
    b.hints[N] = 64
    b.set_outputs([b.store(y, private=not isinstance(y.op, ops.Extern)) for y in body(b, x, library(b, x))])
    passes.run_passes(b.get(), Context(Options(target="triton")), phases.__setitem__)
    check(phases[phase])
    return phases[phase]


def library(b, x):
    return b.library_call("aten.cumsum.default", [x, 0], x.shape, x.dtype, Reason(Library.NO_FORMULA))


def planted(program, victim="cumsum", allocations=(0,), as_is=False):
    """The Program with some allocations replaced by a reuse of the victim; `as_is` also drops the copy."""
    base = next(name for name in program.values() if name.endswith(victim))
    fresh = [step.value for step in program.steps if isinstance(step, Alloc)]
    chosen = [fresh[position] for position in allocations]
    steps = [Reuse(s.value, base, as_is) if isinstance(s, Alloc) and s.value in chosen else s for s in program.steps]
    if as_is:
        steps.remove(next(launch for launch in program.launches if chosen[0].name in launch.writes))
    return replace(program, steps=steps)


def rejected(program, message):
    with pytest.raises(UnsafeProgram, match=message):
        check(program)


def softmax(b, x, h):
    weight = b.exp(h)
    return [b.div(weight, b.reduce_sum(weight, [1], keep_dims=True))]


def scattering(values):
    def body(b, x, h):
        index = b.reshape(b.cast(b.narrow(x, 1, 0, 1), torch.int64), [N, 1])
        return [b.scatter(Combiner.SUM, h, values(x, h), [index], [None, 1], Policy.SKIP, "scatter")]

    return body


@pytest.mark.parametrize("body", [lambda b, x, h: [b.add(h, x)], softmax, scattering(lambda x, h: x)])
def test_safe_reuses_pass(body):
    assert any(isinstance(step, Reuse) for step in planned(body, "free_values").steps)


def test_the_callers_tensor_is_not_ours():
    rejected(planted(planned(lambda b, x, h: [b.add(h, x)]), victim="x"), "not the program's own")


def test_only_a_lent_tensor_can_be_borrowed():
    program = planted(planned(lambda b, x, h: [b.add(h, x)]), victim="x")
    steps = [replace(step, if_alone=True) if isinstance(step, Reuse) else step for step in program.steps]
    rejected(replace(program, steps=steps), "not lent")


def test_a_returned_value_is_live():
    rejected(planted(planned(lambda b, x, h: [b.exp(h), h])), "unsafe at its end.*still needed")


def test_a_later_step_reads_the_value_or_a_view_of_it():
    for view in (lambda b, h: h, lambda b, h: b.reshape(h, [N * N])):

        def body(b, x, h, view=view):
            first = library(b, b.exp(h))
            return [
                b.library_call(
                    "aten.add.Tensor", [view(b, first), view(b, h)], view(b, h).shape, F32, Reason(Library.NO_FORMULA)
                )
            ]

        rejected(planted(planned(body)), "still needed")


def test_a_library_call_may_return_a_view():
    program = planned(lambda b, x, h: [library(b, h), b.exp(h)])
    check(planted(program))
    calls = [step for step in program.steps if isinstance(step, Call)]
    calls[1].value.op = replace(calls[1].value.op, aliases=True)
    rejected(planted(program), "still needed")


def test_element_sizes_must_match():
    rejected(planted(planned(lambda b, x, h: [b.cast(h, torch.float64)])), "does not fit")


def test_equal_hints_prove_nothing():
    rejected(planted(planned(lambda b, x, h: [b.exp(b.narrow(h, 0, 0, 64))])), "does not fit")


@pytest.mark.parametrize(
    "moved",
    [
        lambda b, x, h: b.transpose(h, [1, 0]),
        lambda b, x, h: b.broadcast_to(b.narrow(h, 0, 0, 1), h.shape),
        lambda b, x, h: b.concat([b.narrow(h, 0, 1, N - 1), b.narrow(x, 0, 0, 1)], 0),
        lambda b, x, h: b.take(h, [b.cast(x, torch.int64)], [None, 1], h.shape, Policy.SKIP, "gather"),
    ],
    ids=["transpose", "broadcast", "shift", "gather"],
)
def test_reads_must_use_the_stores_address(moved):
    rejected(planted(planned(lambda b, x, h: [b.add(moved(b, x, h), h)])), "another address")


def test_an_element_that_many_threads_read():
    def body(b, x, h):
        return [b.reduce_sum(b.mul(h, b.cast(b.iota(100), F32)), [1], keep_dims=True)]

    rejected(planted(planned(body, shape=(N, 1))), "is broadcast")


def test_a_later_sweep_may_not_read_the_input():
    program = planted(planned(lambda b, x, h: [*softmax(b, x, h), b.neg(softmax(b, x, h)[0])]))
    check(program)
    (launch,) = program.launches
    (nest,) = launch.unit.kernel.nests
    first, second = nest.stores
    apart = replace(second, axes=(*second.axes, replace(second.axes[0], number=99)))
    unit = replace(launch.unit, kernel=replace(launch.unit.kernel, nests=(replace(nest, stores=(first, apart)),)))
    steps = [replace(step, unit=unit) if step is launch else step for step in program.steps]
    rejected(replace(program, steps=steps), "another sweep")


def test_a_reduction_that_is_repeated_inside_the_stores_loops():
    def body(b, x, h):
        return [b.sub(h, b.add(*(b.reduce(Combiner.MAX, h, [axis], keep_dims=True) for axis in (1, 2))))]

    rejected(planted(planned(body, shape=(300, 20, 20))), "again after part of it is overwritten")


def test_two_outputs_may_not_share_an_input():
    rejected(planted(planned(lambda b, x, h: [b.exp(h), b.neg(h)]), allocations=(0, 1)), "two outputs")


def test_a_scatter_may_not_read_the_base_that_it_takes_over():
    check(planted(planned(scattering(lambda x, h: x)), as_is=True))
    rejected(planted(planned(scattering(lambda x, h: h)), as_is=True), "still needed")


def test_parts_of_one_launch_may_not_race():
    program = planned(lambda b, x, h: [b.exp(b.narrow(h, 0, 0, 3)), b.neg(h)])
    for candidate in (program, planted(program, allocations=(1,))):
        check(candidate)
    packed = [*(step for step in candidate.steps if not isinstance(step, Launch)), _as_one(program.launches, {}, {})]
    rejected(replace(program, steps=packed), "race")


def test_a_freed_value_is_gone():
    program = planned(lambda b, x, h: [b.exp(h)])
    call, *rest = program.steps
    rejected(replace(program, steps=[call, Free((call.value.name,)), *rest]), "after it is freed")


def test_a_buffer_must_be_written_before_it_is_read():
    program = planned(lambda b, x, h: [b.exp(h)])
    rejected(replace(program, steps=program.steps[:-1]), "before it is written")


def test_an_input_must_end_with_its_new_value():
    def body(b, x, h):
        b.writes[x] = b.exp(h)
        return []

    program = planned(body)
    rejected(replace(program, steps=[step for step in program.steps if not isinstance(step, Copy)]), "instead of")


def test_the_pipeline_runs_the_checker(monkeypatch):
    def tensor_inplace(program, context):
        return planted(program, victim="x")

    monkeypatch.setattr(passes, "PROGRAM_PASSES", (tensor_inplace,))
    with pytest.raises(UnsafeProgram):
        planned(lambda b, x, h: [b.add(h, x)])


def test_pieces_lie_end_to_end_and_are_all_written():
    program = planned(lambda b, x, h: [b.concat([b.add(h, n) for n in range(17)], 1)])
    last = [step for step in program.steps if isinstance(step, Piece)][-1]
    moved = [replace(step, offset=0) if step is last else step for step in program.steps]
    rejected(replace(program, steps=moved), "is not the next piece")
    unwritten = [step for step in program.steps if not (isinstance(step, Launch) and last.value.name in step.writes)]
    rejected(replace(program, steps=unwritten), "read before it is written")
