"""The disk cache, and the toolchain that fills it."""

import ctypes
import os
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from gk_backend.base.errors import CompileError, GraphKernelWarning
from gk_backend.runtime import cache
from gk_backend.targets.cpu import toolchain
from gk_backend.targets.cpu.toolchain import Toolchain, find_toolchain

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def compiled(monkeypatch):
    """The text of each translation unit that reaches the compiler."""
    find_toolchain()
    units, run = [], toolchain._run
    monkeypatch.setattr(toolchain, "_run", lambda command, text, *rest: units.append(text) or run(command, text, *rest))
    return units


def returning(number):
    return f'#include "vector.h"\nextern "C" int get{number}() {{ return gk::add({number}, 0); }}'


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is for Linux")
def test_default_folder_is_private(tmp_path, monkeypatch):
    monkeypatch.delenv("GK_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.store(["key"], b"content").parent == tmp_path / "graphkernel"
    assert stat.S_IMODE(cache.cache_dir().stat().st_mode) == 0o700


@pytest.mark.parametrize("problem", ["File exists", "other users"])
def test_unfit_folder_warns_once_and_is_not_used(empty_cache, problem):
    if problem == "other users":
        cache.store(["key"], b"planted")
        empty_cache.chmod(0o777)
    else:
        empty_cache.write_text("a file is in the way")
    with pytest.warns(GraphKernelWarning, match=problem) as caught:
        assert [cache.lookup("key"), cache.store(["key"], b"first"), cache.store(["key"], b"second")] == [None] * 3
    assert len(caught) == 1


@pytest.fixture
def windows(tmp_path, monkeypatch):
    """There, `os` has no user ids, and every folder claims that all may write to it."""
    for name in ("geteuid", "getuid", "fchmod"):
        monkeypatch.delattr(os, name)
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    (home / "cache").mkdir(parents=True)
    for each in (home, home / "cache"):
        each.chmod(0o777)
    monkeypatch.setenv("GK_CACHE_DIR", str(home / "cache"))
    return home


def test_on_windows_a_folder_in_the_users_own_is_used(windows, monkeypatch):
    assert cache.store(["key"], b"chosen").parent == windows / "cache" and cache.read("key") == b"chosen"
    monkeypatch.delenv("GK_CACHE_DIR")
    assert cache.store(["key"], b"default").is_relative_to(windows) and cache.read("key") == b"default"


@pytest.mark.parametrize("through_link", [False, True])
def test_on_windows_any_other_folder_is_not(windows, empty_cache, monkeypatch, through_link):
    cache.store(["key"], b"planted")
    (windows / "cache").rename(empty_cache)
    (windows / "link").symlink_to(empty_cache)
    monkeypatch.setenv("GK_CACHE_DIR", str(windows / "link" if through_link else empty_cache))
    with pytest.warns(GraphKernelWarning, match="outside your user folder"):
        assert [cache.read("key"), cache.store(["key"], b"content")] == [None, None]


def test_on_windows_a_file_in_use_need_not_be_replaced_by_its_equal(windows, monkeypatch):
    stored = cache.store(["key"], b"content")
    monkeypatch.setattr(os, "replace", mock.Mock(side_effect=PermissionError("Access is denied")))
    assert cache.store(["key"], b"content") == stored
    with pytest.warns(GraphKernelWarning, match="Access is denied"):
        assert cache.store(["key"], b"other") is None
    assert cache.read("key") == b"content" and not list(stored.parent.glob("*-partial"))


@pytest.mark.parametrize("pattern", ["*-key", "*-content"])
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: b"\xff\0" + data[2:]])
def test_damaged_entry_is_a_miss_until_stored_again(empty_cache, pattern, damage):
    cache.store(["key"], b"content")
    (path,) = empty_cache.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.lookup("key") is None
    cache.store(["key"], b"content")
    assert cache.lookup("key").read_bytes() == b"content"


