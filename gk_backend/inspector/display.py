"""Text in a terminal, HTML in a notebook or a file, and text there too without the `notebook` extra."""

from __future__ import annotations

import html
import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from typing_extensions import Self

from gk_backend.base.errors import GraphKernelWarning
from gk_backend.inspector.findings import Finding
from gk_backend.inspector.overview import Overview
from gk_backend.inspector.report import ReportData
from gk_backend.inspector.timings import ProfileData
from gk_backend.inspector.trees import Row

_EXTRA = ("jinja2", "markupsafe", "pygments", "pygraphviz")
_DOCUMENT = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>graphkernel</title>
</head>
<body style="max-width: 1400px; margin: 20px auto; padding: 0 20px">
{}
</body>
</html>
"""


@dataclass(repr=False)
class Report(ReportData):
    """Renderers are imported when first used: their libraries are slow to import, and some are optional."""

    @property
    def findings(self) -> list[Finding]:
        return Overview(self).findings

    def with_ptx(self) -> Self:
        """The same report, showing each Triton kernel's PTX, registers, shared memory and access widths."""
        kernels = [kernel for graph in self.graphs for kernel in graph.kernels]
        if not any(kernel.unit.machine.is_gpu for kernel in kernels):
            raise ValueError('this report has no Triton kernel, and so no PTX; use options={"target": "triton"}')
        return replace(self, shows_ptx=True)

    def __repr__(self) -> str:
        from gk_backend.inspector.text import report_text

        return report_text(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        page, advice = self._html_or_advice()
        return {"text/plain": f"{self}\n\n{advice}"} if advice else {"text/plain": str(self), "text/html": page}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML file that needs no network."""
        page, advice = self._html_or_advice()
        if advice:
            warnings.warn(f"graphkernel: {path} holds only text. {advice}", GraphKernelWarning, stacklevel=2)
            page = f"<pre>{html.escape(str(self))}</pre><p>{html.escape(advice)}</p>"
        Path(path).write_text(_DOCUMENT.format(page), encoding="utf-8")

    def _html_or_advice(self) -> tuple[str, str]:
        try:
            from gk_backend.inspector.html.page import report_html

            return report_html(self), ""
        except ImportError as error:
            if (missing := (error.name or "").partition(".")[0]) not in _EXTRA:
                raise
            return "", f"Pictures need {missing}, from the notebook extra: pip install 'gk-backend[notebook]'"


@dataclass(repr=False)
class Profile(Report, ProfileData):
    @property
    def by_module(self) -> dict[str, Row]:
        """By path, the slowest first. The empty path has the whole call."""
        return {row.name: row for row in sorted(Overview(self).by_module, key=lambda row: -row.seconds)}

    @property
    def by_line(self) -> list[Row]:
        """The slowest first."""
        return Overview(self).by_line.children
