"""The notebooks run, and are committed with outputs that suit any reader."""

import json
import re
import sys
from pathlib import Path

import nbformat
import pytest

from execute import NOTEBOOKS, executed

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def assert_presentable(notebook):
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    shown = [output.get("data", {}) for output in outputs]
    assert any('<svg class="drawing"' in data.get("text/html", "") or "image/png" in data for data in shown)
    text = json.dumps(outputs)
    assert "GraphKernelWarning" not in text
    assert not re.findall(rf"/(?:tmp|home|root|Users)/\w+|site-packages|{re.escape(str(Path(sys.prefix)))}/", text)


@each_notebook
def test_it_is_committed_with_its_outputs(path):
    assert_presentable(nbformat.read(path, as_version=4))


@each_notebook
@pytest.mark.slow("molecular_dynamics")
def test_it_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_presentable(executed(path))
