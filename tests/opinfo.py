"""Run the backend over PyTorch's own operator database (OpInfo). Needs `expecttest`.

    python tests/opinfo.py                  every operator, two samples each
    python tests/opinfo.py add softmax --target triton --dtype bfloat16 --dynamic --grad
    python tests/opinfo.py --every 10 --seed 3

A sample counts only if `aot_eager` gets it right, so Dynamo's gaps are not charged to the backend.
An operator is `generated` when none of its samples needs a library call, otherwise `library`. For native code the
profiler must agree: it may see no ATen operator compute or copy. (Triton's interpreter makes copies of its own.)
"""

import argparse
import gc
import os
import random
import re
import sys
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import islice, product
from operator import ne

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.exc import BackendCompilerFailed
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.profiler import ProfilerActivity, profile
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import gk_backend
from gk_backend.compat.eager_strides import as_in_eager
from support import _strides as strides
from support import compile_strictly, copy_arguments, library_ops

FREE = {
    *("empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "as_strided", "view", "_unsafe_view"),
    *("alias", "detach", "expand", "permute", "select", "slice", "squeeze", "unsqueeze", "t", "transpose", "narrow"),
    *("reshape", "_reshape_alias", "diagonal", "unfold", "split", "split_with_sizes", "unbind", "set_", "lift_fresh"),
}
TOLERANCE = {torch.float32: (1e-4, 1e-5), torch.float16: (4e-3, 2e-3), torch.bfloat16: (3e-2, 2e-2)}

#: Where eager's own error exceeds the tolerance, so that float64 decides. test_opinfo.py shows it for each.
EAGER_IS_LESS_ACCURATE = {
    # The gradient of a row of one element is 0, and eager returns its rounding error over the root of eps.
    ("native_layer_norm", torch.float32, True),
    ("nn.functional.layer_norm", torch.float32, True),
    # Eager rounds the statistics before it uses them.
    ("nn.functional.instance_norm", torch.bfloat16, False),
    # Eager rounds after every update.
    ("_unsafe_masked_index_put_accumulate", torch.bfloat16, False),
    ("_unsafe_masked_index_put_accumulate", torch.float16, False),
    # An intermediate overflows in eager.
    ("nn.functional.soft_margin_loss", torch.float16, False),
}
#: Their second derivatives branch on data. test_higher_order.py shows that they are refused.
DIFFERENTIABLE_ONCE = {"index_reduce.prod", "scatter_reduce.prod"}
#: They address memory directly, or crash in eager on indices that are laid out otherwise.
NOT_LAID_OUT_AGAIN = r"as_strided|_unsafe_view|sparse|resize|unpool|ctc_loss|adaptive_max_pool3d_backward"


def judge(
    op, dtype=torch.float32, *, target="auto", dynamic=False, grad=False, order=1, samples=2, seed=0, excuse=True
):
    """Raise if an operator disagrees with eager. Return what it leaves to PyTorch, or None if no sample counts."""
    supported = op.supported_backward_dtypes("cpu") if grad else op.supported_dtypes("cpu")
    has_order = order == 1 or (op.supports_gradgrad and op.full_name not in DIFFERENTIABLE_ONCE)
    differentiable = op.supports_autograd and has_order and (dtype.is_floating_point or dtype.is_complex)
    is_arbitrary = getattr(op, "has_nondeterministic_output", False) or "empty" in op.name  # torch 2.11 has no flag
    if dtype not in supported or (grad and not differentiable) or is_arbitrary:
        return None

    def fn(x, args, kwargs):
        return op.op(x, *args, **kwargs)

    torch.manual_seed(seed)
    candidates = list(op.sample_inputs("cpu", dtype, requires_grad=grad))
    random.Random(seed).shuffle(candidates)
    refereed, left = excuse and (op.full_name, dtype, grad) in EAGER_IS_LESS_ACCURATE, None
    for sample in candidates[:samples]:
        compiled = compile_strictly(fn, target=target, dynamic=dynamic)
        try:
            with gk_backend.record() as report:
                _compare(compiled, fn, sample, dtype, refereed, order)
        except Exception:
            if _traceable(fn, sample, dtype, dynamic, order):
                raise
            continue
        left = (left or set()) | library_ops(report)
        if not left and target == "auto" and not grad:
            left = _profiled(compiled, sample) - FREE
    return left


def judge_errors(op, **settings):
    """Raise if an operator returns a value from the database's inputs that eager refuses, or fails to compile them."""
    cases = op.error_inputs("cpu") if op.error_inputs_func else []
    return _judge_refusals(op, [_operands(case.sample_input) for case in cases], **settings)


def judge_dtypes(op, **settings):
    """Likewise for the dtypes that it does not support, and for one operand in another dtype than the rest."""
    calls, supported = [], op.supported_dtypes("cpu")
    for dtype in {torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32} - supported:
        with suppress(Exception):  # some samples cannot even be made
            calls.append(_largest_sample(op, dtype))
    if torch.float32 in supported and (operands := _largest_sample(op, torch.float32)):
        tensors = _tensors(operands)
        for odd, dtype in product(tensors[:3] if tensors[1:] else (), (torch.float64, torch.int32)):
            calls.append(tree_map_only(torch.Tensor, lambda x, o=odd, d=dtype: x.to(d) if x is o else x, operands))
    return _judge_refusals(op, filter(None, calls), **settings)


def _largest_sample(op, dtype):
    """Among the first few, the one with the most operands that are not empty."""
    torch.manual_seed(0)
    calls = map(_operands, islice(op.sample_inputs("cpu", dtype), 8))
    return max(calls, key=lambda call: sum(min(x.numel(), 2) for x in _tensors(call)), default=None)


def _judge_refusals(op, calls, *, target="auto", dynamic=False, **_):
    def fn(x, args, kwargs):
        return op.op(x, *args, **kwargs)

    def error(run, operands):
        try:
            run(*copy_arguments(operands))
        except Exception as refusal:
            return refusal
        return None

    refused, accepted = [(call, wanted) for call in calls if (wanted := error(fn, call))], []
    for call, wanted in refused:
        torch.compiler.reset()
        ours = error(compile_strictly(fn, target=target, dynamic=dynamic), call)
        if ours is None or isinstance(ours, BackendCompilerFailed):
            torch.compiler.reset()
            theirs = error(torch.compile(fn, backend="aot_eager", dynamic=dynamic, fullgraph=True), call)
            if theirs and not isinstance(theirs, BackendCompilerFailed):
                accepted.append(str(wanted).partition("\n")[0])
    assert not accepted, accepted
    return set() if refused else None


def judge_strides(op, dtype=torch.float32, *, samples=2, seed=0, **_):
    """Raise if an ATen op that it calls, in forward or backward, is traced to other strides than eager gives."""
    if dtype not in op.supported_dtypes("cpu") or "jiterator" in op.name:  # which needs a GPU
        return None
    grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(seed)
    candidates = [_operands(sample) for sample in op.sample_inputs("cpu", dtype, requires_grad=grad)]
    random.Random(seed).shuffle(candidates)
    candidates.sort(key=lambda call: -sum(size > 1 for x in _tensors(call)[:1] for size in x.shape))
    with _InOtherLayouts(seed) as seen:
        for operands in candidates[:samples]:
            with suppress(RuntimeError):
                _observe(lambda x, args, kwargs: op.op(x, *args, **kwargs), operands, 1)
    assert not seen.wrong, sorted(seen.wrong)
    return set() if seen.compared else None


class _InOtherLayouts(TorchDispatchMode):
    def __init__(self, seed):
        super().__init__()
        self.random, self.wrong, self.compared = random.Random(seed), set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = args, kwargs or {}
        if not (op.is_view or op._schema.is_mutable or re.search(NOT_LAID_OUT_AGAIN, str(op))):
            for shuffled in (False, True, True) if any(x.ndim > 1 for x in _tensors(call)) else ():
                with suppress(RuntimeError):  # not every op takes every layout, or can be traced
                    self._compare(op, tree_map_only(torch.Tensor, partial(self._laid_out, shuffled), call))
        return op(*call[0], **call[1])

    def _laid_out(self, shuffled, x):
        if x.ndim < 2 or x.layout != torch.strided:
            return x.detach()
        order = self.random.sample(range(x.ndim), x.ndim) if shuffled else [0, *range(2, x.ndim), 1]
        return torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x.detach())

    def _compare(self, op, call):
        mode, real = FakeTensorMode(), op(*call[0], **call[1])
        args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, call)
        with mode, enable_python_dispatcher(), as_in_eager():
            fake = op(*args, **kwargs)
        self.compared += 1
        for pair in zip(_tensors(real), _tensors(fake), strict=False):
            if pair[0].shape == pair[1].shape and pair[0].layout == torch.strided and ne(*map(strides, pair)):
                self.wrong.add(str(op))


