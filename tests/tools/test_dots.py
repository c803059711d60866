"""Each form of `tl.dot`, in the interpreter and from its PTX."""

import re
import struct

import pytest
import torch

pytest.importorskip("triton")

from gk_backend.compat import triton_compiler
from gk_backend.compat.triton_interpreter import interpret
from gk_backend.runtime import cache
from ptx.both_orders import Arrival, execute
from ptx.device import SM_80
from stand_ins import from_ptx

WARPS, EDGES, TILE, DEPTH, WIDTH = 4, 200, 64, 32, 16
# A layer and its backward pass: operands from memory, from an earlier product, and transposed on either side.
LAYER = """
import triton
import triton.language as tl

@triton.jit
def layer(x, w, y, dx, dw, TILE: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr):
    depth, width = tl.arange(0, DEPTH), tl.arange(0, WIDTH)
    weight = tl.load(w + depth[:, None] * WIDTH + width[None, :])
    total = tl.zeros((DEPTH, WIDTH), {wide})
    for start in tl.range(0, {edges}, TILE, num_stages={stages}):
        edge = start + tl.arange(0, TILE)[:, None]
        tile = tl.load(x + edge * DEPTH + depth[None, :], edge < {edges}, other=0.0)
        product = tl.dot(tile, weight, input_precision="{precision}", out_dtype={wide})
        tl.store(y + edge * WIDTH + width[None, :], product, edge < {edges})
        signs = tl.where(product > 0, 1.0, -0.5).to(tile.dtype)
        back = tl.dot(signs, tl.trans(weight), input_precision="{precision}", out_dtype={wide})
        tl.store(dx + edge * DEPTH + depth[None, :], back, edge < {edges})
        total = tl.dot(tl.trans(tile), signs, total, input_precision="{precision}", out_dtype={wide})
    tl.store(dw + depth[:, None] * WIDTH + width[None, :], total)
"""
CONSTANTS = {"TILE": TILE, "DEPTH": DEPTH, "WIDTH": WIDTH}
#: The operands' type, Triton's name for it, and what the PTX multiplies with.
FORMS = {
    "ieee": (torch.float32, "fp32", r"fma\.rn\.f32"),
    "tf32": (torch.float32, "fp32", r"mma\.\S*\.tf32"),
    "float16": (torch.float16, "fp16", r"mma\.\S*\.f16"),
    "bfloat16": (torch.bfloat16, "bf16", r"mma\.\S*\.bf16"),
    "float64": (torch.float64, "fp64", r"mma\.\S*\.f64"),
}


class Layer:
    def __init__(self, form, stages=1):
        dtype, name, _ = FORMS[form]
        wide, wide_name = (torch.float64, "fp64") if form == "float64" else (torch.float32, "fp32")
        self.is_tf32 = form == "tf32"
        precision = "tf32" if self.is_tf32 else "ieee"
        text = LAYER.format(wide=str(wide).replace("torch", "tl"), edges=EDGES, stages=stages, precision=precision)
        self.function = triton_compiler.define(text, "layer")
        self.types = {"x": f"*{name}", "w": f"*{name}"} | dict.fromkeys(("y", "dx", "dw"), f"*{wide_name}")
        self.inputs = [torch.randn(shape, dtype=dtype) for shape in ((EDGES, DEPTH), (DEPTH, WIDTH))]
        shapes = (EDGES, WIDTH), (EDGES, DEPTH), (DEPTH, WIDTH)
        self.outputs = [torch.full(shape, torch.nan, dtype=wide) for shape in shapes]

    def compiled(self, gpu):
        aligned = dict.fromkeys(self.types, 16)
        return triton_compiler.compile_function(self.function, self.types, CONSTANTS, aligned, [WARPS], gpu, cache)

    def execute(self, compiled):
        buffers = [("input", each) for each in self.inputs] + [("output", each) for each in self.outputs]
        addresses = [tensor.data_ptr() for _, tensor in buffers] + [0, 0]  # Triton adds two of scratch memory
        arguments = [struct.pack("Q", address) for address in addresses]
        execute(Arrival(compiled.asm["ptx"], (1, 1, 1), 32 * WARPS, compiled.metadata.shared, arguments), buffers)

    def check(self):
        x, w = (truncated(each).double() if self.is_tf32 else each.double() for each in self.inputs)
        signs = torch.where(self.outputs[0] > 0, 1.0, -0.5).double()
        for actual, expected in zip(self.outputs, (x @ w, signs @ w.T, x.T @ signs), strict=True):
            torch.testing.assert_close(actual.double(), expected, rtol=0, atol=256 * torch.finfo(actual.dtype).eps)


def truncated(x):
    """To TensorFloat-32."""
    return (x.view(torch.int32) & -(1 << 13)).view(torch.float32)


@pytest.mark.parametrize("form", FORMS)
def test_interpreted(form):
    layer = Layer(form)
    interpret(layer.function, 1, [*layer.inputs, *layer.outputs], list(layer.types.values()), CONSTANTS)
    layer.check()


@pytest.mark.parametrize("form, stages", [*((form, 1) for form in FORMS), ("ieee", 3)])
def test_from_ptx(form, stages):
    layer = Layer(form, stages)
    compiled = layer.compiled(SM_80)
    assert re.search(FORMS[form][2], compiled.asm["ptx"])
    assert ("cp.async" in compiled.asm["ptx"]) == (stages > 1)
    layer.execute(compiled)
    layer.check()


def architecture_of_a_dot_for_sm_90():
    layer = Layer("bfloat16")
    compiled = layer.compiled(triton_compiler.SM_90)
    layer.execute(compiled)
    layer.check()
    return compiled.metadata.target.arch


def test_the_device_compiles_a_dot_for_sm_80():
    assert from_ptx(architecture_of_a_dot_for_sm_90) == 80
