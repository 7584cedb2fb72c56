"""Runs the rules that are due, and turns what they say into incidents. It has no clock and no thread."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from laggard.alerts.incidents import Incident, Incidents
from laggard.alerts.judgements import UNREADABLE, Ask, Judgement, Moment, Recovery, Rule, Trouble
from laggard.alerts.why import AlertMaker
from laggard.errors import LaggardError
from laggard.records.alerts import ENDINGS, Alert
from laggard.records.summary import TimeRange
from laggard.records.times import MINUTE, SECOND
from laggard.runtime.units import lasting, several
from laggard.store.queries.alerts import ping

STORE, STORM = "StoreUnreadable", "AlertStorm"
STORE_GRACE_NS = 15 * SECOND  # Before it fires, and again before it resolves.
RETRY_NS = 5 * SECOND
MAX_OPEN = 10  # For each rule. The rest are one storm.
STORM_CALM_NS = MINUTE
LATE_OPEN_NS = 45 * SECOND  # Alertmanager tells nobody of an alert that resolves within its first 30 s.
VERDICTS_WAIT_NS = 10 * SECOND
NOTE_EVERY_NS = 5 * MINUTE
MAX_SLEEP_NS = MINUTE  # A row that was stamped far ahead comes into a rule's view with time alone.
PING_EVERY_NS = 3 * SECOND  # So that a store that fails is found as soon while the rules sleep.

log = logging.getLogger(__name__)


@dataclass
class _Followed:
    """What is remembered of an open incident."""

    confirmed_ns: int  # When its rule last spoke of it.
    held_until_ns: int = 0
    recovering_from_ns: int | None = None


@dataclass
class _Run:
    """What is remembered of a rule until the collector stops."""

    rule: Rule
    asked_ns: int | None = None
    answered_ns: int | None = None
    watched_from_ns: int | None = None
    failing_from_ns: int | None = None
    error: str = ""
    write_mark: object = None  # Of the tables that wake it, as of its last answer.
    alarm_ns: int = 0
    overflowed_ns: int = 0
    followed: dict[str, _Followed] = field(default_factory=dict)  # By fingerprint.
    awaiting_verdicts: list[tuple[int, Trouble]] = field(default_factory=list)  # With when each was found.

    def ready_to_tell(self, troubles: list[Trouble], now_ns: int, last: bool) -> list[Trouble]:
        """Requests that came late have no verdicts yet, and an alert is sent only once."""
        for trouble in troubles:
            if trouble.is_late and all(trouble.labels != each.labels for _, each in self.awaiting_verdicts):
                self.awaiting_verdicts.append((now_ns, trouble))
        due = [pair for pair in self.awaiting_verdicts if last or abs(now_ns - pair[0]) >= VERDICTS_WAIT_NS]
        self.awaiting_verdicts = [pair for pair in self.awaiting_verdicts if pair not in due]
        return [trouble for trouble in troubles if not trouble.is_late] + [trouble for _, trouble in due]

    def is_due(self, now_ns: int) -> bool:
        every_ns = min(self.rule.every_ns, RETRY_NS) if self.error else self.rule.every_ns
        return self.asked_ns is None or abs(now_ns - self.asked_ns) >= every_ns


class Watch:
    def __init__(
        self,
        rules: list[Rule],
        ask: Ask,
        incidents: Incidents,
        maker: AlertMaker,
        write_mark: Callable[..., object] = lambda *_tables: object(),
    ) -> None:
        self._runs = {rule.key: _Run(rule, answered_ns=incidents.watched_ns) for rule in rules}
        self._ask, self._incidents, self._maker, self._write_mark = ask, incidents, maker, write_mark
        self._readable_from_ns: int | None = None
        self._noted_ns = self._pinged_ns = 0

    def tick(self, now_ns: int, last: bool = False) -> None:
        """The `last` one runs every rule, so that what the collector learned as it stopped is told too."""
        self._incidents.send_unsent()
        for incident in self._incidents.open:
            if incident.rule not in self._runs and incident.rule != STORE:
                self._incidents.resolve(
                    incident, now_ns, "removed", "Its objective was removed, so it is no longer watched."
                )
        for run in self._runs.values():
            if last or (run.is_due(now_ns) and not self._sleeps(run, now_ns)):
                self._run(run, now_ns, last)
        # A question that outlasts its time fails those after it too, so another must go first.
        if first := next((key for key, run in self._runs.items() if run.error), None):
            self._runs[first] = self._runs.pop(first)
        self._judge_store(now_ns)
        if self._runs and (last or abs(now_ns - self._noted_ns) >= NOTE_EVERY_NS):
            self._noted_ns = now_ns
            self._incidents.note_watched(min(run.answered_ns or now_ns for run in self._runs.values()))

    def interrupted(self) -> None:
        """The collector stood still, and nobody else is to blame for what it did not hear."""
        for run in self._runs.values():
            run.watched_from_ns = None

    def _sleeps(self, run: _Run, now_ns: int) -> bool:
        if not run.rule.woken_by or run.awaiting_verdicts or not (run.asked_ns or 0) <= now_ns < run.alarm_ns:
            return False
        # While the store fails, each rule must find out whether it is affected.
        if any(each.error for each in self._runs.values()):
            return False
        has_incident = any(each.rule == run.rule.key for each in self._incidents.open)
        return not has_incident and run.write_mark == self._write_mark(*run.rule.woken_by) and self._answers(now_ns)

    def _answers(self, now_ns: int) -> bool:
        if abs(now_ns - self._pinged_ns) >= PING_EVERY_NS:
            try:
                self._ask(ping)
            except LaggardError:
                return False
            self._pinged_ns = now_ns
        return True

    def _run(self, run: _Run, now_ns: int, last: bool) -> None:
        run.asked_ns, write_mark = now_ns, self._write_mark(*run.rule.woken_by)
        was_blind = run.failing_from_ns is not None and now_ns - run.failing_from_ns >= STORE_GRACE_NS
        if run.watched_from_ns is None or was_blind:
            run.watched_from_ns = now_ns
        own = [each.alert for each in self._open(run)]
        resolved = [each.alert for each in self._incidents.resolved if each.rule == run.rule.key]
        firing = [each.alert for each in self._incidents.open]
        moment = Moment(
            now_ns, now_ns - run.watched_from_ns, self._ask, own, resolved, firing, run.answered_ns or now_ns
        )
        try:
            judgements = list(run.rule.judge(moment))
        except Exception as error:
            if not run.error and not isinstance(error, LaggardError):
                log.exception("the rule %s failed", run.rule.name)
            run.failing_from_ns, run.error = run.failing_from_ns or now_ns, str(error) or type(error).__name__
            return
        run.failing_from_ns, run.error, run.answered_ns = None, "", now_ns
        # A trouble that could not be raised is tried again.
        run.write_mark = None if any(isinstance(each, Trouble) for each in judgements) else write_mark
        run.alarm_ns = min([now_ns + MAX_SLEEP_NS, *moment.alarms_ns])
        for incident in self._open(run):
            said = next((each for each in judgements if each.labels == incident.alert.labels), None)
            self._follow(run, incident, said, moment)
        troubles = [each for each in judgements if isinstance(each, Trouble)]
        self._fire(run, run.ready_to_tell(troubles, now_ns, last), moment)

    def _open(self, run: _Run, name: str = "") -> list[Incident]:
        wanted = run.rule.key, name or run.rule.name
        return [each for each in self._incidents.open if (each.rule, each.alert.name) == wanted]

    def _follow(self, run: _Run, incident: Incident, said: Judgement | None, moment: Moment) -> None:
        rule, now_ns, key = run.rule, moment.now_ns, incident.alert.fingerprint
        followed = run.followed.setdefault(key, _Followed(incident.alert.starts_ns))
        if said:
            followed.confirmed_ns = now_ns
        if not isinstance(said, Recovery):
            followed.recovering_from_ns = None
        unknown_ns = min(now_ns - followed.confirmed_ns, moment.watched_ns)
        if isinstance(said, Recovery):
            first_ns = followed.recovering_from_ns = followed.recovering_from_ns or now_ns
            if now_ns < max(first_ns + rule.settle_ns, followed.held_until_ns):
                return
            recovered_ns = said.since_ns or said.at_ns or first_ns
            self._incidents.resolve(incident, said.at_ns or now_ns, "recovered", said.words, recovered_ns)
        elif isinstance(said, Trouble) and (incident.alert.severity, said.severity) == ("ticket", "page"):
            self._incidents.resolve(incident, now_ns, "replaced", "It grew worse, and a page takes its place.")
        elif isinstance(said, Trouble) and said.replaces:
            self._incidents.resolve(incident, now_ns, "replaced", "A later alert takes its place.")
        elif unknown_ns >= rule.forget_ns:
            words = (
                f"{ENDINGS['no_data']}: for {lasting(unknown_ns)} there was too little {rule.evidence} to judge it by."
            )
            self._incidents.resolve(incident, now_ns, "no_data", words)
        else:
            return
        del run.followed[key]

    def _fire(self, run: _Run, troubles: list[Trouble], moment: Moment) -> None:
        rule, overflow = run.rule, []
        for trouble in troubles:
            own = [each.alert.labels for each in self._open(run)]
            if trouble.labels in own or moment.was_told(trouble):
                continue
            if len(own) >= MAX_OPEN:
                overflow.append(trouble)
            elif alert := self._raise(rule.key, rule.name, trouble, moment.now_ns):
                held_until_ns = moment.now_ns + LATE_OPEN_NS if trouble.is_late else 0
                run.followed[alert.fingerprint] = _Followed(moment.now_ns, held_until_ns)
        storms = self._open(run, STORM)
        run.overflowed_ns = moment.now_ns if overflow else run.overflowed_ns
        if overflow and not storms:
            self._raise(rule.key, STORM, _storm(rule, overflow), moment.now_ns)
        elif storms and min(moment.now_ns - run.overflowed_ns, moment.watched_ns) >= STORM_CALM_NS:
            self._incidents.resolve(
                storms[0], moment.now_ns, "replaced", "All that still fire have alerts of their own."
            )

    def _judge_store(self, now_ns: int) -> None:
        failing = [run for run in self._runs.values() if run.failing_from_ns is not None]
        self._readable_from_ns = None if failing else self._readable_from_ns or now_ns
        from_ns = min((run.failing_from_ns or now_ns for run in failing), default=now_ns)
        incident = next((each for each in self._incidents.open if each.rule == STORE), None)
        if not incident and now_ns - from_ns >= STORE_GRACE_NS:
            self._raise(STORE, STORE, _unreadable(failing, len(self._runs), TimeRange(from_ns, now_ns)), now_ns)
        elif incident and self._readable_from_ns and now_ns - self._readable_from_ns >= STORE_GRACE_NS:
            self._incidents.resolve(incident, now_ns, "recovered", "The store answers again.", self._readable_from_ns)

    def _raise(self, key: str, name: str, trouble: Trouble, now_ns: int) -> Alert | None:
        if alert := self._maker.make(name, trouble, now_ns):
            self._incidents.fire(key, alert)
        return alert


def _storm(rule: Rule, overflow: list[Trouble]) -> Trouble:
    return Trouble(
        {"rule": rule.key},
        f"{len(overflow):,} more of {rule.name} would fire, beside the {MAX_OPEN} that do.",
        overflow[0].time,
        "page" if any(trouble.severity == "page" for trouble in overflow) else "ticket",
        description=f"Such as: {overflow[0].summary}",
        advice="Look for one cause that they share.",
    )


def _unreadable(failing: list[_Run], rules: int, time: TimeRange) -> Trouble:
    return Trouble(
        {},
        f"Laggard has not been able to read its store for {lasting(time.end_ns - time.start_ns)}, "
        f"so {len(failing)} of its {several(rules, 'alert rule')} cannot fire or resolve.",
        time,
        description=failing[0].error,
        cause=UNREADABLE,
        advice="Check that ClickHouse is up and has room, and read the collector's log.",
        page="health",
    )
