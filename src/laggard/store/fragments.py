"""Pieces of SQL that /metrics and the Grafana panels share, so that the two say the same."""

from laggard.records.metrics import GPU_READINGS
from laggard.records.shapes import BY_PAYLOAD, UNKNOWN
from laggard.records.sketch import GAMMA
from laggard.records.throttle import BITS
from laggard.records.verdicts import NOTICED_SHARE, OWN, STRAGGLER_CAUSES

GAP_MS = f"if(bin = 0, 0, 2 * pow({GAMMA}, bin) / ({GAMMA} + 1) / 1e6)"  # For a `bin` of `gap_bins`.
BY_CAUSE = f"ARRAY JOIN arrayPushBack(causes, '{OWN}') AS cause, arrayPushBack(cause_ms, own_ms) AS ms"
IDLE_BIT = BITS["idle"]

_EDGE = f"if({{0}} = {UNKNOWN}, 'unknown', toString({{0}}))".format
SHAPE_NAME = (  # As `shape_name` spells it.
    f"if(output_bucket = {BY_PAYLOAD}, concat(toString(prompt_bucket), 'bytes'), "
    f"concat({_EDGE('prompt_bucket')}, 'x', {_EDGE('output_bucket')}))"
)


def gpu_reading(field: str) -> str:
    """In base units. An idle GPU drops its clock and slows nobody, so that clock is left out."""
    _, worst, scale = GPU_READINGS[field]
    counts = f"bitAnd(ifNull(throttle_mask, 0), {IDLE_BIT}) = 0" if field == "sm_clock_mhz" else "1"
    return f"toFloat64({worst}If({field}, {counts})) * {scale}"


def rank_lags(condition: str) -> str:
    """A row for each rank and step: `lag_s`, its time outside collectives less the mean of the other ranks'.

    A step is placed by its first rank, whose host is the scheduler's: other hosts have other clocks.
    """
    # Where one collective is sampled, whoever waited least in it came last.
    work = "assumeNotNull(if(whole, step_ns - collective_ns, -sampled_collective_ns))"
    steps = (
        f"SELECT replica, argMin(start_ns, rank) AS began_ns, collective_ns IS NOT NULL AS whole,\n"
        f"    groupArray(rank) AS numbers, groupArray({work}) AS works, arraySum(works) AS total, count() AS size\n"
        f"  FROM ranks WHERE {condition} AND step_ns > 0 AND (whole OR sampled_collective_ns IS NOT NULL)\n"
        "  GROUP BY replica, scheduler, step, whole HAVING size > 1"
    )
    return (
        "(SELECT replica, rank, began_ns, (work - (total - work) / (size - 1)) / 1e9 AS lag_s\n"
        f"  FROM ({steps}) ARRAY JOIN numbers AS rank, works AS work)"
    )


def straggler_charges(condition: str) -> str:
    """A row for each verdict and rank that it lost a noticeable part of its time to: `lost_s`."""
    names = list(STRAGGLER_CAUSES)
    return (
        "(SELECT replica, stored, JSONExtractInt(culprit, 'rank') AS rank,\n"
        "    JSONExtractFloat(culprit, 'ms') / 1000 AS lost_s\n"
        f"  FROM (SELECT * FROM verdicts WHERE {condition} AND hasAny(causes, {names}))\n"
        "  ARRAY JOIN JSONExtractArrayRaw(detail) AS charge\n"
        "  ARRAY JOIN JSONExtractArrayRaw(charge, 'culprits') AS culprit\n"
        f"  WHERE JSONExtractString(charge, 'cause') IN {names}\n"
        f"    AND JSONExtractFloat(charge, 'ms') >= {NOTICED_SHARE} * latency_ms)"
    )
