"""Makes an alert of a rule's trouble, with the cause and the links."""

import logging
from dataclasses import replace

from laggard.alerts.facts import Facts
from laggard.alerts.judgements import Trouble
from laggard.alerts.words import percent
from laggard.diagnosis.reach import can_delay
from laggard.records.alerts import Alert
from laggard.records.answers.tail import TailAnalysis, with_basis
from laggard.records.latency import TITLES
from laggard.records.summary import TimeRange
from laggard.records.times import MINUTE
from laggard.records.verdicts import UNEXPLAINED
from laggard.reports.completeness import behind
from laggard.reports.lacking import behind_sentence
from laggard.reports.wording import culprit_list, unjudged_sentence
from laggard.runtime.links import range_link, request_link
from laggard.store.queries.alerts.requests import SlowRequest

MAX_RANGE_NS = 15 * MINUTE  # The end of a longer range says enough, and sooner.
MIN_SHARE = 0.1
_LOOK = "Open the slow request. The overview lists what was not visible, and how to turn it on."

log = logging.getLogger(__name__)


def alert_of(name: str, trouble: Trouble, now_ns: int, facts: Facts, dashboard_url: str) -> Alert | None:
    """None if its slow requests are history or a recording."""
    if trouble.metric:
        time = trouble.time._replace(start_ns=max(trouble.time.start_ns, trouble.time.end_ns - MAX_RANGE_NS))
        slowest = _slowest(trouble, time, facts)
        live = [request for request in slowest if request.live]
        if 2 * len(live) < len(slowest):
            return None
        trouble = replace(trouble, request=(live[0].id, live[0].end_ns)) if live else trouble
        trouble = trouble if trouble.cause else _explained(trouble, time, facts)
        trouble = _with_what_is_missing(trouble, now_ns, facts)
    until_ns = min(trouble.time.end_ns + MINUTE, now_ns) if trouble.is_late else now_ns
    shown = TimeRange(max(0, trouble.time.start_ns - MINUTE), max(trouble.time.end_ns, until_ns))
    return Alert(
        name,
        trouble.time.start_ns if trouble.is_late else now_ns,
        trouble.summary,
        trouble.severity,
        trouble.labels,
        description=trouble.description,
        cause=trouble.cause,
        culprit=trouble.culprit,
        advice=trouble.advice,
        range_url=range_link(dashboard_url, shown, trouble.selection, trouble.page, trouble.metric),
        request_url=request_link(dashboard_url, shown, *trouble.request) if trouble.request else "",
        seen_from_ns=trouble.time.start_ns,
        seen_until_ns=trouble.time.end_ns,
    )


def _with_what_is_missing(trouble: Trouble, now_ns: int, facts: Facts) -> Trouble:
    try:
        missing = behind(facts.progress(now_ns, trouble.selection.replica), trouble.time, now_ns)
    except Exception as error:
        log.warning("an alert does not say whether a source is behind: %s", error)
        return trouble
    return replace(trouble, description=f"{behind_sentence(missing)} {trouble.description}".strip())


def _slowest(trouble: Trouble, time: TimeRange, facts: Facts) -> list[SlowRequest]:
    try:
        return facts.slowest(time, trouble.selection, trouble.metric or "e2e")
    except Exception as error:
        log.warning("an alert goes without a slow request: %s", error)
        return []


def _explained(trouble: Trouble, time: TimeRange, facts: Facts) -> Trouble:
    try:
        return _with_cause(trouble, facts.report(time, trouble.selection))
    except Exception as error:
        log.warning("an alert goes without its cause: %s", error)
        return replace(trouble, description="The cause could not be looked up in time.", advice=_LOOK)


def _with_cause(trouble: Trouble, report: TailAnalysis) -> Trouble:
    metric = trouble.metric or "e2e"
    tail = f"Of the tail of {TITLES[metric].lower().replace('ttft', 'TTFT')}"
    ranked = sorted(report["causes"], key=lambda cause: cause["shares"].get(metric, 0))
    causes = [cause for cause in reversed(ranked) if cause["shares"].get(metric, 0) >= MIN_SHARE]
    parts = [f"{percent(each['shares'][metric])} is {with_basis(each['cause'], each['basis'])}" for each in causes]
    if report["tail"] and (own := report["tail"]["own_shares"].get(metric)):
        parts.append(f"{percent(own)} is the requests' own work")
    description = f"{tail}, {', '.join(parts)}." if parts else "No slow request has a verdict yet."
    if report["tail"] and (lacking := unjudged_sentence(report["tail"], metric)):
        description = f"{lacking} {description}" if parts else lacking
    if elsewhere := [cause["cause"] for cause in causes if not can_delay(cause["cause"], trouble.part)]:
        causes = [cause for cause in causes if cause["cause"] not in elsewhere]
        if named := [name for name in elsewhere if name != UNEXPLAINED]:
            description += f" The time of {' and '.join(named)} lies outside {trouble.part}."
    if not causes:
        return replace(trouble, description=description, cause=UNEXPLAINED, advice=_LOOK)
    main = causes[0]
    culprits = main["culprits_by_latency"].get(metric, [])
    if len(culprits) == 1 and (tenant := culprits[0]["tenant"]):
        description += f" The culprit's tenant is {tenant}."
    advice = _LOOK if main["cause"] == UNEXPLAINED else main["advice"]
    culprit = culprit_list(culprits, main["shares"][metric])
    return replace(trouble, description=description, cause=main["cause"], culprit=culprit, advice=advice)
