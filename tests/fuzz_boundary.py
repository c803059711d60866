"""Random programs at the boundary with autograd: `python tests/fuzz.py --boundary`.

A program gains dropout, `detach`, custom functions, nested checkpoints and graph breaks. Its caller seeds only some
results, reads the gradients of others, differentiates up to three times, and writes to tensors between the passes.
"""

import contextlib
import itertools
import re
from unittest.mock import patch

import torch
from torch.utils.checkpoint import checkpoint

import fuzz
from gk_backend import backend
from gk_backend.frontend.expanders.dropout import DROPOUT_MASK
from support import compile_strictly, copy_arguments, deterministic

BREAK = "torch._dynamo.graph_break()"


class Steeper(torch.autograd.Function):
    """Its backward is not the derivative of its forward, so a compiler that ignores it is found out."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, seed):
        return seed * (ctx.saved_tensors[0] * 0.1).cos()


class Clipped(Steeper):
    """It gives something else for a gradient that comes in parts."""

    @staticmethod
    def backward(ctx, seed):
        return seed.tanh() * (ctx.saved_tensors[0] * 0.1).cos()


def doubled_without_grad(x):
    x = x.clone()
    with torch.no_grad():
        x.mul_(2)
    return x


def dropout(p, name, x):
    if not x.is_floating_point() or not x.numel():
        raise TypeError
    return f"F.dropout({name}, 0.5)", False, True


def stopped(p, name, x):
    forms = ["{0}.detach() * {0}", "Steeper.apply({0})", "doubled_without_grad({0})", "{0} + {0}.data"]
    forms.append("Clipped.apply({0})")
    return p.rng.choice(forms).format(name), False, True


def curved(p, name, x):
    forms = ["F.silu({})", "F.softplus({})", "F.log_softmax({}, -1)", "F.elu_({} * 0.3 + 0.01)", "({} * 0.1) ** 3"]
    forms.append("F.silu(F.layer_norm({0}, {0}.shape[-1:], eps=1.0))")
    return p.rng.choice(forms).format(name), False, False


class Program(fuzz.Program):
    makers = (*fuzz.MAKERS, *[dropout] * 2, *[stopped] * 2, *[curved] * 4, fuzz.gather, fuzz.matmul)
    scope = {**fuzz.Program.scope, "checkpoint": checkpoint, "Steeper": Steeper}  # noqa: RUF012
    scope.update(Clipped=Clipped, doubled_without_grad=doubled_without_grad)
    share_with_gradients = 1
    dtypes_with_gradients = (torch.float64, torch.float64, torch.float32)

    def __init__(self, rng):
        super().__init__(rng)
        self.order, self.writes = rng.choice([1, 2, 2, 3]), rng.random() < 0.5
        self.reads_results = not self.writes and rng.random() < 0.4
        self.skips_results = not self.writes and rng.random() < 0.4
        self.budget = rng.choice([1, 1, 1, 1, 0.0, 0.4])
        self.around = None if self.writes or self.reads_results else rng.choice([None, None, False, True])
        self.choices = rng.randrange(1 << 30)
        self.dynamic = self.dynamic and self.choices % 2 == 0  # tracing it three times over is slow
        self.is_pure = not any(re.search(r"(?<!F.elu)_\(", line) for line in self.lines)
        self.around = None if not self.is_pure or (self.around and self.order > 1) else self.around
        cuts = sorted(rng.sample(range(len(self.lines) + 1), rng.choice([0, 0, 1]) if self.is_pure else 0))
        lines = [line.strip() for line in self.lines]
        self.segments = [lines[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(lines)])]
        is_refused = (self.order > 1 or self.reads_results) and any("Clipped" in line for line in lines)
        may_nest = self.is_pure and not is_refused
        self.blocks = [self.nested(segment, rng.choice([0, 2]) if may_nest else 0) for segment in self.segments]

    def nested(self, lines, depth):
        """The same lines, with some runs of them under checkpoints."""
        if not depth or not lines:
            return lines
        start, stop = sorted(self.rng.sample(range(len(lines) + 1), 2))
        made = [line.partition(" = ")[0] for line in lines[start:stop]]
        read = {name for line in lines[start:stop] for name in re.findall(r"\b[xiv]\d+\b", line)}
        taken, name = ", ".join(sorted(read - {*made})), f"block_{made[0]}_{depth}"
        body = [*self.nested(lines[start:stop], depth - 1), f"return {', '.join(made)},"]
        call = f"{', '.join(made)}, = checkpoint({name}, {taken}, use_reentrant=False)"
        block = [f"def {name}({taken}):", *(f"    {line}" for line in body), call]
        return [*lines[:start], *block, *self.nested(lines[stop:], depth)]

    @property
    def source(self):
        lines = [line for block in self.blocks for line in (BREAK, *block)][1:]
        # A mask that no result depends on gets no number.
        dropped = [f"{line.split()[0]}.detach().sum()" for line in self.lines if "dropout" in line]
        body = (f"    {line}" for line in (*lines, f"return {', '.join(self.results + dropped)},"))
        return "\n".join([f"def program({', '.join(self.inputs)}):", *body])

    def __repr__(self):
        return f"# order {self.order}, budget {self.budget}, reentrant around it {self.around}\n{super().__repr__()}"

    def reference(self, uses_everything=False):
        """The program with our dropout masks. Each graph draws one seed, and numbers its masks."""
        extra = " ".join(f"v{number}.sum()," for number in range(len(self.lines))) * uses_everything
        graphs, seeds = (self.source + extra).split(BREAK), {}
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.choices)
            for graph in (graph for graph, text in enumerate(graphs) if "dropout" in text):
                seeds[graph], numbers = torch.randint(-(1 << 31), 1 << 31, [2], dtype=torch.int32), itertools.count(1)
                graphs[graph] = re.sub(r"F.dropout\(", lambda _: f"masked({graph}, {next(numbers)}, ", graphs[graph])  # noqa: B023

        def masked(graph, number, x, p):
            return x * DROPOUT_MASK(seeds[graph], number, x.shape, p) * 2

        scope = {**self.scope, "masked": masked}
        exec("pass".join(graphs), scope)
        return scope["program"]

    def drive(self, fn, inputs, written=(), alias=torch.Tensor.detach):
        """The results and the gradients of each order. `written` are positions among the inputs and results."""
        leaves = [x.requires_grad_(x.is_floating_point()) for x in copy_arguments(inputs)]
        rng, generator = type(self.rng)(self.choices), torch.Generator().manual_seed(1)
        arguments = [x.clone() if x.requires_grad and rng.random() < 0.3 else x for x in leaves]
        torch.manual_seed(self.choices)
        results = fn(*arguments) if self.around is None else checkpoint(fn, *arguments, use_reentrant=self.around)
        seen, leaves = [[result.detach().clone() for result in results]], [x for x in leaves if x.requires_grad]
        ends = [x for x in results if x.requires_grad]
        read = [x for x in ends if self.reads_results and x.numel() and rng.random() < 0.7]
        ends = [x for x in ends if not self.skips_results or rng.random() < 0.6]
        moment = rng.randrange(self.order)
        visible = (*arguments, *results)
        parts = [x[rng.randrange(len(x))] if x.dim() and x.numel() and rng.random() < 0.3 else x for x in visible]
        for order in range(self.order if ends and leaves else 0):
            seeds = [(torch.randint(-8, 9, end.shape, generator=generator) / 4).to(end) for end in ends]
            loss = sum((end * seed).sum() for end, seed in zip(ends, seeds, strict=True))
            for victim in (parts[at] for at in written if order == moment):
                alias(victim)[tuple(slice(None if step else 1) for step in victim.stride())].zero_()
            if self.around:
                loss.backward()
                found = [leaf.grad for leaf in leaves]
            else:
                found = torch.autograd.grad(loss, leaves + read, create_graph=order + 1 < self.order, allow_unused=True)
            pairs = zip(found, leaves + read, strict=True)
            seen.append([torch.zeros_like(x) if slope is None else slope.detach().clone() for slope, x in pairs])
            ends += [
                slope * (slope.detach() * 0.1).cos() for slope in found if slope is not None and slope.requires_grad
            ]
        return seen

    def check(self, target):
        calls = [list(self.inputs.values())]
        calls += [list(map(self.resized, calls[0]))] if self.dynamic else []
        torch.compiler.reset()
        compiled, compared = compile_strictly(self.function(), target=target, dynamic=self.dynamic, fullgraph=False), 0
        budget = torch._functorch.config.patch(activation_memory_budget=self.budget)
        cutting = patch.object(backend, "compiled_in_pieces", wraps=backend.compiled_in_pieces)
        with fuzz.plans_as_if_large(self.eager_to_plan), deterministic(self.deterministic), budget, cutting as cut:
            for inputs in calls:
                if (want := self.expected(inputs)) is not None:
                    try:
                        self.compare(compiled, inputs, want)
                    except Exception as error:
                        # Each piece draws a seed of its own, which the reference cannot follow.
                        has_other_masks = isinstance(error, AssertionError) and cut.called and "dropout" in self.source
                        if not has_other_masks and self.is_traceable(inputs):
                            raise
                    else:
                        compared += 1
        return compared

    def expected(self, inputs, written=()):
        """None if eager fails, or its values outgrow exact arithmetic.

        What is saved for a value that crosses a break or a cut is checked for writes even if the value goes unused.
        """
        # The corrections copy an index, which would hide a write to it.
        corrected = contextlib.nullcontext() if written else fuzz.CorrectedEager()
        with contextlib.suppress(RuntimeError, IndexError, ValueError), corrected:
            is_broken = len(self.segments) > 1 or "Clipped" in self.source
            want = self.drive(self.reference(bool(written) and is_broken), inputs, written)
            is_modest = fuzz.largest(want[0]) <= 4 * fuzz.LARGEST
            return want if is_modest and all(x.isfinite().all() for order in want for x in order) else None
        return None

    def compare(self, compiled, inputs, want):
        assert_near(self.drive(compiled, inputs), want)
        if not self.writes:
            return
        positions = range(len(inputs) + len(want[0]))
        unnoticed = [at for at in positions if self.expected(inputs, [at]) is not None]
        for alias in torch.Tensor.detach, lambda x: x.data:
            # After a write, eager differentiates a view of an expanded tensor in another way.
            with fuzz.CorrectedEager():
                after = self.drive(self.reference(), inputs, unnoticed, alias)
            assert_near(self.drive(compiled, inputs, unnoticed, alias), after)
        for at in {*positions} - {*unnoticed}:
            self.compare_after_a_noticed_write(compiled, inputs, at, want)

    def compare_after_a_noticed_write(self, compiled, inputs, position, want):
        """Eager raises. A gradient from the old values will do too, but never a wrong one."""
        try:
            got = self.drive(compiled, inputs, [position])
        except RuntimeError as error:
            if not re.search("inplace|single memory location", str(error)):
                raise
        else:
            assert_near(got, want)

    def is_traceable(self, inputs):
        """Dynamo and AOTAutograd refuse some programs, such as a checkpoint that returns its own input."""
        torch.compiler.reset()
        try:
            arguments = [x.requires_grad_(x.is_floating_point()) for x in copy_arguments(inputs)]
            torch.compile(self.function(), backend="aot_eager", dynamic=self.dynamic)(*arguments)
        except Exception:
            return False
        return True


def renamed(p, name, x):
    return p.rng.choice(["{0}.contiguous()", "{0}.clone()", "{0}.reshape(-1)", "{0} * {0}"]).format(name), False, True


class AliasingProgram(Program):
    """Short, and mostly views and writes. Most of its values are results, and the caller reads their gradients."""

    makers = (*[fuzz.view] * 6, *[fuzz.write] * 3, renamed, renamed, fuzz.binary, fuzz.matmul, curved, stopped)
    dtypes_with_gradients = (torch.float64,)

    def __init__(self, rng):
        super().__init__(rng)
        self.results = [name for name in self.values if name[0] == "v" and rng.random() < 0.6] or self.results
        rng.shuffle(self.results)
        self.order, self.eager_to_plan = min(self.order, 2), False
        if rng.random() < 0.75 and not ("Clipped" in self.source and "checkpoint" in self.source):
            self.writes, self.reads_results, self.around = False, True, None

    def extent(self):
        return self.rng.choice([2, 3, 4])

    def add(self, source, made):
        if len(self.lines) < 6:
            super().add(source, made)


def assert_near(got, want):
    assert len(got) == len(want), "the results differ in whether they have gradients"
    narrow = any(x.dtype == torch.float32 for order in want for x in order)
    scales = itertools.accumulate((max(fuzz.largest(order), 1) for order in want), max)
    for order, (ours, theirs, scale) in enumerate(zip(got, want, scales, strict=True)):
        tolerance = {"rtol": 1e-3, "atol": 4e-3 * scale} if narrow else {"rtol": 1e-7, "atol": 1e-7 * scale}
        torch.testing.assert_close({f"order {order}": ours}, {f"order {order}": theirs}, **tolerance)
