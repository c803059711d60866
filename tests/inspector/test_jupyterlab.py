"""The report inside JupyterLab, on a server of the test's own."""

import json
import os
import secrets
import subprocess
import sys
import time

import nbformat
import pytest
import torch
from nbformat import v4
from nbformat.sign import NotebookNotary
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

import gk_backend
from inspected import Stack

PATIENCE = 120
#: For each element of the first report, what a host's styles could change.
STYLES = """
const names = ["display", "font-family", "font-size", "font-weight", "line-height", "text-align", "white-space",
  "margin-top", "margin-bottom", "padding-top", "padding-left", "border-top-width", "border-radius", "background-color",
  "table-layout", "list-style-type", "vertical-align"];
return [...document.querySelector(".gk-report").querySelectorAll(":not(svg *)")].map(element =>
  names.map(name => [element.tagName, name, getComputedStyle(element).getPropertyValue(name)]));
"""


def styles(browser):
    return {(number, *style) for number, found in enumerate(browser.execute_script(STYLES)) for style in found}


@pytest.fixture
def lab(tmp_path):
    """Gives a function from a notebook to its address. JupyterLab has its dark theme, and asks the network nothing."""
    pytest.importorskip("jupyterlab")
    folders = {f"JUPYTER_{name}_DIR": tmp_path / name for name in ("CONFIG", "DATA", "RUNTIME")}
    folders |= {f"JUPYTERLAB_{name}_DIR": tmp_path / name for name in ("SETTINGS", "WORKSPACES")}
    themes = tmp_path / "SETTINGS" / "@jupyterlab" / "apputils-extension" / "themes.jupyterlab-settings"
    themes.parent.mkdir(parents=True)
    themes.write_text('{"theme": "JupyterLab Dark"}')
    (tmp_path / "DATA").mkdir()
    token = secrets.token_hex()
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        *(f"--IdentityProvider.token={token}", f"--ServerApp.root_dir={tmp_path}", "--LabApp.news_url=None"),
        *("--LabApp.extension_manager=readonly", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"),
    ]
    environment = os.environ | {name: str(folder) for name, folder in folders.items()}
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, env=environment, stderr=log) as server:

        def address(notebook):
            NotebookNotary(data_dir=str(tmp_path / "DATA")).sign(notebook)
            nbformat.write(notebook, tmp_path / "shown.ipynb")
            deadline = time.monotonic() + PATIENCE
            while "is running at" not in (tmp_path / "log").read_text():
                assert server.poll() is None and time.monotonic() < deadline, (tmp_path / "log").read_text()
                time.sleep(0.1)
            (running,) = (tmp_path / "RUNTIME").glob("jpserver-*.json")
            return f"{json.loads(running.read_text())['url']}lab/tree/shown.ipynb?token={token}"

        try:
            yield address
        finally:
            server.terminate()


def test_it_looks_and_works_as_it_does_in_a_file(browser, lab, tmp_path):
    profile = gk_backend.profile(Stack(), torch.ones(2, 4), options={"strict": True}, repeats=1)
    browser.set_window_size(1200, 900)  # with room for its sidebar
    profile.save(tmp_path / "alone.html")
    browser.get((tmp_path / "alone.html").as_uri())
    alone = styles(browser)

    output = v4.new_output("display_data", profile._repr_mimebundle_())
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    browser.get(lab(v4.new_notebook(cells=[v4.new_code_cell("profile", outputs=[output] * 2)], metadata=kernel)))
    wait = WebDriverWait(browser, PATIENCE)
    wait.until(lambda _: len(browser.find_elements(By.CSS_SELECTOR, ".gk-report .tabs")) == 2)
    wait.until(lambda _: not browser.find_elements(By.ID, "jupyterlab-splash"))
    assert styles(browser) - alone == set()
    first, second = browser.find_elements(By.CSS_SELECTOR, ".gk-report")
    colour = first.find_element(By.CSS_SELECTOR, ".subject").value_of_css_property("color")
    assert colour.startswith("rgba(255, 255, 255")

    # JupyterLab would take these keys for commands: to add a cell, and to delete one.
    first.find_element(By.CSS_SELECTOR, ".subject").click()
    ActionChains(browser).send_keys("bdd/blocks.1.norm").perform()
    assert len(browser.find_elements(By.CSS_SELECTOR, ".jp-Cell")) == 1
    assert [len(each.find_elements(By.CSS_SELECTOR, ".node.missed")) > 0 for each in (first, second)] == [True, False]
    first.find_element(By.CSS_SELECTOR, "[value=graphs]").click()
    checked = [each.find_element(By.CSS_SELECTOR, ":checked").get_attribute("value") for each in (first, second)]
    assert checked == ["graphs", "modules"]
    browser.get("about:blank")
