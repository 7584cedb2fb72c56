"""What each dashboard shows: rows of panels, the same for both data sources where both can answer."""

from laggard.diagnosis.causes import LOOKS
from laggard.grafana import promql
from laggard.grafana.dashboard import OPACITY, SECONDS, Page, Panel, coloured, page_link, request_link
from laggard.records.colours import BLUE, GREEN, GREY, ORANGE, PHASE_COLOURS, VERMILION
from laggard.records.latency import TITLES
from laggard.records.metrics import GPU_READINGS, HEADLINE_METRICS, MAX_LINES, MIN_SHAPE_REQUESTS
from laggard.records.verdicts import NO_VERDICT
from laggard.store.queries import panels as sql

_TO_SLOW = (page_link("Slow requests of this range", "slow"),)
# Grafana has no patterns, so the causes of one family differ in how solid they are.
_CAUSES = {cause: coloured(look.colour) | {OPACITY: 100 - 18 * look.pattern} for cause, look in LOOKS.items()}
_CAUSES[NO_VERDICT] = coloured(GREY) | {OPACITY: 15}


def _causes_over_time(title: str, about: str, only_tail: bool) -> Panel:
    queries = sql.causes_over_time(only_tail), promql.causes_over_time(only_tail)
    return Panel(
        "stack", title, "suffix:s/s", *queries, f"Seconds of their time, each second. {about}", _CAUSES, _TO_SLOW
    )


# How bad is the tail, and why.
_LEVELS = {"p50": BLUE, "p90": ORANGE, "p99": VERMILION}
_OUTCOMES = {"completed": coloured(GREEN), "failed": coloured(VERMILION), "cancelled": coloured(GREY)}
_PHASES = {phase: coloured(colour) for phase, colour in PHASE_COLOURS.items()}
_TAIL = "Completed requests at or above the range's end-to-end P99. From Prometheus: of all models, and estimated."
_BY_MINUTE = "From Prometheus, a point is the P99 of its worst minute."
_BY_MODEL = "From Prometheus, a point is the P99 of its worst minute and model."
_UNJUDGED = "No requests, or too few verdicts on the slowest"


def _count(outcome: str) -> Panel:
    return Panel("figure", outcome.title(), "short", sql.count(outcome), promql.count(outcome))


def _p99(metric: str) -> Panel:
    return Panel("figure", f"P99: {TITLES[metric]}", "s", sql.p99(metric), promql.p99(metric))


def _latency(metric: str) -> Panel:
    queries = sql.percentiles_over_time(metric, _LEVELS), promql.percentiles_over_time(metric, _LEVELS)
    looks = {level.upper(): coloured(colour) for level, colour in _LEVELS.items()}
    return Panel("lines", TITLES[metric], "s", *queries, looks=looks, links=_TO_SLOW)


def _replicas(metric: str) -> Panel:
    queries = sql.p99_by_replica_over_time(metric), promql.p99_by_replica_over_time(metric)
    about = f"The worst {MAX_LINES}. {_BY_MINUTE}"
    return Panel("lines", f"P99 by replica: {TITLES[metric]}", "s", *queries, about, links=_TO_SLOW)


_FIGURES = [
    *map(_count, ("completed", "failed")),
    *map(_p99, HEADLINE_METRICS),
    Panel("figure", "P99/P50: End to end", "suffix:×", sql.P99_OVER_P50, promql.P99_OVER_P50),
]
_SHARES = "Where the tail's time went"
_COST = "What each cost the judged requests of the tail, at least."
_WHY = [
    Panel("bars", _SHARES, "percentunit", sql.TAIL_SHARES, promql.tail_shares(), _TAIL, _CAUSES, empty=_UNJUDGED),
    _causes_over_time("Tail time by cause", _TAIL, only_tail=True),
    Panel("table", "Culprits", "", sql.TAIL_CULPRITS, about=_COST, looks={"lost": SECONDS}),
]
_LOAD = [
    Panel("lines", "P99 of each phase", "s", sql.PHASES_OVER_TIME, promql.PHASES_OVER_TIME, _BY_MODEL, _PHASES),
    Panel("stack", "Outcomes", "reqps", sql.OUTCOMES_OVER_TIME, promql.OUTCOMES_OVER_TIME, looks=_OUTCOMES),
]
_HEALTH = [
    Panel("stack", "Records dropped", "recps", sql.DROPS_OVER_TIME, promql.DROPS_OVER_TIME, empty="None"),
    Panel("list", "Since each agent's heartbeat", "s", sql.AGENT_AGES, promql.AGENT_AGES, empty="No agents"),
    Panel("lines", "Requests that await a verdict", "short", promql=promql.BACKLOG_OVER_TIME),
]
_LATENCIES = [list(map(panel, HEADLINE_METRICS)) for panel in (_latency, _replicas)]
OVERVIEW = Page("overview", "Overview", [_FIGURES, _WHY, *_LATENCIES, _LOAD, _HEALTH])

# Which lengths of prompt and output are slow.
_SHAPE_NAMES = "A shape is named by the lower edges of its prompt and output lengths, in tokens."
_LAST_HOUR = "From Prometheus: of the hour before the range ends."


