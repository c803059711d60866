"""The disk cache of built code.

A content file is named by the hash of its bytes, so damage is always seen. A key file holds such a name, and
many keys may share one content. Files appear by atomic rename and never change, so processes need no lock.
"""

from __future__ import annotations

import functools
import hashlib
import os
import stat
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

from gk_backend.base.errors import warn_once

MAX_BYTES = 512 * 2**20
_BLOCK_BYTES = 4096
_KEY, _CONTENT, _PARTIAL = ".gk-key", ".gk-content", ".gk-partial"


def digest(*parts: str) -> str:
    """A key that depends on every part, and on where each ends."""
    return _hash(repr(parts).encode())


def cache_dir() -> Path:
    """`$GK_CACHE_DIR`, else a folder in the user's cache directory; a temporary one if that is unfit."""
    folder = Path(os.environ.get("GK_CACHE_DIR") or platformdirs.user_cache_path("graphkernel")).expanduser().absolute()
    problem = _prepare(folder)
    return folder if problem is None else _stand_in_for(folder, problem)


def lookup(key: str) -> Path | None:
    """The file stored under a key, if it is there and whole."""
    folder = cache_dir()
    pointer = folder / (key + _KEY)
    with suppress(OSError, ValueError):
        name = pointer.read_text("ascii")
        path = folder / (name + _CONTENT)
        if _hash(path.read_bytes()) == name:
            os.utime(pointer)
            os.utime(path)
            return path
    return None


def store(keys: Iterable[str], content: bytes) -> Path:
    """Keep `content` under each of the keys, and give the file that holds it."""
    folder, name = cache_dir(), _hash(content)
    _evict_oldest(folder, MAX_BYTES - len(content))
    _write_atomically(folder / (name + _CONTENT), content)
    for key in keys:
        _write_atomically(folder / (key + _KEY), name.encode())
    return folder / (name + _CONTENT)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _prepare(folder: Path) -> str | None:
    """Create the folder, or say why code should not be kept in it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        return f"cannot be created ({error.strerror})"
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return "can be written by other users"
    return None if os.access(folder, os.W_OK | os.X_OK) else "is not writable"


def _stand_in_for(folder: Path, problem: str) -> Path:
    warn_once(
        f"cache {folder}",
        f"the cache folder {folder} {problem}, so compiled kernels will not outlive this process. "
        "Set GK_CACHE_DIR to a folder of your own with mode 700.",
    )
    return Path(_temporary_folder(os.getpid()).name)


@functools.cache
def _temporary_folder(process_id: int) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=f"graphkernel-{process_id}-", ignore_cleanup_errors=True)


def _write_atomically(path: Path, content: bytes) -> None:
    descriptor, partial = tempfile.mkstemp(suffix=_PARTIAL, dir=path.parent)
    with open(descriptor, "wb") as file:
        file.write(content)
    os.replace(partial, path)


def _evict_oldest(folder: Path, budget: int) -> None:
    """Remove the least recently used files beyond the budget; only ours, since the user chose the folder."""
    files = []
    for entry in os.scandir(folder):
        if entry.name.endswith((_KEY, _CONTENT, _PARTIAL)):
            with suppress(OSError):  # another process may be evicting too
                status = entry.stat()
                files.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), entry.path))
    for _, size, path in sorted(files, reverse=True):
        budget -= size
        if budget < 0:
            with suppress(OSError):
                os.unlink(path)
