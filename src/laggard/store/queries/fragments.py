"""Pieces of SQL that the dashboard, /metrics and the Grafana panels share, so that they say the same."""

from laggard.records.engines import flags_of_any_engine
from laggard.records.metrics import GPU_READINGS
from laggard.records.shapes import BY_PAYLOAD, UNKNOWN
from laggard.records.summary import TimeRange
from laggard.records.throttle import BITS
from laggard.records.times import MINUTE
from laggard.records.verdicts import NOTICED_SHARE, OWN, STRAGGLER_CAUSES

BY_CAUSE = f"ARRAY JOIN arrayPushBack(causes, '{OWN}') AS cause, arrayPushBack(cause_ms, own_ms) AS ms"
BLAMES_A_RANK = f"hasAny(causes, {list(STRAGGLER_CAUSES)})"
IDLE_BIT = BITS["idle"]
IS_BUSY = f"bitAnd(ifNull(throttle_mask, 0), {IDLE_BIT}) = 0"  # An idle GPU drops its clock and slows nobody.
# How far from the ranks' steps to look. A live engine repeats its settings, but a recording may give them only once.
SETTINGS_WITHIN_NS = 30 * MINUTE

_EDGE = f"if({{0}} = {UNKNOWN}, 'unknown', toString({{0}}))".format
SHAPE_NAME = (  # As `shape_name` spells it.
    f"if(output_bucket = {BY_PAYLOAD}, concat(toString(prompt_bucket), 'bytes'), "
    f"concat({_EDGE('prompt_bucket')}, 'x', {_EDGE('output_bucket')}))"
)


def bucket_of(t_ns: str, bucket_ns: int) -> str:
    """The start of its bucket."""
    return f"intDiv({t_ns}, {bucket_ns:d}) * {bucket_ns:d}"


def is_over(ms: str, bad_from_ms: str = "bad_from_ms") -> str:
    """This and the next two are an objective's rule, as `records/counting.py` has it."""
    return f"ifNull({ms} >= {bad_from_ms}, 0)"


UNANSWERED = f"(ttft_ms IS NULL AND ifNull(output_tokens, 0) = 0 AND {is_over('e2e_ms')})"


def judged_requests(condition: str, of_ttft: str, bad_from_ms: str, allowed: str) -> str:
    """A row for each request that counts for an objective on TTFT or else end to end, and whether it is `bad`.

    None counts where no completed request has the metric, unless more than the `allowed` share of all are bad.
    """
    bad = f"outcome = 'failed' OR {is_over('ms')} OR (of_ttft AND NOT done AND {UNANSWERED})"
    only_the_few_bad_show = f"max(done) AND countIf(ms, done) = 0 AND sum(bad) <= {allowed} * count() + 1e-9"
    return (
        f"(WITH {of_ttft} AS of_ttft, {bad_from_ms} AS bad_from_ms,\n"
        "  ended AS (SELECT end_ns, outcome = 'completed' AS done, if(of_ttft, ttft_ms, e2e_ms) AS ms,\n"
        f"    {bad} AS bad\n  FROM requests WHERE {condition})\n"
        "SELECT end_ns, bad FROM ended WHERE (bad OR ms IS NOT NULL AND (done OR of_ttft))\n"
        f"  AND NOT (SELECT {only_the_few_bad_show} FROM ended))"
    )


def gpu_reading(field: str) -> str:
    """In base units."""
    _, worst, scale = GPU_READINGS[field]
    return f"toFloat64({worst}If({field}, {IS_BUSY if field == 'sm_clock_mhz' else 1})) * {scale}"


def stage_of(rank: str) -> str:
    """Given a `width` from `schedulers`. The ranks of one scheduler and stage are peers."""
    return f"intDivOrZero({rank}, width)"


