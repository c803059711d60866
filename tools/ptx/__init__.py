"""Executes the PTX that Triton emits for sm_80 and sm_90 on host memory, with NumPy.

    grid.launch(parsing.parse(text), blocks, threads, shared_bytes, arguments, spans)

`device` puts this under the project's own launches. A launch raises `Fault` on a misaligned access, and on one outside
`spans`, the block's shared memory or the thread's local memory. An instruction or modifier that is not implemented
raises `Unsupported` when the module is parsed.

Blocks run in batches. One NumPy operation executes an instruction for the same warp of every block of the batch, and
lanes that diverge meet again at the lowest program counter. The warps of a block are as far out of step as they may
be: each runs alone to its next barrier, first to last, or with `reverse` last to first. A missing barrier gives a
wrong result in one of the two orders. Registers, shared and local memory start as all ones, a NaN in every format.

Limits:
- This is PTX, so mistakes of ptxas do not show, and nothing here predicts a time.
- Memory is sequentially consistent: a missing fence does not show. `cp.async` completes at once.
- The blocks of a batch are in step, which can hide a race between blocks. A block must not wait for another.
- `.approx` and `.full` instructions are correctly rounded, and so more exact than a GPU's. `mma` sums in float64.
- Blocks are one-dimensional and of whole warps. Collectives take the full member mask, and barriers the whole block.
- No wgmma, TMA, mbarrier, clusters, float8, textures or printf. `device` compiles kernels with `tl.dot` for sm_80.
- Needs NumPy 2 and Linux on x86-64 or AArch64, for `fesetround`. float64 `fma` calls libm for each lane, and is slow.
"""
