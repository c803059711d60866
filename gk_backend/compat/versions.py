"""The versions of PyTorch and Triton whose private names this package knows."""

from __future__ import annotations

import re

OLDEST_TORCH = 2, 11
OLDEST_TRITON = 3, 6


def require(package: str, version: str, oldest: tuple[int, int]) -> None:
    """Nightly and vendor builds count as the release that they lead to."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        wanted = ".".join(map(str, oldest))
        raise ImportError(
            f"graphkernel supports {package} {wanted} and later, but {package} {version} is installed. "
            f"Run `pip install --upgrade '{package}>={wanted}'`."
        )
