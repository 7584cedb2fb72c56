import csv
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from lab.process import LAGGARD, Laggard, clean_environment, free_port
from laggard.records.rows import Flow, GpuSample, Process, RankStep, Records
from laggard.runtime import codec
from laggard.runtime.links import PAGES
from tests.dashboard.driving import drag, query, rows, settle
from tests.support.rows import MS, NOW, request

HOSTILE = "=1+1 ![x](http://img.invalid/a.png) <img src=http://img.invalid/b.png> **bold** :red[x] $x$"


def visit(page, path, *texts):
    page.locator(".menu a").nth(PAGES.index(path)).click()
    settle(page)
    for text in texts:
        page.get_by_test_id("stMain").get_by_text(text).first.wait_for()
    assert page.get_by_test_id("stException").count() == 0
    assert page.locator("img[src*=invalid], a[href^=http][href*=invalid]").count() == 0


@pytest.fixture
def demo(tmp_path):
    with Laggard(tmp_path, "demo", dashboard=True) as demo:
        demo.wait_for_log("Ctrl-C stops it")
        yield demo


def test_a_drag_sets_the_range_of_every_page_and_there_is_a_way_back(demo, page):
    page.emulate_media(color_scheme="dark")
    page.goto(f"{demo.dashboard_url}/?live=0&tz=Asia/Tokyo")
    page.get_by_text("Time (JST)").wait_for()
    expect(page.get_by_text("Fix", exact=True)).to_be_in_viewport()
    assert page.evaluate("getComputedStyle(document.querySelector('.stApp')).colorScheme") == "dark"

    drag(page, 0.25, 0.75)
    page.mouse.up()
    page.locator(".menu a[href*='from=']").first.wait_for()
    selected, stored = query(page), demo.client.get("context")["stored"]
    shares = [
        (int(selected[edge]) * MS - stored["first_ns"]) / (stored["last_ns"] - stored["first_ns"])
        for edge in ("from", "to")
    ]
    assert shares == pytest.approx([0.25, 0.75], abs=0.05)

    for path in (*PAGES[2:], "shapes"):
        visit(page, path, "This is a recording", "Back to the last 24h")
        assert query(page) == selected
    count = demo.client.get("report", start_ns=int(selected["from"]) * MS, end_ns=int(selected["to"]) * MS)
    in_range = page.get_by_text(f"n = {count['shapes'][0]['requests']}", exact=True)
    page.get_by_test_id("stMain").get_by_text("P50", exact=True).click()
    page.get_by_text("The highest P50").wait_for()
    page.reload()
    page.get_by_text("The highest P50").wait_for()
    in_range.wait_for()
    page.get_by_role("link", name="Back to the last 24h").click()
    in_range.wait_for(state="detached")
    assert query(page) == {"live": "0", "tz": "Asia/Tokyo", "figure": "p50"}
    page.go_back()
    in_range.wait_for()


@pytest.mark.timeout(300)
def test_empty_then_live_with_names_that_stay_text_then_down(page, tmp_path):
    with Laggard(tmp_path, dashboard=True) as up:
        up.wait_for_log("laggard: up.")
        page.goto(f"{up.dashboard_url}/?from=yesterday")
        page.get_by_role("link", name="Start again from the overview").click()
        page.get_by_text("laggard run -- vllm serve").wait_for()
        visit(page, "flow", "No application requests")
        visit(page, "shapes", "No requests in this range")
        visit(page, "", "No requests in this range")

        row, trace = request(HOSTILE, tenant=HOSTILE, model=HOSTILE, labels={HOSTILE: HOSTILE}, sources=["proxy"])
        other, _ = request("other", model="other", labels={HOSTILE: "other"})
        processes = [Process(NOW, "api", model=HOSTILE, not_visible=[HOSTILE], recording=HOSTILE)]
        records = Records([row, other], traces=[trace], processes=processes)
        records.ranks = [RankStep(1, 0, NOW, NOW + 5, replica, step_ns=5) for replica in (HOSTILE, "other")]
        records.gpus = [GpuSample(NOW, "GPU-1", name=HOSTILE, sm_clock_mhz=900, temperature_c=91)]
        records.flows = [Flow("t", NOW, NOW + MS, route=HOSTILE, phases=["context"], phase_ms=[1], budget_ms=[0.5])]
        up.client.send(codec.pack(codec.Batch("test", 1, records)))
        page.get_by_text("rough: only 2 completed").wait_for()

        page.get_by_role("combobox", name="Model").click()
        page.get_by_role("option", name="**bold**").click()
        page.get_by_text("rough: only 1 completed").wait_for()
        assert query(page) == {"model": HOSTILE}
        for path in ("ranks", "slow", "health", "flow"):
            visit(page, path, f"model: {HOSTILE}")
        with page.expect_download() as download:
            page.get_by_role("button", name="CSV").last.click()
        with download.value.path().open(encoding="utf-8-sig") as file:
            assert [line["Route"] for line in csv.DictReader(file)] == [f"'{HOSTILE}"]

        up.process.send_signal(signal.SIGSTOP)  # Stopped, it cannot restart the collector.
        try:
            up.part("collector").kill()
            page.get_by_role("link", name="Clear").click()
            page.get_by_text("No collector answers").wait_for()
        finally:
            up.process.send_signal(signal.SIGCONT)


