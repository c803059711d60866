"""Random graph networks: matrix products between gathers and scatters. `python tests/fuzz.py --products` runs them."""

import contextlib
import dataclasses
from unittest import mock

import torch

import fuzz
from gk_backend.base import context, placement
from gk_backend.base.decisions import Verdict

EDGES = 150
WIDTHS = [1, 2, 3, 4, 6, 8, 12, 16, 17, 24, 32]


@contextlib.contextmanager
def products_as_if_large():
    """Make the products of small tensors move to the nodes, and go into kernels with several tiles in each strip."""
    real = context.machine_for

    def machine(*arguments):
        return dataclasses.replace(real(*arguments), workers=2, launch_seconds=1e-11)

    def kernel_first(found):
        return next((place for place in found if place is not Verdict.LIBRARY), Verdict.LIBRARY)

    with contextlib.ExitStack() as stack:
        settings = {
            "LONG_AXIS": 0,
            "FEWEST_GPU_ROWS": 32,
            "GPU_STRIPS": (1, 2),
            "tile_rows": lambda machine: 16 if machine.is_gpu else 7,
            "best_place": kernel_first,
        }
        stack.enter_context(mock.patch.multiple(placement, **settings))
        stack.enter_context(mock.patch.object(context, "machine_for", machine))
        yield


class Program(fuzz.Program):
    share_with_gradients = 0.6

    @property
    def makers(self):
        return MAKERS

    def extent(self):
        return self.rng.choice(WIDTHS)

    def pick(self):
        """Mostly along the edges, and never the weights, so that the products form chains."""
        names = [name for name in self.values if name[0] == "v" or name == "x0"]
        along_edges = [name for name in names if self.values[name].shape[:1] == (EDGES,)]
        return self.rng.choice(self.rng.choice([names[-1:], along_edges[-2:] or names, names]))

    def first_input(self):
        self.dtype = self.dtype if self.dtype.is_floating_point else torch.float32
        self.tensor([self.rng.choice([EDGES, 12, 40]), self.extent()])

    def small(self, shape, dtype):
        """Weights that keep a chain of products small."""
        name = self.tensor(shape, dtype)
        for tensor in self.inputs[name], self.values[name]:
            torch.empty(0, dtype=dtype).set_(tensor.untyped_storage()).div_(2, rounding_mode="trunc")
        return name

    def check(self, target):
        with products_as_if_large():
            return super().check(target)


def linear(p, name, x):
    depth, width = x.shape[-1], p.extent()
    if p.rng.random() < 0.5:
        return f"{name} @ {p.small([depth, width], x.dtype)}", False, True
    return f"F.linear({name}, {p.small([width, depth], x.dtype)}, {p.tensor([width], x.dtype)})", False, True


def on_edges(p, name, x):
    return name if len(x) == EDGES else f"{name}[{p.index(len(x), [EDGES])}]"


def gather(p, name, x):
    return f"{name}[{p.index(len(x), [EDGES])}]", False, True


def message(p, name, x):
    matrices = [(other, y) for other, y in p.values.items() if other[0] != "i" and y.dim() == 2 and y.dtype == x.dtype]
    parts = [(name, x), *p.rng.choices(matrices, k=p.rng.randint(1, 2))]
    weights = p.small([sum(y.shape[-1] for _, y in parts), p.extent()], x.dtype)
    return f"torch.cat([{', '.join(on_edges(p, *part) for part in parts)}], 1) @ {weights}", False, True


def aggregate(p, name, x):
    if x.element_size() < 4:  # eager rounds after every update
        raise TypeError
    rows = p.rng.choice([12, 40])
    return f"{name}.new_zeros({[rows, *x.shape[1:]]}).index_add(0, {p.index(rows, [len(x)])}, {name})", False, True


def batched(p, name, x):
    depth = p.rng.choice([n for n in (2, 3, 4, x.shape[-1]) if x.shape[-1] % n == 0])
    width, rows = p.rng.choice(WIDTHS[:6]), len(x)
    typed = f"{p.small([5, depth, width], x.dtype)}[{p.index(5, [rows])}]"
    matrices = typed if p.rng.random() < 0.5 else p.small([rows, depth, width], x.dtype)
    return f"torch.bmm({name}.reshape({name}.shape[0], -1, {depth}), {matrices}).flatten(1)", False, True


def across(p, name, x):
    others = [other for other, y in p.values.items() if other[0] != "i" and len(y.shape) and len(y) == len(x)]
    return f"{name}.t() @ {p.rng.choice(others)}", False, True


def norm(p, name, x):
    return p.rng.choice([f"({name} * 0.1).softmax(-1)", f"F.silu({name})"]), False, False


MAKERS = [*[linear] * 5, gather, message, message, aggregate, aggregate, batched, across, norm]
MAKERS += [fuzz.unary, fuzz.unary, fuzz.binary, fuzz.binary, fuzz.view, fuzz.join, fuzz.reduction, fuzz.scatter]
MAKERS += [fuzz.centred, fuzz.write]
