"""The errors and warnings that the compiler raises."""

from __future__ import annotations

import warnings


class GraphError(ValueError):
    """A graph was built or called wrongly."""


class CompileError(RuntimeError):
    """The compiler could not do its own job; without `strict` this becomes a warning and a fallback."""


class VerificationError(RuntimeError):
    """With `verify`, a generated kernel gave a wrong result."""


class GraphKernelWarning(UserWarning):
    """The program runs correctly, but more slowly than it could."""


_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    """Warn about a topic the first time that it comes up in this process."""
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(f"graphkernel: {message}", GraphKernelWarning, stacklevel=2)