def _ranked(title: str, unit: str, query: str, queries: promql.Queries) -> Panel:
    about = f"{_SHAPE_NAMES} Those with under {MIN_SHAPE_REQUESTS} requests are left out. {_LAST_HOUR}"
    return Panel("bars", title, unit, query, queries, about, empty=f"No shape has {MIN_SHAPE_REQUESTS} requests")


def _p99_by_shape(metric: str) -> Panel:
    return _ranked(f"P99: {TITLES[metric]}", "s", sql.p99_by_shape(metric), promql.p99_by_shape(metric))


def _shapes_over_time(metric: str) -> Panel:
    queries = sql.p99_by_shape_over_time(metric), promql.p99_by_shape_over_time(metric)
    return Panel("lines", f"P99 over time: {TITLES[metric]}", "s", *queries, f"{_SHAPE_NAMES} {_BY_MINUTE}")


_MIX = [
    Panel("bars", "Requests", "short", sql.REQUESTS_BY_SHAPE, promql.REQUESTS_BY_SHAPE, _SHAPE_NAMES),
    _ranked("P99/P50: End to end", "suffix:×", sql.P99_OVER_P50_BY_SHAPE, promql.P99_OVER_P50_BY_SHAPE),
]
_SHAPE_P99S = list(map(_p99_by_shape, HEADLINE_METRICS))
SHAPES = Page("shapes", "Shapes", [_SHAPE_P99S, _MIX, list(map(_shapes_over_time, HEADLINE_METRICS))])

# Which rank or GPU holds the others back.
_WORST = f"The worst {MAX_LINES}. From Prometheus, a point stands for the minute before it."
_LOST = "What completed requests lost to each rank, added up."
_LAG = (
    f"Time outside collectives in a step, less the median of the other ranks of its engine and pipeline stage. {_WORST}"
)
_UNSEEN = "None seen"


def _gpus(title: str, unit: str, field: str) -> Panel:
    queries, about = (sql.gpus_over_time(field), promql.gpus_over_time(field)), GPU_READINGS[field].family.about
    return Panel("lines", title, unit, *queries, f"{about}. {_WORST}", empty="Not measured")


_RANKS = [
    Panel("list", "Stragglers", "s", sql.STRAGGLERS, promql.STRAGGLERS, _LOST, empty=_UNSEEN),
    Panel("lines", "Lag", "s", sql.LAG_OVER_TIME, promql.LAG_OVER_TIME, _LAG, empty="No peers, or no timings"),
    Panel("lines", "P99 step time", "s", sql.STEPS_OVER_TIME, promql.STEPS_OVER_TIME, _WORST, empty="No ranks"),
]
_TROUBLE = [
    Panel("stack", "Throttled GPUs", "short", sql.THROTTLED_OVER_TIME, promql.THROTTLED_OVER_TIME, empty=_UNSEEN),
    Panel("stack", "GPU errors", "short", sql.GPU_EVENTS_OVER_TIME, promql.GPU_EVENTS_OVER_TIME, empty=_UNSEEN),
]
_HEAT = [_gpus("SM clock", "hertz", "sm_clock_mhz"), _gpus("Temperature", "celsius", "temperature_c")]
_USE = [_gpus("Power", "watt", "power_w"), _gpus("Memory", "bytes", "memory_used_bytes")]
RANKS = Page("ranks", "Ranks and GPUs", [_RANKS, _TROUBLE, _HEAT, _USE])

# Which requests were slow. Prometheus holds no single requests, so its charts lead to the dashboard's list.
_LIMITS_S = (0.1, 1, 10, 100)
_ABOUT = "An id leads to its trace. `gap` is its longest, `own` its own work, and `lost` what its main cause took."
_COLUMNS = {
    "id": {"links": [request_link("id", "ended_ns")], "custom.width": 300},
    **dict.fromkeys(("latency", "ttft", "gap", "own", "lost"), SECONDS),
}

_RATES = [
    Panel("lines", "Slow requests", "reqps", sql.slower_than(_LIMITS_S), promql.slower_than(_LIMITS_S), links=_TO_SLOW),
    _causes_over_time("Time by cause", "All completed requests.", only_tail=False),
]
SLOW = Page("slow", "Slow requests", [_RATES, [Panel("table", "Slowest", "", sql.slowest(), {}, _ABOUT, _COLUMNS)]])

# How much error budget is left, and how fast it burns.
_WHICH = "From Prometheus: the collector's objectives. From ClickHouse: the one in the variables, over this range."
_BURN = f"The share of bad requests, over the share allowed. At 1 the budget just lasts. {_WHICH}"
_NONE = "No requests, or no such objective"

_BUDGET = [
    Panel("list", "Budget left", "percentunit", sql.BUDGET_LEFT, promql.BUDGET_LEFT, _WHICH, empty=_NONE),
    Panel("lines", "Budget", "percentunit", sql.BUDGET_OVER_TIME, promql.BUDGET_OVER_TIME, _WHICH, empty=_NONE),
]
_PACE = [
    Panel("lines", "Burn rate", "suffix:×", sql.BURN_OVER_TIME, promql.BURN_OVER_TIME, _BURN, {}, _TO_SLOW, _NONE),
    Panel("stack", "Groups that miss their objective", "short", promql=promql.MISSED_OVER_TIME, empty=_NONE),
]
OBJECTIVES = Page("objectives", "Objectives", [_BUDGET, _PACE], since="7d")

PAGES = (OVERVIEW, SHAPES, RANKS, SLOW, OBJECTIVES)
