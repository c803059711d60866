"""The CPU target has a function for every primitive, in every dtype that the primitive takes."""

import pytest
import torch

from gk_backend.base.context import Context
from gk_backend.base.options import Options
from gk_backend.ir.composer import Composer
from gk_backend.ir.primitives import PRIMITIVES
from gk_backend.pipeline.driver import compile_program


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64, torch.bool], ids=str)
def test_each_primitive_agrees_with_its_reference(dtype):
    taking = [primitive for primitive in PRIMITIVES.values() if dtype in primitive.dtypes]
    low = 0 if dtype == torch.bool else 1
    operands = [
        (torch.rand(37) * 3 if dtype.is_floating_point else torch.randint(low, 4, (37,))).to(dtype) for _ in "abcd"
    ]
    b = Composer()
    inputs = [b.parameter(x.shape, dtype) for x in operands]
    b.set_outputs(b.store(b.map(primitive, *inputs[: primitive.arity])) for primitive in taking)
    results = compile_program(lambda _: b.get(), "inference", Context(Options(strict=True)))(list(operands))
    got = {primitive.name: result for primitive, result in zip(taking, results, strict=True)}
    want = {primitive.name: primitive.function(*operands[: primitive.arity]) for primitive in taking}
    torch.testing.assert_close(got, want, equal_nan=True)
