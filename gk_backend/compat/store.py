"""Where the caches of AOTAutograd and Triton are redirected to.

Their own folders have no bound, are not checked for damage, and may be writable by other users.
"""

from __future__ import annotations

from typing import Protocol

#: Graphs under one key, which differ in their guards on sizes.
MOST_ENTRIES = 8


class Store(Protocol):
    def read(self, key: str) -> bytes | None:
        """What was written under the key, if it is still there and whole."""

    def write(self, key: str, content: bytes) -> None:
        """May keep nothing, but does not raise."""
