"""Libraries that call `torch.compile` themselves reach graphkernel as the manual says."""

import importlib.util

import pytest
import torch

import gk_backend
from support import assert_same, launches

pytestmark = pytest.mark.filterwarnings("error::gk_backend.GraphKernelWarning")  # such calls cannot pass `strict`
INDUCTORS_OPTIONS = {"triton.cudagraphs": True}


@pytest.fixture
def ours_by_default():
    if not hasattr(torch.compiler, "set_default_backend"):
        pytest.skip("this torch has no default backend to set")
    before = torch.compiler.get_default_backend()
    torch.compiler.set_default_backend("graphkernel")
    yield
    torch.compiler.set_default_backend(before)


def waves(x):
    return x.sin().sum(1)


def launches_of(compiled, eager, *args):
    with gk_backend.record() as report:
        assert_same(compiled(*args), eager(*args))
    return launches(report)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_call_that_names_no_backend_gets_ours(mode, ours_by_default):
    assert launches_of(torch.compile(waves, mode=mode), waves, torch.randn(8, 64)) == 1


@torch.no_grad()
def test_a_module_that_compiles_itself_gets_ours(ours_by_default):
    module = torch.nn.Sequential(torch.nn.LayerNorm(64))
    module.compile()
    assert launches_of(module, module.forward, torch.randn(8, 64)) == 1


def test_a_librarys_decorator_gets_ours(ours_by_default):
    spec = importlib.util.find_spec("transformers.integrations.bitnet")
    bitnet = importlib.util.module_from_spec(spec)  # a copy, since a decorator reads the default on import
    spec.loader.exec_module(bitnet)
    packed = torch.randint(256, (8, 64), dtype=torch.uint8)
    assert launches_of(bitnet.unpack_weights, bitnet.unpack_weights.__wrapped__, packed, torch.float32) > 0


def test_a_call_that_names_a_backend_keeps_it(ours_by_default):
    assert launches_of(torch.compile(waves, backend="aot_eager"), waves, torch.randn(8, 64)) == 0


@pytest.mark.parametrize("settings", [{"mode": "lite"}, {"options": INDUCTORS_OPTIONS}], ids=["mode", "options"])
def test_inductors_own_settings_are_refused_with_a_list_of_ours(settings, ours_by_default):
    with pytest.raises(RuntimeError, match="the values are 'default'|the options are target"):
        torch.compile(waves, **settings)(torch.randn(8, 64))


def test_a_forced_backend_replaces_a_named_one_and_its_options():
    compiled = torch.compile(waves, backend="inductor", options=INDUCTORS_OPTIONS)
    with torch.compiler.set_stance(force_backend="graphkernel"):
        assert launches_of(compiled, waves, torch.randn(8, 64)) == 1
