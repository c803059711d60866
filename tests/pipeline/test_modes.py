"""Autotuning. `test_replay.py` has the replay as a CUDA graph."""

from unittest import mock

import torch

from gk_backend import constant_index, record
from gk_backend.ir import ops
from gk_backend.pipeline import tuning
from support import check, compile_strictly

TUNE = {"mode": "max-autotune"}


def accumulate(total, x, src, dst):
    total.index_add_(0, dst, x[src])
    return total.sum(1)


def arguments(width):
    return *torch.randint(-9, 9, (2, 6, width)).float(), *torch.randint(6, (2, 400))


def winners(report):
    return [decision.verdict for decision in report.graphs[0].program.decisions if decision.stage == "autotune"]


def test_timing_leaves_written_inputs_alone(target):
    assert len(winners(check(accumulate, *arguments(8), target=target, options=TUNE, exact=True))) == 1


def test_the_fastest_program_wins_and_is_not_timed_again(target):
    def planned_is_fastest(graph, inputs, gpus):
        return 1.0 if any(isinstance(value.op, ops.Plan) for value in graph.program.values().values()) else 2.0

    with mock.patch.object(tuning, "_seconds", side_effect=planned_is_fastest) as timer:
        first = check(accumulate, *arguments(9), target=target, options=TUNE, exact=True)
        timings = timer.call_count
        second = check(accumulate, *arguments(9), target=target, options=TUNE, exact=True)
    assert winners(first) == winners(second) == ["segmented scatters"]
    assert timer.call_count == timings > 0


def test_timing_leaves_the_random_stream_alone():
    def noisy(total, x, src, dst):
        return accumulate(total, x + torch.rand_like(x), src, dst)

    args, results = arguments(10), []
    for options in ({}, TUNE):
        torch.manual_seed(1)
        results.append(compile_strictly(noisy, options=options)(*(arg.clone() for arg in args)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-2)


def test_the_tuner_times_every_way_to_scatter_on_a_gpu():
    total, x, src, dst = *torch.randint(-9, 9, (2, 6, 8)).float(), *torch.randint(6, (2, 4000))
    constant_index(dst)
    with mock.patch.object(tuning, "_seconds", return_value=1.0) as timer, record() as report:
        compile_strictly(accumulate, target="triton", options=TUNE)(total, x, src, dst)
    (race,) = (decision for decision in report.graphs[0].decisions if decision.stage == "autotune")
    # The default is `runs`.
    assert {str(trial.strategy) for trial in race.estimates} >= {"segmented", "unsplit segmented", "partials", "atomic"}
    assert ", unsplit segmented scatters: 1,000,000.0 us" in race.reason
    plans = (value for call in timer.call_args_list for value in call.args[0].program.values().values())
    assert {value.op.recipe is not None for value in plans if isinstance(value.op, ops.Plan)} == {True}
