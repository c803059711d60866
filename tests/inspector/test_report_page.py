"""The report as a page, in headless Chromium."""

import contextlib
import gc
import json
import sys

import pytest
import torch
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from torch import nn
from transformers import BertConfig, BertModel

import gk_backend
from gk_backend.inspector.report import GraphReport
from gk_backend.ir.graph import LiteGraph
from gk_backend.pipeline.trace import Trace
from gk_backend.program.steps import Program
from inspected import Slow, Stack
from scatter_programs import message_passing
from support import compile_strictly, explain_strictly

#: Text that leaves its box or its picture, boxes that overlap, and a page that scrolls sideways.
LAYOUT_FAULTS = """
document.querySelectorAll("details").forEach(details => details.open = true);
document.querySelectorAll(".view").forEach(view => view.style.display = "block");
const faults = [], box = element => element.getBoundingClientRect();
const inside = (a, b) => a.left > b.left - 1 && a.right < b.right + 1 && a.top > b.top - 2 && a.bottom < b.bottom + 2;
const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
for (const svg of document.querySelectorAll("svg")) {
  for (const text of svg.querySelectorAll("text")) {
    const frame = text.parentNode.querySelector(":scope > rect") || svg;
    if (!inside(box(text), box(frame)) || !inside(box(text), box(svg))) faults.push(`cut off: ${text.textContent}`);
  }
  const texts = [...svg.querySelectorAll("text")].map(text => [text, box(text)]);
  texts.forEach(([a, first], i) => texts.slice(0, i).forEach(([b, second]) => {
    if (a.parentNode !== b.parentNode && overlap(first, second)) faults.push(`${a.textContent} on ${b.textContent}`);
  }));
}
if (document.documentElement.scrollWidth > innerWidth) faults.push("the page is too wide");
return faults;
"""


@pytest.fixture
def show(browser, tmp_path):
    """Opens a saved report. Afterwards, the page must have logged nothing and asked for nothing but itself."""
    path = tmp_path / "report.html"

    def open_saved(report):
        report.save(path)
        browser.get("about:blank")
        browser.get_log("performance")
        browser.get(path.as_uri())
        return browser

    yield open_saved
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert {url for url in urls if not url.startswith("data:")} == {path.as_uri()}
    assert browser.get_log("browser") == []


def texts(page, selector):
    return [element.get_attribute("textContent") for element in page.find_elements(By.CSS_SELECTOR, selector)]


def visible(page, selector):
    return [element.text for element in page.find_elements(By.CSS_SELECTOR, selector) if element.is_displayed()]


def two_kernels(x, weight):
    hidden = (x.sin() @ weight).relu()
    return hidden.softmax(1)


def test_selecting_a_kernel_shows_its_source(show):
    report = explain_strictly(two_kernels, torch.randn(8, 16), torch.randn(16, 32), dynamic=True)
    page = show(report)
    assert not visible(page, "pre.source") and not visible(page, ".unstyled")
    for kernel in report.graphs[0].kernels:
        page.find_element(By.CSS_SELECTOR, f'g.op[data-kernel="{kernel.name}"]').click()
        assert visible(page, "pre.source") == [kernel.source.rstrip()]
    (panes,) = visible(page, ".panes")
    assert all(part in panes for part in ("return hidden.softmax(1)", "def shapes_", "= reduce_max("))
    assert texts(page, ".mark") == ["in place"] and texts(page, ".tensor text:not(.note)") == ["x", "weight", "result"]
    assert all(shape.startswith("f32[s") for shape in texts(page, ".shape text")) and texts(page, ".shape text")
    assert any("= reuse" in line for line in texts(page, ".gk-gi")) and any(
        "= alloc" in line for line in texts(page, ".gk-gd")
    )
    assert len(texts(page, ".lifetimes")) == 2 and len(texts(page, ".lifetimes .reused")) == 1
    assert page.execute_script(LAYOUT_FAULTS) == []


def press(page, *keys):
    page.switch_to.active_element.send_keys(*keys)


