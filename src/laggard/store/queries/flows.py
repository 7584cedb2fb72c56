"""Adds up the stored flows by route. `records/flows.py` has the same definitions for files."""

from collections import Counter
from typing import Any

from laggard.records.flows import MAX_ROUTES, SAMPLED_FLOWS, named_routes
from laggard.records.rows import OUTCOMES, Flow
from laggard.records.summary import LEVELS, FlowSamples, OtherRoutes, PhaseSummary, RouteSummary, TimeRange
from laggard.runtime.config.flow_rules import REPORTED_PHASES
from laggard.store import estimators, read
from laggard.store.database import Database
from laggard.store.queries.percentiles import distribution, distribution_sql

_IN_RANGE = f"FROM flows WHERE {read.within('flows')}"
_TOTAL_MS = "((end_ns - start_ns) / 1e6)"
_COMPLETED = "outcome = 'completed'"
_OVER_TOTAL = f"ifNull({_TOTAL_MS} > total_budget_ms, 0)"
_OVER = f"({_OVER_TOTAL} OR arrayExists((ms, allowed) -> ifNull(ms > allowed, 0), phase_ms, budget_ms))"
_FAILED_OR_OVER = f"countIf(outcome = 'failed' OR {_OVER})"
_LOT = "intHash64(bitXor(toUInt64(end_ns), toUInt64(CRC32(id))))"
# The place of a flow's route among the named ones, from 1. The other routes have 0.
_ENTRY = "indexOf(arrayZip({services:Array(String)}, {routes:Array(String)}), (toString(service), toString(route)))"


def route_summaries(database: Database, time: TimeRange) -> list[RouteSummary]:
    if not (rows := read.size(database, "flows", time)):
        return []
    named, others = _worst_routes(database, time)
    parameters = {"services": [each.service for each in named], "routes": [each.route for each in named]}
    entries = dict(enumerate(named, start=1))
    if others.routes:
        entries[0] = RouteSummary(others=others)
    _count(database, entries, rows, parameters | time._asdict())
    entries = {place: route for place, route in entries.items() if route.outcomes}
    if entries:
        _sample(database, entries, parameters | time._asdict())
    return list(entries.values())


def _worst_routes(database: Database, time: TimeRange) -> tuple[list[RouteSummary], OtherRoutes]:
    """By flows that failed or went over budget, and then by the slowest."""
    routes = (
        f"SELECT toString(service) AS of_service, toString(route) AS of_route, {_FAILED_OR_OVER} AS bad, "
        f"max({_OVER}) AS any_over, max({_TOTAL_MS}) AS slowest_ms {_IN_RANGE} GROUP BY service, route"
    )
    ranked = f"groupArraySorted({MAX_ROUTES})((-toInt64(bad), -slowest_ms, of_service, of_route, any_over))"
    [(count, over, worst)] = database.rows(f"SELECT count(), sum(any_over), {ranked} FROM ({routes})", **time._asdict())
    worst = worst[: named_routes(count)]
    others = OtherRoutes(count - len(worst), over - sum(any_over for *_, any_over in worst))
    return [RouteSummary(service, route) for _, _, service, route, _ in worst], others


def _count(database: Database, entries: dict[int, RouteSummary], rows: int, parameters: dict[str, Any]) -> None:
    found = {name for (name,) in database.rows(f"SELECT DISTINCT arrayJoin(phases) {_IN_RANGE}", **parameters)}
    names = [name for name in REPORTED_PHASES if name in found]
    values = rows * (1 + len(names))  # Exact percentiles hold them all: a flow's total, and each of its phases.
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
    for row in database.rows(f"SELECT {', '.join(columns)} {_IN_RANGE} GROUP BY 1", **parameters):
        place, outcomes, latency, unfinished_p99, budget_ms, over, failed_or_over, slowest, *phases = row
        if route := entries.get(place):  # A new route may have arrived since they were listed.
            route.outcomes = Counter(dict(zip(OUTCOMES, outcomes, strict=True)))
            route.latency = distribution(latency)
            route.p99_ms = route.latency.at("p99") if route.latency else unfinished_p99[0]
            route.budget_ms, route.over_budget, route.failed_or_over = budget_ms, over, failed_or_over
            route.slowest_trace = slowest
            for name, (flows, phase_latency, *figures) in zip(names, phases, strict=True):
                if flows:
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


def _sample(database: Database, entries: dict[int, RouteSummary], parameters: dict[str, Any]) -> None:
    """The highest lot of each sample is found first, so that whole rows are never sorted."""
    size, places = SAMPLED_FLOWS // len(entries), range(max(entries) + 1)
    routes = [entries.get(place, RouteSummary()) for place in places]
    parameters = parameters | {
        "p99_ms": [route.p99_ms for route in routes],
        "none_completed": [int(route.latency is None) for route in routes],
    }
    usual = f"({_COMPLETED} OR {{none_completed:Array(UInt8)}}[{_ENTRY} + 1])"
    tail = f"({usual} AND {_TOTAL_MS} >= {{p99_ms:Array(Float64)}}[{_ENTRY} + 1] - 1e-9)"
    kinds = dict(zip(FlowSamples._fields, (usual, tail, _OVER), strict=True))
    highest = ", ".join(f"arrayMax(groupArraySortedIf({size})({_LOT}, {kind}))" for kind in kinds.values())
    bars = {
        place: own for place, *own in database.rows(f"SELECT {_ENTRY}, {highest} {_IN_RANGE} GROUP BY 1", **parameters)
    }
    drawn = []
    for column, (name, kind) in enumerate(kinds.items()):
        parameters[f"{name}_bar"] = [bars[place][column] if place in bars else 0 for place in places]
        drawn.append(f"({kind} AND {_LOT} <= {{{name}_bar:Array(UInt64)}}[{_ENTRY} + 1])")
    columns = read.columns("flows", {"request_ids": "[]"})
    sql = (
        f"SELECT {_ENTRY}, [{', '.join(drawn)}], {columns} {_IN_RANGE} AND ({' OR '.join(drawn)}) "
        f"LIMIT {2 * len(kinds) * SAMPLED_FLOWS}"
    )
    for place, is_drawn, *fields in database.rows(sql, **parameters):
        flow = Flow(*fields)
        for sample, belongs in zip(routes[place].samples, is_drawn, strict=True):
            if belongs:
                sample.append(flow)
