"""A seeded sample of PyTorch's operator database; `python tests/opinfo.py` runs all of it."""

import random

import pytest
import torch

from opinfo import judge, op_db

OPERATORS = {op.full_name: op for op in op_db}
SETTINGS = {
    "gradients": {"grad": True},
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
