"""Random programs, held against eager. `python tests/fuzz.py --graphs 1000` runs many; the tests run a few.

Inputs are small whole numbers, so sums are exact in any order. Ops with a jump, such as comparisons, are applied
only to values that are still exact. A program with symbolic sizes is called again with other sizes.
"""

import argparse
import contextlib
import dataclasses
import gc
import importlib
import itertools
import math
import os
import random
import re
import shlex
import subprocess
import sys
from unittest import mock

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gk_backend import constant_index
from gk_backend.base import context
from gk_backend.gradients import cheap_values
from gk_backend.passes import scatter_strategy, segments, split_reductions
from gk_backend.program import tensor_inplace
from gk_backend.targets.cpu.scheduling import loops
from gk_backend.targets.cpu.toolchain import find_toolchain
from support import assert_same, compile_strictly, copy_arguments, deterministic

EXTENTS = [1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 12, 16, 17, 32, 40]
DTYPES = [torch.float32] * 6 + [torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.int8]
DTYPES += [torch.uint8, torch.bool]
LARGEST, MOST_ELEMENTS = 2000, 60_000


class CorrectedEager(TorchFunctionMode):
    """Eager, steered around the cases in which it is no reference. `test_fuzz.py` shows each."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        # It rounds partial sums to a half type, such as each thread's.
        if func is torch.Tensor.sum and args[0].dtype in (torch.float16, torch.bfloat16):
            return func(*args, dtype=torch.float32).to(args[0].dtype)
        # It misplaces the updates of an expanded index that is narrower than the destination.
        if func in (torch.Tensor.scatter_add, torch.Tensor.scatter_reduce, torch.Tensor.gather):
            args = (*args[:2], args[2].contiguous(), *args[3:])
        return func(*args, **kwargs or {})


class Program:
    """Grows line by line. Each line is tried in eager, and dropped if it fails or its result is too large."""

    scope = {"torch": torch, "F": F}  # noqa: RUF012
    share_with_gradients, dtypes_with_gradients = 0.3, DTYPES[:7]

    @property
    def makers(self):
        return MAKERS

    def __init__(self, rng):
        self.rng, self.lines, self.inputs, self.values, self.inexact = rng, [], {}, {}, set()
        self.grad = rng.random() < self.share_with_gradients
        self.dynamic, self.eager_to_plan = rng.random() < 0.3, rng.random() < 0.6
        self.deterministic = rng.random() < 0.15
        self.generator = torch.Generator().manual_seed(rng.randrange(1 << 30))
        self.dtype = rng.choice(self.dtypes_with_gradients if self.grad else DTYPES)
        self.first_input()
        for _ in range(rng.randint(3, 16)):
            name = self.pick()
            with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError):
                self.add(name, rng.choice(self.makers)(self, name, self.values[name]))
        made = [name for name in self.values if name.startswith("v")] or list(self.values)
        self.results = list(dict.fromkeys([made[-1], *rng.sample(made, min(len(made), rng.randint(0, 5)))]))
        self.growth = {extent: rng.choice([0, 1, extent]) for extent in sorted({*EXTENTS, 150}) if extent > 1}
        self.declares_indices = rng.random() < 0.5

    def first_input(self):
        self.tensor([self.extent() for _ in range(self.rng.randint(1, 4))])

    def extent(self):
        return 0 if self.rng.random() < 0.01 else 150 if self.rng.random() < 0.05 else self.rng.choice(EXTENTS)

    def pick(self):
        names = [name for name in self.values if not name.startswith("i")]
        return names[-1] if self.rng.random() < 0.6 else self.rng.choice(names)

    def tensor(self, shape, dtype=None):
        """A new input, perhaps permuted, gapped, expanded or at an offset."""
        while math.prod(shape) > MOST_ELEMENTS:
            shape = [(extent + 1) // 2 for extent in shape]
        order = self.rng.sample(range(len(shape)), len(shape)) if self.rng.random() < 0.25 else range(len(shape))
        gap = int(self.rng.random() < 0.15)
        whole = torch.randint(-3, 4, [shape[axis] + gap for axis in order], generator=self.generator)
        whole = whole.to(dtype or self.dtype)[(slice(gap, None),) * len(shape)]
        whole = whole.permute([list(order).index(axis) for axis in range(len(shape))])
        if shape and self.rng.random() < 0.07:
            whole = whole[(slice(None),) * self.rng.randrange(len(shape)) + (slice(1),)].expand(shape)
        return self.input("x", whole)

    def index(self, bound, shape, low=0):
        earlier = [n for n, t in self.values.items() if n[0] == "i" and list(t.shape) == list(shape) and t.numel()]
        earlier = [name for name in earlier if low <= self.values[name].min() and self.values[name].max() < bound]
        if earlier and self.rng.random() < 0.7:
            return self.rng.choice(earlier)
        return self.input("i", torch.randint(low, bound, shape, generator=self.generator))

    def input(self, stem, tensor):
        name = f"{stem}{len(self.inputs)}"
        self.inputs[name], (self.values[name],) = tensor, copy_arguments([tensor])
        return name

    def partner(self, x):
        """Something that broadcasts with x."""
        fitting = [
            name
            for name, other in self.values.items()
            if name[0] != "i"
            and all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], other.shape[::-1], strict=False))
        ]
        if self.rng.random() < 0.65:
            return self.rng.choice(fitting)
        return self.tensor([extent if self.rng.random() < 0.7 else 1 for extent in x.shape], x.dtype)

    def add(self, source, made):
        text, needs_exact, keeps_exact = made
        used = [name for name in self.values if name in compile(text, "<line>", "eval").co_names]
        exact = self.inexact.isdisjoint(used)
        writes = bool(re.search(r"(?<!F.elu)_\(", text))
        if (needs_exact and not exact) or (writes and (not exact or (self.grad and self.is_input(source)))):
            return
        scope = copy_arguments(self.values) if writes else self.values
        result = eval(text, {**self.scope, **scope})
        if result.numel() > MOST_ELEMENTS or not largest([result]) <= LARGEST:
            return
        if not (exact and keeps_exact) and result.dtype not in (torch.float32, torch.float64):
            return
        name = f"v{len(self.lines)}"
        self.values = {**scope, name: result}
        self.inexact.update([] if exact and keeps_exact else [name])
        self.lines.append(f"    {name} = {text}")

    def is_input(self, name):
        """Or a view of one."""
        return any(self.values[name].untyped_storage() is self.values[n].untyped_storage() for n in self.inputs)

    @property
    def source(self):
        return "\n".join(
            [f"def program({', '.join(self.inputs)}):", *self.lines, f"    return {', '.join(self.results)}"]
        )

    def __repr__(self):
        layouts = [f"# {n}: {t.dtype} {list(t.shape)} strides {t.stride()}" for n, t in self.inputs.items()]
        settings = {key: value for key, value in vars(self).items() if isinstance(value, bool)}
        return "\n".join([f"# {settings}", *layouts, self.source])

    def resized(self, tensor):
        """An input for the second call. Equal extents stay equal and none shrinks, so most programs still run."""
        for axis, extent in enumerate(tensor.shape):
            if self.growth.get(extent):
                tensor = torch.cat([tensor, tensor.flip(axis).narrow(axis, 0, self.growth[extent])], axis)
        return tensor

    def in_eager(self, inputs):
        """What the program does, and the size of its largest value; None if it fails or outgrows exact arithmetic."""
        try:
            values = dict(zip(self.inputs, copy_arguments(inputs), strict=True))
            exec("\n".join(line.strip() for line in self.lines), dict(self.scope), values)
            if (scale := largest(values.values())) > 4 * LARGEST:
                return None
            # Terms that cancel leave the rounding of their magnitudes, however small their sum.
            sums = re.findall(r"= (\w+)(\.(?:cum)?sum\(.*)", self.source)
            terms = [eval(f"{name}.abs(){call}", values) for name, call in sums if name in self.inexact]
            with CorrectedEager():
                return *observe(self.function(), inputs, self.grad), max(scale, largest(terms) / 50, 1)
        except (RuntimeError, IndexError, ValueError):
            return None

    def is_traced_with_other_strides(self, inputs):
        """A backend must give the strides that PyTorch traced, and on rare occasions those are not eager's."""
        with torch.no_grad():
            eager, copies = self.function()(*copy_arguments(inputs)), copy_arguments(inputs)
            with FakeTensorMode() as mode:
                traced = torch.func.functionalize(self.function())(*map(mode.from_tensor, copies))
        return strides(traced) != strides(eager)

    def function(self):
        scope = dict(self.scope)
        exec(self.source, scope)
        return scope["program"]

    def check(self, target):
        """Raise unless the compiled program behaves as eager. Return the number of calls that were compared."""
        calls = [list(self.inputs.values())]
        calls += [list(map(self.resized, calls[0]))] if self.dynamic else []
        torch.compiler.reset()
        compiled, compared = compile_strictly(self.function(), target=target, dynamic=self.dynamic), 0
        with plans_as_if_large(self.eager_to_plan), deterministic(self.deterministic):
            for inputs in calls:
                if expected := self.in_eager(inputs):
                    want, want_gradients, scale = expected
                    got, got_gradients = observe(compiled, inputs, self.grad, self.declares_indices)
                    if strides(got) != strides(want) and self.is_traced_with_other_strides(inputs):
                        continue
                    assert_same(
                        got, want, **({"rtol": 1e-3, "atol": 2e-4 * scale} if self.inexact else {"exact": True})
                    )
                    torch.testing.assert_close(
                        got_gradients, want_gradients, rtol=1e-3, atol=4e-3 * scale, equal_nan=True
                    )
                    compared += 1
        return compared


