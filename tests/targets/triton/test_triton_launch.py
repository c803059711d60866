"""The CUDA launch path: what reaches a stand-in driver and, where there is a GPU, what the kernels compute."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

import triton
from triton.backends.nvidia.driver import CudaLauncher

import triton_kernels as kernels
from gk_backend.base.errors import CompileError
from gk_backend.targets.triton.compiled import machine_code
from stand_ins import from_ptx
from support import check
from triton_kernels import ROWS, WIDTH, run, source_of

STAND_IN = Path(__file__).parents[2] / "triton_stand_in.py"
X, Y = 0x7F0000001000, 0x7F0000002000


@pytest.fixture(scope="module")
def seen():
    if not shutil.which("gcc"):
        pytest.skip("needs a C compiler")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, STAND_IN], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_launch_has_its_grid_stream_and_arguments(seen):
    shared = machine_code(source_of(kernels.softmax(ROWS, WIDTH).kernel(rows=5000, width=768))).metadata.shared
    shape = {"grid": [5000, 1, 1], "block": [128, 1, 1], "shared": shared}
    assert seen["aligned"] == [{**shape, "stream": 0x500, "device": 0, "code": 1, "arguments": [X, Y, 5000, 768]}]
    assert seen["pointer queries"] == 0


def test_an_unknown_release_of_triton_launches_the_same_through_its_wrapper(seen):
    (launch,) = seen["unknown release"]
    assert launch == {**seen["aligned"][0], "code": launch["code"]}


def test_other_sizes_reuse_the_code(seen):
    assert seen["other sizes"] == [{**seen["aligned"][0], "grid": [77, 1, 1], "arguments": [X, Y, 77, 528]}]
    assert seen["empty"] == []


def test_misaligned_input_gets_its_own_code_once(seen):
    assert [(launch["code"], launch["arguments"][0]) for launch in seen["misaligned"]] == [(2, X + 4), (2, X + 8)]


def test_launch_follows_the_tensors_device_and_the_threads_stream(seen):
    assert seen["other device"] == [{**seen["aligned"][0], "device": 1, "stream": 0x501, "code": 3}]
    assert seen["other thread"] == [{**seen["aligned"][0], "stream": 0x900}]


@pytest.mark.parametrize(
    "dtype, factor", [("float64", 2**40 + 0.1), ("bfloat16", 2**40), ("int64", 2**40), ("bool", 1)]
)
def test_host_operands_and_large_sizes_arrive_exactly(seen, dtype, factor):
    (launch,) = seen[f"torch.{dtype}"]
    assert launch["arguments"] == [X, factor, Y, 2**31 + 5]
    assert launch["grid"] == [2**21 + 1, 1, 1]


def test_packed_nests_add_up_their_programs(seen):
    (launch,) = seen["packed"]
    assert (launch["grid"], launch["arguments"]) == ([4 + 1 + 2, 1, 1], [X, Y] * 3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_missing_driver_is_a_failure_to_compile():
    with pytest.raises(CompileError, match="needs a GPU driver"):
        kernels.built(kernels.transpose(8, 8).kernel("cuda:0"))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [100, 50_000])
@pytest.mark.parametrize("offset", [0, 1])
def test_softmax_on_a_gpu(width, offset):
    x = torch.randn(300 * width + offset, device="cuda")[offset:].view(300, width)
    y = torch.empty(300, width, device="cuda")
    run(kernels.softmax(ROWS, WIDTH).kernel("cuda:0", rows=300, width=width), x, y)
    assert_close(y, x.softmax(1))


@pytest.mark.gpu
@pytest.mark.parametrize("runs", [False, True])
@pytest.mark.parametrize("combiner, reduce", [("sum", "sum"), ("max", "amax"), ("min", "amin")])
def test_atomics_on_a_gpu(combiner, reduce, runs):
    x, y = (torch.randint(-9, 9, (rows, 64), device="cuda").float() for rows in (20_000, 100))
    x[5, 0] = y[7, 1] = float("nan")
    index = torch.randint(100, (20_000,), device="cuda").sort().values
    want = y.cpu().scatter_reduce(0, index.cpu()[:, None].expand(-1, 64), x.cpu(), reduce)
    run(kernels.scatter(100, 20_000, 64, combiner, runs=runs).kernel("cuda:0"), x, index, y)
    assert_close(y.cpu(), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_launch_can_be_captured_in_a_cuda_graph():
    kernel, graph = kernels.transpose(64, 96).kernel("cuda:0"), torch.cuda.CUDAGraph()
    x, y = torch.zeros(64, 96, device="cuda"), torch.empty(96, 64, device="cuda")
    launch = kernels.built(kernel)(())
    with torch.cuda.graph(graph):
        launch(x, y)
    x.normal_()
    graph.replay()
    assert torch.equal(y, x.T)


def launch_through_the_wrapper():
    from ptx.device import counting

    def scaled_sums(x, index, scale):
        return torch.zeros_like(x).index_add(0, index, x * scale).softmax(1)

    args = torch.randn(41, 20)[1:], torch.randint(40, (40,)), torch.tensor(0.5)
    wrapper = mock.patch.object(CudaLauncher, "__call__", autospec=True, side_effect=CudaLauncher.__call__)
    with mock.patch("triton.__version__", "99.0.0"), counting() as launches, wrapper as wrapped:
        check(scaled_sums, *args, target="triton", dynamic=True)
    return wrapped.call_count, len(launches)


def test_an_unknown_release_of_triton_computes_the_same():
    through_the_wrapper, launches = from_ptx(launch_through_the_wrapper)
    assert through_the_wrapper == launches > 0


def threads_that_build_launchers(folder):
    from triton.runtime import build

    def compile_c(*args, **kwargs):
        threads.append(threading.current_thread() is threading.main_thread())
        return real(*args, **kwargs)

    triton.knobs.cache.dir, threads, real = folder, [], build._build
    with mock.patch.object(build, "_build", compile_c):
        check(lambda x: (x.cumsum(0), x.sum() + x.double().cumsum(1)), torch.ones(5, 5), target="triton")
    return threads


@pytest.mark.skipif(not triton.__version__.startswith("3.6"), reason="later releases share one launcher")
def test_launchers_are_built_beside_each_other(tmp_path):
    on_the_calling_thread = from_ptx(threads_that_build_launchers, str(tmp_path))
    assert len(on_the_calling_thread) >= 2 and not any(on_the_calling_thread)
