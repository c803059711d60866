"""What a compiled Triton kernel needs of a GPU."""

from __future__ import annotations

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import triton


def resource_usage(compiled: Any) -> dict[str, int]:
    """`REG`, the registers of a thread, and `STACK`, the bytes of its stack. Needs no device."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return {name: int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", usage)}


def spilled_bytes(compiled: Any) -> int:
    """libdevice's sine and cosine declare a local array, which is on the stack too."""
    arrays = re.findall(r"\.local .*__local_depot\d+\[(\d+)\]", compiled.asm["ptx"])
    return max(0, resource_usage(compiled)["STACK"] - sum(-(-int(size) // 8) * 8 for size in arrays))
