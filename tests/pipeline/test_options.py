"""Each option does what the manual says, and the result stays right."""

import pytest
import torch

import gk_backend
from gk_backend.program.steps import InferShapes, Reuse
from support import check, check_generated, launches, library_ops


def normalised(x):
    y = (x * 2).exp() + 1
    return y / y.sum(-1, keepdim=True)


def has_step(report, kind):
    return any(isinstance(step, kind) for graph in report.graphs for step in graph.program.steps)


@pytest.mark.parametrize(
    ("options", "listed"),
    [
        ({"stirct": True}, "no option 'stirct'.*target, strict, opt_level"),
        ({"target": "cuda"}, "'auto', 'triton'"),
        ({"opt_level": 3}, "0, 1, 2"),
        ({"opt_level": True}, "0, 1, 2"),
        ({"strict": "yes"}, "False, True"),
        ({"mode": "fast"}, "'reduce-overhead'"),
        ({"disable_passes": ["fuse"]}, "'segment_atomic_add'.*'tensor_inplace', 'choose_libraries', 'set_infer_shape'"),
        ({"disable_ops": ["aten.ad"]}, "'aten.add.Tensor'"),
        ({"disable_ops": 3}, "a list of names"),
        ({"dump_dir": True}, "the path of a folder"),
    ],
)
def test_a_wrong_option_is_an_error_that_lists_the_right_ones(options, listed):
    with pytest.raises(RuntimeError, match=listed):
        torch.compile(normalised, backend="graphkernel", options=options)(torch.ones(3))
    with pytest.raises(ValueError, match=listed):
        gk_backend.explain(normalised, torch.ones(3), options=options)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_the_modes_of_torch_compile_are_accepted(mode):
    x = torch.randn(4, 8)
    torch.testing.assert_close(torch.compile(normalised, backend="graphkernel", mode=mode)(x), normalised(x))


def test_an_unknown_mode_is_an_error():
    with pytest.raises(RuntimeError, match="'fast' is not a value of mode.*'max-autotune'"):
        torch.compile(normalised, backend="graphkernel", mode="fast")(torch.ones(3))


def test_opt_levels():
    none, elementwise, full = (check(normalised, torch.randn(4, 8), options={"opt_level": n}) for n in range(3))
    assert launches(none) == 0 and "aten.exp.default" in library_ops(none)
    assert launches(elementwise) == 2 and library_ops(elementwise) == {"aten.sum.dim_IntList"}
    assert launches(full) == 1 and not library_ops(full)


@pytest.mark.parametrize("opt_level", [0, 1])
def test_low_opt_levels_train_and_write_to_inputs(opt_level):
    def fn(x, count):
        count += 1
        return normalised(x).log_softmax(0) * count

    args = torch.randn(4, 8, requires_grad=True), torch.ones(8)
    report = check(fn, *args, grad=True, dynamic=True, options={"opt_level": opt_level})
    assert bool(launches(report)) == bool(opt_level)


def test_without_segment_atomic_add_a_scatter_is_a_library_call():
    def fn(x, source, destination):
        return torch.zeros_like(x).index_add(0, destination, x[source] * 2)

    args = torch.randn(10, 8), *torch.randint(10, (2, 50))
    check_generated(fn, *args)
    (graph,) = check(fn, *args, options={"disable_passes": ["segment_atomic_add"]}).graphs
    (call,) = graph.library_calls
    assert "index_add" in call.op and "disable_passes" in call.reason


def test_without_tensor_inplace_no_buffer_is_overwritten():
    def fn(x):
        return (x @ x).relu()

    x = torch.randn(8, 8)
    on, off = check(fn, x), check(fn, x, options={"disable_passes": ["tensor_inplace"]})
    assert has_step(on, Reuse) and not has_step(off, Reuse)
    assert on.graphs[0].peak_bytes < off.graphs[0].peak_bytes


def test_without_set_infer_shape_the_launcher_computes_sizes_itself():
    def fn(x):
        return torch.cat([x, x[1:] * 2])

    x = torch.randn(5, 3)
    assert has_step(check(fn, x, dynamic=True), InferShapes)
    assert not has_step(check(fn, x, dynamic=True, options={"disable_passes": ["set_infer_shape"]}), InferShapes)


@pytest.mark.parametrize("name", ["aten.exp.default", "aten.exp", "exp", torch.ops.aten.exp])
def test_a_disabled_op_is_a_library_call(name):
    (graph,) = check(normalised, torch.randn(4, 8), options={"disable_ops": [name]}).graphs
    assert [(call.op, call.reason) for call in graph.library_calls] == [
        ("aten.exp.default", "it is listed in disable_ops")
    ]


def test_dump_dir_gets_each_pass_and_each_kernel(tmp_path):
    (graph,) = check(normalised, torch.randn(4, 8), options={"dump_dir": tmp_path / "new"}).graphs
    (folder,) = (tmp_path / "new").iterdir()
    for name in ("input", "segment_atomic_add", "partition", "tensor_inplace", "set_infer_shape"):
        (file,) = folder.glob(f"*_{name}.txt")
        assert file.read_text() == graph.texts[name]
    (kernel,) = graph.kernels
    assert (folder / f"{kernel.name}.cpp").read_text() == kernel.source
    assert "lanes" in (folder / f"{kernel.name}.schedule").read_text()