def strides(tree):
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.numel())
    return [[step for n, step in zip(x.shape, x.stride(), strict=True) if n > 1] for x in tensors]


def largest(tensors):
    magnitudes = [tensor.double().abs().max() for tensor in tensors if tensor.numel()]
    return torch.stack(magnitudes).max().item() if magnitudes else 0


def observe(fn, inputs, grad, declares_indices=False):
    """The results with the inputs as the call leaves them, and the gradients."""
    args = [x.requires_grad_(grad and x.is_floating_point()) for x in copy_arguments(inputs)]
    for index in (x for x in args if declares_indices and x.dtype in (torch.int32, torch.int64)):
        constant_index(index)
    with torch.set_grad_enabled(grad):
        results = fn(*args)
    outputs, leaves = ([x for x in tree_leaves(tree) if x.requires_grad] for tree in (results, args))
    generator = torch.Generator().manual_seed(1)
    seeds = [(torch.randint(-8, 9, output.shape, generator=generator) / 4).to(output) for output in outputs]
    return (results, args), torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True) if outputs else ()


@contextlib.contextmanager
def plans_as_if_large(on=True):
    """Make small tensors get the plans of large ones: segments, strips, little saved, and fusion by traffic alone."""
    real = context.machine_for
    with contextlib.ExitStack() as stack:
        if on:
            stack.enter_context(mock.patch.multiple(scatter_strategy, FEW_UPDATES=0, SCATTERED_READS=0))
            stack.enter_context(mock.patch.multiple(cheap_values, LEAST_BYTES=0, SMALL=2, MOST_ADDED_TIME=1e9))
            stack.enter_context(mock.patch.object(tensor_inplace, "LEAST_LENT_BYTES", 0))
            stack.enter_context(mock.patch.object(segments, "SHORTEST_PIECE", 1))
            stack.enter_context(mock.patch.multiple(loops, LONG_RUNNING=0, SUM_TERMS=2))
            stack.enter_context(
                mock.patch.multiple(split_reductions, SMALL=0, COLUMN_CHUNKS=(2, 3), ROW_CHUNKS=(5, 20))
            )
            stack.enter_context(
                mock.patch.object(
                    context, "machine_for", lambda *a: dataclasses.replace(real(*a), launch_seconds=1e-11)
                )
            )
        yield


