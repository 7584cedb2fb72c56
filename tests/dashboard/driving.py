"""What a reader does in the browser."""

import csv
from urllib.parse import parse_qsl, urlencode, urlsplit

REFRESH = "dispatchEvent(new PopStateEvent('popstate'))"


def go(page, site, path, keys):
    """Only the first visit loads the app. Later ones open in place, as links do."""
    url = f"{site.dashboard_url}/{path}?{urlencode(keys)}"
    if page.url.startswith(site.dashboard_url):
        page.evaluate(f"url => {{ history.pushState({{}}, '', url); {REFRESH} }}", url)
    else:
        page.goto(url)
    settle(page)


def settle(page):
    """Until the page shows what its address says."""
    page.wait_for_function(
        """() => {
            const drawn = document.querySelector('[data-test-script-state=notRunning] .drawn')?.dataset.view;
            const sorted = (url) => (url.searchParams.sort(), url.href);
            if (document.querySelector('[data-testid=stException]')) throw new Error('the page raised an exception');
            return drawn && sorted(new URL(drawn, location)) === sorted(new URL(location));
        }"""
    )


def query(page):
    return dict(parse_qsl(urlsplit(page.url).query))


def drag(page, first, last):
    """Between two shares of the first chart's width. The button stays down."""
    area = page.locator(".nsewdrag").first
    area.hover(force=True)
    box = area.bounding_box()
    page.mouse.move(box["x"] + box["width"] * first, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * last, box["y"] + 20, steps=4)


def rows(page, table):
    return page.locator(f".st-key-table-{table} tbody tr")


def download(page, table):
    with page.expect_download() as started:
        page.locator(f".st-key-csv-{table} button").first.click()
    with started.value.path().open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
