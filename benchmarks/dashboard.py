"""How long each page of the dashboard takes in Chromium, until its charts are drawn, on a store of made-up requests.

Cold is a link opened in a browser that has nothing cached. Warm is a click in the open dashboard. Each visit has a
range of its own, so none gets a cached answer.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import count
from pathlib import Path

import psutil
from playwright.sync_api import Page, sync_playwright

from benchmarks.large_store import fill
from lab.process import Laggard, eventually
from laggard.runtime.links import PAGES
from laggard.store.database import Database
from laggard.store.schema.migrate import migrate

VIEWS = (*((page, "") for page in PAGES), ("", "replica=replica-1"), ("", "tenant=tenant-7"))
WARM_VISITS = 3
VIEWPORT = {"width": 1366, "height": 768}
DRAWN = """(page) => document.querySelector(`.drawn[data-view^="./${page}?"]`)
    && document.querySelector('.stApp[data-test-script-state=notRunning]')
    && !document.querySelector('[data-testid=stSkeleton]')
    && [...document.querySelectorAll('.stPlotlyChart')].every((chart) => chart.querySelector('.nsewdrag'))"""
CLICK = """(href) => document.body.appendChild(Object.assign(document.createElement('a'), {href})).click()"""


def cpu_s() -> list[float]:
    """Of the collector, the dashboard and the browser."""
    totals = dict.fromkeys(("collector", "dashboard", "browser"), 0.0)
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            name = "browser" if "chrom" in process.name() else " ".join(process.cmdline()[-1:])
            if name in totals:
                totals[name] += sum(process.cpu_times()[:2])
    return list(totals.values())


def timed(tab: Page, page: str, go: Callable[[], object]) -> list[float]:
    before, began = cpu_s(), time.monotonic()
    go()
    tab.wait_for_function(DRAWN, arg=page, polling=25, timeout=300_000)
    wall_s = time.monotonic() - began
    if faults := tab.locator("[data-testid=stException], [data-testid=stAlertContentError]").all_inner_texts():
        raise SystemExit(f"/{page} failed: {faults[0]}")
    return [wall_s, *(after - was for after, was in zip(cpu_s(), before, strict=True))]


def measure(laggard: Laggard, ranges: Iterator[str]) -> None:
    print(f"{'View':30}{'cold s':>8}{'warm s':>8}   warm CPU s: collector, dashboard, browser")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for page, filters in VIEWS:
            tab, warm = browser.new_page(viewport=VIEWPORT), []
            link = f"{laggard.dashboard_url}/{page}?{next(ranges)}&{filters}"
            cold_s, *_ = timed(tab, page, partial(tab.goto, link, wait_until="commit"))
            elsewhere = "shapes" if page == "flow" else "flow"
            for _ in range(WARM_VISITS):
                timed(tab, elsewhere, partial(tab.evaluate, CLICK, f"./{elsewhere}?from=1&to=2"))
                link = f"./{page}?{next(ranges)}&{filters}"
                warm.append(timed(tab, page, partial(tab.evaluate, CLICK, link)))
            warm_s, *used_s = map(statistics.median, zip(*warm, strict=True))
            used = ", ".join(f"{each:.2f}" for each in used_s)
            print(f"{page or 'overview':12}{filters:18}{cold_s:8.2f}{warm_s:8.2f}   {used}", flush=True)
            tab.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=int, nargs="?", default=10_000_000)
    parser.add_argument("--data", type=Path, help="Keep the store here, and fill it only if it is new")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = (args.data or Path(scratch, "data")).absolute()
        if not (data / "store").exists():
            data.mkdir(parents=True, exist_ok=True)
            with closing(Database.embedded(data / "store")) as database:
                migrate(database)
                fill(database, args.requests, lambda done: print(f"filling: {done:,}", end="\r", flush=True))
        with Laggard(Path(scratch), "up", "--data", str(data), dashboard=True) as laggard:
            laggard.wait_for_log("laggard: up.")
            collector = laggard.part("collector")
            eventually(lambda: collector.cpu_percent(3) < 10, 1800, "the store did not finish merging")
            stored = laggard.client.get("health")["tables"]["requests"]
            print(f"{stored['rows']:,} requests, {psutil.cpu_count()} cores, load {psutil.getloadavg()[0]:.1f}")
            first_ms, last_ms = stored["first_ns"] // 10**6, stored["last_ns"] // 10**6
            measure(laggard, (f"from={first_ms}&to={last_ms + n}&live=0" for n in count(1)))


if __name__ == "__main__":
    main()
