"""Makes an alert of a rule's trouble, with the cause and the links."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from laggard.alerts.judgements import FAILED, GIVEN_UP_AFTER_NS, UNREADABLE, Ask, Trouble, percent
from laggard.diagnosis.causes import BY_NAME, engine_paused
from laggard.diagnosis.reach import can_delay
from laggard.records.alerts import Alert
from laggard.records.answers.blame import Why
from laggard.records.answers.report import Tail, TailAnalysis, with_basis
from laggard.records.latency import TITLES
from laggard.records.objectives import Objective
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import MINUTE
from laggard.records.verdicts import UNEXPLAINED
from laggard.reports.headline import what_to_set
from laggard.reports.health import behind
from laggard.reports.objectives.stored import check
from laggard.reports.replay.advising import Complaint, can_mend
from laggard.reports.replay.advisor import Advisor, Asked
from laggard.reports.stored import changes, judged_tail
from laggard.reports.tail.settling import has_room, heed_cache, put_number
from laggard.reports.wording import OVERLOAD, behind_sentence, change_time, culprit_list, unjudged_sentence, why_clause
from laggard.runtime.links import range_link, request_link
from laggard.runtime.units import lasting
from laggard.store.database import Database
from laggard.store.queries import engines
from laggard.store.queries.alerts import held_by_pauses, slowest
from laggard.store.queries.alerts_engines import Paused
from laggard.store.queries.progress import of_sources
from laggard.store.queries.summary import summarize_tail

MAX_RANGE_NS = 15 * MINUTE  # The end of a longer range says enough, and sooner.
SOON_AFTER_NS = 30 * MINUTE
MIN_SHARE = 0.1
_LOOK = "Open the slow request. The overview lists what was not visible, and how to turn it on."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AlertMaker:
    ask: Ask
    ask_for_report: Ask
    dashboard_url: str
    objectives: Sequence[Objective] = ()
    advisor: Advisor = field(default_factory=Advisor)

    def make(self, name: str, trouble: Trouble, now_ns: int) -> Alert | None:
        """None if its slow requests are history or a recording."""
        if metric := trouble.metric:
            time = trouble.time._replace(start_ns=max(trouble.time.start_ns, trouble.time.end_ns - MAX_RANGE_NS))
            with _or_without("a slow request"):
                slow = self.ask(slowest, time, trouble.selection, metric)
                live = [request for request in slow if request.live]
                if 2 * len(live) < len(slow):
                    return None
                if live:
                    trouble = replace(trouble, request=(live[0].id, live[0].end_ns))
            with _or_without("saying whether an engine is paused"):
                if held := self.ask(held_by_pauses, time, trouble.selection, metric, trouble.cause == FAILED):
                    trouble = _with_pause(trouble, held)
            if not trouble.cause:
                trouble = replace(trouble, description="The cause could not be looked up in time.", advice=_LOOK)
                with _or_without("its cause"):
                    trouble = self._explained(trouble, time, metric)
            with _or_without("saying whether a source is behind"):
                sources = self.ask(of_sources, now_ns, trouble.selection.replica, GIVEN_UP_AFTER_NS)
                missing = behind_sentence(behind(sources, trouble.time, now_ns))
                trouble = replace(trouble, description=f"{missing} {trouble.description}".strip())
        change = ""
        with _or_without("saying what changed"):
            change = self._last_change(trouble)
        until_ns = min(trouble.time.end_ns + MINUTE, now_ns) if trouble.is_late else now_ns
        shown = TimeRange(max(0, trouble.time.start_ns - MINUTE), max(trouble.time.end_ns, until_ns))
        return Alert(
            name,
            trouble.time.start_ns if trouble.is_late else now_ns,
            trouble.summary,
            trouble.severity,
            trouble.labels,
            description=f"{trouble.description} {change}".strip(),
            cause=trouble.cause,
            culprit=trouble.culprit,
            advice=trouble.advice,
            range_url=range_link(self.dashboard_url, shown, trouble.selection, trouble.page, trouble.metric),
            request_url=request_link(self.dashboard_url, shown, *trouble.request) if trouble.request else "",
            seen_from_ns=trouble.time.start_ns,
            seen_until_ns=trouble.time.end_ns,
            change=change,
        )

    def _explained(self, trouble: Trouble, time: TimeRange, metric: str) -> Trouble:
        """With the cause of the requests that missed its objective, or else that of its tail."""
        report = self.ask_for_report(tail_report, time, trouble.selection, trouble.part)
        tail, said = report["tail"], ""
        if tail and (missed := self._why_missed(trouble, time)):
            tail["why"][metric] = missed
            said = f"Those that missed it lost {why_clause(missed, 'of that time')}. "
        trouble = _with_cause(trouble, report)
        if tail and (why := tail["why"].get(metric)) and can_mend(why):
            trouble = replace(trouble, advice=self._advice(trouble, time, why, tail))
        return replace(trouble, description=said + trouble.description)

    def _why_missed(self, trouble: Trouble, time: TimeRange) -> Why | None:
        """As the report has it. The tail of so short a time may be one request, which says little."""
        if trouble.objective and not trouble.objective.of_flows:
            with _or_without("the cause of all that missed it"):
                own = replace(trouble.objective, selection=trouble.selection, by="", over_ns=None)
                for result in self.ask_for_report(check, own, time, False):
                    if (why := result["why"]) and why["cause"] in BY_NAME:
                        return why
        return None

    def _advice(self, trouble: Trouble, time: TimeRange, why: Why, tail: Tail) -> str:
        with _or_without("a number for its advice"):
            work = self.ask_for_report(engines.work, time, trouble.selection)
            peaks = [peak for own in work if (peak := own[0].kv_usage_peak) is not None]
            heed_cache(why, has_room(max(peaks, default=None)))
            if trouble.objective and tail["from_steps"]:
                others = tuple(each for each in self.objectives if each != trouble.objective)
                complaint = Complaint(why["cause"], replace(trouble.objective, by=""), True, others)
                if fix := self.ask_for_report(self.advisor.fix_soon, Asked(time, trouble.selection, complaint)):
                    put_number(why, fix)
        return why["advice"]

    def _last_change(self, trouble: Trouble) -> str:
        """A long window's trouble may have begun at any time in it, so this looks back from its end."""
        began_ns = max(trouble.time.start_ns, trouble.time.end_ns - MAX_RANGE_NS)
        time = TimeRange(max(0, began_ns - SOON_AFTER_NS), trouble.time.end_ns)
        selection = replace(trouble.selection, replica=trouble.labels.get("replica", trouble.selection.replica))
        if trouble.cause == UNREADABLE or not (found := self.ask_for_report(changes, time, selection)):
            return ""
        last = found[-1]
        said = f"This came {lasting(time.end_ns - last['t_ns'])} after a change."
        if last["t_ns"] > trouble.time.start_ns:  # It may be somebody's attempt at a fix.
            said = "A change lies within the time of this trouble, which may have begun before it."
        return f"{said} {last['sentence']}, {change_time(last)}."


