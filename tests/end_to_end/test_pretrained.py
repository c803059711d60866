"""Pretrained models, unmodified, match eager, and everything between their matrix products is ours."""

import pytest

from pretrained import DECODER, ENCODER, check_inference, check_training_step

pytestmark = pytest.mark.parametrize("name", [ENCODER, DECODER])


@pytest.mark.slow("triton.*gpt2")
def test_inference(name, target):
    check_inference(name, target)


@pytest.mark.slow("triton")
def test_training_step(name, target):
    check_training_step(name, target)