def test_the_first_screen_of_a_profile_has_the_slowest_line_and_why(show, clock):
    model = nn.Sequential(nn.Linear(4, 4), Slow(3, 0), Stack())
    page = show(gk_backend.profile(model, torch.ones(2, 4), options={"strict": True}, repeats=1))
    slowest = page.find_element(By.CSS_SELECTOR, ".slowest")
    parts = "Slowest: 3 s, 100% of the call; 3 s in eager", "return slow(x, seconds)", "in 1", "inspected.slow"
    assert all(part in slowest.text for part in parts), slowest.text
    assert slowest.rect["y"] < 200
    assert visible(page, ".legend b")[1] == "3 s" and visible(page, ".node > summary code")[1:] == ["0", "1", "2"]
    assert page.execute_script("return innerWidth") <= 800 and page.execute_script(LAYOUT_FAULTS) == []


def test_search_zoom_and_the_views_work_from_the_keyboard(show):
    page = show(gk_backend.profile(Stack(3), torch.ones(2, 4), options={"strict": True}, repeats=1))
    before = visible(page, ".node > summary")
    press(page, "/")
    press(page, "blocks.1.NORM")
    assert visible(page, ".node > summary code") == ["the whole call", "blocks", "1", "norm"]
    assert visible(page, "output")[:2] == ["(1)", "(0)"] and page.find_elements(By.CSS_SELECTOR, "tr.missed")
    press(page, Keys.ESCAPE)
    assert visible(page, ".node > summary") == before

    press(page, Keys.TAB)
    press(page, Keys.ARROW_DOWN)
    row = page.switch_to.active_element.find_element(By.XPATH, "..")
    for key, is_open in (Keys.ARROW_RIGHT, True), (Keys.ARROW_LEFT, False):
        press(page, key)
        assert row.get_property("open") is is_open and row.get_attribute("data-find").startswith("blocks")

    page.find_element(By.CSS_SELECTOR, "[value=modules]").send_keys(Keys.ARROW_RIGHT)
    assert any("self.linear(x).sin()" in row for row in visible(page, ".node > summary"))
    press(page, Keys.ARROW_RIGHT)
    link = page.find_element(By.CSS_SELECTOR, "td button[data-kernel^=sin]")
    link.send_keys(Keys.ENTER)
    assert [source for source in visible(page, "pre.source") if link.get_attribute("data-kernel") in source]

    canvas = next(each for each in page.find_elements(By.CSS_SELECTOR, ".canvas") if each.is_displayed())
    drawing, widths = canvas.find_element(By.TAG_NAME, "svg"), []
    for key in "0++++-0":
        canvas.send_keys(key)
        widths.append(drawing.rect["width"])
    assert [width / widths[0] for width in widths] == pytest.approx([1.25**n for n in (0, 1, 2, 3, 4, 3, 0)], rel=0.01)
    press(page, "/")
    press(page, "0.linear")
    assert visible(page, "g.found text.module") == ["blocks.0.linear"] * len(visible(page, "g.found"))
    assert visible(page, "g.found")


def test_text_follows_the_theme(show):
    page, brightness = show(explain_strictly(two_kernels, torch.randn(8, 16), torch.randn(16, 32))), {}
    for theme in ("dark", "light"):
        page.execute_cdp_cmd(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": theme}]}
        )
        brightness[theme] = page.find_element(By.CSS_SELECTOR, ".op text").value_of_css_property("fill")
    assert brightness == {"dark": "rgb(255, 255, 255)", "light": "rgb(0, 0, 0)"}


def test_ptx_and_resources_come_on_request(show):
    pytest.importorskip("triton")
    report = explain_strictly(
        message_passing, torch.randn(4096, 64), *torch.randint(4096, (2, 50_000)), target="triton"
    )
    assert not texts(show(report), ".ptx")
    page = show(report.with_ptx())
    (scatter,) = (kernel for kernel in report.graphs[0].kernels if "scatter" in kernel.name)
    code = scatter.machine_code
    assert 8 <= code.registers <= 255 and (code.load_bytes, code.store_bytes, code.stack_bytes) == (16, 16, 0)
    assert f".entry {scatter.name}" in code.ptx and ".file" not in code.ptx and code.ptx.rstrip().count("ret;")
    assert code.ptx in texts(page, ".ptx pre") and f"{code.registers} registers" in texts(page, ".resources b")
    assert "atomic" in texts(page, ".mark") and "registers" in str(report.with_ptx())
    assert page.execute_script(LAYOUT_FAULTS) == []


def test_a_cpp_kernel_has_no_ptx():
    report = explain_strictly(torch.sin, torch.ones(3))
    for ask in (report.with_ptx, lambda: report.graphs[0].kernels[0].machine_code):
        with pytest.raises(ValueError, match='"target": "triton"'):
            ask()


