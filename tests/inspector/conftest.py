import os
import shutil

import pytest
from selenium import webdriver

from gk_backend.inspector import limits
from inspected import BYTES_A_SECOND, CLOCK, OPERATIONS_A_SECOND

OFFLINE = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture
def clock(monkeypatch):
    """Profiles read it in place of the real one, on a machine of known limits."""
    CLOCK.now = 0.0
    monkeypatch.setattr(limits, "now", CLOCK.read)
    monkeypatch.setattr(limits, "_seconds_a_byte", lambda *_: 1 / BYTES_A_SECOND)
    monkeypatch.setattr(limits, "_seconds_an_operation", lambda *_: 1 / OPERATIONS_A_SECOND)
    return CLOCK


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [
        "--headless",
        "--disable-gpu",
        "--window-size=800,900",
        *OFFLINE.split(),
        *["--no-sandbox"] * as_root,
    ]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened
