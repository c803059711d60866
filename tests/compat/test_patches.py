"""Each patch fits the installed release, costs only its feature when it does not, and leaves other code alone."""

import gc
import inspect
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode

import gk_backend
from gk_backend.backend import graphkernel
from gk_backend.compat import patches
from gk_backend.compat.dynamo import eager_run, trial_run
from gk_backend.compat.eager_strides import as_in_eager
from gk_backend.compat.patch_kinds import Feature, Function, Kernel
from support import assert_same, compile_strictly, our_warnings

PATCHES = [patch for feature in vars(patches).values() if isinstance(feature, Feature) for patch in feature.patches]
OF_TORCH = [patch for patch in PATCHES if patch.target.startswith("torch")]
REQUIRED = [patch for patch in OF_TORCH if not getattr(patch, "may_be_absent", False)]
#: A change to a shared target costs `gk_backend.compile` both features, and plain `torch.compile` only the first.
DISTINCT = [patch for patch in OF_TORCH if patch is next(each for each in OF_TORCH if each.target == patch.target)]
FUNCTIONS = [patch for patch in DISTINCT if isinstance(patch, Function) and patch.parameters not in (None, "*")]
each_of = {"ids": lambda patch: patch.name}


def channels_last():
    return torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)


def needs_corrections(x):
    """Tracing gives the power other strides than eager, and makes NaN of the infinite pixel."""
    in_memory_order = (2**x).as_strided((x.numel(),), (1,))
    image = F.pad(x.detach(), (1, 1), value=-torch.inf)
    return in_memory_order.log_softmax(0), F.interpolate(image, scale_factor=2, mode="bilinear")


def reads_a_stride(x):
    y = 2**x
    return y.as_strided((x.numel(),), (1,)) * y.stride(1), y


def with_gradient(program, x):
    x = x.clone().requires_grad_()
    results = program(x)
    return results, torch.autograd.grad(results[0], x, torch.linspace(0, 1, x.numel()))


@pytest.fixture
def warned(nothing_warned_yet):
    with our_warnings() as messages:
        yield messages


@pytest.mark.parametrize("patch", PATCHES, **each_of)
def test_it_fits_the_installed_release(patch):
    pytest.importorskip(patch.target.partition(".")[0].partition(":")[0])
    assert patch.problem() is None


def test_no_other_file_patches_anything():
    sources = {file.name: file.read_text() for file in Path(gk_backend.__file__).parent.rglob("*.py")}
    patching = r"unittest|config\.patch\(|\.py_kernels|py_impl|copyreg|os\.environ\[.*\] =|addHandler"
    assert [name for name, text in sources.items() if re.search(patching, text)] == ["patch_kinds.py"]
    assert [name for name, text in sources.items() if "set_stance(" in text] == ["dynamo.py"]


# A release that a patch does not fit


def assert_only_its_feature_is_lost(patch, warned):
    front = (
        gk_backend.compile if patch.feature is patches.FULLER_TRACING else partial(torch.compile, backend="graphkernel")
    )
    x, program = channels_last(), reads_a_stride if patch.feature is patches.RESTART else needs_corrections
    want = with_gradient(program, x)
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        assert_same(with_gradient(front(program), x), want)
    is_compiled = patch.feature not in (patches.TRACING, patches.TRAINING, patches.RESTART)
    is_cached = is_compiled and patch.feature not in (patches.GRAPH_CACHE, patches.EARLY_BACKWARD)
    assert counters["aot_autograd"]["ok"] == is_compiled
    assert counters["aot_autograd"]["autograd_cache_hit"] == is_cached
    if patch.feature is not patches.TRACING or patch is patches.FAKE_OP:
        torch.compiler.reset()
        failures = [graph.failure for graph in gk_backend.explain(program, x.requires_grad_()).graphs]
        assert {failure is None for failure in failures} == {is_compiled}
    (message,) = warned()
    assert patch.name in message and patch.feature.loss in message


@pytest.mark.parametrize("patch", REQUIRED, **each_of)
def test_its_target_is_renamed(patch, warned, monkeypatch):
    monkeypatch.setattr(patch, "target", f"{patch.target}_of_old")
    assert_only_its_feature_is_lost(patch, warned)


@pytest.mark.parametrize("patch", FUNCTIONS, **each_of)
def test_its_target_takes_other_parameters(patch, warned, monkeypatch):
    owner, name = patch.place()
    if (original := inspect.getattr_static(owner, name, None)) is None:
        pytest.skip("this release needs no such patch")
    function = getattr(original, "__func__", original)

    def changed(*args, novel=None, **kwargs):
        return function(*args, **kwargs)

    if inspect.ismodule(owner):
        monkeypatch.setitem(vars(owner), name, changed)
    else:
        monkeypatch.setattr(owner, name, changed if function is original else type(original)(changed))
    assert_only_its_feature_is_lost(patch, warned)


def test_an_op_takes_other_arguments(warned, monkeypatch):
    monkeypatch.setattr(patches.ONE_HOT, "target", "torch.ops:aten.tril.default")
    assert_only_its_feature_is_lost(patches.ONE_HOT, warned)
    assert "takes (self, diagonal), not (self, num_classes)" in warned()[0]


@pytest.mark.parametrize(
    "patch", [patches.SPLIT_JOINT, patches.WRAP_COMPILED, patches.FAKE_OP, patches.FUNCTIONAL_OP], **each_of
)
def test_its_target_is_no_longer_called(patch, warned, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "left_over", patch.get(), raising=False)
    monkeypatch.setattr(patch, "target", f"{__name__}:left_over")
    x = channels_last()
    compiled = torch.compile(needs_corrections, backend="graphkernel")
    assert_same(with_gradient(compiled, x), with_gradient(needs_corrections, x))
    assert ["is not called" in message for message in warned()] == [True]


@pytest.mark.parametrize("target", ["torch:gone", f"{__name__}:left_over"])
def test_without_corrections_no_stride_of_dynamos_is_used(target, warned, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "left_over", patches.FAKE_OP.get(), raising=False)
    monkeypatch.setattr(patches.FAKE_OP, "target", target)
    x = channels_last()
    assert_same(torch.compile(reads_a_stride, backend="graphkernel", fullgraph=True)(x), reads_a_stride(x))
    assert len(warned()) == 1


def test_a_trial_run_does_not_make_dynamo_give_up_on_a_function(warned, monkeypatch):
    monkeypatch.setattr(patches.RESTART_SIGNAL, "target", "torch:gone")
    x, used = channels_last(), []
    gk_backend.explain(reads_a_stride, x)
    gk_backend.profile(reads_a_stride, x, repeats=1)
    torch.compile(reads_a_stride, backend=lambda module, _: used.append(module) or module.forward)(x)
    assert len(used) == 1


def test_an_eager_run_is_eager_without_its_patches(warned, monkeypatch):
    monkeypatch.setattr(patches.FAILING_GUARD, "target", "torch:gone")
    compiled = torch.compile(lambda x: x + 1, backend=lambda *_: lambda x: (x - 1,), fullgraph=True)
    with eager_run():
        assert compiled(torch.zeros(())) == 1
    assert compiled(torch.zeros(())) == -1


def test_inference_needs_no_patch_of_the_partitioner(warned, monkeypatch):
    monkeypatch.setattr(patches.SPLIT_JOINT, "target", "torch._functorch.partitioners:gone")
    x = channels_last()
    assert_same(compile_strictly(needs_corrections)(x), needs_corrections(x))
    assert not warned()


def test_strict_raises_instead_of_running_in_eager(monkeypatch):
    monkeypatch.setattr(patches.FAKE_OP, "target", "torch._a_module_that_is_gone:dispatch")
    with pytest.raises(Exception, match="torch._a_module_that_is_gone.dispatch is gone"):
        compile_strictly(needs_corrections)(channels_last())


