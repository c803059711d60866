"""Share out the time that a call spends outside compiled graphs among its lines and modules.

Python reports each call and each line. A backward pass runs no Python, so there a hook on each of autograd's nodes
turns the clock to the line that made the node. This slows the call, so it gives only shares.
"""

from __future__ import annotations

import statistics
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch

from gk_backend.compat import running
from gk_backend.compat.places import Place
from gk_backend.compat.profiler import AroundOps, hide_from_dynamo
from gk_backend.inspector import limits
from gk_backend.inspector.sites import Site, Sites
from gk_backend.pipeline.compiled import CompiledGraph


class Activity(Enum):
    PROGRAM = auto()
    REWRITTEN = auto()  # by Dynamo: it calls graphs, and does what broke them
    LAYERS = auto()  # PyTorch's own
    OPTIMISER = auto()
    AUTOGRAD = auto()
    OVERHEAD = auto()
    GRAPH = auto()


class State(NamedTuple):
    site: Site = Site()
    activity: Activity = Activity.PROGRAM
    is_backward: bool = False
    in_compiled_function: bool = False
    in_module: bool = False
    is_opaque: bool = False  # what it calls counts for it


class LineClock:
    def __init__(self, sites: Sites, breaks: Mapping[int, Place]) -> None:
        """`breaks` has, by its id, where some code that Dynamo made breaks inside a call."""
        self._breaks = breaks
        self.seconds: dict[State, float] = defaultdict(float)
        #: The time of each of PyTorch's ops outside graphs, by site and by whether it is in a backward pass.
        self.ops: dict[tuple[Site, bool], list[float]] = defaultdict(list)
        self._sites, self._state, self._since = sites, State(), 0.0
        #: From which number on autograd's nodes were made in each state.
        self._numbers: list[int] = []
        self._makers: list[State] = []
        self._hooks = ExitStack()

    def run(self, call: Callable[[], Any]) -> None:
        hide_from_dynamo(LineClock._on_call, LineClock._on_event, LineClock._on_node, LineClock._on_op)
        debugger = sys.gettrace()
        with self._hooks, torch.autograd.set_multithreading_enabled(False):
            self._turn(State())
            sys.settrace(self._on_call)
            try:
                call()
            finally:
                sys.settrace(debugger)

    def count_ops(self, call: Callable[[], Any]) -> None:
        with AroundOps(self._on_op):
            self.run(call)

    def _on_op(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        state, start = self._state, limits.now()
        result = op(*args, **kwargs)
        if state.activity is not Activity.GRAPH:
            self.ops[state.site, state.is_backward].append(limits.now() - start)
        return result

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        outer = self._state
        if outer.is_opaque or frame.f_code is LineClock._on_node.__code__:
            return None
        self._charge()
        file = frame.f_code.co_filename
        frame.f_trace_lines = id(frame.f_code) not in self._breaks and (
            running.is_program(file) or running.is_a_graph(file)
        )
        self._turn(self._entered(outer, frame))
        return partial(self._on_event, outer)

    def _on_event(self, outer: State, frame: FrameType, event: str, _: Any) -> Any:
        self._charge()
        if event == "line":
            self._turn(self._state._replace(site=self._sites.in_frame(outer.site, frame)))
        else:
            self._turn(outer if event == "return" else self._state)
        return frame.f_trace

    def _on_node(self, state: State, _: Any) -> None:
        tracer = sys.gettrace()
        sys.settrace(None)
        self._charge()
        self._turn(state)
        sys.settrace(tracer)

    def _entered(self, state: State, frame: FrameType) -> State:
        file = frame.f_code.co_filename
        if frame.f_code is CompiledGraph.__call__.__code__:
            return state._replace(activity=Activity.GRAPH, is_opaque=True)
        if running.runs_a_custom_op(frame):  # as in a graph, its time is that of the line that calls it
            return state._replace(is_opaque=True)
        if place := self._breaks.get(id(frame.f_code)):
            return state._replace(site=self._sites.of(place, state.site), activity=Activity.REWRITTEN)
        if running.is_compiler(file):
            is_inside = state.in_compiled_function or running.enters_compiled_code(frame)
            return state._replace(activity=Activity.OVERHEAD, in_compiled_function=is_inside)
        if (roots := running.backward_roots(frame)) is not None:
            state = state._replace(activity=Activity.AUTOGRAD, is_backward=True)
            self._hook(roots, state)
        elif running.handles_gradients(frame):
            state = state._replace(activity=Activity.AUTOGRAD)
        elif running.is_an_optimiser(file) and state.activity is not Activity.AUTOGRAD:
            state = state._replace(activity=Activity.OPTIMISER)
        elif running.is_program(file):
            state = state._replace(activity=Activity.REWRITTEN if running.is_rewritten(frame) else Activity.PROGRAM)
        elif running.is_a_layer(file) and state.activity not in (Activity.AUTOGRAD, Activity.OPTIMISER):
            state = state._replace(activity=Activity.LAYERS)
        if (module := running.called_module(frame)) is not None:
            return state._replace(site=self._sites.within(state.site, module, not state.in_module), in_module=True)
        return state

    def _hook(self, roots: list[Any], engine: State) -> None:
        for node in running.autograd_graph(roots):
            number = running.node_number(node)
            maker = bisect_right(self._numbers, -1 if number is None else number) - 1
            state = engine if maker < 0 else self._makers[maker]._replace(is_backward=True, is_opaque=False)
            self._hooks.callback(node.register_prehook(partial(self._on_node, state)).remove)

    def _charge(self) -> None:
        self.seconds[self._state] += limits.now() - self._since

    def _turn(self, state: State) -> None:
        """The clock's own work, since `_charge`, is not counted."""
        self._state, number = state, running.next_node_number()
        if self._numbers[-1:] == [number]:
            self._makers[-1] = state
        else:
            self._numbers.append(number)
            self._makers.append(state)
        self._since = limits.now()


def shared_out(seconds: float, clocks: Sequence[LineClock]) -> dict[State, float]:
    """In the proportions that the clocks found outside graphs."""
    states = dict.fromkeys(s for clock in clocks for s in clock.seconds if s.activity is not Activity.GRAPH)
    medians = {state: statistics.median(clock.seconds.get(state, 0) for clock in clocks) for state in states}
    scale = seconds / sum(medians.values())
    return {state: scale * median for state, median in medians.items()}
