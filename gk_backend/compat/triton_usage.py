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
