"""Who was hit: the requests that the headline is about, by tenant and by replica."""

from collections import Counter
from collections.abc import Callable, Sequence

from laggard.records.answers.objectives import ReportedResult
from laggard.records.answers.report import Headline, Hit, HitGroup, ReportBody
from laggard.records.objectives import OTHER_GROUPS, Objective
from laggard.records.rows import Verdict
from laggard.records.selection import LABEL_PREFIX, Selection
from laggard.records.verdicts import DIVIDED
from laggard.reports.objectives.verdict import group_of
from laggard.reports.wording import LATENCY_NAMES, missed_objectives
from laggard.runtime.units import duration

HIT_SHARE = 0.25  # Of a request's latency.
MAX_GROUPS = 8

Weighted = Sequence[tuple[Verdict, int]]


def who_was_hit(report: ReportBody, headline: Headline, verdicts: Weighted, asked: Sequence[Objective]) -> Hit | None:
    """Among the requests of the first missed objective. None if no slow requests miss one, and no cause is named."""
    metric, cause = headline["metric"], headline["cause"]
    total, parts = DIVIDED[metric]
    first = next(iter(missed_objectives(report["objectives"])), None)
    verdicts, whose = _covered_by(first, report["objectives"], asked, verdicts) if first else (verdicts, "")
    if first and first["unit"] == "ms" and first["metric"] in (*DIVIDED, "itl"):
        least_ms, cause = first["limit"], None
        what = f"had {LATENCY_NAMES[metric]} of {duration(least_ms)} or more"
    elif cause:
        # A quarter of next to nothing hurts nobody.
        least_ms = report["latency_ms"][metric]["p50"] if metric in report["latency_ms"] else 0
        what = f"lost at least {HIT_SHARE:.0%} of {LATENCY_NAMES[metric]} above the median to {cause}"
    else:
        return None

    def is_hit(verdict: Verdict) -> bool:
        if (ms := getattr(verdict, total)) is None or ms < least_ms:
            return False
        lost_ms = dict(zip(verdict.causes, getattr(verdict, parts), strict=True))
        return not cause or lost_ms.get(cause, 0) >= HIT_SHARE * ms

    if not (hit := [(verdict, weight) for verdict, weight in verdicts if is_hit(verdict)]):
        return None

    def by(name_of: Callable[[Verdict], str]) -> list[HitGroup]:
        counts, of = Counter[str](), Counter[str]()
        for counter, weighted in ((counts, hit), (of, verdicts)):
            for verdict, weight in weighted:
                counter[name_of(verdict)] += weight
        largest = sorted(filter(None, counts), key=lambda name: (-counts[name], name))[:MAX_GROUPS]
        return [{"name": name, "requests": counts[name], "of": of[name]} for name in largest]

    requests, of = (sum(weight for _, weight in each) for each in (hit, verdicts))
    about = "About " if any(weight > 1 for _, weight in hit) else ""
    return {
        "requests": requests,
        "of": of,
        "sentence": f"{about}{requests:,} of {of:,} completed requests{whose} {what}.",
        "tenants": by(lambda verdict: verdict.tenant),
        "replicas": by(lambda verdict: verdict.replica),
    }


def _covered_by(
    result: ReportedResult, results: Sequence[ReportedResult], asked: Sequence[Objective], verdicts: Weighted
) -> tuple[Weighted, str]:
    """Those within its `where` and its group, and words for them. None are known by a label, as verdicts have none."""
    where = next((each.selection for each in asked if each.text == result["objective"]), Selection())
    by, group = result["by"] or "", result["group"]
    if where.labels or by.startswith(LABEL_PREFIX):
        return [], ""
    listed = {each["group"] for each in results if each["objective"] == result["objective"]}

    def is_covered(verdict: Verdict) -> bool:
        own = group_of(verdict, by)
        return (own if own in listed else OTHER_GROUPS) == group and where.holds_but_for_labels(verdict)

    pairs = where.pairs() | ({by: group or "(none)"} if by else {})
    words = " and ".join(f"{name} {value}" for name, value in pairs.items())
    return [each for each in verdicts if is_covered(each[0])], f" with {words}" if words else ""
