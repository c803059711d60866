"""Triton kernels, launched on a GPU or interpreted on a CPU.

`buckets` sorts sizes into variants, `scheduler` makes a variant's `schedule`, `statements` derives its loops and
barriers, and `printer` writes them down. `compiled` and `interpreted` run the result.
"""
