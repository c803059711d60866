"""Closed sets of choices that show as plain words."""

from __future__ import annotations

from enum import Enum


class Word(Enum):
    """A member prints as its value, in dumps, in generated code and in reports."""

    def __str__(self) -> str:
        return str(self.value)
