"""Whether a program can be captured in a CUDA graph.

A replay repeats the device's work and none of the host's. No schema says that an op waits for the device, and many
do, to check their operands. So only the ops that are known not to are captured.
"""

from __future__ import annotations

import re

import sympy
import torch

from gk_backend.base.causes import Hazard, Reason
from gk_backend.compat import operators
from gk_backend.ir import ops
from gk_backend.ir.graph import Node
from gk_backend.ir.spec import Declared
from gk_backend.program.steps import Call, Program, is_library_call

_FAMILIES = (
    r"(add|b|badd|addb|_int_|_scaled_)?mm|(add)?mv|v?dot|addr",
    r"_?convolution|_scaled_dot_product_(flash|efficient|cudnn)_attention|_fft_[cr]2[cr]",
    r"(cudnn|miopen|_?native)_(batch|layer|group)_norm(_legit)?(_no_training|_functional)?|_fused_rms_norm",
    r"_(log_)?softmax(_backward_data)?|nll_loss(2d)?(_forward)?|(mse|smooth_l1|huber)_loss|log_sigmoid(_forward)?",
    r"sum|nansum|mean|prod|a?max|a?min|aminmax|argmax|argmin|any|all|(var|std)(_mean)?|linalg_vector_norm|logsumexp",
    r"sort|topk|kthvalue|searchsorted|bucketize|cum(sum|prod|max|min)|logcumsumexp",
    r"rand(n|int)?(_like)?|normal_functional|uniform|bernoulli|exponential|native_dropout",
    r"_?(adaptive_)?(avg|max)_pool\dd(_with_indices)?|_?upsample_\w+|\w+_pad[\dn_]*d|grid_sampler_\dd|im2col|col2im",
    r"(new_)?(zeros|ones|full)(_like)?|scalar_tensor|arange|eye|fill|clone|copy|_to_copy|lift_fresh_copy",
    r"cat|stack|flip|roll|repeat|tril|triu|unfold|pixel_(un)?shuffle|(slice|select|diagonal|as_strided)(_scatter)?",
    r"gather|scatter(_add|_reduce)?|index_(select|add|copy)|embedding|(_unsafe_)?index(_put)?",
    r"gelu|silu|elu|glu|leaky_relu|softplus|hard(tanh|swish|sigmoid)|threshold|_assert_async",
)
_NEVER_WAITS = re.compile(rf"aten\.({'|'.join(_FAMILIES)})(_backward)?\.")


def gpu_of(program: Program) -> int | None:
    """The one GPU that holds all of a program's tensors, if there is one."""
    tensors = [value for value in program.values().values() if value.dtype is not None]
    # A kernel takes such a constant by value.
    devices = {
        value.device
        for value in tensors
        if not isinstance(value.op, ops.Tensor) or value.rank or value.device.type != "cpu"
    }
    device = devices.pop() if len(devices) == 1 else None
    return (device.index or 0) if device is not None and device.type == "cuda" else None


def refusal(program: Program) -> Reason | None:
    values = program.values()
    if program.options.verify:
        return Reason(Hazard.VERIFIES)
    for call in (step for step in program.steps if isinstance(step, Call) and is_library_call(step.value)):
        if _may_wait(call.value, [values[name] for name in call.operands]):
            return Reason(Hazard.MAY_WAIT, call.value.origin.op or call.value.name)
    if gpu_of(program) is None:
        return Reason(Hazard.NOT_ONE_GPU)
    if not all(map(_is_tensor_or_size, (*program.inputs, *(values[name] for name in program.outputs)))):
        return Reason(Hazard.NOT_A_TENSOR)
    return None


def _may_wait(call: Node, operands: list[Node]) -> bool:
    name = call.op_as(ops.Extern).target
    if not isinstance(name, str) or call.is_final or any(map(_is_sparse, (call, *operands))):
        return True
    if "index" in name and any(operand.dtype in (torch.bool, torch.uint8) for operand in operands):
        return True  # a mask becomes a list of positions, whose length the host must know
    if any(operand.dtype is not None and operand.device != call.device for operand in operands):
        return not operators.is_pointwise(name)
    return not never_waits(name)


def never_waits(op: str) -> bool:
    """Given dense tensors on one GPU, and no mask for an index."""
    return bool(_NEVER_WAITS.match(op)) or operators.is_pointwise(op)


def _is_tensor_or_size(value: Node) -> bool:
    if isinstance(value.op, ops.Tuple):
        return isinstance(value.op.value, (int, sympy.Expr, type(None)))
    return value.size is not None or (value.dtype is not None and not _is_sparse(value))


def _is_sparse(value: Node) -> bool:
    return isinstance(value.op, Declared) and value.op.result.sparse
