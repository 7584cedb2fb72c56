import shutil
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from lab.process import Laggard
from laggard.runtime import codec
from tests.dashboard import scenes

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

# Shared by this folder's tests only. Playwright keeps an event loop running, which would break later ones.
_started, _stack = {}, ExitStack()
expect.set_options(timeout=60_000)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(nextitem):
    if nextitem is None or nextitem.path.parent != Path(__file__).parent:
        pytest_sessionfinish()


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish():
    _started.clear()
    _stack.close()


@pytest.fixture
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("needs Chromium on PATH")
    if "browser" not in _started:
        chromium = _stack.enter_context(sync_playwright()).chromium
        _started["browser"] = chromium.launch(executable_path=program, args=QUIET)
    return _started["browser"]


@pytest.fixture
def site(tmp_path_factory):
    """`laggard up` with every scene in its store. As an import, they keep the verdicts that they come with."""
    if "site" not in _started:
        folder = tmp_path_factory.mktemp("site")
        scenes.leave_alerts(folder / "data")
        flags = [f"--slo={objective}" for objective in scenes.OBJECTIVES]
        site = _stack.enter_context(Laggard(folder, "up", *flags, dashboard=True))
        stored = [codec.pack(codec.Batch("test", 0, scene(), imported=True)) for scene in scenes.ALL]
        site.wait_for_log("laggard: up.")
        for batch in stored:
            site.client.send(batch)
        _started["site"] = site
    return _started["site"]


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a Python exception or a request that would leave loopback."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 768}), []
    page.set_default_timeout(60_000)

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    page.route(lambda url: urlsplit(url).hostname != "127.0.0.1", refuse)
    page.on("pageerror", lambda error: faults.append(error))
    yield page
    faults += page.get_by_test_id("stException").all_inner_texts()
    page.close()
    assert faults == []
