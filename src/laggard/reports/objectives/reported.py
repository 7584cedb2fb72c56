"""The objectives and the alerts in a report on the store."""

from collections.abc import Sequence
from dataclasses import replace

from laggard.records.alerts import Alert
from laggard.records.answers.objectives import ReportedResult
from laggard.records.answers.report import Incident
from laggard.records.objectives import Objective, narrowed
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.reports.objectives.stored import check
from laggard.store.database import Database

MAX_EXPLAINED = 2  # Groups of each objective.


def alerts_in(alerts: Sequence[Alert], time: TimeRange, selection: Selection) -> list[Alert]:
    """Those that were open or had their evidence in the range, and are not about another replica, model and so on."""
    pairs = selection.pairs()
    return sorted(
        (
            alert
            for alert in alerts
            if _stretch(alert).start_ns < time.end_ns and time.start_ns < _stretch(alert).end_ns
            if all(alert.labels.get(name, value) == value for name, value in pairs.items())
        ),
        key=lambda alert: alert.starts_ns,
    )


def incident_of(alert: Alert) -> Incident:
    return {
        "name": alert.name,
        "labels": alert.labels,
        "severity": alert.severity,
        "fired_ns": alert.starts_ns,
        "resolved_ns": alert.ends_ns,
        "ending": alert.ending or None,
        "cause": alert.cause or None,
        "culprit": alert.culprit or None,
    }


def reported_results(
    database: Database,
    objectives: Sequence[Objective],
    alerts: Sequence[Alert],
    time: TimeRange,
    selection: Selection,
    exact: bool,
) -> list[ReportedResult]:
    own = filter(None, (narrowed(objective, selection) for objective in objectives))
    return [result for objective in own for result in _judged(database, objective, alerts, time, exact)]


def _judged(
    database: Database, objective: Objective, alerts: Sequence[Alert], time: TimeRange, exact: bool
) -> list[ReportedResult]:
    """A long range would dilute an incident, or mix it with an earlier one, so an alert's own time is tried too."""
    stretches = [time]
    if own := [alert for alert in alerts if alert.labels.get("objective") == objective.text]:
        latest = max(own, key=lambda alert: (_stretch(alert).end_ns, -alert.starts_ns))
        start_ns, end_ns = _stretch(latest)
        stretches.insert(bool(latest.ends_ns), TimeRange(max(start_ns, time.start_ns), min(end_ns, time.end_ns)))
    results: dict[TimeRange, list[ReportedResult]] = {}
    for stretch in dict.fromkeys(stretches):
        from_ns = None if stretch == time else stretch.start_ns
        until_ns = None if stretch.end_ns == time.end_ns else stretch.end_ns
        # A budget is of a whole window, so on a part of that only the limit is judged.
        judged = objective if stretch == time else replace(objective, over_ns=None)
        found = check(database, judged, stretch, exact, MAX_EXPLAINED)
        results[stretch] = [{**each, "from_ns": from_ns, "until_ns": until_ns} for each in found]
        if any(each["state"] == "missed" for each in found):
            return results[stretch]
    return results[time]


def _stretch(alert: Alert) -> TimeRange:
    return TimeRange(min(alert.seen_from_ns or alert.starts_ns, alert.starts_ns), alert.ends_ns or TimeRange().end_ns)
