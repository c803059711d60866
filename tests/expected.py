"""Holds text against files that are kept beside the tests. `make expected` rewrites them all."""

import difflib
from dataclasses import dataclass
from pathlib import Path

import pytest

ADVICE = "If that is as it should be, run `make expected`, and read what it changes."


@dataclass(frozen=True)
class Expected:
    """The `expected` fixture. The files of `test_x.py` are in `expected/x/`, next to it."""

    folder: Path
    rewrites: bool

    @staticmethod
    def of(test_file, rewrites):
        return Expected(test_file.parent / "expected" / test_file.stem.removeprefix("test_"), rewrites)

    def check(self, name, text):
        """The file holds exactly this text. Its name may also be an absolute path, such as that of a page."""
        path = self.folder / name
        if self.rewrites:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        elif not path.exists():
            pytest.fail(f"{path} is missing. It would hold:\n{text}\n{ADVICE}", pytrace=False)
        elif (kept := path.read_text(encoding="utf-8")) != text:
            changes = difflib.unified_diff(kept.split("\n"), text.split("\n"), str(path), "now", lineterm="")
            pytest.fail("\n".join([*changes, ADVICE]), pytrace=False)

    def check_no_others(self, names):
        """The folder holds no file but these. Each test file that keeps files there has one test that calls this."""
        orphans = sorted(set(filter(Path.is_file, self.folder.rglob("*"))) - {self.folder / name for name in names})
        if self.rewrites:
            for path in orphans:
                path.unlink()
        elif orphans:
            pytest.fail("\n".join(["No test reads:", *map(str, orphans), ADVICE]), pytrace=False)
