"""Adds up the stored flows by route. `records/flows.py` has the same definitions for files."""

from collections import Counter
from itertools import compress

from laggard.records.flows import MAX_ROUTES, SAMPLED_FLOWS, named_routes
from laggard.records.rows import OUTCOMES, Flow
from laggard.records.selection import stored_as
from laggard.records.summary import LEVELS, OtherRoutes, PhaseSummary, RouteSummary, TimeRange
from laggard.runtime.config.flow_rules import REPORTED_PHASES
from laggard.store import estimators, read
from laggard.store.database import Database
from laggard.store.estimators import distribution, distribution_sql
from laggard.store.queries.seen import MAX_VALUES
from laggard.store.read import Rows

_TOTAL_MS = "((end_ns - start_ns) / 1e6)"
_COMPLETED = "outcome = 'completed'"
_OVER_TOTAL = f"ifNull({_TOTAL_MS} > total_budget_ms, 0)"
_OVER = f"({_OVER_TOTAL} OR arrayExists((ms, allowed) -> ifNull(ms > allowed, 0), phase_ms, budget_ms))"
_FAILED_OR_OVER = f"countIf(outcome = 'failed' OR {_OVER})"
_LOT = "intHash64(bitXor(toUInt64(end_ns), toUInt64(CRC32(id))))"
# The place of a flow's route among the named ones, from 1. The other routes have 0.
_ENTRY = "indexOf(arrayZip({services:Array(String)}, {routes:Array(String)}), (toString(service), toString(route)))"


def route_names(database: Database, time: TimeRange) -> list[str]:
    """Of many, the busiest."""
    busiest = f"GROUP BY route ORDER BY count() DESC, route LIMIT {MAX_VALUES}"
    return sorted(read.chosen("flows", time).only("route != ''").column(database, "route", busiest))


def route_summaries(database: Database, time: TimeRange, only_route: str = "") -> list[RouteSummary]:
    if not (size := read.size(database, "flows", time)):
        return []
    flows = read.chosen("flows", time)
    if only_route:
        flows = flows.only("route IN {chosen:Array(String)}", chosen=stored_as("route", only_route))
    named, others = _worst_routes(database, flows)
    if not named:
        return []
    flows = flows.given(services=[each.service for each in named], routes=[each.route for each in named])
    entries = dict(enumerate(named, start=1))
    if others.routes:
        entries[0] = RouteSummary(others=others)
    _count(database, entries, flows, size)
    entries = {place: route for place, route in entries.items() if route.outcomes}
    if entries:
        _sample(database, entries, flows)
    return list(entries.values())


def _worst_routes(database: Database, flows: Rows) -> tuple[list[RouteSummary], OtherRoutes]:
    """By flows that failed or went over budget, and then by the slowest."""
    figures = f"{_FAILED_OR_OVER} AS bad, max({_OVER}) AS any_over, max({_TOTAL_MS}) AS slowest_ms"
    routes = flows.sql(f"service, route, {figures}", "GROUP BY service, route")
    order = "(-toInt64(bad), -slowest_ms, toString(service), toString(route), any_over)"
    ranked = f"groupArraySorted({MAX_ROUTES})({order})"
    [(count, over, worst)] = database.rows(
        f"SELECT count(), sum(any_over), {ranked} FROM ({routes})", **flows.parameters
    )
    worst = worst[: named_routes(count)]
    others = OtherRoutes(count - len(worst), over - sum(any_over for *_, any_over in worst))
    return [RouteSummary(service, route) for _, _, service, route, _ in worst], others


