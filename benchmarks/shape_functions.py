"""Time the generated and the interpreted shape function of a few graphs, checks included."""

from __future__ import annotations

import timeit
from functools import partial

import torch

from gk_backend import GraphBuilder, LiteGraph, infer_shapes

CALLS, REPEATS = 2000, 5
Case = tuple[LiteGraph, list[tuple[int, ...]]]


def segment_sum() -> Case:
    b = GraphBuilder("segment_sum")
    x = b.parameter(["nodes", "width"], torch.float32)
    source, target = (b.parameter(["edges"], torch.int64) for _ in range(2))
    b.set_outputs([b.unsorted_segment_sum(b.gather(x, source, 0), target, "nodes")])
    return b.get(), [(1000, 64), (8000,), (8000,)]


def pyramid() -> Case:
    b = GraphBuilder("pyramid")
    levels = [b.parameter(["batch", "height", "width"], torch.float32)]
    for _ in range(4):
        levels.append(b.strided_slice(levels[-1], [0, 1, 1], [None, -1, -1], [1, 2, 2]))
    b.set_outputs([*levels, b.concat([b.reshape(level, ["batch", -1]) for level in levels], 1)])
    return b.get(), [(8, 224, 224)]


def main() -> None:
    print(f"{'graph':<14}{'generated':>14}{'interpreted':>14}")
    for graph, shapes in (segment_sum(), pyramid()):
        calls = [partial(infer_shapes(graph, jit), *shapes) for jit in (True, False)]
        if calls[0]() != calls[1]():
            raise SystemExit(f"the two shape functions of {graph.name} disagree")
        seconds = [min(timeit.repeat(call, number=CALLS, repeat=REPEATS)) / CALLS for call in calls]
        print(f"{graph.name:<14}" + "".join(f"{1e6 * each:>11.1f} us" for each in seconds))


if __name__ == "__main__":
    main()
