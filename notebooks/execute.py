#!/usr/bin/env python3
"""Run the notebooks, or those named, and save their outputs in place."""

from __future__ import annotations

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).resolve().parent.glob("*.ipynb"))


def executed(path: Path) -> nbformat.NotebookNode:
    """Without progress bars and other libraries' warnings, which hold the paths of one machine."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, record_timing=False, store_widget_state=False).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not is_noise(output)]
    return notebook


def is_noise(output: nbformat.NotebookNode) -> bool:
    is_log = output.get("name") == "stderr" and "GraphKernelWarning" not in output.text
    return is_log or "application/vnd.jupyter.widget-view+json" in output.get("data", {})


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        print(path.name, flush=True)
        nbformat.write(executed(path), path)
