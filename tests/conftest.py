"""Gives every test a clean compiler, a fixed seed and the compiler's own checks."""

import gc
import os
import re

import pytest
import torch

from expected import Expected

# Runs the IR verifier after every pass, and compiles every interpreted Triton kernel for sm_90.
os.environ["GK_CHECK"] = "1"

# torch 2.16 has no TorchScript, and PyTorch Geometric 2.8 scripts a few of its classes when it is imported.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda plain: plain

pytest.register_assert_rewrite("support", "prelude_kernels", "pretrained")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--rewrite", action="store_true", help="run only the tests of expected text, and rewrite it")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if config.getoption("--rewrite"):
            return "expected" in item.fixturenames
        return config.getoption("--slow") or not is_slow(item)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def is_slow(item):
    case = item.name.partition("[")[2].removesuffix("]")
    return any(re.search(*mark.args or [""], case) for mark in item.iter_markers("slow"))


def pytest_collection_finish():
    # Otherwise every full collection walks all that torch and transformers imported.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No result may come from an earlier run, and the user's cache stays untouched."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GK_CACHE_DIR", str(tmp_path_factory.mktemp("gk-cache")))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("torch-cache")))
        yield


@pytest.fixture(autouse=True)
def clean_compiler(request):
    torch.compiler.reset()
    torch.manual_seed(0)
    # Tests share built kernels, but not compiled graphs: some of them patch the passes.
    with torch.compiler.config.patch(cache_key_tag=request.node.nodeid):
        yield


@pytest.fixture
def expected(request):
    return Expected.of(request.path, request.config.getoption("--rewrite"))


@pytest.fixture
def nothing_warned_yet(monkeypatch):
    """Each of our warnings is given once in a process."""
    monkeypatch.setattr("gk_backend.compat.warning._warned", set())


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=["auto", "triton"])
def target(request):
    """On CPU tensors, "auto" is native code and "triton" is interpreted."""
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param
