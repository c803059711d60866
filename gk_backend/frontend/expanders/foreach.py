"""The `_foreach_*` ops of the optimizers: the ordinary expander, once for each tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gk_backend.frontend.registry import Expansion, Unsupported, expander, expander_for
from gk_backend.ir.graph import Node

_UNARY = (
    *("abs", "neg", "sign", "sqrt", "rsqrt", "reciprocal", "ceil", "floor", "round", "trunc", "frac", "zero", "max"),
    *("exp", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "lgamma", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
)

#: The op that each applies to one tensor.
_SINGLE = {
    **{name: f"{name}.default" for name in _UNARY},
    **{name: f"{name}.Tensor" for name in ("add", "sub", "mul", "div")},
    **dict.fromkeys(("maximum", "clamp_min"), "clamp_min.default"),
    **dict.fromkeys(("minimum", "clamp_max"), "clamp_max.default"),
    **dict.fromkeys(("pow.Scalar", "pow.ScalarList"), "pow.Tensor_Scalar"),
    **dict.fromkeys(("pow.List", "pow.ScalarAndTensor"), "pow.Tensor_Tensor"),
    **{f"{name}.{form}": f"{name}.default" for name in ("addcmul", "addcdiv") for form in ("Scalar", "ScalarList")},
    "lerp": "lerp.Scalar",
    "norm": "linalg_vector_norm.default",
    "copy": "copy.default",
    "clone": "clone.default",
}

#: Where the list form takes by position what the single form takes by keyword.
_KEYWORDS = {
    "addcmul.default": (3, "value"),
    "addcdiv.default": (3, "value"),
    "linalg_vector_norm.default": (2, "dtype"),
}


def _for_each(single: str) -> Callable[..., tuple[Node, ...]]:
    def expand(b: Expansion, *args: Any, **kwargs: Any) -> tuple[Node, ...]:
        tensors = [item for arg in args if isinstance(arg, list) for item in arg if isinstance(item, Node)]
        if any(tensor.device != b.device for tensor in tensors):
            raise Unsupported("the tensors are on several devices")
        expand_one = expander_for(f"aten.{single}")
        assert expand_one is not None
        by_position, keyword = _KEYWORDS.get(single, (len(args), ""))
        nodes = []
        expected = b.expected
        for position, result in enumerate(expected):
            b.expected = [result]
            own = [arg[position] if isinstance(arg, list) else arg for arg in args]
            named = {keyword: own.pop()} if len(own) > by_position else kwargs
            nodes.append(expand_one(b, *own, **named))
        b.expected = expected
        return tuple(nodes)

    return expand


for _name, _single in _SINGLE.items():
    expander(f"_foreach_{_name}")(_for_each(_single))
