"""Models for the inspector's tests, and a clock that only they advance."""

import importlib.util
import sys
import textwrap

import torch
from torch import nn

import gk_backend

BYTES_A_SECOND, OPERATIONS_A_SECOND = 1e3, 1e4


class Clock:
    now = 0.0

    def read(self):
        self.now += 1e-9
        return self.now

    def spend(self, seconds):
        self.now += seconds


CLOCK = Clock()


@torch.library.custom_op("inspected::slow", mutates_args=())
def slow(x: torch.Tensor, seconds: float) -> torch.Tensor:
    CLOCK.spend(seconds)
    return x.clone()


slow.register_fake(lambda x, _: torch.empty_like(x))


class SlowBothWays(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seconds, backward_seconds):
        ctx.seconds = backward_seconds
        return slow(x, seconds)

    @staticmethod
    def backward(ctx, seed):
        return slow(seed, ctx.seconds), None, None


class Slow(nn.Module):
    def __init__(self, seconds, backward_seconds):
        super().__init__()
        self.seconds = seconds, backward_seconds

    def forward(self, x):
        return SlowBothWays.apply(x, *self.seconds)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)

    def forward(self, x):
        hidden = self.linear(x).sin()
        print(end="")
        return self.norm(hidden.cos())


class Stack(nn.Module):
    """Each of its blocks breaks the graph."""

    def __init__(self, depth=2):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def text_of(line):
    return line.partition(": ")[2]


def installed(folder, monkeypatch, source):
    """A module with that source, where pip would put it."""
    path = folder / "site-packages" / "their_library.py"
    path.parent.mkdir()
    path.write_text("import torch\n" + textwrap.dedent(source))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    monkeypatch.setitem(sys.modules, path.stem, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def whole(fn):
    return gk_backend.compile(fn, options={"strict": True})
