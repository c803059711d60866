"""What a profile measured, as data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """All the launches of one kernel, or all the calls of one op, in one call of the function."""

    name: str
    is_library_call: bool
    calls: int
    seconds: float
    moved_bytes: int
    copy_seconds: float  # what plain copies take to move as much, in as many calls

    @property
    def bytes_per_second(self) -> float:
        return self.moved_bytes / self.seconds

    @property
    def copy_bytes_per_second(self) -> float:
        return self.moved_bytes / self.copy_seconds


@dataclass
class ProfileData:
    timings: list[Timing]  # the slowest first
    seconds: float  # of a whole compiled call
    eager_seconds: float
