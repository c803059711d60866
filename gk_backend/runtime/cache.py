"""The disk cache of planned graphs and built code.

A content file is named by the hash of its bytes, so damage is always seen. A key file holds such a name, and
many keys may share one content. Files appear by atomic rename and never change, so processes need no lock.
"""

from __future__ import annotations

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

#: For each folder, the bytes that this process has written since it last made room there.
_written: dict[Path, int] = {}


def digest(*parts: str) -> str:
    """A key that depends on every part, and on where each ends."""
    return _hash(repr(parts).encode())


def cache_dir() -> Path:
    """`$GK_CACHE_DIR`, else a folder in the user's cache directory."""
    chosen = os.environ.get("GK_CACHE_DIR") or platformdirs.user_cache_path("graphkernel")
    return Path(os.path.realpath(os.path.expanduser(chosen)))


def lookup(key: str) -> Path | None:
    """The file stored under a key, if it is there and whole."""
    found = _find(key)
    return found[0] if found else None


def read(key: str) -> bytes | None:
    found = _find(key)
    return found[1] if found else None


def write(key: str, content: bytes) -> None:
    store([key], content)


def store(keys: Iterable[str], content: bytes) -> Path | None:
    """Keep `content` under each of the keys, and give the file that holds it. If that cannot be done, warn."""
    folder, name, keys = cache_dir(), _hash(content), list(keys)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _require_private(folder)
        _make_room(folder, max(len(content), _BLOCK_BYTES) + len(keys) * _BLOCK_BYTES)
        _write_atomically(folder / (name + _CONTENT), content)
        for key in keys:
            _write_atomically(folder / (key + _KEY), name.encode())
    except OSError as error:
        warn_once(
            f"cache {folder}",
            f"the cache folder {folder} cannot be used ({error.strerror or error}), so what is compiled now will not "
            "outlive this process. Set GK_CACHE_DIR to a folder that has free space and that only you can write to.",
        )
        return None
    return folder / (name + _CONTENT)


def _find(key: str) -> tuple[Path, bytes] | None:
    folder = cache_dir()
    pointer = folder / (key + _KEY)
    with suppress(OSError, ValueError):
        _require_private(pointer)
        name = pointer.read_text("ascii")
        path = folder / (name + _CONTENT)
        _require_private(path)
        if _hash(content := path.read_bytes()) == name:
            with suppress(OSError):  # a read-only cache still serves
                os.utime(pointer)
                os.utime(path)
            return path, content
    return None


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _require_private(path: Path) -> None:
    """Whoever can write a file of the cache, or replace its folder, can run code in this process."""
    if not hasattr(os, "geteuid"):
        return _require_in_profile(path)
    for each in (path,) if path.is_dir() else (path, path.parent):
        status = each.stat()
        if status.st_uid not in (0, os.geteuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError("other users can write to it")
    for parent in path.parents:
        if parent.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
            raise PermissionError(f"other users can write to {parent}")


def _require_in_profile(path: Path) -> None:
    """Windows reports no true owner or mode, but keeps other users out of a user's own folders."""
    own = [os.path.realpath(os.path.expanduser("~")), os.path.realpath(platformdirs.user_cache_path())]
    if not any(map(Path(os.path.realpath(path)).is_relative_to, own)):
        raise PermissionError("it is outside your user folder, so other users may be able to write to it")


def _write_atomically(path: Path, content: bytes) -> None:
    descriptor, partial = tempfile.mkstemp(suffix=_PARTIAL, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.chmod(partial, 0o644)  # the folder's mode decides who reads
        os.replace(partial, path)
    except PermissionError:  # Windows cannot replace a file that is open
        if not path.is_file() or path.read_bytes() != content:
            raise
    finally:
        Path(partial).unlink(missing_ok=True)


def _make_room(folder: Path, size: int) -> None:
    """Listing a full cache takes longer than building a kernel, so one listing makes room for many entries."""
    spare = MAX_BYTES // 64
    _written[folder] = _written.get(folder, MAX_BYTES) + size
    if _written[folder] > spare:
        _evict_oldest(folder, MAX_BYTES - spare - size)
        _written[folder] = 0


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
