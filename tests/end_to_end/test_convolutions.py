"""Convolutions in the CPU's own kernels, and on channels-last images in libraries, against eager."""

import random

import pytest
import torch
import torch.nn.functional as F

from fuzz_convolutions import random_layers
from support import both_kinds_of_size, check, library_ops, whole


@pytest.mark.parametrize("seed", range(2))
def test_random_convolutions(seed):
    fn, args = random_layers(random.Random(seed), 6)
    check(fn, *args, grad=True, exact=True, gradient_strides=True)
