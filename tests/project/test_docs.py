"""The manual's examples run, and its links lead somewhere. A fragment that cannot run is fenced as `py`."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

import gk_backend
from gk_backend.base.options import OPTIONAL_PASSES
from gk_backend.pipeline.passes import GRAPH_PASSES, PROGRAM_PASSES

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings}


@pytest.mark.slow("force-fields|transformers")
@pytest.mark.filterwarnings("error::gk_backend.GraphKernelWarning")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text("\n".join(examples(page)), "utf-8")
    module = ModuleType("example_" + page.stem.replace("-", "_"))
    monkeypatch.setitem(sys.modules, module.__name__, module)  # Dynamo finds the globals of a class by that name
    with gk_backend.record() as report:
        exec(compile(script.read_text("utf-8"), script, "exec"), vars(module))
    assert any(graph.launches for graph in report.graphs)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text("utf-8"))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / file if file else page
        assert linked.exists()
        assert not anchor or anchor in anchors(linked)


def test_every_page_and_public_name_is_listed():
    assert all(page.relative_to(ROOT).as_posix() in PAGES[0].read_text("utf-8") for page in PAGES[1:])
    assert all(f"`{name}`" in (ROOT / "docs/api.md").read_text("utf-8") for name in gk_backend.__all__)


def test_every_pass_is_listed():
    row = re.search(r"^\| `disable_passes` .*", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)[0]
    assert re.findall(r"`(\w+)`", row)[1:] == list(OPTIONAL_PASSES)
    table = re.search(r"^## Passes\n(.*?)^## ", (ROOT / "docs/architecture.md").read_text("utf-8"), re.S | re.M)[1]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|[^|]*", table, re.MULTILINE)))
    assert listed == [*(each.__name__ for each in GRAPH_PASSES), "partition", *(e.__name__ for e in PROGRAM_PASSES)]
