"""The listings in docs/architecture.md are the compiler's real output for the program shown there."""

import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from gk_backend.pipeline import driver
from gk_backend.targets import registry
from support import explain_strictly

PAGE = Path(__file__).resolve().parents[2] / "docs/architecture.md"
#: A comment names what the fenced block below it holds: "fx", or a machine and a file of `dump_dir`.
LISTING = re.compile(r"(<!-- (fx|cpu|gpu) ?(\S*) -->\n```\w*\n).*?^```$", re.DOTALL | re.MULTILINE)


def test_the_listings_are_what_the_compiler_writes(expected, set_threads, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    set_threads(4)
    avx2 = replace(registry.find_toolchain(), vector_bytes=32)
    monkeypatch.setattr(registry, "find_toolchain", lambda: avx2)
    monkeypatch.setattr(driver, "import_graph", mock.Mock(wraps=driver.import_graph))
    page = PAGE.read_text("utf-8")
    program, _ = re.search(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1].split("torch.compile(")
    script, scope = tmp_path / "model.py", {}
    script.write_text(program, "utf-8")
    exec(compile(program, script, "exec"), scope)
    for machine, target in ("cpu", "auto"), ("gpu", "triton"):
        torch.compiler.reset()
        explain_strictly(scope["layer"], *scope["inputs"], target=target, dump_dir=tmp_path / machine)

    def listing(found):
        opening, machine, pattern = found.groups()
        if machine == "fx":
            text = re.sub(r";  .* = None", "", driver.import_graph.call_args.args[0].code)
        else:
            (file,) = tmp_path.glob(f"{machine}/*/{pattern}")
            text = file.read_text("utf-8")
        return f"{opening}{text.strip()}\n```"

    rewritten, count = LISTING.subn(listing, page)
    assert count == page.count("<!--") > 0
    expected.check(PAGE, rewritten)