def schedulers(condition: str, ranks: str = "ranks", span: TimeRange | None = None) -> str:
    """A row for each scheduler of these ranks: their `numbers`, and the `width` of a pipeline stage, or 0 without one.

    A replica may have been restarted with other settings, so a scheduler takes those that were reported nearest to it.
    A caller that knows the `span` of the ranks saves a reading of them.
    """
    ranks = "ranks_rows" if ranks == "ranks" else ranks  # It is quicker, and a row's copies change nothing here.
    ends = (*span,) if span else f"(SELECT (min(start_ns), max(start_ns)) FROM {ranks} WHERE {condition})"
    lives = (
        "SELECT replica, scheduler, groupUniqArray(rank) AS numbers,\n"
        f"    min(start_ns) + intDiv(max(start_ns) - min(start_ns), 2) AS middle_ns\n"
        f"  FROM {ranks} WHERE {condition} GROUP BY replica, scheduler"
    )
    values = (
        " || ".join(f"settings['{flag}']" for flag in flags_of_any_engine(it)) for it in ("stages", "stage_width")
    )
    stages, given = (f"toInt64OrZero({value})" for value in values)
    layouts = (
        f"SELECT replica, {stages} AS stages,\n    {given} AS given, min(t_ns) AS first_ns, max(t_ns) AS last_ns\n"
        f"  FROM processes_rows WHERE t_ns >= span.1 - {SETTINGS_WITHIN_NS} AND t_ns - {SETTINGS_WITHIN_NS} <= span.2\n"
        "    AND stages > 0 GROUP BY replica, pid, stages, given"
    )
    width = "multiIf(stages <= 1, 0, given > 0, given, greatest(1, intDiv(length(numbers), greatest(stages, 1))))"
    away_ns = "greatest(first_ns - middle_ns, middle_ns - last_ns, 0)"
    return (
        f"(WITH {ends} AS span\n"
        f"  SELECT replica, scheduler, numbers,\n    argMin({width},\n      {away_ns}) AS width\n"
        f"  FROM ({lives}) AS lives\n  LEFT JOIN ({layouts}) AS layouts USING replica\n"
        "  GROUP BY replica, scheduler, numbers)"
    )


def rank_lags(condition: str, ranks: str = "ranks", span: TimeRange | None = None) -> str:
    """A row for each step and rank with peers: `lag_s` as `records.ranks` defines it, and `step_s`.

    Without `whole`, only one collective of the step was timed. A step is placed by its first rank, whose host is the
    scheduler's: other hosts have other clocks.
    """
    # Where one collective is sampled, whoever waited least in it came last.
    work = "assumeNotNull(if(whole, step_ns - collective_ns, -sampled_collective_ns))"
    steps = (
        "SELECT replica, scheduler, argMin(start_ns, rank) AS began_ns, collective_ns IS NOT NULL AS whole,\n"
        f"    groupArray(rank) AS timed, groupArray({work}) AS works,\n"
        "    groupArray(assumeNotNull(step_ns)) AS lengths\n"
        f"  FROM {ranks} WHERE {condition} AND step_ns > 0 AND (whole OR sampled_collective_ns IS NOT NULL)\n"
        "  GROUP BY replica, scheduler, step, whole HAVING count() > 1"
    )
    in_stage = f"(value, number) -> {stage_of('number')} = stage"
    stages = (
        f"SELECT replica, began_ns, whole, arrayFilter({in_stage}, timed, timed) AS peers,\n"
        f"    arrayFilter({in_stage}, works, timed) AS their_works,\n"
        f"    arrayFilter({in_stage}, lengths, timed) AS their_lengths,\n"
        "    arraySort(their_works) AS ordered, intDiv(length(peers), 2) AS low, length(peers) - low AS high\n"
        f"  FROM ({steps}) AS of_steps\n"
        f"  JOIN {schedulers(condition, ranks, span)} AS of_schedulers USING (replica, scheduler)\n"
        f"  ARRAY JOIN arrayDistinct(arrayMap(number -> {stage_of('number')}, timed)) AS stage WHERE length(peers) > 1"
    )
    nth_peer = "if(work > ordered[{0}], ordered[{0}], ordered[{0} + 1])".format
    return (
        "(SELECT replica, rank, began_ns, whole, took / 1e9 AS step_s,\n"
        f"    (work - ({nth_peer('low')}\n      + {nth_peer('high')}) / 2) / 1e9 AS lag_s\n"
        f"  FROM ({stages})\n  ARRAY JOIN peers AS rank, their_works AS work, their_lengths AS took)"
    )


def straggler_losses(condition: str) -> str:
    """A row for each verdict and rank that held its request up, with the `lost_ms`.

    `is_noticed` says whether the request lost enough to the cause for reports to call the rank a straggler.
    """
    return (
        "(SELECT if(culprit_in_prefill[place], prefill_replica, own_replica) AS replica,\n"
        "    id, end_ns, latency_ms, cause, behinds[indexOf(causes, cause)] AS behind,\n"
        "    ifNull(number, 0) AS rank, gpu, lost_ms,\n"
        f"    cause_ms[indexOf(causes, cause)] >= {NOTICED_SHARE} * latency_ms AS is_noticed\n"
        f"  FROM (SELECT *, behind AS behinds, replica AS own_replica\n"
        f"    FROM verdicts WHERE {condition} AND {BLAMES_A_RANK})\n"
        "  ARRAY JOIN culprit_cause AS cause, culprit_is_behind AS is_behind, culprit_rank AS number,\n"
        "    culprit_gpu AS gpu, culprit_ms AS lost_ms, arrayEnumerate(culprit_ms) AS place\n"
        f"  WHERE cause IN {list(STRAGGLER_CAUSES)} AND NOT is_behind)"
    )
