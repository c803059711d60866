"""The tests mirror the packages, and share code only through helper modules."""

import ast
from pathlib import Path

TESTS = Path(__file__).parents[1]
#: The folders for what is no package.
OTHERS = {"end_to_end", "project", "tools"}


def test_every_test_file_is_in_the_folder_of_a_package():
    folders = {path.parent.relative_to(TESTS).as_posix() for path in TESTS.rglob("test_*.py")}
    package = TESTS.parent / "gk_backend"
    assert folders - OTHERS <= {
        path.parent.relative_to(package).as_posix() for path in package.glob("*/**/__init__.py")
    }


def test_nothing_imports_a_test_file():
    for path in TESTS.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        assert not [module for module in modules if module.startswith("test_")], path
