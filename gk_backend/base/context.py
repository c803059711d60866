"""What every pass is given: the options, the hardware, and a log for its decisions."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch

from gk_backend.base.decisions import Decision
from gk_backend.base.machine import DETERMINISTIC_THREADS, Machine, cpu_with, machine_for
from gk_backend.base.options import Options
from gk_backend.base.strategy import Strategy

#: For each input that is a constant index, its position and whether some value in it is very frequent.
Declared = tuple[tuple[int, bool], ...]


@dataclass
class Context:
    options: Options = field(default_factory=Options)
    deterministic: bool = field(default_factory=torch.are_deterministic_algorithms_enabled)
    strategy: Strategy | None = None  # for every scatter that can take it, in place of the estimated best
    declared: Declared = ()
    decisions: list[Decision] = field(default_factory=list)
    _machines: dict[torch.device, Machine] = field(default_factory=dict)

    def machine(self, device: torch.device) -> Machine:
        if device not in self._machines:
            machine = machine_for(device, self.options.target)
            # The plan fixes the order of sums, so in deterministic mode it may not depend on the threads.
            fixed = self.deterministic and not machine.is_gpu
            self._machines[device] = cpu_with(DETERMINISTIC_THREADS) if fixed else machine
        return self._machines[device]

    def on(self, machines: dict[torch.device, Machine]) -> Context:
        """For a plan on other hardware, with a log of its own."""
        return replace(self, decisions=[], _machines=machines)

    def record(self, decision: Decision) -> None:
        self.decisions.append(decision)
