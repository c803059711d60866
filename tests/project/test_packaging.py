"""What a user gets from `pip install`, away from this checkout."""

import importlib.metadata
import os
import shutil
import sys
from pathlib import Path

import pytest

from processes import run

ROOT = Path(__file__).resolve().parents[2]
OFFLINE = "--quiet", "--no-deps", "--no-index", "--no-build-isolation"

COMPILE_WITHOUT_IMPORT = """
import sys
import torch

def fn(x, index):
    return x.index_add(0, index, x.sin()).softmax(1)

args = torch.randn(6, 20), torch.tensor([0, 2, 2, 5, 1, 0])
assert "gk_backend" not in sys.modules
torch.testing.assert_close(torch.compile(fn, backend="graphkernel", options={"strict": True})(*args), fn(*args))
print(sys.modules["gk_backend"].__file__)
"""

IMPORT_AND_LIST_CHANGED_SETTINGS = """
import os
import torch
import torch._dynamo.config, torch._functorch.config, torch._inductor.config, torch.fx.experimental._config

def settings():
    configs = torch._dynamo.config, torch._functorch.config, torch._inductor.config, torch.fx.experimental._config
    return {
        **{f"{c.__name__}.{key}": value for c in configs for key, value in c.get_config_copy().items()},
        **{key: value for key, value in os.environ.items() if key.startswith(("TRITON", "OMP", "CUDA", "PYTORCH"))},
        "threads": torch.get_num_threads(),
        "dtype": torch.get_default_dtype(),
        "grad": torch.is_grad_enabled(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "matmul precision": torch.get_float32_matmul_precision(),
        "random state": torch.get_rng_state().tolist(),
        "cuda initialised": torch.cuda.is_initialized(),
    }

before = settings()
import gk_backend, gk_backend.backend
after = settings()
print([key for key in before | after if before.get(key) != after.get(key)])
"""


def package_files(root):
    files = (root / "gk_backend").rglob("*")
    return {file.relative_to(root) for file in files if file.is_file() and "__pycache__" not in file.parts}


@pytest.fixture
def repository(tmp_path):
    """A committed copy of the working tree's package, so that building leaves nothing in the checkout."""
    copy = tmp_path / "repository"
    shutil.copytree(ROOT / "gk_backend", copy / "gk_backend", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for arguments in (["init"], ["add", "--all"], ["commit", "--message", "Everything"]):
        run(*git, *arguments, cwd=copy)
    return copy


def wheel(repository):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", "dist", ".", cwd=repository)
    (built,) = (repository / "dist").glob("gk_backend-*.whl")
    return str(built)


def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
@pytest.mark.slow("git_url")
def test_installed_backend_works_without_an_import(source, repository, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, source(repository), cwd=tmp_path)

    # The editable install could stand in for a missing file or entry point, so look for both.
    assert package_files(site) == package_files(repository)
    (distribution,) = importlib.metadata.distributions(path=[str(site)])
    assert distribution.entry_points.select(group="torch_dynamo_backends").names == {"graphkernel"}

    env = os.environ | {"PYTHONPATH": str(site), "GK_CACHE_DIR": str(tmp_path / "cache")}
    used = run(sys.executable, "-c", COMPILE_WITHOUT_IMPORT, cwd=tmp_path, env=env).strip()
    assert Path(used).is_relative_to(site)


def test_importing_changes_no_global_setting(tmp_path):
    assert run(sys.executable, "-c", IMPORT_AND_LIST_CHANGED_SETTINGS, cwd=tmp_path) == "[]\n"
