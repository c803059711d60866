"""Autotuning, and replay as a CUDA graph."""

import pickle
from unittest import mock

import pytest
import torch

from gk_backend.base.context import Context
from gk_backend.compat import cuda_graphs
from gk_backend.ir.composer import Composer
from gk_backend.pipeline import replay, tuning
from gk_backend.pipeline.passes import plan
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
        return 1.0 if any(value.op == "plan" for value in graph.program.values().values()) else 2.0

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


def doubling_on(device):
    b = Composer()
    b.device = torch.device(device)
    b.parameter([4], torch.float32)
    x = b.parameter([4], torch.float32)
    b.writes[x] = b.mul(x, 2)
    return plan(b.get(), Context())


def test_only_a_program_on_one_gpu_is_replayed():
    assert replay.replayed(len, doubling_on("cpu"), "inference") is len
    wrapped = pickle.loads(pickle.dumps(replay.replayed(len, doubling_on("cuda:1"), "inference")))
    with mock.patch.object(cuda_graphs, "replaying", return_value=sum) as replaying:
        assert [wrapped([1, 2]), wrapped([3, 4])] == [3, 7]
    replaying.assert_called_once_with(len, [1, 2], "inference", 1, (), [1])


def test_pytorch_accepts_the_request_to_replay():
    from torch._inductor import cudagraph_trees

    def record(run, inputs, *args, **kwargs):
        return run, run(inputs)

    with mock.patch.object(cudagraph_trees, "cudagraphify", autospec=True, side_effect=record):
        assert cuda_graphs.replaying(lambda xs: xs[0] + 1, [1], "forward", 0, (), [])([1]) == 2


@pytest.mark.gpu
def test_replay_sees_new_inputs():
    compiled = compile_strictly(lambda x: (x * 2).softmax(1), options={"mode": "reduce-overhead"})
    for _ in range(4):
        x = torch.randn(8, 70, device="cuda")
        torch.testing.assert_close(compiled(x), (x * 2).softmax(1))
