import signal

import pytest

from lab.process import Laggard
from laggard import codec
from laggard.records.rows import GpuSample, Process, RankStep, Records
from tests.support.rows import NOW, request

HOSTILE = "![x](http://img.invalid/a.png) <img src=http://img.invalid/b.png> **bold** :red[x] $x$"


def visit(page, title, *texts):
    page.get_by_role("link", name=title).click()
    page.get_by_role("heading", name=title).wait_for()
    for text in texts:
        page.get_by_text(text).first.wait_for()
    assert page.get_by_test_id("stException").count() == 0


def test_the_demo_shows_every_view_and_says_that_it_is_a_recording(page, tmp_path):
    with Laggard(tmp_path, "demo", dashboard=True) as demo:
        demo.wait_for_log("Ctrl-C stops it")
        slowest, second = demo.client.get("slow", limit=2)["requests"]
        page.goto(demo.dashboard_url)
        visit(page, "Overview", "This is a recording", "P99 is", "At or above P99", "Time (UTC)")
        visit(page, "Shapes", "This is a recording", "Prompt tokens", "n = ")
        visit(page, "Ranks and GPUs", "This is a recording", "rank 1", "Collectives P50 (ms)")
        visit(page, "Health", "This is a recording", "No drops were reported")
        visit(page, "Slow requests", "This is a recording", slowest["id"], "decode · ", "ms since it began")

        grid = page.get_by_test_id("stDataFrame")
        grid.scroll_into_view_if_needed()
        grid.click(position={"x": 16, "y": 35 * 2 + 17})
        page.get_by_role("heading", name=second["id"]).wait_for()
        page.reload()
        page.get_by_role("heading", name=second["id"]).wait_for()


@pytest.mark.timeout(300)
def test_empty_then_live_then_down(page, tmp_path):
    with Laggard(tmp_path, dashboard=True) as up:
        up.wait_for_log("laggard: up.")
        page.goto(up.dashboard_url)
        visit(page, "Shapes", "No requests in this range")
        visit(page, "Ranks and GPUs", "No GPU readings")
        visit(page, "Slow requests", "No completed requests")
        visit(page, "Overview", "No requests in this range")

        row, trace = request(HOSTILE, tenant=HOSTILE, model=HOSTILE)
        records = Records([row], traces=[trace], processes=[Process(NOW, "api", model=HOSTILE, not_visible=[HOSTILE])])
        records.ranks = [RankStep(1, 0, NOW, NOW + 5, replica, step_ns=5) for replica in (HOSTILE, "other")]
        records.gpus = [GpuSample(NOW, "GPU-1", name=HOSTILE, sm_clock_mhz=900, temperature_c=91)]
        up.client.send(codec.pack(codec.Batch("test", 1, records)))
        page.get_by_text("rough: only 1 completed").wait_for()
        visit(page, "Overview", "**bold**")
        visit(page, "Ranks and GPUs", "**bold**", "SM clock (MHz)")
        visit(page, "Slow requests", "**bold**", "ms since it began")
        assert page.locator("img[src*=invalid], a[href*=invalid]").count() == 0

        up.process.send_signal(signal.SIGSTOP)  # Stopped, it cannot restart the collector.
        up.part("collector").kill()
        page.get_by_text("no collector answers").wait_for()
        up.process.send_signal(signal.SIGCONT)