def test_eviction_takes_the_least_recently_used_and_spares_other_files(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 250_000)
    cache.store(["used"], b"a" * 100_000)
    cache.store(["unused"], b"b" * 100_000)
    (empty_cache / "notes.txt").write_bytes(b"c" * 500_000)
    for path in empty_cache.iterdir():
        os.utime(path, (0, 0))
    cache.lookup("used")
    cache.store(["new"], b"d" * 100_000)
    assert [key for key in ("used", "unused", "new") if cache.lookup(key)] == ["used", "new"]
    assert (empty_cache / "notes.txt").exists()


def test_small_entries_keep_to_the_bound_without_a_listing_for_each(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 8_000_000)
    with mock.patch.object(cache, "_evict_oldest", side_effect=cache._evict_oldest) as listing:
        for entry in range(600):
            cache.store([str(entry)], entry.to_bytes(20_000, "big"))
    assert listing.call_count <= 600 // 5
    assert 0.9 < sum(max(path.stat().st_size, 4096) for path in empty_cache.iterdir()) / cache.MAX_BYTES <= 1


def test_racing_writers_never_expose_part_of_a_file():
    contents = [bytes([n]) * 100_000 for n in range(4)]

    def store_then_read(content):
        cache.store(["key"], content)
        return cache.lookup("key").read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(store_then_read, contents * 20)) <= set(contents)


def test_each_source_is_built_once_whatever_it_comes_with(compiled):
    for numbers in ([1, 2, 1, 3], [3, 4, 2], []):
        libraries = find_toolchain().build([returning(n) for n in numbers])
        assert [library[f"get{n}"]() for n, library in zip(numbers, libraries, strict=True)] == numbers
    assert ["".join(compiled).count(returning(n)) for n in (1, 2, 3, 4)] == [1, 1, 1, 1]


def test_truncated_library_is_rebuilt(empty_cache, tmp_path, monkeypatch, compiled):
    find_toolchain().build([returning(1)])
    copy = shutil.copytree(empty_cache, tmp_path / "copy")  # the original is mapped into this process
    monkeypatch.setenv("GK_CACHE_DIR", str(copy))
    os.truncate(next(copy.glob("*-content")), 1000)
    assert find_toolchain().build([returning(1)])[0].get1() == 1
    assert len(compiled) == 2


@pytest.mark.parametrize("bad", ["int f() { return missing; }", "int missing(); int f() { return missing(); }"])
def test_failing_source_spares_the_others(bad, monkeypatch):
    monkeypatch.setattr(toolchain, "_cores", lambda: 1)
    first, error, second = find_toolchain().build([returning(1), bad, returning(2)])
    assert (first.get1(), second.get2()) == (1, 2)
    assert isinstance(error, CompileError)
    assert "missing" in str(error)


def test_slow_compiler_is_stopped(monkeypatch):
    monkeypatch.setattr(toolchain, "TIMEOUT_SECONDS", 0.05)
    (error,) = Toolchain(("sh", "-c", "sleep 600; true"), (), 16, "slow").build(["int x;"])
    assert "did not finish" in str(error)


def test_key_covers_headers_and_flags(tmp_path, monkeypatch):
    compiler = find_toolchain().command[0]
    include = shutil.copytree(toolchain.INCLUDE_DIR, tmp_path / "include")
    monkeypatch.setattr(toolchain, "INCLUDE_DIR", include)
    before = Toolchain.probe([compiler]).fingerprint
    assert Toolchain.probe([compiler]).fingerprint == before
    assert Toolchain.probe([compiler, "-funroll-loops"]).fingerprint != before
    (include / "maths.h").write_text("// changed")
    assert Toolchain.probe([compiler]).fingerprint != before


@pytest.mark.parametrize("cxx", ["", "no-such-compiler"])
def test_missing_compiler_says_what_to_install(tmp_path, monkeypatch, cxx):
    monkeypatch.setenv("CXX", cxx)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(CompileError, match=r"apt install g\+\+"):
        find_toolchain()


def test_kernels_share_the_openmp_runtime_of_torch(set_threads):
    source = 'extern "C" int omp_get_max_threads(); extern "C" int threads() { return omp_get_max_threads(); }'
    (library,) = find_toolchain().build([source])
    assert isinstance(library, ctypes.CDLL)
    before = torch.get_num_threads()
    set_threads(before + 3)
    assert library.threads() == before + 3
