"""No graph that was traced under one global setting serves another."""

import os
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental import _config as shape_config
from torch.nn.attention import SDPBackend, sdpa_kernel

from gk_backend.pipeline import driver
from processes import exit_codes
from stand_ins import under_hollow
from support import assert_same, compile_strictly, deterministic


@contextmanager
def setting(put, value, before):
    put(value)
    try:
        yield
    finally:
        put(before)


@contextmanager
def narrow_attention():
    with sdpa_kernel(SDPBackend.MATH), setting(torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp, True, False):
        yield


def product(x):
    return x @ x


def product_under_autocast(x):
    with torch.autocast("cpu"):
        return x @ x


def attention(x):
    """Flash attention gives its result the strides of the query."""
    heads = x.view(1, 8, 2, 4).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads)


def half_attention(x):
    return attention(x.bfloat16())


def convolution(x):
    return F.conv2d(x.view(1, 4, 4, 4), x.view(4, 4, 2, 2))


ATTENTIONS = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
#: A program, and two states.
CASES = {
    "autocast's dtype": (product, *(partial(torch.autocast, "cpu", dtype) for dtype in (torch.bfloat16, torch.half))),
    "its dtype while it is off": (
        product_under_autocast,
        nullcontext,
        partial(torch.autocast, "cpu", torch.half, enabled=False),
    ),
    "default dtype": (
        lambda x: x.long() / 3,
        nullcontext,
        partial(setting, torch.set_default_dtype, torch.float64, torch.float32),
    ),
    "attention": (attention, nullcontext, partial(sdpa_kernel, SDPBackend.MATH)),
    "its priority": (
        attention,
        partial(sdpa_kernel, ATTENTIONS),
        partial(sdpa_kernel, ATTENTIONS, set_priority=True),
    ),
    "its precision": (half_attention, partial(sdpa_kernel, SDPBackend.MATH), narrow_attention),
    "oneDNN": (convolution, nullcontext, partial(setting, torch._C._set_mkldnn_enabled, False, True)),
    "NNPACK": (convolution, nullcontext, torch.backends.nnpack.flags),
    "determinism": (product, nullcontext, deterministic),
    "einsum": (product, nullcontext, partial(mock.patch.object, torch.backends.opt_einsum, "strategy", "greedy")),
    "denormals": (lambda x: x * 1e-39 * 1e38, partial(setting, torch.set_flush_denormal, True, False), nullcontext),
    "environment": (product, nullcontext, partial(mock.patch.dict, os.environ, TORCH_LINEAR_FLATTEN_3D="1")),
    "assumed sizes": (product, nullcontext, partial(shape_config.patch, backed_size_oblivious=True)),
    "AOTAutograd": (product, nullcontext, partial(torch._functorch.config.patch, cse=False)),
}


def plans_under(state, fn):
    """Checks one call, and tells whether it went through the pipeline."""
    x = torch.eye(8).roll(1, 0) * 2
    with state(), mock.patch.object(driver, "run_passes", wraps=driver.run_passes) as planned:
        assert_same(compile_strictly(fn)(x), fn(x))
    return planned.called


def start(is_first):
    for name, (fn, first, second) in CASES.items():
        with torch.compiler.config.patch(cache_key_tag=name):
            torch.compiler.reset()
            assert plans_under(first, fn) == is_first, name
            torch.compiler.reset()
            assert is_first or plans_under(second, fn), name


def test_a_second_process_reuses_a_graph_only_under_the_same_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("GK_CACHE_DIR", str(tmp_path))
    for is_first in True, False:
        assert exit_codes((start, is_first)) == [0]


@pytest.mark.parametrize("name", ["its dtype while it is off", "attention", "its priority", "its precision", "oneDNN"])
def test_a_compiled_function_follows_a_setting_that_dynamo_overlooks(name):
    fn, first, second = CASES[name]
    assert [plans_under(state, fn) for state in (first, second, first, second)] == [True, True, False, False]


def test_a_graph_that_reads_no_such_setting_is_not_compiled_again():
    assert [plans_under(state, product) for state in (nullcontext, narrow_attention)] == [True, False]


def test_a_graph_may_break_while_it_has_changed_a_setting():
    def fn(x):
        with sdpa_kernel(SDPBackend.MATH):
            y = attention(x)
            torch._dynamo.graph_break()
            return attention(y.flatten())

    compiled, x = compile_strictly(fn, fullgraph=False), torch.randn(8, 8)
    assert_same(compiled(x), fn(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(x), fn(x))


def devices_of_new_tensors():
    compiled, x = compile_strictly(lambda x: x.sum() + torch.ones(4, device="cuda")), torch.ones(3)
    found = []
    for gpu in 0, 1, 0:
        with torch.cuda.device(gpu):
            found.append(compiled(x).device.index)
    return found


def test_a_new_tensor_is_made_on_the_current_gpu():
    assert under_hollow(devices_of_new_tensors) == [0, 1, 0]
