"""Proposes objectives that a baseline would have met on each of its days, with room to spare."""

import json
import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median

from laggard.records.answers.objectives import Suggested, Suggestion
from laggard.records.counting import BASELINE_DAYS, SUGGESTED_METRICS, Sketched, Sums, counted, over_in_sketch
from laggard.records.groups import grouped
from laggard.records.latency import measure
from laggard.records.objectives import MAX_GROUPS, Objective
from laggard.records.rows import RUN, Request
from laggard.records.sketch import quantiles_ns, sketch
from laggard.records.summary import TimeRange
from laggard.records.times import DAY
from laggard.reports.figures import enough_for, gap_sketch
from laggard.runtime.config.objectives import MAX_CHARS, limit_text, parse_objective, quoted
from laggard.runtime.units import duration, utc

Day = defaultdict[tuple[str, str], Counter[int]]  # Sketches by outcome and metric.

HEADROOM = 1.25
LEVELS = {"p99": 0.99, "p95": 0.95, "p90": 0.9}  # The first that the baseline supports is taken.
MAX_MODELS = 20
ODD_DAY = 2  # Times the usual day's percentile.
_ROUND_MS = [step * 10**power / 10 for power in range(8) for step in (10, 15, 20, 25, 30, 40, 50, 60, 80)]


class Baseline:
    """Adds up files as the store's rollups do."""

    def __init__(self) -> None:
        self._bins: defaultdict[tuple[str, str, str, str], Counter[int]] = defaultdict(Counter)
        self._models: set[str] = set()
        self._span: TimeRange | None = None  # From the first request's end to the last one's.

    def add(self, requests: list[Request]) -> None:
        for model, _ in Counter(request.model for request in requests).most_common():
            if len(self._models) < MAX_GROUPS:
                self._models.add(model)
        for request in (each for each in requests if each.model in self._models):
            date = f"{utc(request.end_ns):%Y-%m-%d}" if request.clock == "epoch" else ""
            key, ms = (request.model, request.labels.get(RUN) or date, request.outcome), measure(request)
            self._bins[*key, "itl"].update(gap_sketch([request]))
            for metric in ("ttft", "e2e"):
                self._bins[*key, metric].update(sketch([] if (value := ms[metric]) is None else [value * 1e6]))
        if ends_ns := [*(self._span or ()), *(request.end_ns for request in requests if request.clock == "epoch")]:
            self._span = TimeRange(min(ends_ns), max(ends_ns))

    def result(self) -> tuple[list[Sketched], int]:
        span_ns = self._span.end_ns - self._span.start_ns if self._span else 0
        return [Sketched(*key, bins) for key, bins in self._bins.items() if bins], span_ns


def suggest(sketches: list[Sketched], span_ns: int) -> Suggestion:
    models = grouped(sketches, lambda each: each.model)
    sizes = Counter({model: _requests(_merged(own)) for model, own in models.items()})
    days = min(math.ceil(span_ns / DAY) or 1, len({each.day for each in sketches}))
    found = Suggestion(
        requests=sizes.total(), days=days, objectives=[], too_little=[], notes=[], enough=False, toml="", flags=""
    )
    if days < BASELINE_DAYS and sizes:
        found["too_little"].append(
            f"The baseline covers {f'{days} days' if days > 1 else 'a day or less'}, and a weekly cycle needs "
            f"{BASELINE_DAYS}: a busier day may miss these."
        )
    for model, _ in sizes.most_common(MAX_MODELS) or [("", 0)]:
        if len(sizes) > 1 and not (model and model.isprintable() and len(quoted(model)) < MAX_CHARS / 2):
            found["notes"].append(f"{sizes[model]:,} requests name no model that an objective can, and are left out.")
        else:
            _add_model(found, model if len(sizes) > 1 else "", models.get(model, []))
    if len(sizes) > MAX_MODELS:
        found["notes"].append(f"Only the {MAX_MODELS} busiest models have objectives.")
    flags = " ".join(f"--slo {shlex.quote(each['objective'])}" for each in found["objectives"])
    return found | {"enough": not found["too_little"], "toml": _toml(found["objectives"]), "flags": flags}