# Each maker returns an expression, whether its operands must be exact, and whether its result then is.


def unary(p, name, x):
    exact = ["-{}", "{}.abs()", "{}.relu()", "{} * 2", "{} + 1", "{}.clamp(-2, 5)", "{}.clone()", "{}.contiguous()"]
    jumps = ["({} > 0)", "{}.float()", "{}.long()", "{}.to(torch.bfloat16)", "{}.double()", "{} % 3", "{} // 2"]
    smooth = ["{}.tanh()", "({} * 0.1).sin()", "{}.sigmoid()", "F.gelu({})", "(-{}.square()).exp()", "{} / 3"]
    kind = p.rng.choice([exact, jumps[: 2 if p.grad else None], smooth])
    return p.rng.choice(kind).format(name), kind is not smooth and (kind is not exact or p.grad), kind is not smooth


def binary(p, name, x):
    plain = ["{0} + {1}", "{0} - {1}", "{0} * {1}", "{1} - {0}"]
    form = p.rng.choice([*plain, *plain, "torch.maximum({0}, {1})", "torch.where({1} > 0, {0}, {1})"])
    return form.format(name, p.partner(x)), form not in plain, True


def view(p, name, x):
    rng, axis = p.rng, p.rng.randrange(x.dim())
    extent = x.shape[axis]
    factor = rng.choice([n for n in range(1, extent + 1) if extent % n == 0])
    start = rng.randint(-extent, extent)
    return (
        rng.choice(
            [
                f"{name}.permute({rng.sample(range(x.dim()), x.dim())})",
                f"{name}.unflatten({axis}, ({factor}, -1))",
                f"{name}.flatten({axis})",
                f"{name}.flatten(0, {axis})",
                f"{name}.reshape(-1, {factor})",
                f"{name}[{':, ' * axis}{start}::{rng.randint(1, 2)}]",
                f"{name}[{':, ' * axis}:{start}]",
                f"{name}.select({axis}, {start})",
                f"{name}.flip({axis})",
                f"{name}.roll({start}, {axis})",
                f"{name}.unsqueeze({axis}).expand({[*[-1] * axis, 3, *[-1] * (x.dim() - axis)]})",
                f"{name}.chunk(2, {axis})[-1]",
            ]
        ),
        False,
        True,
    )


def join(p, name, x):
    axis = p.rng.randrange(x.dim())
    alike = p.rng.choice([n for n, other in p.values.items() if other.shape == x.shape and n[0] != "i"])
    if p.rng.random() < 0.3:
        return f"F.pad({name}, {[p.rng.randint(-1, 3) for _ in range(2 * axis + 2)]}, value=2)", False, True
    other = alike if p.rng.random() < 0.6 else p.tensor([*x.shape[:axis], p.extent(), *x.shape[axis + 1 :]], x.dtype)
    return f"torch.{p.rng.choice(['cat', 'cat', 'stack'])}([{name}, {other}], {axis})", False, True


def reduction(p, name, x):
    axes, keep = sorted(p.rng.sample(range(x.dim()), p.rng.randint(1, x.dim()))), p.rng.random() < 0.6
    op = p.rng.choice(["sum", "sum", "sum", "amax", "amin", "mean", "argmax", "softmax", "norm", "var", "cumsum"])
    if op in ("softmax", "cumsum"):
        return f"{name}.{op}({axes[0]})", op == "softmax" and x.abs().max() > 20, op == "cumsum"
    if op == "norm":
        return f"F.layer_norm({name}, {name}.shape[{axes[0]}:], eps=1.0)", False, False
    if op == "var":
        return f"{name}.var({axes}, correction=0, keepdim={keep})", False, False
    return f"{name}.{op}({axes[0] if op == 'argmax' else axes}, {keep})", op not in ("sum", "mean"), op != "mean"


def gather(p, name, x):
    axis, count = p.rng.randrange(x.dim()), p.extent()
    extent, form = x.shape[axis], p.rng.randrange(3)
    if form == 0:
        return f"{name}.index_select({axis}, {p.index(extent, [count])})", False, True
    if form == 1:
        return f"{name}[{':, ' * axis}{p.index(extent, [count], -extent * p.rng.randrange(2))}]", False, True
    return f"{name}.gather({axis}, {p.index(extent, [*x.shape[:axis], count, *x.shape[axis + 1 :]])})", False, True


def scatter(p, name, x):
    if x.dtype in (torch.float16, torch.bfloat16):  # eager rounds after every update
        raise TypeError
    axis, rows = p.rng.randrange(x.dim()) * p.rng.randrange(2), p.extent()
    shape = [*x.shape[:axis], rows, *x.shape[axis + 1 :]]
    base = f"{name}.new_zeros({shape})" if p.rng.random() < 0.6 else p.tensor(shape, x.dtype)
    index = p.index(rows, [x.shape[axis]])
    spread = f"{index}.view({[-1 if a == axis else 1 for a in range(x.dim())]}).expand_as({name})"
    combiner = p.rng.choice(["sum", "amax", "amin", "mean"])
    text = p.rng.choice(
        [
            f"{base}.index_add({axis}, {index}, {name})",
            f"{name} - {base}.index_add({axis}, {index}, {name}).index_select({axis}, {index})",
            f"{base}.index_add({axis}, {index}, {name}).index_add({axis}, {p.index(rows, [x.shape[axis]])}, -{name})",
            f"{base}.scatter_add({axis}, {p.index(rows, x.shape)}, {name})",
            f"{base}.scatter_reduce({axis}, {spread}, {name}, '{combiner}', include_self={p.rng.random() < 0.5})",
            f"{base}.index_fill({axis}, {index}, 2)",
        ]
    )
    return text, "'am" in text, "'mean'" not in text