def test_a_live_refresh_keeps_the_selection(page, site):
    def send(n):
        site.client.send(codec.pack(codec.Batch("kept", n, Records([request(f"r{n}", replica="kept")[0]]))))

    send(1)
    page.goto(f"{site.dashboard_url}/?since=7d&replica=kept")
    main = page.get_by_test_id("stMain")
    chosen = main.get_by_role("radio", name="First token (TTFT)")
    chosen.click()
    page.wait_for_url("**metric=ttft*")
    settle(page)
    chosen.click()  # A second click changes nothing.
    send(2)
    main.get_by_text("only 2 completed").wait_for()
    settle(page)
    expect(chosen).to_be_checked()
    assert query(page) == {"since": "7d", "replica": "kept", "metric": "ttft"}

    visit(page, "slow")
    main.get_by_role("link", name="r2", exact=True).first.click()
    settle(page)
    main.locator("summary").click()
    send(3)
    main.get_by_text("2 in all").wait_for()
    expect(main.get_by_role("heading", name="r2: ")).to_be_visible()
    expect(main.locator("details[open]")).to_have_count(1)


@pytest.mark.timeout(300)
def test_files_are_judged_and_compared_outlast_their_collector_and_leave_nothing_behind(page, tmp_path):
    scratch, port = tmp_path / "scratch", free_port()
    scratch.mkdir()
    for name, hour, ms, bad in (("old.csv", 3, 100, 7), ("new.csv", 4, 900, 0)):
        lines = [f"r{n},2020-03-01T0{hour}:{n // 60:02}:{n % 60:02}Z,{ms + n % 2}\n" for n in range(120)]
        lines += [f"bad{n},2020-03-01T03:00:00Z,soon\n" for n in range(bad)]
        (tmp_path / name).write_text("request_id,start_time,latency_ms\n" + "".join(lines))
    command = [*LAGGARD, "dashboard", "old.csv", "new.csv", "--dashboard-port", str(port), "--slo", "e2e p99 < 500ms"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, cwd=tmp_path, env=clean_environment(TMPDIR=str(scratch))
    ) as process:
        try:
            assert any("Ctrl-C stops it" in line for line in process.stderr)
            page.goto(f"http://127.0.0.1:{port}")
            page.get_by_role("link", name="7 rows").click()
            page.get_by_text("Read: 240 requests. Skipped: 7 rows.").wait_for()
            page.get_by_text("old.csv: 7 rows, first at").wait_for()
            page.get_by_role("heading", name="What they lack").wait_for()
            expect(page.get_by_text("No source has reported")).to_have_count(0)

            visit(page, "objectives")
            expect(rows(page, "objectives")).to_contain_text(["Missed"])
            visit(page, "compare", "Worse", "Before file old.csv: 120 completed", "After file new.csv: 120 completed")

            parts = psutil.Process(process.pid).children()
            next(part for part in parts if part.cmdline()[-1] == "collector").kill()
            page.get_by_role("combobox", name="File").click()
            page.get_by_role("option", name="old.csv").click()
            page.get_by_text("file: old.csv").wait_for()
            visit(page, "")
            expect(page.locator(".tiles")).to_contain_text("101 ms")
            parts += psutil.Process(process.pid).children()
            page.goto("about:blank")
        finally:
            process.terminate()
    assert process.returncode == 0
    assert [part for part in parts if part.is_running()] == []
    assert [*scratch.iterdir(), *Path(tmp_path, "home").glob("*")] == []
