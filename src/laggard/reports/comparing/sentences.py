"""A comparison in words."""

import math

from laggard.records.answers.changes import SIDES, ComparedFigures, OutcomeChange, PercentileChange, outcomes_of
from laggard.records.latency import SHORT_TITLES, TITLES, percentile_title
from laggard.records.outcomes import mostly_unfinished, unfinished_clause
from laggard.records.verdicts import UNEXPLAINED
from laggard.reports.comparing.changes import FAR_TAIL, TRIVIAL, rise_in_share
from laggard.reports.wording import lost_sentence
from laggard.runtime.units import duration


def summary(found: ComparedFigures) -> str:
    outcomes = {side: outcomes_of(found[side]) for side in SIDES}
    said = [
        f"{side.capitalize()}, {unfinished_clause(own)}." for side, own in outcomes.items() if mostly_unfinished(own)
    ]
    lost = [f"{side.capitalize()}, {lost_sentence(n)}" for side in SIDES if (n := found[side]["dropped_requests"])]
    return " ".join([*lost, *said, _verdict(found)])


def _verdict(found: ComparedFigures) -> str:
    verdict, reason = found["verdict"], found["reason"]
    if verdict == "inconclusive":
        return f"Inconclusive: {_doubt(found)}"
    if verdict == "unchanged":
        return f"Unchanged: every percentile compared is surely within ±{TRIVIAL:.0%}."
    directions = ("worse", "better") if verdict == "mixed" else (verdict,)
    said = [_clause(found, direction) for direction in directions]
    scope = ""
    if reason == "latency" and found["mix"]["little_common"]:
        scope = ", by TTFT alone"
    elif reason == "latency" and found["mix"]["reweighted"]:
        scope = ", at an equal mix of shapes"
    return f"{verdict.capitalize()}{scope}: {', but '.join(said)}.{_cause(found)}"


def _clause(found: ComparedFigures, direction: str) -> str:
    rows = [row for row in found["metrics"] if row["verdict"] == direction]
    outcome = "cancellations" if found["reason"] == "cancellations" else "failures"
    change = found["cancellations"] if outcome == "cancellations" else found["failures"]
    said = [_moved(change, outcome)] if found["reason"] == outcome or change["verdict"] == direction else []
    return " and ".join(said + ([_row(max(rows, key=_importance))] if rows else []))


def _importance(row: PercentileChange) -> tuple[bool, float]:
    """Orders changes by size. The far tail is named only if nothing else moved."""
    return row["percentile"] != FAR_TAIL, abs(row["after_ms"] - row["before_ms"])


def _row(row: PercentileChange) -> str:
    verb = "rose" if row["after_ms"] > row["before_ms"] else "fell"
    figures = f"from {duration(row['before_ms'])} to {duration(row['after_ms'])}"
    return f"{percentile_title(row['metric'], row['percentile'])} {verb} {figures}"


def _moved(shares: OutcomeChange, what: str) -> str:
    verb = "rose" if rise_in_share(shares) > 0 else "fell"
    return f"{what} {verb} from {shares['before_share']:.2%} to {shares['after_share']:.2%} of requests"


def _cause(found: ComparedFigures) -> str:
    change = "shrank" if found["verdict"] == "better" else "grew"
    main = next((each["cause"] for each in found["causes"] if each["change"] == change), UNEXPLAINED)
    return "" if main == UNEXPLAINED or found["reason"] != "latency" else f" The cause that {change} most is {main}."


def _doubt(found: ComparedFigures) -> str:
    match found["reason"]:
        case "empty":
            empty = [side for side in SIDES if not any(outcomes_of(found[side]).values())]
            return f"there are no requests {' or '.join(empty)}."
        case "shapes":
            return "the two sides have too few shapes in common. Send both the same prompt and output lengths."
        case "no_metric":
            return "no latency was measured on both sides."
        case "failures":
            return f"{_moved(found['failures'], 'failures')}, in too few bursts to be sure. Find out why, or run again."
        case "cancellations":
            return f"{_moved(found['cancellations'], 'cancellations')}, which may hide the slowest."
        case "unfinished":
            return "the requests that completed are too small a part of their run to show its speed."
        case "rise":
            rise = _row(max(found["metrics"], key=lambda row: row["after_ms"] / (row["before_ms"] or math.inf)))
            return f"{_clause(found, 'better')}, but {rise}, which may be chance. {_needed(found)}"
        case "too_few":
            return f"there are too few requests for a P99. It takes at least {found['requests_needed']:,} a side."
    return f"no change stands out, and one of {TRIVIAL:.0%} cannot be ruled out. {_needed(found)}"


def _needed(found: ComparedFigures) -> str:
    medians = max((row["requests_needed"] or 0 for row in found["metrics"] if row["percentile"] == "p50"), default=0)
    sooner = f", or {medians:,} for the medians" if 0 < medians < (found["requests_needed"] or 0) else ""
    said = f"It takes about {found['requests_needed']:,} requests a side to settle every percentile{sooner}."
    sampled = [each["compared"] for each in (found["before"], found["after"]) if each["compared"] < each["requests"]]
    return said + (f" A side is sampled down to {min(sampled):,}, so more would not help." if sampled else "")


def notes(found: ComparedFigures, one_sided: list[str]) -> list[str]:
    mix, said = found["mix"], []
    left_out = " and ".join(f"{mix['left_out'][side]:.1%} of the requests {side}" for side in SIDES)
    if mix["little_common"]:
        compared = "only TTFT, which needs just the prompts in common," if found["metrics"] else "no latency"
        said.append(f"The other side lacks the shapes of {left_out}, so {compared} is compared.")
    elif mix["reweighted"]:
        said.append(
            "The mixes of shapes differ, so figures and intervals are at an equal mix. "
            f"Left out, as the other side lacks their shapes: {left_out}."
        )
    elif not mix["known"] and found["metrics"]:
        said.append("Lengths are not known on both sides, so a change in their mix would pass for a change in speed.")
    lowest: dict[str, list[str]] = {}
    for metric in dict.fromkeys(each["metric"] for each in found["too_few"]):
        percentile = next(each["percentile"] for each in found["too_few"] if each["metric"] == metric)
        lowest.setdefault(percentile.upper(), []).append(SHORT_TITLES[metric])
    if lowest:
        listed = "; ".join(f"{name} of {', '.join(metrics)}" for name, metrics in lowest.items())
        said.append(f"Too few requests to compare from {listed}.")
    if one_sided:
        said.append(f"Measured on one side only: {', '.join(TITLES[metric] for metric in one_sided)}.")
    return said + [f"{side.capitalize()} rests on {found[side]['sample']}." for side in SIDES if found[side]["sample"]]
