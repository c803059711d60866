"""Writes docs/ops.md from the table of expanders: `python tests/op_table.py`."""

import inspect
from collections import defaultdict
from pathlib import Path

import gk_backend.frontend.expanders  # noqa: F401
from gk_backend.frontend.registry import EXPANDERS

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
HEAD = """\
# Supported ops

Every op runs. The {count} ATen ops below become generated code, on both targets, and fuse with their neighbours.
Any other op is a library call: PyTorch's own kernel runs it. So are some cases of the ops below, such as complex or
sparse operands; `gk_backend.explain` gives the reason for each call.

An op that PyTorch traces as simpler ones, such as `cross_entropy` or `rms_norm`, is not listed. Where only some
overloads are expanded, they follow the name.

Attention is generated only on a CPU and for a single query, as in decoding. Longer calls may go to
[a routine of our own](dense.md#attention).

`native_dropout` becomes `graphkernel.dropout_mask` and a product. The values of a bag's sparse gradient come from
`graphkernel.spread_over_bags`, and a norm's result that backward repeats comes from `graphkernel.normalised`.

`python tests/op_table.py` writes this page from `gk_backend/frontend/expanders/`. `make opinfo` compares every
operator in PyTorch's OpInfo database with eager.

| Module | Ops |
|---|---|
"""


def _module(function):
    function = inspect.unwrap(function)
    return getattr(function, "func", function).__module__.rpartition(".")[2]


def page():
    modules = defaultdict(lambda: defaultdict(list))
    for key in sorted(EXPANDERS):
        name, _, overload = key.removeprefix("aten.").partition(".") if key.startswith("aten.") else (key, "", "")
        modules[_module(EXPANDERS[key])][name].append(overload)

    def entry(name, overloads):
        return f"`{name}`" + ("" if "" in overloads or overloads == ["default"] else f" ({', '.join(overloads)})")

    rows = [f"| {module} | {', '.join(map(entry, ops, ops.values()))} |\n" for module, ops in sorted(modules.items())]
    return HEAD.format(count=len({name for ops in modules.values() for name in ops})) + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page())
