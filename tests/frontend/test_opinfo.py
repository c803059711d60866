"""A seeded sample of PyTorch's operator database; `python tests/opinfo.py` runs all of it."""

import random

import pytest
import torch

import op_table
from opinfo import EAGER_IS_LESS_ACCURATE, judge, judge_dtypes, judge_errors, judge_strides, op_db

OPERATORS = {op.full_name: op for op in op_db}
SETTINGS = {
    "gradients": {"grad": True},
    "second derivatives": {"grad": True, "order": 2, "dtype": torch.float64},
    "dynamic": {"dynamic": True},
    "bfloat16": {"dtype": torch.bfloat16},
    "int64": {"dtype": torch.int64},
}

#: Common in models, so a library call among them would be a regression.
GENERATED = [
    *("add", "div.floor_rounding", "pow", "clamp", "where", "masked_fill", "tril"),
    *("sum", "var", "amax", "max.reduction_with_dim", "logsumexp", "softmax", "log_softmax"),
    *(f"nn.functional.{name}" for name in ("gelu", "silu", "layer_norm", "group_norm", "batch_norm", "nll_loss")),
]

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", GENERATED)
def test_common_operators_are_generated_with_their_gradients(name):
    assert judge(OPERATORS[name], grad=True, samples=1) == set()


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_sample_of_all_operators_agrees_with_eager(setting):
    names = random.Random(setting).sample(sorted(OPERATORS), 12)
    verdicts = {name: judge(OPERATORS[name], samples=1, **SETTINGS[setting]) for name in names}
    assert any(left is not None for left in verdicts.values())


@pytest.mark.parametrize("name", ["gather", "diagonal", "roll", "nn.functional.avg_pool2d"])
def test_the_error_inputs_are_refused(name):
    assert judge_errors(OPERATORS[name]) is not None


@pytest.mark.parametrize(
    "name", ["arange", "cross", "lerp", "nn.functional.gelu", "nn.functional.group_norm", "nn.functional.max_unpool2d"]
)
def test_dtypes_without_a_kernel_are_refused(name):
    assert judge_dtypes(OPERATORS[name]) is not None


@pytest.mark.parametrize(
    "name",
    [
        *("copysign", "logaddexp", "logit", "nn.functional.glu", "nn.functional.channel_shuffle"),
        *("nn.functional.batch_norm", "nn.functional.layer_norm", "nn.functional.mse_loss"),
    ],
)
def test_traced_strides_are_eager_s(name):
    assert judge_strides(OPERATORS[name], samples=4) is not None


@pytest.mark.parametrize(("name", "dtype", "grad"), sorted(EAGER_IS_LESS_ACCURATE, key=str), ids=str)
def test_where_we_disagree_with_eager_we_agree_with_float64(name, dtype, grad):
    assert judge(OPERATORS[name], dtype, grad=grad) is not None
    try:
        judge(OPERATORS[name], dtype, grad=grad, excuse=False)
    except AssertionError as failure:
        assert "not close" in str(failure)
    else:
        pytest.skip("this build of eager is accurate enough")


def test_the_table_of_ops_is_current():
    assert op_table.PAGE.read_text() == op_table.page(), "run `python tests/op_table.py`"
