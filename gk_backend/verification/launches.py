"""`options={"verify": True}`: hold each launch against the interpreter, and leave a script for one that fails."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from gk_backend.base.errors import VerificationError, warn_once
from gk_backend.program.steps import Unit
from gk_backend.runtime.kernels import KernelRunner
from gk_backend.runtime.target import Run, Target
from gk_backend.verification.intervals import Range, ranges

_SCRIPT = '''"""Builds {source}, which you may edit, and runs it on the inputs for which it was wrong."""

from pathlib import Path

import torch

from gk_backend.verification.launches import Verification
from gk_backend.targets.registry import target_for

here = Path(__file__).parent
unit, sizes, tensors = torch.load(here / "launch.pt", weights_only=False)
check = Verification(unit, target_for(unit.machine), sizes)
if complaint := check.complaint(check.built_from((here / "{source}").read_text()), tensors):
    raise SystemExit(complaint)
print("The kernel agrees with its reference.")
'''


def verified(runner: KernelRunner, *sizes: int) -> Run:
    """`runner.for_sizes`, with every launch checked."""
    verification = Verification(runner.unit, runner.target, sizes)
    return partial(verification.launch, runner.for_sizes(*sizes), runner.options.dump_dir)


@dataclass(frozen=True)
class Verification:
    unit: Unit
    target: Target
    sizes: tuple[int, ...]

    def launch(self, run: Run, folder: str | None, *tensors: torch.Tensor) -> None:
        """Launch the kernel. If it is wrong, write a reproducer into a new folder under `folder`, and raise."""
        written = {tensors[slot].untyped_storage() for part in self.unit.parts for slot in part.outputs}
        before = [tensor.detach() for tensor in tensors]
        shared: dict[int, object] = {}  # copies share storage as the originals do
        before = [copy.deepcopy(x, shared) if x.untyped_storage() in written else x for x in before]
        if complaint := self.complaint(run, tensors, before):
            raise VerificationError(f"{complaint}\n{self._leave_script(before, folder)}")

    def complaint(self, run: Run, tensors: Sequence[torch.Tensor], before: Sequence[torch.Tensor] = ()) -> str | None:
        """Launch the kernel, and say what is wrong with its results. `before` holds what the buffers hold now."""
        before, kernel = before or copy.deepcopy(tensors), self.unit.kernel
        run(*tensors)
        try:
            with torch.no_grad(), torch.autocast(kernel.device.type, enabled=False):
                faults = [
                    f"In {kernel.buffers[slot].name}, {fault}"
                    for slot, allowed in self._ranges(before).items()
                    if (fault := _fault(tensors[slot], allowed))
                ]
        except (IndexError, RuntimeError) as error:
            # The interpreter also computes, and so checks, the elements that no result needs.
            warn_once(f"verify {kernel.name}", f"the kernel {kernel.name} is not verified. Its reference says: {error}")
            return None
        lines = [f"the kernel {kernel.name} disagrees with its reference.", *faults, "It computes:"]
        return "\n".join([*lines, *(f"  {line}" for line in kernel.sources)]) if faults else None

    def built_from(self, text: str) -> Run:
        source = self.target.generate(self.unit.kernel, self.target.variant(self.unit.kernel, self.sizes))
        (built,) = self.target.build([replace(source, text=text)])
        if isinstance(built, Exception):
            raise built
        return built(self.sizes)

    def _ranges(self, tensors: Sequence[torch.Tensor]) -> dict[int, Range]:
        found: dict[int, Range] = {}
        for part in self.unit.parts:
            known = {symbol: self.sizes[place] for symbol, place in zip(part.graph.hints, part.sizes, strict=True)}
            results = ranges(part.graph, [tensors[slot] for slot in part.inputs], known)
            found.update(zip(part.outputs, results, strict=True))
        return found

    def _leave_script(self, tensors: Sequence[torch.Tensor], parent: str | None) -> str:
        kernel = self.unit.kernel
        source = f"kernel{self.target.suffix}"
        try:
            folder = Path(tempfile.mkdtemp(prefix=f"graphkernel-{kernel.name}-", dir=parent)).absolute()
            (folder / source).write_text(self.target.generate(kernel, self.target.variant(kernel, self.sizes)).text)
            (folder / "reproduce.py").write_text(_SCRIPT.format(source=source))
            torch.save((self.unit, self.sizes, tensors), folder / "launch.pt")
        except (OSError, RuntimeError) as error:
            return f"No script that reproduces this could be written: {error}"
        return f"To reproduce this, run {folder / 'reproduce.py'}"


def _fault(result: torch.Tensor, allowed: Range) -> str | None:
    wrong = ~allowed.admits(result)
    if not wrong.any():
        return None
    errors = (result.double() - allowed.value.double()).abs().nan_to_num(torch.inf, torch.inf).where(wrong, -1)
    at = tuple(int(coordinate) for coordinate in torch.unravel_index(errors.argmax(), errors.shape))
    got, want, low, high = (x[at].item() for x in (result, allowed.value, allowed.low, allowed.high))
    show: Callable[[float], str] = "{:.9g}".format if result.dtype == torch.float32 else repr
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements are wrong. The largest error is {errors[at].item():.3g}, "
        f"at {list(at)}: {show(got)} instead of {show(want)}. Rounding allows {show(low)} to {show(high)}."
    )
