from playwright.sync_api import expect

from tests.dashboard import scenes
from tests.dashboard.driving import go, query, settle


def test_the_page_gives_the_flag_draws_what_it_trades_and_takes_other_objectives(page, site):
    go(page, site, "tune", scenes.during(scenes.a_restart))
    verdict = page.locator(".verdict")
    expect(verdict).to_contain_text("Set --max-num-seqs")
    expect(verdict).to_contain_text("(now 4) to meet the objectives")
    for name in ("Today's flags", "With the change", "Objective", "Today"):
        expect(page.locator(".st-key-chart-load-0 .legend")).to_contain_text(name)
    expect(page.locator(".st-key-chart-flag-0 .xtick", has_text="4 (now)")).to_be_visible()

    box = page.get_by_label("Objectives, with semicolons")
    box.fill("ttft p99 < 60s; e2e p99 < 90s")
    box.press("Enter")
    expect(verdict).to_contain_text("so change nothing")
    settle(page)
    assert query(page)["slo"] == "ttft p99 < 60s; e2e p99 < 90s"
