"""Other people's models, driven as their users drive them. Each step has new inputs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from force_models import mlp
from workloads import Size

#: From the number of a step to its results.
Step = Callable[[int], list[Tensor]]
Compile = Callable[[Any], Any]
STEPS = 13
PROGRAMS: dict[str, Callable[[Compile, Size], Step]] = {}


def program(build: Callable[[Compile, Size], Step]) -> Callable[[Compile, Size], Step]:
    PROGRAMS[build.__name__] = build
    return build


def _trainer(
    model: nn.Module, compiled: Compile, batch: Callable[[], tuple], loss: Callable[..., Tensor], size: Size
) -> Step:
    def placed(value: Any) -> Any:
        return [*map(placed, value)] if isinstance(value, (list, tuple)) else value.to(size.device)

    batches, run = [placed(batch()) for _ in range(STEPS)], compiled(model.to(size.device))

    def step(number: int) -> list[Tensor]:
        model.zero_grad()
        value = loss(run, *batches[number])
        value.backward()
        return [value.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]

    return step


# Pretrained potentials


def _on_silicon(calculator: Any, size: Size) -> Step:
    from ase.build import bulk

    def step(number: int) -> list[Tensor]:
        atoms = bulk("Si", cubic=True).repeat(max(1, round(2 * size.scale ** (1 / 3))))
        atoms.rattle(0.15, seed=number)
        calculator.reset()  # or it would remember the last step's results
        atoms.calc = calculator
        return [torch.tensor(each) for each in (atoms.get_potential_energy(), atoms.get_forces(), atoms.get_stress())]

    return step


@program
def sevennet(compiled: Compile, size: Size) -> Step:
    from sevenn.calculator import SevenNetCalculator

    calculator = SevenNetCalculator("7net-0", device=size.device)
    calculator.model = compiled(calculator.model)
    return _on_silicon(calculator, size)


@program
def chgnet(compiled: Compile, size: Size) -> Step:
    from chgnet.model import CHGNet, CHGNetCalculator

    calculator = CHGNetCalculator(CHGNet.load(use_device=size.device, verbose=False), use_device=size.device)
    calculator.model.forward = compiled(calculator.model.forward)
    return _on_silicon(calculator, size)


# Training on forces


def _molecules(count: int) -> tuple[Tensor, ...]:
    """Elements, positions, each atom's molecule, and the pairs within reach."""
    sites = torch.cartesian_prod(*[torch.arange(3.0) * 2] * 3)
    atoms = torch.randint(14, 23, (count,))
    positions = [sites[torch.randperm(27)[:n]] + 0.25 * torch.randn(n, 3) for n in atoms.tolist()]
    near = [(torch.cdist(each, each) < 5).fill_diagonal_(False).nonzero() for each in positions]
    pairs = torch.cat([own + first for own, first in zip(near, atoms.cumsum(0) - atoms, strict=True)])
    owner = torch.repeat_interleave(atoms)
    return torch.randint(1, 9, owner.shape), torch.cat(positions), owner, pairs.t().contiguous()


