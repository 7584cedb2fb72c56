"""Each page says what its address asks for, and holds still. All in a browser, on one store."""

import re
import signal
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from laggard.records.rows import Records
from laggard.runtime import codec
from tests.dashboard import scenes
from tests.dashboard.driving import REFRESH, download, drag, go, query, rows, settle
from tests.dashboard.scenes import during
from tests.support.rows import MS, NOW, request


def test_a_drag_holds_through_the_refreshes_around_it(page, site):
    def send(n):
        row, _ = request(f"live{n}", NOW - (9 - n) * 20_000 * MS, tenant="live")
        site.client.send(codec.pack(codec.Batch("live", n, Records([row]))))

    send(1)
    go(page, site, "", {"tenant": "live"})
    for completed in (2, None):  # The second time it is the same drag.
        drag(page, 0.25, 0.75)
        if completed:  # The chart is drawn anew under the pointer.
            send(completed)
            site.wait_until(lambda: page.evaluate(REFRESH) and _soon(page, "2 completed"))
        page.mouse.up()
        page.evaluate(REFRESH)
        settle(page)
        expect(page.get_by_role("combobox", name="Range")).to_have_value("Selected range")
        assert query(page).keys() == {"tenant", "from", "to"}
        page.get_by_role("link", name="Back to the last 24h").click()
        settle(page)


def _soon(page, text):
    page.wait_for_timeout(1000)
    settle(page)
    return page.get_by_text(text).count()


def test_the_overview_opens_with_what_is_missed_and_leads_to_the_change_behind_it(page, site):
    span = during(scenes.a_restart) | {"replica": "tuned"}
    go(page, site, "", span)
    expect(page.locator(".opening dt")).to_contain_text(["Missed", "Why", "Fix"])
    missed, why, fix = page.locator(".opening dd").all()[:3]
    expect(missed).to_contain_text("ttft p99 < 200ms")
    expect(why).to_contain_text("more load than the engine can serve")
    expect(fix).to_contain_text(re.compile(r"--max-num-seqs.* \(now 4\)"))
    expect(fix).to_be_in_viewport()
    expect(page.get_by_role("heading", name="Culprits")).to_have_count(0)
    expect(page.get_by_role("radio", name="First token (TTFT)")).to_be_checked()
    expect(page.locator(".aside")).to_contain_text(re.compile("requests/s.*tokens/s.*Busy.*KV cache"))
    expect(page.locator(".st-key-chart-load .legend")).to_contain_text("requests/sbusy")
    page.locator(".st-key-chart-tail .annotation").last.hover()
    expect(page.locator(".hovertext")).to_contain_text("restarted")
    expect(rows(page, "changes")).to_contain_text(["--max-num-seqs 32 → 4"])

    page.get_by_role("link", name="Did the last change help?").click()
    expect(page.locator(".card")).to_contain_text(re.compile("TTFT P.* rose"))
    expect(page.locator(".lines").first.get_by_role("listitem")).to_have_text(
        ["version 0.31.0 → 0.32.0", "--max-num-seqs 32 → 4"]
    )
    go(page, site, "ranks", span)
    expect(page.locator(".st-key-chart-fleet .legend")).to_contain_text("restart or change")

    # The engine describes itself only at its start, which these three seconds do not hold.
    first_ms = span["from"] + scenes.RESTART_MS + 3000
    go(page, site, "", span | {"from": first_ms, "to": first_ms + 3000})
    expect(fix).to_contain_text(re.compile(r"--max-num-seqs.* \(now 4\)"))
    expect(fix).not_to_contain_text("The flags are")


def test_objectives_have_a_state_at_a_low_rate_and_alerts_say_how_they_ended(page, site):
    quiet = [request(f"quiet{n}", NOW - n * 1000 * MS, tenant="quiet")[0] for n in range(1, 21)]
    site.client.send(codec.pack(codec.Batch("quiet", 1, Records(quiet))))
    site.wait_until(lambda: len(site.client.get("alerts")["recent"]) == 3)
    go(page, site, "objectives", {"live": 0})
    rows(page, "objectives").get_by_role("link", name="tenant=quiet").click()
    expect(rows(page, "objectives").filter(has_text="tenant=quiet")).to_contain_text("Met so far")
    page.get_by_text("For an error budget, add it again with").wait_for()
    expect(page.get_by_role("columnheader", name="Budget left")).to_have_count(0)
    endings = ["Its objective was removed", "Not known to have recovered", "Recovered"]
    expect(rows(page, "ended-alerts").locator("td:first-child")).to_have_text(endings)


