"""The programs of field_cases.py behave as in eager, with static and with symbolic sizes."""

import pytest
import torch

from field_cases import CASES
from support import assert_same, compile_strictly


def build(case):
    torch.manual_seed(20240607)
    return case.build()


def assert_rejects(fn, args):
    with pytest.raises((RuntimeError, IndexError)) as caught:
        fn(*args)
    assert not isinstance(caught.value, torch._dynamo.exc.TorchDynamoException), "it failed to compile instead"


# `dynamic=None` is what users get: static until a size changes.
@pytest.mark.parametrize("dynamic", [None, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_behaves_as_eager(name, dynamic, target):
    case = CASES[name]
    (eager, eager_calls), (fn, calls) = build(case), build(case)
    compiled = compile_strictly(fn, target=target, dynamic=dynamic)
    for eager_args, args in zip(eager_calls, calls, strict=True):
        if case.raises:
            assert_rejects(eager, eager_args)
            assert_rejects(compiled, args)
        else:
            assert_same((compiled(*args), args), (eager(*eager_args), eager_args), exact=case.exact)
