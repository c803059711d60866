"""On two gloo processes, a compiled model gets the gradients of the uncompiled one."""

import copy
import os
import socket
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gk_backend
from gk_backend.gradients import stages
from gk_backend.targets.cpu.toolchain import Toolchain
from processes import exit_codes
from support import compile_strictly, counting_plans, launches

pytestmark = pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")
WIDTH = 520  # a layer fills a bucket of DDP


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x, edges):
        h = self.linear(x)
        return self.norm(h.index_add(0, edges[1], h[edges[0]].tanh()))


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(2))

    def forward(self, x, edges):
        for layer in self.layers:
            x = layer(x, edges)
        return x.softmax(-1)[:, 0].sum()


class ForceField(Net):
    def forward(self, x, edges):
        energy = super().forward(x.requires_grad_(), edges)
        (slope,) = torch.autograd.grad(energy, x, create_graph=True)
        return energy + 100 * slope.square().sum()


def twins(kind=Net):
    torch.manual_seed(0)
    model = kind()
    torch.manual_seed(1 + dist.get_rank())
    return model, copy.deepcopy(model)


def assert_trains_alike(compiled, eager):
    """The ranks have different sizes, and so plan differently."""
    for rows in (9, 14):
        rows += 30 * dist.get_rank()
        args = torch.randn(rows, WIDTH), torch.randint(rows, (2, 5 * rows))
        gradients = []
        for model in (compiled, eager):
            model(*args).backward()
            gradients.append([getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()])
            torch.optim.SGD(model.parameters(), lr=0.01).step()
            model.zero_grad()
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def ddp():
    def train():
        """Dynamo cuts the graph at each bucket, so that communication overlaps backward."""
        torch.compiler.reset()
        model, eager = (nn.parallel.DistributedDataParallel(twin, bucket_cap_mb=1) for twin in twins())
        assert_trains_alike(compile_strictly(model, dynamic=True, fullgraph=False), eager)

    with counting_plans() as plan:
        train()
        assert plan.call_count > 2
    with patch.object(Toolchain, "_build_unit", side_effect=AssertionError("the kernels are in the cache")):
        train()


def ddp_on_forces():
    model, eager = (nn.parallel.DistributedDataParallel(twin, bucket_cap_mb=1) for twin in twins(ForceField))
    with patch.object(stages, "record", wraps=stages.record) as record:
        assert_trains_alike(compile_strictly(model, dynamic=True, fullgraph=False), eager)
    assert {len(call.args[1]) for call in record.call_args_list} == {1, 2}


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    mesh, (model, eager) = dist.device_mesh.init_device_mesh("cpu", (2,)), twins()
    for layer in model.layers:
        layer.compile(backend="graphkernel", options={"strict": True})
    for module in (*model.layers, model, *eager.layers, eager):
        fully_shard(module, mesh=mesh)
    with gk_backend.record() as report:
        assert_trains_alike(model, eager)
    assert launches(report)


def tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.Tanh()), torch.randn(5, 8)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    got, want = (
        torch.autograd.grad(run(x).sum(), list(model.parameters())) for run in (compile_strictly(model), model)
    )
    torch.testing.assert_close(*([gradient.full_tensor() for gradient in each] for each in (got, want)))


def collectives():
    """Rank 1 is not compiled, so any other order than the program's would pair the wrong tensors."""

    def fn(x, total):
        first, second, unused = x.sin(), x.exp() * 100, x + 5
        gathered = x.new_empty(2 * len(x))
        for tensor in (first, unused, second):
            dist.all_reduce(tensor)
        dist.all_gather_into_tensor(gathered, total)
        total += second
        dist.all_reduce(total, dist.ReduceOp.MAX)
        return second * 2, gathered + 1, first + total

    torch.manual_seed(dist.get_rank())
    x, total = torch.randn(2, 6)
    same_total = total.clone()
    got = (fn if dist.get_rank() else compile_strictly(fn))(x.clone(), total := total.clone())
    torch.testing.assert_close((got, total), (fn(x, same_total), same_total))


def as_rank(rank, store, scenario):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=5), world_size=2, rank=rank)
    scenario()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("scenario", [ddp, ddp_on_forces, fsdp2, tensor_parallel, collectives])
@pytest.mark.slow("fsdp2|tensor_parallel")
def test_two_ranks(scenario, tmp_path):
    assert exit_codes(*((as_rank, rank, tmp_path / "store", scenario) for rank in range(2))) == [0, 0]
