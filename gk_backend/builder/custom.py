"""The `custom` op: a library call to a kernel that the user wrote. `custom_call.py` runs it."""

from __future__ import annotations

from typing import Any

from gk_backend.base.causes import Library, Reason
from gk_backend.builder import parts
from gk_backend.builder.custom_call import CustomCall, CustomKernel
from gk_backend.builder.parts import Parts
from gk_backend.ir import ops
from gk_backend.ir.composer import Composer
from gk_backend.ir.ops import Operand
from gk_backend.ir.spec import NO_TENSOR, Declaration, require
from gk_backend.symbolic import sizes

#: The keys of `attrs`, for each kind of source.
SETTINGS = {"triton": ("sizes", "grid", "constants", "num_warps"), "cpp": ("sizes", "flags")}


def custom(
    b: Composer,
    *inputs: Parts,
    shape: Any,
    dtype: Any,
    name: str,
    kind: str,
    source: str,
    inplace_input: int | None,
    attrs: dict[str, Any],
) -> Parts | list[Parts]:
    require(isinstance(name, str) and name.isidentifier(), "the name is not that of a function")
    require(kind in tuple(SETTINGS), f"the kinds are {' and '.join(map(repr, SETTINGS))}")
    require(isinstance(source, str), "the source is not a string")
    require(attrs.keys() <= set(SETTINGS[kind]), f"the attrs of a {kind} kernel are {', '.join(SETTINGS[kind])}")
    several = isinstance(dtype, tuple)
    shapes, dtypes = (shape, dtype) if several else ((shape,), (dtype,))
    require(shapes and len(shapes) == len(dtypes), "it needs one shape and one dtype for each result")
    require(all(-1 not in extents for extents in shapes), "a size is negative")
    if inplace_input is not None:
        require(0 <= inplace_input < len(inputs), f"there is no input {inplace_input}")
        old = inputs[inplace_input]
        require((old.dtype, old.rank) == (dtypes[0], len(shapes[0])), "the first result does not fit inplace_input")
        for extent, other in zip(old.shape, shapes[0], strict=True):
            b.equate(extent, other)
    # The input to overwrite is a copy, which `tensor_inplace` drops if the original dies here.
    operands = [b.store(parts.pack(b, x), private=i == inplace_input) for i, x in enumerate(inputs)]
    types = list(map(parts.stored_type, shapes, dtypes))
    launch = attrs.get("sizes", (sizes.product(shapes[0]),)), attrs.get("grid", 1)
    kernel = CustomKernel(name, kind, source, (*(x.dtype for x in inputs), *dtypes), inplace_input, attrs)
    op = ops.Extern(
        NO_TENSOR,
        target=CustomCall(kernel),
        args=(list(map(Operand, range(len(operands)))), types, *launch),
        kwargs={"device": b.device},
        reason=Reason(Library.CUSTOM),
        overwrites=inplace_input,
    )
    call = b.node(op, operands, name)
    items = [b.node(ops.TupleGetItem(Declaration.dense(*each), i), [call], name) for i, each in enumerate(types)]
    results = [parts.unpack(b, item, declared) for item, declared in zip(items, dtypes, strict=True)]
    return results if several else results[0]