# Other code


def fake_strides():
    with FakeTensorMode(), enable_python_dispatcher():
        x = torch.empty(2, 4, 3, 5, memory_format=torch.channels_last)
        resized = torch.ops.aten.upsample_nearest2d_backward(x, (3, 5), (2, 4, 2, 2))
        return (2**x).stride(), resized.stride(), F.one_hot(x.long(), 3).stride()


def installed():
    functions = (inspect.getattr_static(*patch.place(), None) for patch in OF_TORCH if isinstance(patch, Function))
    return [*functions, *(dict(patch.get().py_kernels) for patch in OF_TORCH if isinstance(patch, Kernel))]


def test_a_correction_holds_only_in_its_own_thread():
    stock = fake_strides()
    with as_in_eager(), ThreadPoolExecutor(1) as other:
        assert other.submit(fake_strides).result() == stock != fake_strides()


def test_no_correction_is_left_in_the_cache_of_fake_ops():
    FakeTensorMode.cache_clear()
    stock = fake_strides()
    FakeTensorMode.cache_clear()
    with as_in_eager():
        fake_strides()
    assert fake_strides() == stock


def test_blocks_nest_and_end_at_an_exception():
    before, stock = installed(), fake_strides()
    with as_in_eager():
        corrected = fake_strides()
        with pytest.raises(KeyError), as_in_eager():
            assert fake_strides() == corrected
            raise KeyError
        assert fake_strides() == corrected != stock
    assert installed() == before


def test_the_blocks_of_two_threads_may_end_in_the_order_in_which_they_began():
    before, stock, began, ended = installed(), fake_strides(), threading.Event(), threading.Event()

    def later():
        with as_in_eager():
            began.set()
            assert ended.wait(60)
            return fake_strides()

    with ThreadPoolExecutor(1) as other:
        with as_in_eager():
            corrected, found = fake_strides(), other.submit(later)
            assert began.wait(60)
        meanwhile = fake_strides()
        ended.set()
    assert (found.result(), meanwhile, installed()) == (corrected, stock, before)


def test_a_restart_leaves_nothing_behind_however_it_ends():
    def fails_with_eagers_strides(x):
        y = 2**x
        if y.is_contiguous():
            torch._dynamo.graph_break()
        return y

    def swallowing(module, inputs):
        with suppress(Exception):
            return graphkernel(module, inputs)
        return module

    before, x = installed(), channels_last()
    compile_strictly(reads_a_stride)(x)
    assert installed() == before
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compile_strictly(fails_with_eagers_strides)(x)
    assert installed() == before
    torch.compile(reads_a_stride, backend=swallowing)(x)
    gc.collect()
    assert installed() == before


def test_a_trial_run_leaves_other_threads_their_backends_and_what_they_compile():
    used = []

    def backend(name):
        return lambda module, _: used.append(name) or module.forward

    ours, theirs = (torch.compile(fn, backend=backend("own")) for fn in (lambda x: x + 1, lambda x: x + 2))
    x = torch.ones(2)
    with ThreadPoolExecutor(1) as other:
        with eager_run():
            ours(x)
            other.submit(theirs, x.double()).result()
        with trial_run(lambda _: backend("trial")):
            ours(x)
            other.submit(theirs, x).result()
    theirs(x)
    assert used == ["own", "trial", "own"]


def run_alone(script, *arguments):
    """In a process that has not imported the package."""
    command = [sys.executable, str(Path(__file__).with_name(script)), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_package_is_imported_without_any_of_the_targets():
    run_alone("import_without.py", *(patch.target for patch in DISTINCT if not isinstance(patch, Kernel)))


def test_importing_and_compiling_leave_pytorch_as_it_was():
    run_alone("state_of_torch.py")