@contextmanager
def _or_without(what: str) -> Iterator[None]:
    """A look-up that fails must not hold up the alert."""
    try:
        yield
    except Exception as error:
        log.warning("an alert goes without %s: %s", what, error)


def tail_report(database: Database, time: TimeRange, selection: Selection, phase: str) -> TailAnalysis:
    """Only a report's `causes` and `tail`. A whole one takes too long on a busy host, which is when alerts fire."""
    return judged_tail(database, time, selection, summarize_tail(database, time, selection), phase)


def _with_pause(trouble: Trouble, held: list[Paused]) -> Trouble:
    pause = max(held, key=held.count)
    state = f"was paused or asleep for {lasting(pause.time.end_ns - pause.time.start_ns)}"
    words = f"Replica {pause.replica} {state if pause.is_over else 'is paused or asleep'}, while requests came to it."
    advice = engine_paused.CAUSE.advice
    return replace(
        trouble,
        description=f"{words} {trouble.description}".strip(),
        cause=engine_paused.CAUSE.name,
        culprit=", ".join(f"replica {name}" for name in sorted({each.replica for each in held})),
        advice=advice if pause.is_over else f"Resume or wake the engine. {advice}",
    )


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
    if outside := [
        each["cause"] for each in causes if each["cause"] != UNEXPLAINED and not can_delay(each["cause"], trouble.part)
    ]:
        description += f" The time of {' and '.join(outside)} lies outside {trouble.part}."
    if not report["tail"] or not (why := report["tail"]["why"].get(metric)):
        return replace(trouble, description=description, cause=UNEXPLAINED, advice=_LOOK)
    culprit = OVERLOAD if why["overload"] else culprit_list(why["culprits"], why["share"])
    if root := why["behind"]:
        description += f" Behind {why['cause']} was {with_basis(root['cause'], root['basis'])}."
        culprit = root["culprit"] or culprit
    advice = what_to_set(why, report["tail"])
    return replace(trouble, description=description, cause=why["cause"], culprit=culprit, advice=advice)
