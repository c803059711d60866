"""Small programs that show one pass at work: their IR before and after it, on a CPU and on an H100."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from unittest import mock

import pytest
import torch

from support import explain_strictly

CPU, H100 = "a CPU", "an H100"
#: On CPU tensors, "triton" plans for an H100. A case that hangs on its tensors' device is therefore for the CPU alone.
TARGETS = {CPU: "auto", H100: "triton"}
THREADS = 4
AFTER = "--- after"


def floats(*shape):
    return torch.zeros(shape)


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int64)


class Cases(list):
    def of(self, pass_name, *args, **settings):
        """Makes the function below a case of a pass. `settings` are fields of `Case`."""
        return lambda fn: self.append(Case(pass_name, fn, args, **settings))

    @property
    def files(self):
        return [case.file for case in self]


@dataclass(frozen=True)
class Case:
    pass_name: str
    fn: Callable
    args: tuple
    changes: bool = True  # on some machine. It is asserted, so that no rewrite can leave a case without its point.
    dynamic: bool = False
    kind: str = "inference"  # of the graph to show
    machines: Sequence[str] = (CPU, H100)

    def __str__(self):
        return f"{self.pass_name}/{self.fn.__name__}"

    @property
    def file(self):
        return f"{self}.txt"

    def check(self, expected, set_threads):
        pytest.importorskip("triton")
        set_threads(THREADS)
        machines_of = {}
        for machine in self.machines:
            with mock.patch.multiple("gk_backend.base.machine", _prefers_onednn=lambda: True, _slab_cost=lambda: 1.15):
                machines_of.setdefault(self._before_and_after(machine), []).append(machine)
        changes = any(before != after for before, after in machines_of)
        assert changes == self.changes, f"{self.pass_name} {'changes' if changes else 'leaves'} {self.fn.__name__}"
        expected.check(self.file, self._text(machines_of))

    def _before_and_after(self, machine):
        # A Program's text only names its kernels, so partition also shows what each holds, which later passes change.
        shows_kernels = self.pass_name == "partition"
        disabled = ["tensor_inplace", "pack"] if shows_kernels else []
        options = {"target": TARGETS[machine], "disable_passes": disabled}
        report = explain_strictly(self.fn, *self.args, dynamic=self.dynamic, **options)
        (graph,) = (graph for graph in report.graphs if graph.kind == self.kind)
        previous = {later: earlier for earlier, later in pairwise(graph.texts)}[self.pass_name]
        kernels = [part.graph.dump() for unit in graph.program.units for part in unit.parts if shows_kernels]
        return graph.texts[previous], "\n\n".join([graph.texts[self.pass_name], *kernels])

    def _text(self, machines_of):
        """The function, then one section for each machine, or one for all that agree."""
        source = inspect.getsource(self.fn)
        lines, above = source[source.index("def ") :].splitlines(), None
        for (before, after), machines in machines_of.items():
            lines += ["", f"=== {self.pass_name}, on {' and on '.join(machines)}"]
            lines += ["--- before: as above"] if before == above else ["--- before", *before.splitlines()]
            lines += ["--- unchanged"] if after == before else [AFTER, *after.splitlines()]
            above = before
        return "".join(f"{line.rstrip()}\n" for line in lines)
