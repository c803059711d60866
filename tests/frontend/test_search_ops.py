"""Searches, masks, products of vectors and distances."""

import pytest
import torch
import torch.nn.functional as F

import gk_backend
from support import both_kinds_of_size, check_generated, compile_strictly

NAN, INF = float("nan"), float("inf")


def test_a_search_takes_eagers_steps_through_ties_nan_and_disorder(target):
    def fn(x, table, rows):
        single = [torch.bucketize(x, table[:n], right=right) for n in (0, 1, 7, 8) for right in (False, True)]
        return *single, torch.searchsorted(rows, x, side="right", out_int32=True), torch.searchsorted(table, 2)

    x = torch.tensor([[NAN, -INF, 0, 1, 1.5], [2, 3, 7, INF, -0.0]])
    table, rows = torch.tensor([-INF, 0, 1, 1, 1, 3, INF, NAN]), torch.randint(5, (2, 6))
    check_generated(fn, x, table, rows, target=target, exact=True)


@both_kinds_of_size
def test_masks_and_membership(target, dynamic):
    def fn(x, among, source):
        found = torch.nonzero_static(x > 2, size=4), torch.nonzero_static(x, size=30, fill_value=-7)
        return *found, torch.isin(x, among), torch.isin(x, among, invert=True), x.masked_scatter(x[0] > 1, source)

    x = torch.randint(5, (3, 7)).float()
    check_generated(fn, x, torch.tensor([4, 1]), torch.randn(5, 6), target=target, dynamic=dynamic, exact=True)


@pytest.mark.parametrize(
    ("label", "fn"),
    [
        ("masked_scatter", lambda x, i: x.masked_scatter(i >= 0, x[:2] + 1)),
        ("put", lambda x, i: x.put(i, x + 1)),
        ("max_unpool", lambda x, i: F.max_unpool1d(x[None], i[None], 2)),
    ],
)
def test_running_out_of_elements_raises(label, fn):
    x, index = torch.randn(3), torch.tensor([0, 1, 6])
    with pytest.raises((IndexError, RuntimeError)):
        fn(x, index)
    with pytest.raises((IndexError, RuntimeError), match=label):
        compile_strictly(fn)(x, index)


@pytest.mark.slow("triton")
def test_a_norm_takes_its_order_at_run_time(target):
    def fn(x, order):
        return (
            torch.linalg.vector_norm(x, order, 1),
            torch.linalg.vector_norm(x[:, :1] * 1e30, order, 1),
            x.dist(x[0], order),
        )

    compiled, x = compile_strictly(fn, target=target, dynamic=True), torch.randn(7, 19)
    x[1], x[2, 3], x[3, 4], x[4, 5] = 0, 0, torch.inf, torch.nan
    with gk_backend.record() as report:
        for order in (3, 2, 1, 0, -1, -2, 6):
            for rows in (x, torch.randn(7, 19)):
                torch.testing.assert_close(compiled(rows, order), fn(rows, order), equal_nan=True)
    assert not report.graphs[0].library_calls


@both_kinds_of_size
def test_products_and_distances(target, dynamic):
    def fn(x, y):
        products = x[0].dot(y[0]), torch.linalg.cross(x[:, :3], y[:1, :3]), x.addr(x[:, 0], y[0], alpha=2), x.trace()
        distances = torch.cdist(x, y), torch.cdist(x[None], y, 1.5), F.pdist(x), F.pairwise_distance(x, y[0], 1)
        return *products, *distances, x.dist(y[0]), x.renorm(2, 0, 2.0)

    check_generated(fn, torch.randn(7, 5), torch.randn(4, 5), target=target, dynamic=dynamic)
