import json

from laggard.cli.report import flow_lines
from laggard.records.flows import MAX_ROUTES
from laggard.records.rows import Flow, Records
from laggard.records.summary import TimeRange
from laggard.reports.of_files.summary import summarize
from laggard.reports.report import build_report


def flow(route="/ask", budgets=None, outcome="completed", **phase_ms):
    budgets, end_ns = budgets or {}, sum(phase_ms.values()) * 10**6
    spent = [list(phase_ms), list(phase_ms.values()), [budgets.get(phase) for phase in phase_ms]]
    return Flow("t", 0, end_ns, outcome, "app", route, *spent, budgets.get("total"))


def describe(flows):
    routes = build_report(summarize(Records(flows=flows), TimeRange()))["flows"]
    return json.loads(json.dumps(routes, allow_nan=False))


def test_the_phase_that_grew_spent_the_budget_not_the_largest():
    budgets = {"total": 1000, "context": 100}
    usual, slow = (
        flow(budgets=budgets, context=50, stream=800),
        flow(budgets=budgets, context=110, stream=800, fallback=400),
    )
    [route] = describe([usual] * 18 + [slow] * 2)
    assert (route["count"], route["over_budget"], route["spent_by"]) == (20, 2, "fallback")
    assert (route["phases"]["context"]["over_budget"], route["phases"]["stream"]["over_budget"]) == (2, None)
    assert route["phases"]["fallback"]["latency_ms"]["count"] == 2
    assert route["sentence"].startswith("/ask: 2 of 20 went over budget")
    assert "fallback" in route["sentence"]
    assert "p99" in route["latency_ms"]["too_few"]


def test_a_route_that_is_always_over_blames_the_phase_past_its_own_budget():
    [route] = describe([flow(budgets={"total": 1200, "context": 100}, context=900, stream=1000)] * 5)
    assert route["spent_by"] == "context"


def test_without_a_budget_the_tails_time_is_explained():
    [route] = describe([flow(context=50, stream=800)] * 50 + [flow(context=650, stream=800)])
    assert (route["over_budget"], route["budget_ms"]) == (None, None)
    assert route["sentence"].endswith("the slowest spent 650 ms on context (usually 50.0 ms).")


def test_failures_are_counted_apart_and_can_go_over_budget():
    [route] = describe([flow(budgets={"total": 100}, outcome="failed", fallback=300)])
    assert (route["failed"], route["latency_ms"], route["over_budget"]) == (1, None, 1)
    assert "1 of 1 failed" in flow_lines([route])[0]


def test_the_worst_route_leads_and_the_least_share_an_entry():
    flows = [flow(f"/{n}", stream=500 + n) for n in range(30)] + [flow("/over", {"total": 10}, stream=20)]
    routes = describe(flows)
    assert [route["route"] for route in (*routes[:2], routes[-1])] == ["/over", "/29", "12 other routes"]
    assert (len(routes), sum(route["count"] for route in routes)) == (MAX_ROUTES, 31)
    assert "1 of 1 went over budget" in routes[0]["sentence"]
    assert len(flow_lines(routes)) <= 11


def test_the_text_is_plain_and_absent_without_flows():
    text = "".join(flow_lines(describe([flow("\x1b[2J" + "x" * 200, stream=5), flow("/instant")])))
    assert text.isprintable()
    assert "x" * 50 not in text
    assert flow_lines(describe([])) == []
