"""The comparison as a whole."""

import numpy as np

from laggard.records.answers.changes import (
    CauseChange,
    ComparedFigures,
    Comparison,
    OutcomeChange,
    Reason,
    SideCounts,
    Verdict,
)
from laggard.records.outcomes import MATERIAL_SHARE, mostly_unfinished
from laggard.records.summary import LEVELS
from laggard.reports.changes import differences
from laggard.reports.comparing import sentences
from laggard.reports.comparing.changes import (
    CONFIDENCE,
    TRIVIAL,
    Changes,
    outcome_change,
    percentile_changes,
    rise_in_share,
)
from laggard.reports.comparing.mix import SURE_Z, Mix, equal_mix
from laggard.reports.figures import enough_for, quantiles
from laggard.reports.timings.table import INPUT_SIZES, CauseTime, Timings

FAILING = ("worse", "mixed")
TOO_BIG_TO_IGNORE = 2.0  # A percentile that grew by this factor stands in the way of `better`, sure or not.
MIN_CAUSE_SHARE = 0.02  # Of the mean or the P99 latency.
_NOTHING = CauseTime(0.0, 0.0)


def compare(before: Timings, after: Timings) -> Comparison:
    mix, changes = _at_equal_mix(before, after)
    failures, cancellations = (outcome_change(before, after, each, changes.z) for each in ("failed", "cancelled"))
    verdict, reason = _verdict(changes, mix, failures, cancellations)
    if not (len(before) and len(after)):
        reason = "empty"
    elif mostly_unfinished(after.outcomes):
        verdict, reason = _of_unfinished_run(verdict, reason, failures, cancellations)
    elif mostly_unfinished(before.outcomes) and verdict == "unchanged":
        verdict, reason = "inconclusive", "unfinished"
    found: ComparedFigures = {
        "verdict": verdict,
        "reason": reason,
        "requests_needed": _needed(changes) if reason in ("too_few", "noise", "rise") else None,
        "confidence": CONFIDENCE,
        "trivial": TRIVIAL,
        "before": _side(before),
        "after": _side(after),
        "metrics": changes.rows,
        "too_few": changes.too_few,
        "failures": failures,
        "cancellations": cancellations,
        "mix": {
            "known": mix.known,
            "reweighted": any("as_measured" in row for row in changes.rows),
            "little_common": mix.little_common,
            "left_out": {"before": round(mix.left_out[0], 4), "after": round(mix.left_out[1], 4)},
        },
        "causes": _causes(before, after),
        "differences": differences(before.setup, after.setup) if before.setup and after.setup else [],
        "distributions": changes.distributions,
    }
    return {**found, "summary": sentences.summary(found), "notes": sentences.notes(found, changes.one_sided)}


def _at_equal_mix(before: Timings, after: Timings) -> tuple[Mix, Changes]:
    """A mere hint that the mixes differ leaves the figures as measured, unless it explains a change away."""
    mix = equal_mix(before, after)
    if mix.z >= SURE_Z and mix.little_common:
        # The few shapes that both sides have say nothing of the rest. TTFT needs only the prompts in common.
        inputs = equal_mix(before, after, INPUT_SIZES)
        metrics = ["ttft"] if inputs.known and not inputs.little_common else []
        return mix, percentile_changes(before, after, inputs, metrics)
    if mix.z >= SURE_Z:
        return mix, percentile_changes(before, after, mix)
    plain = percentile_changes(before, after, mix.as_measured())
    if plain.directions and mix.reweighted and not mix.little_common:
        weighted = percentile_changes(before, after, mix)
        if not plain.directions <= weighted.directions:
            return mix, weighted
    return mix.as_measured(), plain


def _verdict(
    changes: Changes, mix: Mix, failures: OutcomeChange, cancellations: OutcomeChange
) -> tuple[Verdict, Reason]:
    """Failures and cancellations are judged too: percentiles leave those requests out, and then look better."""
    if failures["verdict"] == "worse":
        return "worse", "failures"
    directions = changes.directions | {"better"} if failures["verdict"] == "better" else changes.directions
    if "worse" in directions:
        return "mixed" if "better" in directions else "worse", "latency"
    if failures["verdict"] == "suspect":
        return "inconclusive", "failures"
    if cancellations["verdict"] in ("worse", "suspect") and rise_in_share(cancellations) > MATERIAL_SHARE:
        return "inconclusive", "cancellations"
    if directions and any(row["after_ms"] > TOO_BIG_TO_IGNORE * row["before_ms"] for row in changes.rows):
        return "inconclusive", "rise"
    if directions:
        return "better", "latency" if changes.directions else "failures"
    if mix.little_common:
        return "inconclusive", "shapes"
    if any(row["verdict"] == "inconclusive" for row in changes.rows):
        return "inconclusive", "noise"
    if not any(row["percentile"] == "p99" for row in changes.rows):
        return "inconclusive", "no_metric" if changes.one_sided and not changes.too_few else "too_few"
    return "unchanged", "latency"


def _of_unfinished_run(
    verdict: Verdict, reason: Reason, failures: OutcomeChange, cancellations: OutcomeChange
) -> tuple[Verdict, Reason]:
    """A run that mostly did not finish is never better or unchanged. It is worse if it lost more, even in one burst."""
    if failures["verdict"] in ("worse", "suspect"):
        return "worse", "failures"
    if cancellations["verdict"] in ("worse", "suspect"):
        return "worse", "cancellations"
    return (verdict, reason) if verdict in FAILING else ("inconclusive", "unfinished")


def _needed(changes: Changes) -> int:
    return int(max([enough_for(LEVELS["p99"]), *(row["requests_needed"] or 0 for row in changes.rows)]))


def _side(timings: Timings) -> SideCounts:
    return {
        "requests": timings.outcomes.get("completed", 0),
        "failed": timings.outcomes.get("failed", 0),
        "cancelled": timings.outcomes.get("cancelled", 0),
        "dropped_requests": timings.dropped,
        "compared": len(timings),
        "sample": timings.sample_note() or None,
    }


def _causes(before: Timings, after: Timings) -> list[CauseChange]:
    """Those that grew or shrank, by how much they moved the tail. None is listed unless both sides were diagnosed."""
    e2e = [side.values("e2e").ms for side in (before, after)]
    if before.causes is None or after.causes is None or not all(ms.size for ms in e2e):
        return []
    noticed = MIN_CAUSE_SHARE * np.max([(ms.mean(), *quantiles(ms, [LEVELS["p99"]])) for ms in e2e], axis=0)
    found: list[tuple[float, CauseChange]] = []
    for name in sorted(before.causes | after.causes):
        one, other = before.causes.get(name, _NOTHING), after.causes.get(name, _NOTHING)
        moves = [b - a for a, b, least in zip(one, other, noticed, strict=True) if abs(b - a) > max(least, TRIVIAL * a)]
        if moves:
            cause: CauseChange = {
                "cause": name,
                "change": "grew" if moves[-1] > 0 else "shrank",
                "before_ms": one.mean_ms,
                "after_ms": other.mean_ms,
                "before_tail_ms": one.tail_ms,
                "after_tail_ms": other.tail_ms,
            }
            found.append((-abs(moves[-1]), cause))
    return [cause for _, cause in sorted(found, key=lambda pair: pair[0])]