def test_names_that_hold_html_show_as_text(show):
    name = "<img src=x onerror=alert(1)>"
    layers = nn.ModuleDict({name: nn.Linear(4, 4, bias=False)})

    def fn(inputs):
        y = layers[name](inputs["</svg><u>&amp;"]).relu()  # </pre><u>in a comment</u>
        print("<u>", end="\r")
        return y + 1

    b = gk_backend.GraphBuilder("<u>graph")
    b.set_outputs([b.exp(b.parameter([4], torch.float32, "<u>`x`"), name="<u>")])
    report = explain_strictly(fn, {"</svg><u>&amp;": torch.ones(2, 4)})
    with gk_backend.record() as built:
        gk_backend.compile_graph(b.get(), {"strict": True})(torch.ones(4))
    report.graphs += built.graphs
    with contextlib.redirect_stdout(None):
        page = show(gk_backend.profile(fn, {"</svg><u>&amp;": torch.ones(2, 4)}, options={"strict": True}, repeats=1))
    press(page, "/")
    press(page, "<img")
    assert not page.find_elements(By.CSS_SELECTOR, "img, u") and name in visible(page, ".node > summary code")
    page = show(report)
    assert not page.find_elements(By.CSS_SELECTOR, "img, u")
    drawn = texts(page, "svg text")
    assert {f"{name}.weight", "inputs['</svg><u>&amp;']", "<u>`x`"} <= set(drawn)
    assert all(part in texts(page, "body")[0] for part in ("</pre><u>in a comment</u>", 'print("<u>"'))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.slow("True")
def test_bert_is_folded_and_small(show, tmp_path, trains):
    model = BertModel(BertConfig(vocab_size=100)).train(trains)
    with torch.set_grad_enabled(trains):
        page = show(explain_strictly(model, torch.zeros(2, 32, dtype=torch.int64)))
    assert (tmp_path / "report.html").stat().st_size < 2_000_000
    assert len(texts(page, ".layer text")) == 1 + trains
    # As torch 2.11 traces the model, the mask is built inside the first layer, which is then drawn apart.
    layers_drawn = {"repeats 12 times": 1, "repeats 11 times": 2}[texts(page, ".layer text")[0]]
    assert len(texts(page, "[data-graph='0'] g.library")) <= 12 * layers_drawn
    assert page.execute_script(LAYOUT_FAULTS) == []


def test_reports_without_kernels_show_too(show, monkeypatch):
    assert "No graph was compiled" in texts(show(explain_strictly(lambda: None)), "body")[0]
    assert "Nothing was refused" in texts(show(explain_strictly(lambda x: x.t(), torch.ones(2, 3))), "body")[0]
    monkeypatch.setattr("gk_backend.pipeline.driver.import_graph", lambda *_: {}["<planted>"])
    with pytest.warns(gk_backend.GraphKernelWarning):
        page = show(gk_backend.explain(torch.sin, torch.ones(3)))
    assert "<planted>" in visible(page, ".failure")[0] and "aten.sin.default" in visible(page, "li")[0]


@pytest.mark.parametrize("missing", ["pygraphviz", "pygments"])
def test_without_the_extra_a_report_is_text_and_says_what_to_install(monkeypatch, tmp_path, missing):
    report = explain_strictly(two_kernels, torch.randn(8, 16), torch.randn(16, 32))
    for name in [name for name in sys.modules if name.startswith("gk_backend.inspector.html")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("gk_backend.inspector.html", raising=False)
    monkeypatch.setitem(sys.modules, missing, None)
    ((kind, text),) = report._repr_mimebundle_().items()
    assert kind == "text/plain" and text.startswith(str(report)) and text.endswith("pip install 'gk-backend[notebook]'")
    with pytest.warns(gk_backend.GraphKernelWarning, match=r"gk-backend\[notebook\]"):
        report.save(tmp_path / "report.html")
    assert "relu_softmax_0" in (tmp_path / "report.html").read_text()


def test_nothing_is_kept_unless_a_report_is_asked_for(monkeypatch):
    def kept():
        gc.collect()
        return sum(type(value) in (Trace, GraphReport) for value in gc.get_objects())

    before = kept()
    for ir in (LiteGraph, Program):
        monkeypatch.setattr(ir, "dump", lambda _: pytest.fail("the IR was printed"))
    compiled = compile_strictly(two_kernels)
    compiled(torch.randn(8, 16), torch.randn(16, 32))
    assert kept() <= before
