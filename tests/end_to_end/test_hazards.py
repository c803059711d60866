"""Programs that random mixes of small ops do not reach, in which a mistake would be silent."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import gk_backend
from support import check, compile_strictly


@torch.library.custom_op("hazards::increment", mutates_args=["x"])
def increment(x: torch.Tensor) -> None:
    x.add_(1)


@torch.library.custom_op("hazards::narrower_than_declared", mutates_args=[])
def narrower_than_declared(x: torch.Tensor) -> torch.Tensor:
    return x.half()


narrower_than_declared.register_fake(lambda x: torch.empty_like(x))


@pytest.fixture
def sizes_from_data():
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        yield


def scale_by_strides(y):
    y.as_strided((2,), (2,), 1).mul_(2)
    return y + 1


def increment_by_strides(y):
    increment(y.as_strided((2,), (2,), 1))
    return y + 1


STORAGE_READERS = {
    "wider_dtype": lambda y: y.view(torch.int64) + 1,
    "complex": lambda y: torch.view_as_complex(y.view(3, 2)) * 2,
    "as_strided_copy": lambda y: torch.as_strided_copy(y, (2,), (2,), 1),
    "as_strided_scatter": lambda y: torch.as_strided_scatter(y, torch.ones(2), (2,), (2,), 1),
    "write": scale_by_strides,
    "custom_write": increment_by_strides,
}


@pytest.mark.parametrize("name", STORAGE_READERS)
def test_a_copy_of_a_slice_starts_its_own_storage(name):
    reader = STORAGE_READERS[name]
    check(lambda x: reader(x[1:7].clone()), torch.randn(8), exact=True)


def test_the_values_of_a_sparse_gradient_are_not_written_over():
    def program(table, index, x, weight):
        return (x * x + x.sum(0) @ weight + F.embedding(index, table, sparse=True)).sin()

    check(program, torch.randn(9, 3), torch.tensor([1, 3, 5]), torch.randn(3, 3), torch.randn(3, 3), grad=True)


@pytest.mark.parametrize("shape", [(), (64,)])
def test_a_library_result_of_an_undeclared_dtype_is_read_by_value(shape):
    x = torch.randn(shape)
    assert torch.equal(compile_strictly(lambda x: narrower_than_declared(x) + 1)(x), x.half().float() + 1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("strides", [(4, 1, 0), (2, 1, 1)], ids=["expanded", "windows"])
def test_each_element_of_an_input_that_overlaps_itself_has_its_own_gradient(strides, dynamic):
    def program(x):
        return x.flatten(0, 1) if x.stride(2) == 0 else x.mT, x.unbind(1)[1].t(), x.sin()

    check(program, torch.randn(24).as_strided((6, 4, 5), strides), grad=True, dynamic=dynamic)


def test_backward_takes_a_zero_gradient_that_has_no_memory():
    x = torch.randn(6, requires_grad=True)
    compile_strictly(lambda x: x.sin() * 2)(x).sgn().sum().backward()
    assert torch.equal(x.grad, torch.zeros(6))


def test_backward_takes_a_gradient_whose_sign_is_a_flag():
    x = torch.tensor(3.0, requires_grad=True)
    compile_strictly(lambda x: x * x)(x).backward(torch.tensor(2j).conj().imag)
    assert x.grad == -12


@pytest.mark.parametrize("extreme", [torch.max, torch.min, lambda y: y.max(0), lambda y: y.min(-1)])
def test_an_empty_selection_has_no_extreme(extreme, sizes_from_data):
    compiled, x = compile_strictly(lambda x: extreme(x[x > 0])), torch.arange(1.0, 9)
    torch.testing.assert_close(compiled(x), extreme(x))
    with pytest.raises(RuntimeError, match="no elements to reduce"):
        compiled(-x)


@pytest.mark.parametrize(("dtype", "beyond"), [(torch.int8, 300), (torch.int32, 1 << 31)], ids=str)
@pytest.mark.parametrize(
    "program",
    [
        lambda x, n: x.masked_fill(x > 1, n),
        lambda x, n: torch.full_like(x, n) + x,
        lambda x, n: F.pad(x, (1, 1), value=n),
        lambda x, n: x.index_add(0, x.long(), x, alpha=n),
    ],
    ids=["masked_fill", "full_like", "pad", "index_add"],
)
def test_a_run_time_number_that_overflows_raises_as_in_eager(program, dtype, beyond):
    compiled, x = compile_strictly(program, dynamic=True), torch.arange(4, dtype=dtype)
    assert torch.equal(compiled(x, 7), program(x, 7))
    for run in (program, compiled):
        with pytest.raises(RuntimeError, match="without overflow"):
            run(x, beyond)


def test_a_gpu_kernel_takes_each_element_of_a_cpu_tensor_as_its_own_argument():
    pytest.importorskip("triton")
    with FakeTensorMode():
        x, factors = torch.empty(8, device="cuda"), torch.empty(5)
    (kernel,) = gk_backend.explain(lambda x, factors: x * factors[3] + factors[1], x, factors).graphs[0].kernels
    assert "(in0, in1, in2, out0)" in kernel.source


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return old, a[1:]


def shift(a, b):
    a[1:] = a[:-1].clone()
    a[0] = a[-1] * b[0]
    return a[2]


def transpose(a, b):
    a.copy_(a.t().clone())
    return a.sum(0) + b


def keep_old_bits(a, b):
    old = a.clone().view(torch.int32)
    a.add_(1)
    b.view(torch.int32).copy_(old)


def add_own_rows(a, b):
    index = b[:, 0].long().abs()
    a.index_add_(0, index, a[index.flip(0)])


@pytest.mark.parametrize("program", [swap, shift, transpose, keep_old_bits, add_own_rows])
def test_a_write_to_an_input_sees_the_old_values(program):
    check(program, *(torch.randint(-69, 70, (70, 70)).float() for _ in range(2)), exact=True)


def test_backward_sees_an_index_from_before_it_was_changed():
    def program(table, index):
        rows = table[index.clone()]
        index.add_(1)
        return rows

    check(program, torch.randn(6, 3), torch.tensor([0, 2, 4]), grad=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float64])
def test_hubs_of_every_element_size_under_a_symbolic_width(dtype):
    index = torch.zeros(20_000, dtype=torch.int64)
    index[::7] = 3
    values = (torch.rand(20_000, 21) < 1e-4).to(dtype)
    check(
        lambda base, index, values: base.index_put((index,), values, accumulate=True),
        torch.zeros(2000, 21, dtype=dtype),
        index,
        values,
        dynamic=True,
        exact=True,
    )


def test_no_edges_are_left_at_run_time(sizes_from_data):
    def program(x, index, values):
        kept = index > 100
        return torch.zeros_like(x).index_add(0, index[kept], values[kept]), x[index[kept]].sum(0)

    check(program, torch.randn(50, 16), torch.randint(50, (4000,)), torch.randn(4000, 16), grad=True)
