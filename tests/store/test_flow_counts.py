"""Flows are counted exactly and sampled by route, in the store and in files alike."""

import random

import numpy as np
import pytest

from laggard.diagnosis.blocks import ColumnRecords
from laggard.records.rows import Flow, Records
from laggard.records.summary import TimeRange
from laggard.reports import stored
from laggard.reports.of_files.columns import Scratch
from laggard.reports.of_files.summary import SummaryTally
from laggard.reports.report import build_report
from laggard.runtime.codec import Batch
from laggard.store.write import write_batch
from tests.support.compare import assert_same_report
from tests.support.rows import MS, NOW

HOUR = 3600 * 1000 * MS


def flow(number, route, stream_ms, fallback_ms=None, outcome="completed", budget_ms=1000.0, origin_ns=NOW):
    phases = {"stream": stream_ms} | ({} if fallback_ms is None else {"fallback": fallback_ms})
    end_ns, budgets = origin_ns + number * MS, [300.0 if name == "fallback" else None for name in phases]
    start_ns = end_ns - round(sum(phases.values()) * MS)
    return Flow(
        f"t{number}", start_ns, end_ns, outcome, "app", route, [*phases], [*phases.values()], budgets, budget_ms
    )


def routes_everywhere(database, flows):
    """As the Flow page has them, after checking that the collector's report and files say the same."""
    time = TimeRange(flows[0].end_ns, flows[-1].end_ns + 1)
    write_batch(database, Batch(f"test-{time.start_ns}", 0, Records(flows=flows)))
    with Scratch() as scratch:
        tally = SummaryTally(scratch)
        for first in range(0, len(flows), 1500):
            tally.add(ColumnRecords.of(Records(flows=flows[first : first + 1500])), {})
        of_files = build_report(tally.summary())["flows"]
    on_the_page = stored.flows(database, time)["flows"]
    assert_same_report({"flows": on_the_page}, {"flows": of_files})
    assert_same_report({"flows": stored.report(database, time)["flows"]}, {"flows": of_files})
    return {route["route"]: route for route in on_the_page}


def test_small_routes_beside_a_busy_one_keep_their_counts_and_their_breaches(database):
    rng = random.Random(0)
    flows = [flow(n, "/busy", round(rng.uniform(100, 900), 3), 400.0 if n % 2000 == 7 else None) for n in range(21_000)]
    flows += [flow(30_000 + n, f"/small{n % 6}", 200.0, 900.0 if n < 6 else None) for n in range(60)]
    routes = routes_everywhere(database, flows)

    for small in (routes[f"/small{n}"] for n in range(6)):
        assert (small["count"], small["over_budget"], small["phases"]["fallback"]["over_budget"]) == (10, 1, 1)
        assert "1 of 10 went over budget, mostly on fallback: 900 ms" in small["sentence"]
        assert not small["sampled"]
    busy, totals_ms = routes["/busy"], [(each.end_ns - each.start_ns) / MS for each in flows[:21_000]]
    assert (busy["count"], busy["over_budget"], busy["phases"]["fallback"]["latency_ms"]["count"]) == (21_000, 11, 11)
    assert [busy["latency_ms"][name] for name in ("p99", "max")] == pytest.approx(np.quantile(totals_ms, [0.99, 1]))
    assert busy["sampled"]
    assert busy["phases"]["stream"]["usual_ms"] == pytest.approx(500, rel=0.05)


def test_very_many_routes_share_one_entry_that_says_what_it_holds(database):
    flows = [flow(n, f"/user/{n}'\\", 2000.0 if n % 100 == 0 else 50.0, origin_ns=NOW + HOUR) for n in range(3000)]
    routes = routes_everywhere(database, flows)
    rest = routes["2,981 other routes"]
    assert (len(routes), sum(route["count"] for route in routes.values())) == (20, 3000)
    assert rest["sentence"].startswith("2,981 other routes: 11 of 2,981 went over budget on 11 of these routes")


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_outcomes_and_budgets_is_counted_alike(database, seed):
    rng, flows = random.Random(seed), []
    for n in range(300):
        route = int(rng.paretovariate(0.5))
        outcome = "failed" if route == 2 else rng.choice(["completed", "completed", "failed", "cancelled"])
        times_ms = round(rng.uniform(1, 1200), 3), rng.choice([None, None, 100.0, 500.0])
        budget_ms = rng.choice([None, 800.0]) if route % 2 else None
        flows.append(flow(n, f"/{route}", *times_ms, outcome, budget_ms, NOW + (2 + seed) * HOUR))
    routes = routes_everywhere(database, flows)
    for outcome in ("failed", "cancelled"):
        assert sum(route[outcome] for route in routes.values()) == sum(each.outcome == outcome for each in flows)
    assert routes["/2"]["latency_ms"] is None
