"""Many embedding bags, and any other parts of a long stack, share launches and are written straight into it."""

import pytest
import torch
import torch.nn.functional as F

import gk_backend
from support import assert_same, both_kinds_of_size, check, compile_strictly, explain_strictly, library_ops, whole

PARTS = 18


def lookups(count, bags=6, width=4, extra=0):
    tables = [whole(5 + number % 2, width) for number in range(count)]
    ids = [torch.randint(5, (2 * bags + number + extra,)) for number in range(count)]
    starts = [torch.randint(len(each) + 1, (bags,)).sort().values * (torch.arange(bags) > 0) for each in ids]
    return tables, ids, starts


def pooled(tables, ids, starts, **settings):
    return [F.embedding_bag(i, table, at, **settings) for table, i, at in zip(tables, ids, starts, strict=True)]


def stacked(x, *operands):
    return torch.stack([x * 2, *pooled(*operands, mode="mean", sparse=True)], 1)


@pytest.mark.slow("triton")
def test_the_launches_do_not_grow_with_the_tables(target):
    def launches(count):
        tables, *rest = lookups(count, bags=2048, width=32)
        x, tables = whole(2048, 32), [table.requires_grad_() for table in tables]
        report = explain_strictly(stacked, x, tables, *rest, target=target)
        assert not library_ops(report)
        assert report.graphs[0].peak_bytes < 1.2 * (count + 1) * x.nbytes
        return [graph.launches for graph in report.graphs]

    assert launches(PARTS) == launches(3)


def test_backward_holds_one_gradient_of_the_stack_beside_the_values(target):
    def dots(x, *operands):
        bags = stacked(x, *operands)
        return (bags @ bags.mT).relu().sum(1)

    (tables, ids, starts), x = lookups(PARTS, bags=2048, width=32, extra=4096), whole(2048, 32)
    report = explain_strictly(dots, x, [table.requires_grad_() for table in tables], ids, starts, target=target)
    assert report.graphs[1].peak_bytes < 1.05 * ((PARTS + 1) * x.nbytes + sum(map(len, ids)) * x[0].nbytes)


@pytest.mark.slow
def test_each_table_has_a_number_of_ids_of_its_own():
    compiled = compile_strictly(stacked, dynamic=True)
    with gk_backend.record() as report:
        for bags, extra in (7, 0), (9, 30), (3, 5):
            args = whole(bags, 4), *lookups(PARTS, bags, extra=extra + 20)
            assert_same(compiled(*args), stacked(*args))
    assert len(report.graphs) == 1


@both_kinds_of_size
@pytest.mark.slow("triton-static|static-triton")
def test_bags_of_every_kind_in_one_cat(target, dynamic):
    def fn(tables, ids, starts):
        kinds = zip(tables, ids, starts, ("sum", "mean", "max"), strict=True)
        parts = [F.embedding_bag(i, table, at, mode=mode, padding_idx=1) for table, i, at, mode in kinds]
        return torch.cat([*parts, parts[0]], 1), parts[1]

    report = check(fn, *lookups(3), target=target, dynamic=dynamic, grad=True, options={"verify": True})
    assert any(decision.stage == "join_in_place" for decision in report.graphs[0].decisions)


def test_a_bad_id_in_any_table_raises_before_an_input_is_written():
    def fn(total, *operands):
        total.add_(torch.cat(pooled(*operands, mode="sum"), 1))

    total, (tables, ids, starts) = torch.ones(6, 4 * PARTS), lookups(PARTS)
    compiled = compile_strictly(fn)
    ids[-2][3] = 77
    with pytest.raises(IndexError, match="embedding_bag: index 77"):
        compiled(total, tables, ids, starts)
    assert total.eq(1).all()
    ids[-2][3] = 0
    check(fn, total, tables, ids, starts, exact=True)


def test_long_joins_of_any_layout(target):
    def fn(x, image, index):
        rows = torch.cat([x[: n % 3] + n if n % 5 else x for n in range(2 * PARTS)])
        channels = torch.cat([image * n for n in range(PARTS)], 1)
        sums = torch.stack([x[n % 3].sum() + n for n in range(PARTS)])
        return rows.index_add(0, index, x), channels, channels.sum(1), sums.view(2, -1), sums.abs()

    image = whole(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    assert not library_ops(check(fn, whole(3, 5), image, torch.tensor([7, 0, 7]), target=target, exact=True))


def test_parts_whose_sizes_depend_on_data():
    def fn(x, y):
        early = [y + n for n in range(PARTS)]
        return torch.cat([*early, x[x[:, 0] > 0] * 2, y])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = compile_strictly(fn)
        for x in whole(9, 2), -torch.ones(9, 2):
            assert_same(compiled(x, x[:3].clone()), fn(x, x[:3].clone()))