def test_a_request_is_found_by_its_header_its_trace_or_the_start_of_its_id(page, site):
    go(page, site, "slow", {"live": 0})
    for text, shown in (
        ("order-7731", "cmpl-order-7731: "),
        (scenes.TRACE_ID, "cmpl-order-7732: "),
        ("cmpl-order-77", "2 requests match"),
    ):
        page.get_by_label("Find a request").fill(text)
        page.get_by_label("Find a request").press("Enter")
        page.get_by_role("heading", name=shown).wait_for()
        settle(page)
    page.get_by_label("Find a request").fill("gone")
    page.get_by_label("Find a request").press("Enter")
    page.get_by_text("No request has the id gone").wait_for()


def test_ranks_lead_to_their_own_victims_in_pages_and_whole_downloads(page, site):
    span = during(scenes.two_slow_ranks) | {"tz": "Asia/Tokyo"}
    for rank, (first_ms, last_ms) in scenes.SLOW_RANKS.items():
        go(page, site, "ranks", span)
        rows(page, "stragglers").filter(has_text=f"rank {rank}").get_by_text("those it slowed").click()
        page.get_by_text(f"lost time to rank {rank}").wait_for()
        settle(page)
        worst = download(page, "slow-requests")[:30]
        ends = [datetime.fromisoformat(f"{row['Ended (UTC+09:00)']}+09:00") for row in worst]
        ends_ms = [end.timestamp() * 1000 - span["from"] for end in ends]
        assert first_ms <= min(ends_ms) <= max(ends_ms) <= last_ms + 1000

    go(page, site, "slow", span | {"cause": "rank_straggler"})
    total = int(re.match(r"\d+", page.locator(".pages").inner_text())[0])
    whole = [row["Request"] for row in download(page, "slow-requests")]
    assert len(set(whole)) == total > 100
    page.get_by_role("link", name="Next").click()
    page.get_by_text("51 to 100").wait_for()
    expect(rows(page, "slow-requests").get_by_role("link")).to_have_text(whole[50:100])

    go(page, site, "ranks", span | {"tenant": "spared"})
    page.get_by_text("No request of this tenant has a verdict that blames a rank").wait_for()
    go(page, site, "ranks", span | {"model": "unknown"})
    page.get_by_text("No ranks' steps or GPU readings").wait_for()
    expect(page.get_by_text("rank 0")).to_have_count(0)


def test_shapes_names_a_rare_slow_shape_and_flow_shows_the_route_of_its_link(page, site):
    go(page, site, "shapes", during(scenes.one_large_shape) | {"metric": "ttft"})
    expect(page.locator(".verdict")).to_contain_text("The highest P99 is that of 8192–32767 prompt")
    expect(page.locator(".map a[aria-current][style*=background]")).to_contain_text("n = 150")
    *others, large = download(page, "shapes")
    assert (large["Latency"], large["P95 ms is rough"], large["P99 ms is rough"]) == (
        "First token (TTFT)",
        "False",
        "True",
    )
    assert float(large["P50 ms"]) > max(float(row["P99 ms"]) for row in others)

    go(page, site, "flow", during(scenes.two_routes) | {"route": "/search"})
    expect(page.locator(".verdict")).to_contain_text("/search: 1 of 1 went over budget")
    page.get_by_role("combobox", name="Route").click()
    page.get_by_role("option", name="/bulk").click()
    expect(page.locator(".verdict")).to_contain_text("/bulk: ")


def test_compare_takes_typed_times_and_keeps_them_in_its_link(page, site):
    span = during(scenes.one_large_shape)
    go(page, site, "compare", span)
    start = datetime.fromtimestamp(span["from"] / 1000, UTC)
    for label, seconds in (("After, from", 200), ("Before, to", 100)):
        page.get_by_label(label).fill(f"{start + timedelta(seconds=seconds):%H:%M:%S}")
        page.get_by_label(label).press("Enter")
        page.wait_for_url(f"**{label.lower().replace(', ', '.')}={span['from'] + seconds * 1000}*")
        settle(page)
    sides = {key: value for key, value in query(page).items() if "." in key}
    assert len(sides) == 4
    go(page, site, "compare", sides)
    ends_s = [(row.end_ns / MS - span["from"]) / 1000 for row in scenes.one_large_shape().requests]
    before, after = sum(s < 100 for s in ends_s), sum(s >= 200 for s in ends_s)
    expect(page.locator(".card")).to_contain_text(re.compile(f"Before .*: {before:,} c.*After .*: {after:,} c"))
    page.get_by_label("After, to").fill("teatime")
    page.get_by_label("After, to").press("Enter")
    page.get_by_text("'teatime' is not a time").wait_for()


def test_charts_and_tables_fit_a_laptop_and_a_phone(page, site):
    span = during(scenes.long_prompt)
    go(page, site, "", span | {"metric": "e2e"})
    chart = page.locator(".st-key-chart-slowest")
    chart.locator(".barlayer .point").first.wait_for(state="attached")
    tall = chart.locator(".js-plotly-plot").evaluate(
        "({data}) => data.filter(bars => Math.max(...bars.y) > Math.max(...data.flatMap(each => each.y)) / 50)"
        ".map(bars => bars.name)"
    )
    assert {"prefill_stall"} < set(tall) <= set(chart.locator(".legend span").all_inner_texts())
    expect(rows(page, "culprits").filter(has_text="hog</b>")).to_have_count(1)
    assert page.locator(".st-key-table-culprits .rows").evaluate("each => each.scrollWidth <= each.clientWidth")
    assert {"Latency", "Share %", "P99 without ms"} < download(page, "causes")[0].keys()
    _legends_are_clear_of_charts(page)

    page.set_viewport_size({"width": 390, "height": 700})
    touch = page.context.new_cdp_session(page)
    touch.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    page.reload()
    area = page.locator(".nsewdrag").first
    area.evaluate("each => each.scrollIntoView({block: 'center'})")
    _legends_are_clear_of_charts(page)
    box, main, before = area.bounding_box(), page.get_by_test_id("stMain"), page.url
    scrolled = main.evaluate("each => each.scrollTop")
    for step, kind in enumerate(("touchStart", *["touchMove"] * 5)):
        point = {"x": box["x"] + 100 + 5 * step, "y": box["y"] + 60 - 30 * step}
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function("([main, top]) => main.scrollTop > top", arg=[main.element_handle(), scrolled])
    assert page.url == before

    go(page, site, "slow", span | {"id": "victim"})
    waterfall = page.locator(".st-key-chart-waterfall")
    assert waterfall.locator(".nsewdrag").first.bounding_box()["width"] > 320
    _legends_are_clear_of_charts(page)


def _legends_are_clear_of_charts(page):
    for chart in page.locator("[class*=st-key-chart-]").all():
        legend, area = (chart.locator(part).first.bounding_box() for part in (".legend", ".nsewdrag"))
        assert legend["y"] + legend["height"] <= area["y"]
        assert legend["x"] + legend["width"] <= page.viewport_size["width"]
        assert chart.locator("svg .legend").count() == 0


@pytest.mark.timeout(300)
def test_a_collector_that_hangs_is_told_of_long_before_a_question_times_out(page, site):
    go(page, site, "health", {"live": 0})
    collector = site.part("collector")
    collector.send_signal(signal.SIGSTOP)
    try:
        go(page, site, "health", {"live": 0, "since": "7m"})
        expect(page.get_by_role("alert")).to_contain_text("does not answer; see whether it is stopped")
        expect(page.locator(".verdict")).to_have_count(0)
    finally:
        collector.send_signal(signal.SIGCONT)
    page.locator(".verdict").wait_for()
