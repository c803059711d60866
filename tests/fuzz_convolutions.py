"""Random convolutions and large matrix products, with what follows them, on whole numbers that any order sums alike.

python tests/fuzz_convolutions.py FIRST_SEED COUNT [--target triton] [--dynamic]
"""

import argparse
import os
import random
from unittest import mock

import torch
import torch.nn.functional as F

from support import check, whole

CHANNELS = 1, 2, 3, 5, 8, 12, 16, 17, 24, 40, 70


def random_layers(rng, count, dtype=torch.float32):
    """A function of all the layers' operands, and those. The layers are independent, so that they share one build."""
    layers = [rng.choice([_convolution, _convolution, _convolution, _product])(rng, dtype) for _ in range(count)]
    functions, lengths = [fn for fn, _ in layers], [len(args) for _, args in layers]

    def fn(*args):
        remaining = iter(args)
        return [layer(*[next(remaining) for _ in range(n)]) for layer, n in zip(functions, lengths, strict=True)]

    return fn, [arg for _, args in layers for arg in args]


def _laid_out(rng, shape, dtype):
    """Contiguous, with its axes in another order, or with gaps."""
    order = rng.choice([range(len(shape)), range(len(shape)), (0, *range(2, len(shape)), 1), range(len(shape))[::-1]])
    step = rng.choice([1, 1, 1, 2])
    *outer, last = (shape[axis] for axis in order)
    stored = whole(*outer, last * step, dtype=dtype, largest=1)[..., ::step]
    return stored.permute([list(order).index(axis) for axis in range(len(shape))])


def _epilogue(rng):
    return rng.choice(
        [
            lambda y: y,
            lambda y: y.relu(),
            lambda y: (y, y.relu() * 2),
            lambda y: y.relu() + y.flip(0),
            lambda y: y.relu().movedim(1, -1).contiguous(),
            lambda y: y * y.sum(1, keepdim=True).clamp(-1, 1).detach(),
            lambda y: y.flatten(1)[:, ::2] + 1,
        ]
    )


def _convolution(rng, dtype):
    axes, transposed, inputs = rng.choice([1, 2, 2, 2]), rng.random() < 0.25, rng.choice(CHANNELS)
    groups = rng.choice([1, 1, 1, inputs, inputs, 2 - inputs % 2])
    outputs = inputs if groups == inputs and rng.random() < 0.9 else groups * rng.choice(CHANNELS)
    taps, stride, padding, dilation = (
        [rng.choice(choices) for _ in range(axes)]
        for choices in ((1, 1, 2, 3, 3, 5, 9), (1, 1, 2, 3), (0, 1, 2, 4), (1, 1, 2, 3))
    )
    in_planes = rng.random() < 0.25
    if in_planes:
        stride, inputs = [1] * axes, rng.randint(1, 4)
        groups = rng.choice([1, inputs])
        outputs = inputs if groups > 1 else rng.randint(1, 4)
    if rng.random() < 0.2:
        taps, stride, padding = [1] * axes, [1] * axes, [0] * axes
    extents = [
        (2 * margin + 1 if transposed else max(1, gap * (width - 1) + 1 - 2 * margin)) + rng.choice([0, 1, 4, 11, 19])
        for width, margin, gap in zip(taps, padding, dilation, strict=True)
    ]
    extents[-1] += 600 * (rng.random() < 0.1) + 24 * in_planes
    shape = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    args = [_laid_out(rng, each, dtype) for each in ((rng.choice([1, 2, 5]), inputs, *extents), (*shape, *taps))]
    args += [whole(outputs, dtype=dtype)] * (rng.random() < 0.5)
    extra, then = [rng.randrange(step) * transposed for step in stride], _epilogue(rng)

    def layer(x, filters, bias=None):
        assert list(filters.shape[2:]) == taps  # under `dynamic`, the library would keep taps that are symbolic
        return then(torch.convolution(x, filters, bias, stride, padding, dilation, transposed, extra, groups))

    return layer, args


def _product(rng, dtype):
    rows, depth, columns = (rng.choice([6, 7, 31, 100, 130, 257, 800, 2100][:most]) for most in (7, 8, 7))
    args = [_laid_out(rng, each, dtype) for each in ((rows, depth), (columns, depth), (columns, depth))]
    then, is_gated = _epilogue(rng), rng.random() < 0.4

    def layer(x, first, second, bias):
        y = F.linear(x, first, bias)
        return then(y.clamp(-1, 1) * F.linear(x, second).clamp(-1, 1) if is_gated else y)

    return layer, [*args, whole(columns, dtype=dtype)]


def slabs_everywhere():
    """A block in which any processor takes even small products in slabs."""
    return mock.patch.multiple("gk_backend.base.placement", FEWEST_IN_SLABS=1, _cost_in_slabs=lambda *_: 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--dynamic", action="store_true")
    options = parser.parse_args()
    os.environ["GK_CHECK"] = "1"
    failures = 0
    for seed in range(options.first, options.first + options.count):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        torch.set_num_threads(rng.choice([1, 2, 3, 7]))
        dynamic, verify = options.dynamic, rng.random() < 0.3
        fn, args = random_layers(rng, 3 if dynamic else 5, rng.choice([torch.float32, torch.float32, torch.float64]))
        settings = {"target": options.target, "dynamic": dynamic, "options": {"verify": verify}}
        try:
            with slabs_everywhere(), torch._dynamo.config.patch(specialize_int=True):
                check(fn, *args, grad=rng.random() < 0.8, exact=True, gradient_strides=True, **settings)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:400]}", flush=True)
    print(f"{failures} of {options.count} failed")
    return failures > 0


if __name__ == "__main__":
    raise SystemExit(main())
