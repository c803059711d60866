"""A kernel at run time: its variants, built as sizes call for them, and its fallback."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial

import torch

from gk_backend.base.errors import CompileError, warn_once
from gk_backend.base.options import Options
from gk_backend.ir.interpreter import interpret
from gk_backend.kernel.values import Kernel
from gk_backend.program.steps import Unit
from gk_backend.runtime.target import DeclinedError, Fit, Run, Source, Target, Variant
from gk_backend.symbolic.index import points
from gk_backend.symbolic.shape_function import function_of
from gk_backend.symbolic.sizes import code, mul

#: Launches are prepared once for each of this many recent sets of sizes.
REMEMBERED_SIZES = 256
#: A call on fewer points would take too long to repay a build of its own.
FEW_POINTS = 1 << 17
#: A kernel with this many variants has sizes that keep changing.
MANY_VARIANTS = 4


class KernelRunner:
    """`runner.for_sizes(*sizes)(*tensors)` launches the kernel."""

    def __init__(self, unit: Unit, target: Target, options: Options) -> None:
        self.unit, self.target, self.options = unit, target, options
        self.variants: dict[Hashable, Variant] = {}
        self._classify, self._by_group = target.classifier(unit.kernel), dict[Hashable, Variant]()
        self._points = _point_counter(unit.kernel)
        self.for_sizes = lru_cache(REMEMBERED_SIZES)(self._prepare)

    def source(self, key: Hashable) -> Source | CompileError:
        try:
            return self.target.generate(self.unit.kernel, key)
        except CompileError as error:
            return error

    def accept(self, key: Hashable, built: Variant | CompileError) -> None:
        if isinstance(built, CompileError):
            if self.options.strict:
                raise CompileError(f"the kernel {self.unit.kernel.name} failed to build: {built}") from built
            warn_once("build", f"the kernel {self.unit.kernel.name} failed to build, and runs as ordinary ops: {built}")
            self.variants[key] = lambda sizes: partial(run_unfused, self.unit, sizes)
        elif self.unit.kernel.slabs and any(each.op.may_decline for each in self.unit.kernel.slabs.products):
            self.variants[key] = lambda sizes: partial(_run_or_decline, built(sizes), self.unit, sizes)
        else:
            self.variants[key] = built

    def _prepare(self, *sizes: int) -> Run:
        group = self._classify(*sizes), self._points(*sizes) < FEW_POINTS
        if (variant := self._by_group.get(group)) is None:
            key = self.target.variant(self.unit.kernel, sizes)
            if key not in self.variants and (group[1] or len(self.variants) >= MANY_VARIANTS):
                key = self.target.variant(self.unit.kernel, sizes, Fit.LOOSE if group[1] else Fit.SHARED)
            if key not in self.variants:
                build([(self, key)])
            variant = self._by_group[group] = self.variants[key]
        return variant(sizes)


def _point_counter(kernel: Kernel) -> Callable[..., int]:
    """From the sizes to the points of the kernel's largest loops."""
    spans = {value.axes for nest in kernel.nests for value in nest.values if kernel.sizes}
    spans |= {store.access.address.axes for nest in kernel.nests for store in nest.stores if kernel.sizes}
    counts = {code(points(axes)) for axes in spans if not any(axes < other for other in spans)}
    if kernel.tiles:
        counts |= {code(mul(kernel.tiles.rows, product.width)) for product in kernel.products}
    if kernel.slabs:
        counts.add(code(mul(kernel.slabs.rows, kernel.slabs.columns)))
    return function_of(kernel.sizes, " + ".join(sorted(counts)) or "0")


def build(wanted: Sequence[tuple[KernelRunner, Hashable]]) -> None:
    """Build variants together, so that each target can work in parallel."""
    batches: dict[Target, list[tuple[KernelRunner, Hashable, Source]]] = {}
    for runner, key in wanted:
        source = runner.source(key)
        if isinstance(source, CompileError):
            runner.accept(key, source)
        else:
            batches.setdefault(runner.target, []).append((runner, key, source))
    for target, batch in batches.items():
        for (runner, key, _), built in zip(batch, target.build([source for *_, source in batch]), strict=True):
            runner.accept(key, built)


def reference(unit: Unit, sizes: tuple[int, ...], tensors: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """What the interpreter makes of each buffer that a kernel writes."""
    results = {}
    for part in unit.parts:
        known = {symbol: sizes[position] for symbol, position in zip(part.graph.hints, part.sizes, strict=True)}
        outputs = interpret(part.graph, [tensors[slot] for slot in part.inputs], known)
        results.update({slot: output.clone() for slot, output in zip(part.outputs, outputs, strict=True)})
    return results


def _run_or_decline(run: Run, unit: Unit, sizes: tuple[int, ...], *tensors: torch.Tensor) -> None:
    try:
        run(*tensors)
    except DeclinedError:
        run_unfused(unit, sizes, *tensors)


def run_unfused(unit: Unit, sizes: tuple[int, ...], *tensors: torch.Tensor) -> None:
    with torch.no_grad(), torch.autocast(unit.kernel.device.type, enabled=False):
        for slot, result in reference(unit, sizes, tensors).items():
            tensors[slot].detach().copy_(result)
