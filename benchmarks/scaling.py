#!/usr/bin/env python3
"""Time the compiler's own passes on a graph and on one ten times as large. Tracing and building are left out."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import torch

import gk_backend


def llama(layers: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=8000, hidden_size=256, intermediate_size=704, num_hidden_layers=layers,
        num_attention_heads=8, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    return LlamaForCausalLM(config), (torch.randint(8000, (2, 128)),)


def tangle(ops: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Elementwise ops, views, reductions and products that never repeat."""
    rng = random.Random(0)
    forms = ["{0} + {1}", "{0} - {1}", "torch.maximum({0}, {1})", "{0} * {2}", "{0}.tanh()", "{0}.t()"] * 3
    forms += ["{0}.softmax(1)", "{0} @ {1}"]
    lines = []
    for number in range(1, ops + 1):
        operands = f"v{number - 1}", f"v{max(0, number - rng.randint(2, 12))}", rng.random()
        lines.append(f"    v{number} = {rng.choice(forms).format(*operands)}")
    scope: dict[str, Any] = {"torch": torch}
    exec("\n".join(["def program(v0):", *lines, f"    return v{ops}"]), scope)
    return scope["program"], (torch.randn(256, 256),)


def own_seconds(fn: Callable[..., Any], args: tuple[Any, ...]) -> float:
    report = gk_backend.explain(fn, *args, options={"strict": True})
    return sum(seconds for graph in report.graphs for seconds in graph.seconds.values())


def main() -> None:
    own_seconds(*tangle(50))  # pays for the imports
    for build, size, unit in ((llama, 4, "layers"), (tangle, 1000, "ops")):
        small, large = (own_seconds(*build(count)) for count in (size, 10 * size))
        print(f"{build.__name__}: {size} {unit} {small:.2f} s, {10 * size} {unit} {large:.2f} s, {large / small:.1f}x")


if __name__ == "__main__":
    main()
