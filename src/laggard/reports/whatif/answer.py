"""All the what-ifs that were asked."""

from laggard.records.answers.whatif import FanOut, Hedge, WhatIf
from laggard.records.rows import Verdict
from laggard.records.summary import LEVELS, Distribution, Latency
from laggard.records.verdicts import DIVIDED
from laggard.reports.figures import quantiles
from laggard.reports.timings.table import Timings
from laggard.reports.whatif.asked import Asked, Delay
from laggard.reports.whatif.fan_out import OF_A_FAN_OUT, fan_out
from laggard.reports.whatif.hedge import OF_A_HEDGE, hedge
from laggard.reports.whatif.without import Removals

WAITED_FOR = ("ttft", "e2e")
DEFAULT_CALLS, DEFAULT_DELAY = 10, Delay(level=0.95)


def what_if(timings: Timings, verdicts: list[tuple[Verdict, int]], asked: Asked) -> WhatIf:
    """`verdicts` are on completed requests, each with its weight. If nothing is asked, one of each kind is."""
    without = Removals(verdicts, _of_all(timings)) if verdicts and needs_verdicts(asked) else None
    notes = _notes(timings, undiagnosed=needs_verdicts(asked) and not verdicts)
    if not any(asked):
        asked = Asked([DEFAULT_CALLS], [DEFAULT_DELAY], without.likeliest() if without else [])
    metrics = [metric for metric in WAITED_FOR if timings.values(metric).ms.size]
    fan_outs: list[FanOut] = [
        {
            "calls": calls,
            "latency_ms": {metric: fan_out(timings, metric, calls) for metric in metrics},
            "assumptions": OF_A_FAN_OUT,
        }
        for calls in asked.fan_outs
    ]
    hedges: list[Hedge] = [
        {
            "percentile": f"p{100 * delay.level:g}" if delay.level else None,
            "latency_ms": {metric: hedge(timings, metric, delay) for metric in metrics},
            "assumptions": OF_A_HEDGE,
        }
        for delay in asked.hedges
    ]
    return {
        "requests": timings.outcomes.get("completed", 0),
        "unjudged": without.unjudged if without else None,
        "fan_out": fan_outs if metrics else [],
        "hedge": hedges if metrics else [],
        "without": [without.answer(name) for name in asked.without] if without else [],
        "notes": notes,
    }


def needs_verdicts(asked: Asked) -> bool:
    return bool(asked.without) or not any(asked)


def _of_all(timings: Timings) -> Latency:
    """Timings may be an even sample, so their counts are scaled up to all completed requests."""
    scale = timings.outcomes.get("completed", 0) / max(1, int(timings.ended("completed").sum()))
    return {
        metric: Distribution(round(ms.size * scale), quantiles(ms, list(LEVELS.values())), float(ms.max()))
        for metric in DIVIDED
        if (ms := timings.values(metric).ms).size
    }


def _notes(timings: Timings, undiagnosed: bool) -> list[str]:
    if not timings.values("e2e").ms.size and not timings.values("ttft").ms.size:
        return ["There are no completed requests with times."]
    notes = ["No request has a verdict yet, so nothing can be taken away."] if undiagnosed else []
    if others := timings.total - timings.outcomes.get("completed", 0):
        notes.append(f"{others:,} of {timings.total:,} requests did not complete, and are left out.")
    timed = max(timings.values(metric).ms.size for metric in WAITED_FOR)
    if len(timings) < timings.total:
        notes.append(f"This rests on {timings.sample_note()}, so requests in a row lie further apart than they did.")
    elif untimed := timings.outcomes.get("completed", 0) - timed:
        notes.append(f"{untimed:,} of the completed requests have no times, and are left out.")
    return notes
