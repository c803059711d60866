"""The compiler's one kind of warning."""

from __future__ import annotations

import warnings


class GraphKernelWarning(UserWarning):
    """The program runs correctly, but more slowly than it could."""


_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    """Warn about a topic the first time that it comes up in this process."""
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(f"graphkernel: {message}", GraphKernelWarning, stacklevel=2)
