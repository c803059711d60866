"""The index simplifier against brute force, with constant and with symbolic sizes."""

import itertools
import math
import random

import pytest

from gk_backend.symbolic import sizes
from gk_backend.symbolic.index import ZERO, Axis, Divided, Index, flatten, reshaped

N, M = sizes.symbol("n"), sizes.symbol("m")
CONSTANT = [1, 2, 3, 4, 6, 8, 12]
SYMBOLIC = [1, 2, 3, N, N, M, 2 * N, sizes.mul(N, M), N + 1]
POOLS = pytest.mark.parametrize(("pool", "rounds"), [(CONSTANT, 1500), (SYMBOLIC, 400)], ids=["constant", "symbolic"])


def evaluate(index, point, known):
    """As a kernel does it: division truncates."""
    total = sizes.evaluate(index.constant, known)
    for atom, scale in index.terms:
        if isinstance(atom, Divided):
            top, bottom = evaluate(atom.index, point, known), sizes.evaluate(atom.divisor, known)
            value = int(math.fmod(top, bottom)) if atom.remainder else int(top / bottom)
        else:
            value = point[atom]
        total += value * sizes.evaluate(scale, known)
    return total


def points(rng, axes, known):
    ranges = [range(sizes.evaluate(axis.extent, known)) for axis in axes]
    if not all(ranges):
        return []
    corners = itertools.product(*((each[0], each[-1]) for each in ranges))
    chosen = [*corners, *([rng.choice(each) for each in ranges] for _ in range(12))]
    return [dict(zip(axes, values, strict=True)) for values in chosen]


def random_index(rng, axes, pool, depth):
    """An index, and a plain function for its value: NaN where it divides a negative number, or by zero."""
    if depth == 0:
        axis = rng.choice(axes)
        return Index.of(axis), lambda point, known: point[axis]
    index, value = random_index(rng, axes, pool, depth - 1)
    other, other_value = random_index(rng, axes, pool, rng.randrange(depth))
    size, sign = rng.choice(pool), rng.choice([1, 1, 1, -1])

    def divided(point, known):
        top, bottom = value(point, known), sizes.evaluate(size, known)
        return divmod(top, bottom) if top >= 0 and bottom else (math.nan, math.nan)

    return rng.choice(
        [
            lambda: (
                index * (sign * size) + other,
                lambda p, k: value(p, k) * sign * sizes.evaluate(size, k) + other_value(p, k),
            ),
            lambda: (index + sign * size, lambda p, k: value(p, k) + sign * sizes.evaluate(size, k)),
            lambda: (index // size, lambda p, k: divided(p, k)[0]),
            lambda: (index % size, lambda p, k: divided(p, k)[1]),
            lambda: (index // size * size + index % size, lambda p, k: value(p, k) + 0 * divided(p, k)[0]),
        ]
    )()


@POOLS
def test_values_and_bounds(pool, rounds):
    rng = random.Random(0)
    for _ in range(rounds):
        axes = [Axis(number, rng.choice(pool)) for number in range(3)]
        index, value = random_index(rng, axes, pool, rng.randint(1, 5))
        for _ in range(1 if pool is CONSTANT else 3):
            known = {N: rng.randrange(5), M: rng.randrange(5)}
            low, high = [sizes.evaluate(bound, known) for bound in index.bounds or ()] or (-math.inf, math.inf)
            for point in points(rng, axes, known):
                want = value(point, known)
                if not math.isnan(want):
                    assert low <= evaluate(index, point, known) == want <= high, (index, point, known)


def regrouped(rng, factors):
    shape = [1]
    for factor in rng.sample(factors, len(factors)):
        shape += [1] * (rng.random() < 0.6)
        shape[-1] = sizes.mul(shape[-1], factor)
    return shape


@POOLS
def test_reshapes_keep_the_flat_position(pool, rounds):
    rng = random.Random(0)
    for _ in range(rounds // 4):
        factors = rng.choices(pool, k=rng.randint(1, 4))
        shapes = [regrouped(rng, factors) for _ in range(3)]
        axes = [Axis(number, extent) for number, extent in enumerate(shapes[0])]
        at = start = tuple(map(Index.of, axes))
        for shape, source in itertools.pairwise(shapes):
            at = reshaped(at, shape, source)
        before, after = flatten(start, sizes.dense_strides(shapes[0])), flatten(at, sizes.dense_strides(shapes[-1]))
        known = {N: rng.randint(1, 4), M: rng.randint(1, 4)}
        for point in points(rng, axes, known):
            assert evaluate(after, point, known) == evaluate(before, point, known), shapes
            for index, extent in zip(at, shapes[-1], strict=True):
                assert 0 <= evaluate(index, point, known) < sizes.evaluate(extent, known), shapes


@pytest.mark.parametrize(("rows", "width"), [(5, 4), (N, M), (N, 2 * M)])
def test_ranges_remove_divisions(rows, width):
    i, j, flat = Index.of(Axis(0, rows)), Index.of(Axis(1, width)), Index.of(Axis(2, sizes.mul(rows, width)))
    assert ((i * width + j) // width, (i * width + j) % width, j // width) == (i, j, ZERO)
    assert flatten(reshaped([flat], [sizes.mul(rows, width)], [rows, width]), [width, 1]) == flat
    assert (flat // width).within(rows)