def _count(database: Database, entries: dict[int, RouteSummary], flows: Rows, size: int) -> None:
    found = flows.column(database, "DISTINCT arrayJoin(phases)")
    names = [name for name in REPORTED_PHASES if name in found]
    values = size * (1 + len(names))  # Exact percentiles hold them all: a flow's total, and each of its phases.
    has_budget = "total_budget_ms IS NOT NULL OR arrayExists(allowed -> allowed IS NOT NULL, budget_ms)"
    columns = [
        _ENTRY,
        "[" + ", ".join(f"countIf(outcome = '{outcome}')" for outcome in OUTCOMES) + "]",
        distribution_sql(f"if({_COMPLETED}, {_TOTAL_MS}, NULL)", values),
        estimators.several([LEVELS["p99"]], f"if({_COMPLETED}, NULL, {_TOTAL_MS})", values),
        _latest_sql("total_budget_ms", "1"),
        f"if(countIf({has_budget}) > 0, countIf({_OVER}), NULL)",
        _FAILED_OR_OVER,
        "argMax(id, bitShiftLeft(toInt128(end_ns - start_ns), 64) + end_ns)",  # Comparing tuples is far slower.
        *(_phase_sql(name, values) for name in names),
    ]
    for row in flows.query(database, ", ".join(columns), "GROUP BY 1"):
        place, outcomes, latency, unfinished_p99, budget_ms, over, failed_or_over, slowest, *phases = row
        if route := entries.get(place):  # A new route may have arrived since they were listed.
            route.outcomes = Counter(dict(zip(OUTCOMES, outcomes, strict=True)))
            route.latency = distribution(latency)
            route.p99_ms = route.latency.at("p99") if route.latency else unfinished_p99[0]
            route.budget_ms, route.over_budget, route.failed_or_over = budget_ms, over, failed_or_over
            route.slowest_trace = slowest
            for name, (had_it, phase_latency, *figures) in zip(names, phases, strict=True):
                if had_it:
                    route.phases[name] = PhaseSummary(distribution(phase_latency), *figures)


def _phase_sql(name: str, values: int) -> str:
    """How many flows had it, and then the fields of its PhaseSummary."""
    place = f"indexOf(phases, '{name}')"
    had, ms, allowed = f"{place} > 0", f"phase_ms[{place}]", f"budget_ms[{place}]"
    over = f"{had} AND ifNull({ms} > {allowed}, 0)"
    overspent = f"{over} OR ({had} AND {_OVER_TOTAL})"
    columns = [
        f"countIf({had})",
        distribution_sql(f"if({had} AND {_COMPLETED}, {ms}, NULL)", values),
        _latest_sql(allowed, had),
        f"if(countIf({had} AND {allowed} IS NOT NULL) > 0, countIf({over}), NULL)",
        f"countIf({overspent})",
        f"sumIf({ms}, {overspent})",
    ]
    return f"({', '.join(columns)})"


def _latest_sql(budget: str, condition: str) -> str:
    """`argMax` would pass over a null."""
    return f"nullIf(argMaxIf(ifNull({budget}, -1), end_ns, {condition}), -1)"


def _sample(database: Database, entries: dict[int, RouteSummary], flows: Rows) -> None:
    """The highest lot of each sample is found first, so that whole rows are never sorted."""
    size, places = SAMPLED_FLOWS // len(entries), range(max(entries) + 1)
    routes = [entries.get(place, RouteSummary()) for place in places]
    flows = flows.given(p99_ms=[route.p99_ms for route in routes])
    usual = f"({_COMPLETED} OR {[int(route.latency is None) for route in routes]}[{_ENTRY} + 1])"
    tail = f"({usual} AND {_TOTAL_MS} >= {{p99_ms:Array(Float64)}}[{_ENTRY} + 1] - 1e-9)"
    kinds = usual, tail, _OVER  # As in FlowSamples.
    highest = ", ".join(f"arrayMax(groupArraySortedIf({size})({_LOT}, {kind}))" for kind in kinds)
    lots = {place: own for place, *own in flows.query(database, f"{_ENTRY}, {highest}", "GROUP BY 1")}
    drawn = []
    for column, kind in enumerate(kinds):
        by_place = [lots[place][column] if place in lots else 0 for place in places]
        drawn.append(f"({kind} AND {_LOT} <= {by_place}[{_ENTRY} + 1])")
    columns = f"{_ENTRY}, [{', '.join(drawn)}], {read.columns('flows', {'request_ids': '[]'})}"
    sampled = flows.only(" OR ".join(drawn)).query(database, columns, f"LIMIT {2 * len(kinds) * SAMPLED_FLOWS}")
    for place, is_drawn, *fields in sampled:
        flow = Flow(*fields)
        for sample in compress(routes[place].samples, is_drawn):
            sample.append(flow)