def _toml(objectives: list[Suggested]) -> str:
    lines = [
        f"    {json.dumps(each['objective'], ensure_ascii=False)},  "
        f"# was {duration(each['baseline_ms'])}; on the worst day {duration(each['worst_day_ms'])}"
        for each in objectives
    ]
    return "\n".join(["slo = [", *lines, "]"]) if lines else ""


def _merged(sketches: list[Sketched]) -> Day:
    merged: Day = defaultdict(Counter)
    for each in sketches:
        merged[each.outcome, each.metric].update(each.bins)
    return merged


def _requests(day: Day, *outcomes: str) -> int:
    return sum(day[outcome, "e2e"].total() for outcome in outcomes or ("completed", "failed"))


def _add_model(found: Suggestion, model: str, sketches: list[Sketched]) -> None:
    whole = _merged(sketches)
    days = {day: _merged(own) for day, own in grouped(sketches, lambda each: each.day).items()}
    whose, completed = f"Model {model}" if model else "The baseline", _requests(whole, "completed")
    supported = [name for name, level in LEVELS.items() if completed >= enough_for(level)]
    if "p99" not in supported:
        least = "" if supported else f", and any objective {enough_for(min(LEVELS.values()))}"
        needs = f"a P99 needs {enough_for(LEVELS['p99'])}{least}"
        found["too_little"].append(f"{whose} has {completed:,} completed requests with times; {needs}.")
    for name in supported:
        # Failures may take half of the budget. A few requests of a day say nothing of its failures.
        full = [day for day in (whole, *days.values()) if _requests(day) >= enough_for(LEVELS[name])]
        failing = max(_requests(day, "failed") / _requests(day) for day in full)
        if failing <= (1 - LEVELS[name]) / 2:
            for metric in SUGGESTED_METRICS:
                _add_objective(found, metric, name, model, whole, days)
            return
        if name == supported[0]:
            found["notes"].append(
                f"{whose}: up to {failing:.1%} of a day's requests failed, which leaves no room in a {name.upper()}. "
                "Mend that, or choose a healthier range."
            )


def _add_objective(found: Suggestion, metric: str, level: str, model: str, whole: Day, days: dict[str, Day]) -> None:
    if whole["completed", metric].total() < enough_for(LEVELS[level]):
        return
    where = f" where model={quoted(model)}" if model else ""

    def objective(limit_ms: float) -> Objective:
        return parse_objective(f"{metric} {level} < {limit_text(limit_ms)} over 30d{where}")

    def percentile_ms(day: Day) -> float:
        return quantiles_ns(day["completed", metric], [LEVELS[level]])[0] / 1e6

    daily = {name: percentile_ms(day) for name, day in days.items() if day["completed", metric]}
    worst = max(daily, key=daily.__getitem__)
    form = objective(1)
    judged = [day for day in (whole, *days.values()) if _requests(day, "failed") <= form.allowed * _requests(day) / 2]
    fitting = (ms for ms in _ROUND_MS if ms >= HEADROOM * daily[worst])
    limit_ms = next((ms for ms in fitting if all(_meets(form, day, ms / HEADROOM) for day in judged)), None)
    if limit_ms is None:
        return
    text = objective(limit_ms).text
    found["objectives"].append(
        {"objective": text, "baseline_ms": percentile_ms(whole), "worst_day_ms": daily[worst], "limit_ms": limit_ms}
    )
    if daily[worst] > ODD_DAY * (usual_ms := median(daily.values())):
        found["notes"].append(
            f"{worst} sets the limit of {metric}{where}: its {level.upper()} was {duration(daily[worst])}, against a "
            f"usual {duration(usual_ms)}. If that was an incident, choose a range without it."
        )


def _meets(objective: Objective, day: Day, limit_ms: float) -> bool:
    counts = counted(objective, _sums(objective.metric, day, limit_ms))
    return all(count.bad <= objective.allowed * count.total for count in counts)


def _sums(metric: str, day: Day, limit_ms: float) -> Iterator[Sums]:
    for outcome in ("completed", "failed", "cancelled"):
        requests, measured = day[outcome, "e2e"].total(), day[outcome, metric].total()
        # Sketches do not say which requests had a first token, so this is the most that can be true.
        unanswered = min(requests - measured, over_in_sketch(day[outcome, "e2e"], limit_ms)) if metric == "ttft" else 0
        yield Sums(0, "", outcome, requests, measured, over_in_sketch(day[outcome, metric], limit_ms), unanswered)
