"""The machine's own Chromium, driven by Playwright."""

import shutil
from contextlib import contextmanager

import pytest

# These keep it from calling its maker's hosts.
QUIET = (
    "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
)


@contextmanager
def started_chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed (apt-get install chromium)")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=QUIET.split())


def slow_down(page, milliseconds):
    """Delays each of the page's round trips. Returns a function that changes the delay, or cuts the link."""
    session = page.context.new_cdp_session(page)
    session.send("Network.enable")

    def link(latency, offline=False):
        conditions = {
            "offline": offline,
            "latency": latency,
            "downloadThroughput": -1,
            "uploadThroughput": -1,
        }
        session.send("Network.emulateNetworkConditions", conditions)

    link(milliseconds)
    return link