def write(p, name, x):
    other, row = p.partner(x), p.rng.randrange(x.shape[0])
    shared = (value for value in p.values.values() if value.untyped_storage() is x.untyped_storage())
    if any(torch._debug_has_internal_overlap(value) == 1 for value in (x, next(shared))):
        raise TypeError
    forms = [
        f"{name}.add_({other}.clone())",
        f"{name}.mul_(2)",
        f"{name}.copy_({other} + 1)",
        f"{name}.copy_({name}.flip(0))",
        f"{name}[{row}].fill_(3)",
        f"{name}[{row}:].sub_(1)",
        f"{name}.index_add_(0, {p.index(x.shape[0], [x.shape[0]])}, {name} * 2)" if x.element_size() > 2 else name,
    ]
    return p.rng.choice(forms), True, True


def matmul(p, name, x):
    return f"{name} @ {p.tensor([x.shape[-1], p.extent()], x.dtype)}", False, True


def library(p, name, x):
    """A value in a buffer of the program's own, which a kernel may overwrite."""
    return f"{name}.sort(dim={p.rng.randrange(x.dim())}, stable=True).values", True, True


def centred(p, name, x):
    axis = -1 if p.rng.random() < 0.7 else p.rng.randrange(x.dim())
    op = p.rng.choice(["sum", "amax"])
    return f"{name} - {name}.{op}({axis}, True)", op == "amax", True


MAKERS = [unary, unary, binary, binary, binary, view, view, view, join, reduction, reduction, reduction]
MAKERS += [gather, scatter, scatter, write, matmul, library, library, centred, centred, centred]


def sanitized_environment():
    """For a new process whose kernels stop it at the first bad address or undefined operation."""
    compiler = find_toolchain().command[0]
    # The C++ library must be there when AddressSanitizer starts, or the first exception aborts the process.
    asks = ([compiler, f"-print-file-name=lib{name}.so"] for name in ("asan", "ubsan", "stdc++"))
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all -g1"
    return os.environ | {
        "CXX": f"{os.environ.get('CXX') or shlex.quote(compiler)} {flags}",
        "LD_PRELOAD": " ".join(subprocess.check_output(ask, text=True).strip() for ask in asks),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 30), help="of the first graph")
    parser.add_argument("--target", default="auto")
    parser.add_argument("--sanitize", action="store_true", help="run the C++ under GCC's AddressSanitizer and UBSan")
    parser.add_argument("--boundary", action="store_true", help="the programs of fuzz_boundary.py")
    parser.add_argument("--aliases", action="store_true", help="those of its programs whose results share memory")
    parser.add_argument("--products", action="store_true", help="the programs of fuzz_products.py")
    options, kind = parser.parse_args(), Program
    if options.boundary or options.aliases:
        boundary = importlib.import_module("fuzz_boundary")
        kind = boundary.AliasingProgram if options.aliases else boundary.Program
    if options.products:
        kind = importlib.import_module("fuzz_products").Program
    if options.sanitize:
        if "libasan" not in os.environ.get("LD_PRELOAD", ""):
            os.execve(sys.executable, sys.orig_argv, sanitized_environment())
        del os.environ["LD_PRELOAD"]  # the compiler runs faster without it
    os.environ["GK_CHECK"] = "1"
    gc.freeze()
    passed, failed, seeds = 0, 0, itertools.count(options.seed)
    while passed + failed < options.graphs:
        seed = next(seeds)
        program = kind(random.Random(seed))
        if options.sanitize:
            print(f"--seed {seed}", flush=True)  # a finding ends the process
        try:
            passed += bool(program.check(options.target))
        except Exception as failure:
            failed += 1
            print(f"FAILED --seed {seed}\n{program!r}\n{type(failure).__name__}: {str(failure)[:700]}\n", flush=True)
    print(f"{passed} passed, {failed} failed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