def _operands(sample):
    return sample.input, sample.args, sample.kwargs


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def _profiled(compiled, sample):
    operands = copy_arguments((sample.input, sample.args, sample.kwargs))
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        compiled(*operands)
    return {event.name.removeprefix("aten::") for event in trace.events() if event.name.startswith("aten::")}


def _traceable(fn, sample, dtype, dynamic, order):
    """`aot_eager` has only first derivatives."""
    try:
        _observe(fn, (sample.input, sample.args, sample.kwargs), order)
        _compare(torch.compile(fn, backend="aot_eager", dynamic=dynamic, fullgraph=True), fn, sample, dtype)
    except Exception:
        return False
    return True


def _compare(compiled, fn, sample, dtype, refereed=False, order=1):
    torch.compiler.reset()
    rtol, atol = TOLERANCE.get(dtype, (None, None))
    operands = sample.input, sample.args, sample.kwargs
    if refereed:
        want = _converted(_observe(fn, _converted(operands, dtype, torch.float64), order), torch.float64, dtype)
    else:
        want = _observe(fn, operands, order)
    torch.testing.assert_close(_observe(compiled, operands, order), want, rtol=rtol, atol=atol, equal_nan=True)


def _converted(tree, old, new):
    return tree_map_only(torch.Tensor, lambda x: x.to(new) if x.dtype == old else x, tree)


