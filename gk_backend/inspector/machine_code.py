"""A Triton kernel's PTX, and what it asks of a GPU."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from gk_backend.program.steps import Unit
from gk_backend.targets.registry import target_for


@dataclass(frozen=True)
class MachineCode:
    ptx: str = field(repr=False)
    architecture: str
    warps: int
    #: Of one thread; None if the machine code is in a format that cannot be read.
    registers: int | None
    stack_bytes: int | None  # spills and local arrays
    shared_bytes: int
    #: The bytes that one thread moves with the widest global load, and with the widest store or atomic.
    load_bytes: int
    store_bytes: int

    @staticmethod
    def of(unit: Unit) -> MachineCode:
        """Compiles the variant for the hinted sizes and aligned buffers; without a GPU, for an H100."""
        kernel, target = unit.kernel, target_for(unit.machine)
        if not unit.machine.is_gpu:
            raise ValueError(f'{kernel.name} is a C++ kernel, which has no PTX; use options={{"target": "triton"}}')
        # Triton is not installed everywhere.
        from gk_backend.compat.triton_compiler import SM_90
        from gk_backend.compat.triton_usage import resource_usage
        from gk_backend.targets.triton.compiled import gpu_of, machine_code

        source = target.generate(kernel, target.variant(kernel, kernel.hints))
        gpu = gpu_of(kernel.device) if kernel.device.type == "cuda" else SM_90
        if gpu.backend != "cuda":
            raise ValueError(f"{kernel.name} is compiled for {gpu.arch}, and only NVIDIA GPUs have PTX")
        compiled = machine_code(source, gpu)
        ptx, usage = _without_debug_info(compiled.asm["ptx"]), resource_usage(compiled)
        resources = compiled.metadata.num_warps, usage.get("REG"), usage.get("STACK"), compiled.metadata.shared
        return MachineCode(ptx, f"sm_{gpu.arch}", *resources, _widest(ptx, "ld"), _widest(ptx, "st|atom|red"))


def _without_debug_info(ptx: str) -> str:
    """It is half of the text, and names folders of this machine."""
    code = re.split(r"(?m)^\s*\.(?:file|section)\s", ptx)[0]
    return re.sub(r"(?m)^\s*(\.loc\s.*|\$L__(tmp|func_\w+?)\d+:|// (begin|end) inline asm)\n", "", code)


def _widest(ptx: str, ops: str) -> int:
    accesses = re.findall(rf"\b(?:{ops})\.global[\w.:]*?(?:\.v(\d))?\.(?:[bsuf]|bf)(\d+)(x2)?\s", ptx)
    return max((int(lanes or 1) * int(bits) // 8 * (2 if pair else 1) for lanes, bits, pair in accesses), default=0)
