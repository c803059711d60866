"""Places in the user's terms: a module's path, their own line, and the line of a library that it led to."""

from __future__ import annotations

import ast
import linecache
import re
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from pathlib import PurePath
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from gk_backend.compat import places, running
from gk_backend.compat.places import Frame, Place
from gk_backend.ir.graph import Origin

#: Further models of one class share a name.
MOST_ALIKE = 16


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    function: str = field(compare=False)
    text: str = field(compare=False)

    @property
    def place(self) -> str:
        """IPython names a cell's file by a hash."""
        return re.sub(r"^\d{6,}\.py$", "cell", PurePath(self.file).name) + f":{self.number}"

    def __str__(self) -> str:
        return f"{self.place}: {self.text}"


class Site(NamedTuple):
    module: str = ""  # empty for the outermost one, or for none
    own: Line | None = None  # the innermost that is not an installed library's
    library: Line | None = None  # the innermost below that

    @property
    def lines(self) -> tuple[Line, ...]:
        return tuple(filter(None, (self.own, self.library)))

    @property
    def can_be_edited(self) -> bool:
        return self.own is not None and self.library is None


class Located:
    """Something that comes from places in the user's program."""

    sites: tuple[Site, ...]

    @property
    def lines(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(str(line) for site in self.sites for line in site.lines))

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(site.module for site in self.sites if site.module))


def as_the_program(call: Callable[[], Any]) -> Any:
    """The frames outside this one are no part of what is inspected."""
    return call()


class Sites:
    """The first model to be met gives its modules their own paths. Any other has its class before them."""

    def __init__(self) -> None:
        self.classes: dict[str, str] = {}  # for each path
        self._paths: dict[int, str] = {}
        self._modules: dict[int, weakref.ref[nn.Module]] = {}  # an id may pass to another module
        self._roots: Counter[str] = Counter()
        self._lines: dict[Frame, Line] = {}

    def add(self, modules: Iterable[nn.Module]) -> None:
        new = (places.named_modules(module) for module in modules if not self._knows(module))
        for named in sorted(new, key=len, reverse=True):
            if self._knows(root := named[0][1]):
                continue
            prefix = self._name_for(root) if self._paths else ""
            for path, module in (each for each in named if not self._knows(each[1])):
                self._paths[id(module)], self._modules[id(module)] = _joined(prefix, path), weakref.ref(module)
                self.classes.setdefault(self._paths[id(module)], type(module).__name__)

    def _knows(self, module: nn.Module) -> bool:
        known = self._modules.get(id(module := running.without_wrapper(module)))
        return known is not None and known() is module

    def _name_for(self, root: nn.Module) -> str:
        """One may be made anew in every call, as a loss often is."""
        name = type(root).__name__
        has_weights = places.has_parameters(root)
        self._roots[name] = count = min(self._roots[name] + 1, MOST_ALIKE) if has_weights else 1
        return f"({name})" if count == 1 else f"({name} {count})"

    def at(self, site: Site, frame: Frame) -> Site:
        """One frame further in."""
        if not running.is_program(frame.file):
            return site
        if running.is_installed(frame.file):
            return Site(site.module, site.own, self._line(frame))
        return Site(site.module, self._line(frame))

    def _line(self, frame: Frame) -> Line:
        if frame not in self._lines:
            text = linecache.getline(frame.file, frame.line).strip()
            self._lines[frame] = Line(frame.file, frame.line, places.function_name(frame.function), text)
        return self._lines[frame]

    def within(self, site: Site, module: nn.Module, is_outermost: bool) -> Site:
        """One call of a module further in. One that its caller does not hold, such as `nn.ReLU()(x)`, has no path."""
        if is_outermost and not running.may_be_a_piece(module):
            self.add([module])
        return site._replace(module=self._paths[id(module)]) if self._knows(module) else site

    def here(self) -> Site:
        site, is_outermost = Site(), True
        frames = takewhile(lambda frame: frame.f_code is not as_the_program.__code__, running.running_frames())
        for frame in reversed(list(frames)):
            if (module := running.running_module(frame)) is not None:
                site, is_outermost = self.within(site, module, is_outermost), False
            site = self.in_frame(site, frame)
        return site

    def in_frame(self, site: Site, frame: FrameType) -> Site:
        if running.is_a_graph(frame.f_code.co_filename):
            return self.of(places.place_of_line(frame), site)
        line = Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
        return site if running.is_before_its_lines(frame) else self.at(site, line)

    def of(self, place: Place | None, caller: Site) -> Site:
        """For a place in a graph that runs at `caller`."""
        if place is None:
            return caller
        site = caller._replace(module=self._module(place, caller.module))
        for frame in place.frames:
            site = self.at(site, frame)
        return site

    def of_op(self, origin: Origin, caller: Site) -> Site:
        """A graph that was traced before anyone watched has only the text of its innermost lines."""
        if origin.place is None and (found := re.match(r"(.*?):(\d+): (.*)", origin.source)):
            return Site(caller.module, Line(found[1], int(found[2]), "", found[3]))
        return self.of(origin.place, caller)

    def name_of(self, found: Sequence[Place], caller: Site) -> str:
        """For a graph with ops in these places, such as "Block.forward, model.py:12-15"."""
        stacks = [[self._line(frame) for frame in place.frames] for place in found if place.frames]
        lines = [[], *_shared(stacks, lambda line: (line.file, line.function))][-1]
        paths = _shared([self._module(place, caller.module).split(".") for place in found], str)
        owner = self.classes.get(".".join(names[0] for names in paths) if found else caller.module, "")
        if not lines:
            return owner or (caller.lines[-1].function if caller.lines else "")
        first, last = min(lines, key=lambda line: line.number), max(line.number for line in lines)
        return f"{_qualified(first)}, {first.place}" + f"-{last}" * (last > first.number)

    def _module(self, place: Place, now: str) -> str:
        known = [self._paths[each] for each in (place.caller, *place.modules) if each in self._paths]
        traced_in = self._paths.get(place.caller)
        if not known:
            return now
        # One graph serves all the layers that are alike.
        if traced_in is None or self.classes[traced_in] != self.classes.get(now):
            return known[-1]
        is_inside = f"{known[-1]}.".startswith(f"{traced_in}.") if traced_in else not known[-1].startswith("(")
        return _joined(now, known[-1][len(traced_in) :].removeprefix(".")) if is_inside else known[-1]


def _joined(*paths: str) -> str:
    return ".".join(filter(None, paths))


def _shared(paths: Sequence[Sequence[Any]], key: Callable[[Any], Hashable]) -> list[tuple[Any, ...]]:
    """Their steps, side by side, for as long as all are alike."""
    return list(takewhile(lambda steps: len({*map(key, steps)}) == 1, zip(*paths, strict=False)))


def _qualified(line: Line) -> str:
    """Its function, with the class if it is a method. A stack trace has only the name."""
    classes = [node for node in _classes_in("".join(linecache.getlines(line.file))) if node.lineno <= line.number]
    inside = [node.name for node in classes if line.number <= (node.end_lineno or 0)]
    return ".".join([*inside[-1:], line.function])


@lru_cache(maxsize=16)
def _classes_in(source: str) -> list[ast.ClassDef]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef)]
    except SyntaxError:  # a cell with magic commands
        return []
