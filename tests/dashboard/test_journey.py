"""From an alert's link to the culprit, by clicking. The `page` fixture fails on errors and on leaving loopback."""

import pytest
from playwright.sync_api import expect

from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.runtime.links import range_link
from tests.dashboard.scenes import HOG
from tests.support.engine_model import ns


@pytest.fixture
def link(site):
    return range_link(site.dashboard_url, TimeRange(ns(0), ns(10_000)), Selection())


def view(page, heading, chart_text):
    """The address and the words on the page, once it is drawn."""
    page.get_by_role("heading", name=heading).first.wait_for()
    page.locator(".stPlotlyChart").get_by_text(chart_text).first.wait_for()
    page.locator("[data-test-script-state=notRunning] .drawn").wait_for(state="attached")
    assert page.get_by_test_id("stException").count() == 0
    assert page.locator("img[src*=invalid], [*|href^='http://img']").count() == 0
    return page.url, page.get_by_test_id("stMain").locator(".stHtml:visible").all_inner_texts()


def arrives_and_reloads(page, heading, chart_text):
    arrived = view(page, heading, chart_text)
    page.reload()
    assert view(page, heading, chart_text) == arrived


def test_from_the_overview_to_a_slow_request_to_its_culprit(page, link):
    page.goto(link)
    page.get_by_role("link", name="Requests hit by prefill_stall").click()
    page.get_by_role("columnheader", name="prefill_stall ms").wait_for()
    arrives_and_reloads(page, "The batch around it", "culprit <b>hog</b>")

    page.get_by_role("link", name="victim", exact=True).first.click()
    page.get_by_role("heading", name="The slowest in this range").wait_for()
    view(page, "victim: ", "culprit <b>hog</b>")

    page.locator(".culprits").get_by_role("link", name=HOG).first.click()
    arrives_and_reloads(page, f"{HOG}: ", "victim")
    expect(page.get_by_text("tenant <u>dune</u>").first).to_be_visible()

    bar = page.locator(".stPlotlyChart").last.locator(".trace").last.locator(".point").last
    bar.scroll_into_view_if_needed()
    bar.hover(force=True)
    name = page.locator(".hovertext .line").first.text_content()
    bar.click(force=True)
    expect(page.get_by_role("heading", name=f"{name}: ")).to_be_in_viewport()
