"""A call's time as a tree: by module, or by the user's lines with the libraries' lines below them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from gk_backend.inspector.sites import Line, Located, Site
from gk_backend.inspector.timings import Part, Timing, summed

Path = Sequence[str | Line]
NO_LINE = Line("", 0, "", "no line: the call itself, or PyTorch's own modules")


@dataclass(eq=False)
class Row(Located):
    """Its figures include those of its children."""

    key: str | Line  # a module's path, or a line
    eager_seconds: float = 0
    spent: dict[tuple[Timing, Site], float] = field(default_factory=dict, repr=False)
    own: dict[tuple[Timing, Site], float] = field(default_factory=dict, repr=False)  # that no child has
    children: list[Row] = field(default_factory=list, repr=False)

    @property
    def name(self) -> str:
        return NO_LINE.text if self.key is NO_LINE else str(self.key)

    @property
    def seconds(self) -> float:
        return sum(self.spent.values())

    @property
    def backward_seconds(self) -> float:
        return sum(seconds for (timing, _), seconds in self.spent.items() if timing.is_backward)

    @property
    def parts(self) -> dict[Part, float]:
        found = dict.fromkeys(Part, 0.0)
        for (timing, _), seconds in self.spent.items():
            found[timing.part] += seconds
        return found

    @property
    def sites(self) -> tuple[Site, ...]:  # type: ignore[override]
        """The slowest first."""
        found: dict[Site, float] = defaultdict(float)
        for (_, site), seconds in self.spent.items():
            found[site] += seconds
        return tuple(sorted(found, key=lambda site: -found[site]))

    def steps(self, only_own: bool = False) -> list[tuple[Timing, float, Site]]:
        """The timings of each name as one, with this row's time in it and its main site. The slowest first."""
        groups: dict[Hashable, dict[tuple[Timing, Site], float]] = defaultdict(dict)
        for (timing, site), seconds in (self.own if only_own else self.spent).items():
            line = site.lines[-1:] if timing.is_library_call else ()
            groups[timing.name, timing.graph, timing.is_backward, line][timing, site] = seconds
        found = []
        for group in groups.values():
            whole = summed(list(dict.fromkeys(timing for timing, _ in group)))
            found.append((whole, sum(group.values()), max(group, key=group.__getitem__)[1]))
        return sorted(found, key=lambda each: -each[1])

    def by_itself(self) -> Row:
        """Without its children."""
        eager_seconds = max(0, self.eager_seconds - sum(child.eager_seconds for child in self.children))
        return Row(self.key, eager_seconds, self.own, self.own)

    def __iter__(self) -> Iterator[Row]:
        """It and all the rows below it."""
        yield self
        for child in self.children:
            yield from child


def by_module(
    timings: Iterable[Timing], eager: Mapping[Site, float], only: Callable[[Site], bool] = lambda _: True
) -> Row:
    def prefixes(site: Site) -> list[str] | None:
        names = filter(None, site.module.split("."))
        return list(accumulate(names, lambda path, name: f"{path}.{name}")) if only(site) else None

    return _tree(timings, eager, prefixes)


def by_line(timings: Iterable[Timing], eager: Mapping[Site, float]) -> Row:
    """The slowest first."""
    return _tree(timings, eager, lines_of)


def lines_of(site: Site) -> Sequence[Line]:
    return site.lines or [NO_LINE]


def _tree(timings: Iterable[Timing], eager: Mapping[Site, float], keys: Callable[[Site], Path | None]) -> Row:
    """A site without keys is left out."""
    rows: dict[tuple[str | Line, ...], Row] = {(): Row("")}

    def path_to(site: Site) -> list[Row]:
        if (found := keys(site)) is None:
            return []
        path = tuple(found)
        for depth in range(1, len(path) + 1):
            if path[:depth] not in rows:
                rows[path[:depth]] = Row(path[depth - 1])
                rows[path[: depth - 1]].children.append(rows[path[:depth]])
        return [rows[path[:depth]] for depth in range(len(path) + 1)]

    for timing in timings:
        for site, share in timing.shares.items():
            for row in (path := path_to(site)):
                row.spent[timing, site] = share * timing.seconds
            if path:
                path[-1].own[timing, site] = share * timing.seconds
    for site, seconds in eager.items():
        for row in path_to(site):
            row.eager_seconds += seconds
    for row in rows.values():
        row.children.sort(key=lambda child: (-child.seconds, -child.eager_seconds))
    return rows[()]