def _observe(fn, operands, order):
    """The results, and the derivatives by the operands that require them. The higher are by the seeds too."""
    operands = copy_arguments(operands)
    found, generator = [fn(*operands)], torch.Generator().manual_seed(0)
    leaves = _differentiable(operands)
    for again in reversed(range(order)):
        floats = [x for x in tree_leaves(found[-1]) if torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())]
        seeds = [torch.randn(x.shape, generator=generator).to(x).requires_grad_(again > 0) for x in floats]
        pairs = [(end, seed) for end, seed in zip(floats, seeds, strict=True) if end.requires_grad]
        ends, given = zip(*pairs, strict=True) if pairs else ((), ())
        slopes = partial(torch.autograd.grad, create_graph=again > 0, materialize_grads=True)
        found.append(slopes(ends, leaves, given) if ends else tuple(map(torch.zeros_like, leaves)))
        leaves += seeds
    return found


def _differentiable(tree):
    return [leaf for leaf in _tensors(tree) if leaf.requires_grad]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*", help="operator names")
    parser.add_argument("--target", default="auto")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--grad", action="store_true", help="compare gradients too")
    parser.add_argument("--order", type=int, default=1, help="of the highest derivative, with --grad")
    instead = partial(parser.add_argument, dest="judge", action="store_const", default=judge)
    instead("--errors", const=judge_errors, help="try the inputs that eager refuses instead")
    instead("--bad-dtypes", const=judge_dtypes, help="try the dtypes that eager refuses instead")
    instead("--strides", const=judge_strides, help="compare traced strides with eager's instead; compiles nothing")
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, help="take every Nth operator")
    parser.add_argument("--generated", type=float, default=0, help="fail unless this share is generated")
    options = parser.parse_args()
    settings = {key: getattr(options, key) for key in ("target", "dynamic", "grad", "order", "samples", "seed")}
    warnings.simplefilter("ignore")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # keeps the profiler quiet
    gc.freeze()  # or every collection walks the whole database
    counts = Counter()
    for op in op_db[options.seed % options.every :: options.every]:
        if not options.only or {op.name, op.full_name} & set(options.only):
            print(f"{op.full_name:47} ", end="", flush=True)
            try:
                left = options.judge(op, dtype=getattr(torch, options.dtype), **settings)
                verdict = "skipped" if left is None else "library" if left else "generated"
                why = "(no sample fits; try another --dtype)" if left is None else " ".join(sorted(left))
            except Exception as failure:
                verdict, why = "FAILED", f"{type(failure).__name__}: {' '.join(str(failure).split())[:600]}"
            print(verdict, why, flush=True)
            counts[verdict] += 1
    print(", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items())))
    judged = counts.total() - counts["skipped"]
    return int(counts["FAILED"] > 0 or not judged or counts["generated"] < options.generated * judged)


if __name__ == "__main__":
    sys.exit(main())
