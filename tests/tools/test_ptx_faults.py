"""The executor of PTX catches planted faults, in kernels written by hand and in ours."""

import re
import struct

import pytest
import torch

pytest.importorskip("triton")

import triton_kernels as kernels
from gk_backend.base.machine import H100
from gk_backend.runtime.target import Source
from gk_backend.targets.triton.target import TritonTarget
from ptx.both_orders import Arrival, execute
from ptx.errors import Fault, Unsupported
from stand_ins import from_ptx

THREADS = 64
# y = x.flip(0), by two warps through shared memory.
REVERSE = """
.extern .shared .align 16 .b8 tile[];
.visible .entry reverse(.param .u64 x, .param .u64 y) .reqntid 64
{
    .reg .b32 %thread, %tile, %mine, %other, %value, %spare;
    .reg .b64 %offset, %from, %to;
    ld.param.b64 %from, [x];
    ld.param.b64 %to, [y];
    mov.u32 %thread, %tid.x;
    mul.wide.u32 %offset, %thread, 4;
    add.s64 %from, %from, %offset;
    add.s64 %to, %to, %offset;
    mov.b32 %tile, tile;
    mad.lo.s32 %mine, %thread, 4, %tile;
    mad.lo.s32 %other, %thread, -4, %tile;
    ld.global.b32 %value, [%from];
    st.shared.b32 [%mine], %value;
    bar.sync 0;
    ld.shared.b32 %value, [%other+252];
    st.global.b32 [%to], %value;
    ret;
}
"""


def reversed_by(ptx, x):
    y = x.flip(0)  # already right, as memory from the allocator can be
    arguments = [struct.pack("Q", tensor.data_ptr()) for tensor in (x, y)]
    execute(Arrival(ptx, (1, 1, 1), THREADS, 4 * THREADS, arguments), [("input", x), ("output", y)])
    return y


def test_sound_kernel():
    x = torch.randn(THREADS)
    assert torch.equal(reversed_by(REVERSE, x), x.flip(0))


@pytest.mark.parametrize(
    "old, new, fault",
    [
        ("bar.sync 0;", "", "depends on the order of its warps"),
        ("[%from];", "[%from+4];", "out-of-bounds 4-byte access to global .* thread 63 "),
        ("[%to],", "[%to+-4],", "out-of-bounds 4-byte access to global .* thread 0 "),
        ("+252", "+256", "out-of-bounds 4-byte access to shared"),
        ("ld.global.b32 %value,", "ld.global.v2.b32 {%value, %spare},", "misaligned 8-byte access to global"),
        (".reqntid 64", ".reqntid 128", "needs 128 threads"),
    ],
    ids=["barrier", "past the end", "before the start", "shared", "misaligned", "block"],
)
def test_planted_fault(old, new, fault):
    with pytest.raises(Fault, match=fault):
        reversed_by(REVERSE.replace(old, new), torch.randn(THREADS))


def test_an_output_that_is_not_written_is_poison():
    assert reversed_by(REVERSE.replace("st.global.b32 [%to], %value;", ""), torch.randn(THREADS)).isnan().all()


@pytest.mark.parametrize("instruction", ["wgmma.fence.sync.aligned;", "add.unheard.s32 %mine, %mine, 0;"])
def test_what_is_not_implemented_is_refused(instruction):
    with pytest.raises(Unsupported, match="unknown instruction"):
        reversed_by(REVERSE.replace("ret;", f"{instruction} ret;"), torch.randn(THREADS))


def transpose_with(pattern, replacement):
    source = kernels.source_of(kernels.transpose(70, 90).kernel())
    (variant,) = TritonTarget(H100).build([Source(re.sub(pattern, replacement, source.text), source.launch)])
    x, y = torch.randn(70, 90), torch.empty(90, 70)
    variant(())(x, y)
    return torch.equal(y, x.T)


def transpose_without_barriers():
    from ptx import both_orders

    parse = both_orders.parse
    both_orders.parse = lambda ptx: parse(re.sub(r"\bbar\.sync[^;]*;", "", ptx))
    return transpose_with("^$", "")


def test_a_generated_kernel_with_a_wrong_bound_faults():
    assert from_ptx(transpose_with, "< 70", "< 70")
    with pytest.raises(Fault, match="out-of-bounds"):
        from_ptx(transpose_with, "< 70", "< 71")


def test_a_generated_kernel_without_its_barriers_faults():
    with pytest.raises(Fault, match="depends on the order"):
        from_ptx(transpose_without_barriers)