class _WithForces(nn.Module):
    def forward(self, elements: Tensor, position: Tensor, owner: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        position.requires_grad_(True)
        energy = self.energy(elements, position, owner, pairs)
        return energy, -torch.autograd.grad(energy, position, torch.ones_like(energy), create_graph=True)[0]


def _energy_and_force_loss(run: Callable[..., Any], elements: Tensor, position: Tensor, *rest: Tensor) -> Tensor:
    energy, forces = run(elements, position.detach(), *rest)
    return (energy - 1).square().mean() + 10 * (forces - 0.1).square().mean()


@program
def schnet_on_forces(compiled: Compile, size: Size) -> Step:
    from torch_geometric.nn import SchNet

    class Given(nn.Module):
        def forward(self, position: Tensor, owner: Tensor) -> tuple[Tensor, Tensor]:
            return self.pairs, (position[self.pairs[0]] - position[self.pairs[1]]).norm(dim=-1)

    class Model(_WithForces):
        def __init__(self) -> None:
            super().__init__()
            self.net = SchNet(64, 64, num_interactions=3, num_gaussians=25, cutoff=5.0, interaction_graph=Given())

        def energy(self, elements: Tensor, position: Tensor, owner: Tensor, pairs: Tensor) -> Tensor:
            self.net.interaction_graph.pairs = pairs
            return self.net(elements, position, owner)

    return _trainer(Model(), compiled, partial(_molecules, size.n(64)), _energy_and_force_loss, size)


@program
def e3nn_on_forces(compiled: Compile, size: Size) -> Step:
    from e3nn import o3
    from e3nn.nn import FullyConnectedNet
    from torch_geometric.nn import global_add_pool

    harmonics, hidden = o3.Irreps.spherical_harmonics(2), o3.Irreps("32x0e+32x1o+32x2e")

    class Convolution(nn.Module):
        def __init__(self, given: o3.Irreps) -> None:
            super().__init__()
            pairs = [(a, b, n, x * y) for a, (n, x) in enumerate(given) for b, (_, y) in enumerate(harmonics)]
            paths = [(a, b, n, out) for a, b, n, outs in pairs for out in outs if out in hidden]
            sent = o3.Irreps([(n, out) for _, _, n, out in paths])
            ways = [(a, b, k, "uvu", True) for k, (a, b, _, _) in enumerate(paths)]
            self.product = o3.TensorProduct(given, harmonics, sent, ways, shared_weights=False, internal_weights=False)
            self.radial = FullyConnectedNet([8, 32, self.product.weight_numel], F.silu)
            self.mix = o3.Linear(sent, hidden)

        def forward(self, x: Tensor, pairs: Tensor, angular: Tensor, basis: Tensor) -> Tensor:
            messages = self.product(x[pairs[0]], angular, self.radial(basis))
            return self.mix(messages.new_zeros(x.shape[0], messages.shape[1]).index_add(0, pairs[1], messages) / 4)

    class Model(_WithForces):
        def __init__(self) -> None:
            super().__init__()
            self.embed, self.angular = nn.Embedding(10, 32), o3.SphericalHarmonics(harmonics, True, "component")
            self.layers = nn.ModuleList([Convolution(o3.Irreps("32x0e")), Convolution(hidden)])

        def energy(self, elements: Tensor, position: Tensor, owner: Tensor, pairs: Tensor) -> Tensor:
            delta, x = position[pairs[0]] - position[pairs[1]], self.embed(elements)
            distance, angular = delta.norm(dim=1, keepdim=True), self.angular(delta)
            basis = (distance * torch.arange(1, 9, device=delta.device) * 0.6).sin() / distance
            for layer in self.layers:
                x = layer(x, pairs, angular, basis)
            return global_add_pool(x.square().mean(1, keepdim=True), owner)

    return _trainer(Model(), compiled, partial(_molecules, size.n(24)), _energy_and_force_loss, size)


# Other training


@program
def small_graph_batches(compiled: Compile, size: Size) -> Step:
    """The usual PyTorch Geometric classifier, with its default self loops."""
    from torch_geometric import nn as gnn
    from torch_geometric.data import Batch, Data

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed, self.read = nn.Embedding(20, 64), nn.Linear(64, 1)
            self.convs = nn.ModuleList(gnn.GCNConv(64, 64) for _ in range(4))
            self.norms = nn.ModuleList(gnn.BatchNorm(64) for _ in range(4))

        def forward(self, data: Batch) -> Tensor:
            x = self.embed(data.x)
            for conv, norm in zip(self.convs, self.norms, strict=True):
                x = x + F.gelu(norm(conv(x, data.edge_index)))
            return self.read(gnn.global_mean_pool(x, data.batch))

    def batch() -> tuple[Batch]:
        nodes = torch.randint(10, 40, (size.n(256),)).tolist()
        return (Batch.from_data_list([Data(torch.randint(20, (n,)), torch.randint(n, (2, 3 * n))) for n in nodes]),)

    return _trainer(Model(), compiled, batch, lambda run, data: (run(data) - 1).square().mean(), size)


@program
def recommender(compiled: Compile, size: Size) -> Step:
    """Many tables with sparse gradients, and dot products between their bags."""
    rows, samples = [100_000, 1500, 24, 12_000, 600] * 5, size.n(2048)

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tables = nn.ModuleList(nn.EmbeddingBag(n, 32, mode="mean", sparse=True) for n in rows)
            self.bottom, self.top = mlp(13, 64, 32), mlp(32 + 26 * 25 // 2, 64, 1)
            self.register_buffer("pairs", torch.tril_indices(26, 26, -1))

        def forward(self, dense: Tensor, ids: list[Tensor], starts: list[Tensor]) -> Tensor:
            x = self.bottom(dense)
            bags = torch.stack([x, *(table(i, at) for table, i, at in zip(self.tables, ids, starts, strict=True))], 1)
            return self.top(torch.cat([x, (bags @ bags.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]], 1))

    def batch() -> tuple[Tensor, list[Tensor], list[Tensor]]:
        lengths = torch.randint(9, (len(rows), samples))
        ids = [(torch.rand(int(each.sum())) ** 3 * n).long() for each, n in zip(lengths, rows, strict=True)]
        return torch.randn(samples, 13), ids, [each.cumsum(0) - each for each in lengths]

    return _trainer(Model(), compiled, batch, lambda run, *batch: F.softplus(run(*batch)).mean(), size)
