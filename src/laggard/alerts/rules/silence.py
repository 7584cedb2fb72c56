"""The rules on Laggard's own sources: one falls silent, an engine ends, or records come late."""

from collections.abc import Iterator
from dataclasses import replace

from laggard.alerts.judgements import GIVEN_UP_AFTER_NS, Judgement, Labels, Moment, Recovery, Rule, Trouble
from laggard.alerts.rules import hang
from laggard.records.endings import CRASHED, STOPPED
from laggard.records.groups import grouped
from laggard.records.objectives import Severity
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import DESCRIBED_EVERY, HOUR, MINUTE, PROCESS_SILENT, SECOND
from laggard.reports.health import behind
from laggard.reports.wording import who_is_behind
from laggard.runtime.units import lasting, several, utc
from laggard.store.queries import alerts
from laggard.store.queries.alerts import Engine, Scrape
from laggard.store.queries.progress import Agent, Progress, agents, is_heard

NAME = "SourceSilent"
PRESENT_NS = DESCRIBED_EVERY + 2 * SECOND
LOOK_BACK_NS = 10 * MINUTE
FORGET_NS = HOUR
DYING_NS = 15 * SECOND  # A front end fails its requests when its core dies, and exits only then.
_UNKNOWN = "What it would report is now unknown."
_HEARD = "It is heard again."


def _judge(moment: Moment) -> Iterator[Judgement]:
    """An agent or a scrape is no longer heard, or an engine has ended.

    An engine and a scrape are timed by their agent's heartbeats, so rows that land late are no silence. Silent for what
    stopped in good order, and for what vanished while the collector was not watching.
    """
    by_name = grouped(moment.ask(agents, FORGET_NS + LOOK_BACK_NS), lambda agent: agent.name)
    for name, own in by_name.items():
        yield from _of_agents(name, own, moment)
    # Of an engine on several hosts, only the time that all its agents have reached is known.
    reached_ns = {
        name: min((each.t_ns for each in own if not each.stopping), default=0) for name, own in by_name.items()
    }
    engines = moment.ask(alerts.engines, moment.now_ns - LOOK_BACK_NS - MINUTE)  # They outlast their scrapes here.
    for engine in engines:
        yield from _of_engine(engine, reached_ns.get(engine.agent, 0), moment)
    explained = {alert.labels["replica"] for alert in moment.firing if alert.name == hang.NAME}
    explained |= {each.replica for each in engines if not _runs(each, reached_ns.get(each.agent, 0))}
    scrapes = moment.ask(alerts.scrapes, moment.last(LOOK_BACK_NS))
    for scrape in scrapes:
        # A scraper may add an address to its agent's name.
        agent_ns = reached_ns.get(scrape.replica) or reached_ns.get(scrape.replica.rpartition("@")[0], 0)
        yield from _of_scrape(scrape, agent_ns, scrape.replica in explained, moment)
    # No source can count as silent before the one that has been quiet for longest does.
    latest_ns = max([moment.now_ns, *reached_ns.values()])
    quiet_ns = [each.silent_s * SECOND for own in by_name.values() for each in own if not each.stopping]
    quiet_ns += [latest_ns - each.alive_ns for each in engines] + [latest_ns - each.last_ns for each in scrapes]
    moment.alarms_ns.append(moment.now_ns + PROCESS_SILENT - max([0, *quiet_ns]) - SECOND)


def _of_agents(name: str, namesakes: list[Agent], moment: Moment) -> Iterator[Judgement]:
    """They are timed by the store's clock, so that theirs does not matter."""
    by_host = {agent.host: agent for agent in sorted(namesakes, key=lambda agent: -agent.silent_s)}
    heard = {host for host, agent in by_host.items() if is_heard(agent)}
    incidents = [alert.labels for alert in moment.open if alert.labels.items() >= _labels("agent", name).items()]
    for labels in incidents:
        host = labels.get("host")
        if host in heard or (heard and host not in by_host):  # Another may have taken its place.
            yield Recovery(labels, _HEARD)
    for host, agent in by_host.items():
        silent_ns = agent.silent_s * SECOND
        labels = _labels("agent", name) | ({"host": host} if len(by_host) > 1 else {})
        is_news = not agent.stopping and not any(each.get("host", host) == host for each in incidents)
        if is_news and PROCESS_SILENT <= silent_ns <= min(moment.watched_ns, LOOK_BACK_NS):
            who = f"{name} on {host}" if "host" in labels else name
            yield _trouble(
                labels,
                f"Nothing from the agent {who} has been stored for {lasting(silent_ns)}.",
                moment.now_ns - silent_ns,
                "page" if agent.running else "ticket",
                f"It left {several(agent.running, 'request')} open. {_UNKNOWN}",
                "Check that it runs, and that the collector can be reached and has room.",
            )


def _runs(engine: Engine, agent_ns: int) -> bool:
    return engine.alive_ns > engine.ended_ns and agent_ns - engine.alive_ns <= PRESENT_NS


def _of_engine(engine: Engine, agent_ns: int, moment: Moment) -> Iterator[Judgement]:
    labels = _labels("engine", engine.replica)
    if incident := moment.incident(labels):
        is_later = engine.ending and engine.ended_ns > (incident.seen_until_ns or incident.starts_ns)
        if is_later and incident.severity == "ticket":
            for later in _of_ending(engine, engine.ending, engine.ended_ns, moment):
                if later.severity == "page" or incident.cause != later.cause:
                    yield replace(later, replaces=True)
        if agent_ns and _runs(engine, agent_ns):
            yield Recovery(labels, "It runs again.")
        return
    if engine.ending:
        yield from _of_ending(engine, engine.ending, engine.ended_ns, moment)
    vanished = engine.alive_ns > engine.ended_ns and agent_ns - engine.alive_ns >= PROCESS_SILENT
    if vanished and moment.now_ns - engine.alive_ns <= moment.watched_ns:
        yield from _of_ending(engine, "", engine.alive_ns, moment)


def _of_ending(engine: Engine, ending: str, t_ns: int, moment: Moment) -> Iterator[Trouble]:
    failed = moment.ask(alerts.failures, TimeRange(t_ns - DYING_NS, t_ns + DESCRIBED_EVERY), engine.replica)
    labels, subject = _labels("engine", engine.replica), f"The engine of replica {engine.replica}"
    at, harm = f"{utc(t_ns):%H:%M:%S} UTC", f"{several(failed.total, 'request')} failed as it went."
    severity: Severity = "page" if failed.total else "ticket"
    if ending == CRASHED:
        advice = "Read the engine's log. If it just breaks off, look for an out-of-memory kill in `dmesg`."
        yield _trouble(labels, f"{subject} crashed at {at}.", t_ns, severity, harm, advice, "engine_crashed")
    elif ending == STOPPED:
        if failed.cut_off:
            summary = f"{subject} was stopped at {at}, with {several(failed.cut_off, 'request')} under way."
            advice = "Take a replica out of service, and let its requests end, before you stop it."
            yield _trouble(labels, summary, t_ns, "ticket", "It did not crash.", advice, "engine_stopped")
    # A brief one that left nothing undone was a job, and no service.
    elif failed.total or t_ns - engine.started_ns >= LOOK_BACK_NS:
        summary = f"{subject} has been gone since {at}, and nothing shows whether it was stopped or killed."
        yield _trouble(labels, summary, t_ns, severity, harm, "Read the end of the engine's log.")


def _of_scrape(scrape: Scrape, agent_ns: int, is_explained: bool, moment: Moment) -> Iterator[Judgement]:
    labels, silent_ns = _labels("scrape", scrape.replica), agent_ns - scrape.last_ns
    # A full spool gives up gauges first, so they may be missing from a backlog.
    if moment.now_ns - agent_ns > PRESENT_NS:
        return
    if silent_ns < max(PROCESS_SILENT, 3 * scrape.last_gap_ns):  # A page may be scraped seldom.
        yield Recovery(labels, _HEARD)
    elif silent_ns <= moment.watched_ns and not is_explained and not moment.incident(labels):
        yield _trouble(
            labels,
            f"The metrics page of replica {scrape.replica} has not been read for {lasting(silent_ns)}.",
            scrape.last_ns,
            "page" if scrape.busy else "ticket",
            f"It left {several(scrape.busy, 'request')} open. {_UNKNOWN}",
            "Check that the engine is up. The health page says why the scrape fails.",
        )


def _labels(source: str, name: str) -> Labels:
    return {"source": source, "replica": name}


def _trouble(
    labels: Labels,
    summary: str,
    t_ns: int,
    severity: Severity,
    description: str,
    advice: str,
    cause: str = "source_silent",
) -> Trouble:
    on_host = f" on {labels['host']}" if "host" in labels else ""
    return Trouble(
        labels,
        summary,
        TimeRange(t_ns, t_ns + 1),
        severity,
        Selection(replica=labels["replica"]),
        description=description,
        cause=cause,
        culprit=f"{labels['source']} {labels['replica']}{on_host}",
        advice=advice,
        page="health",
    )


RULE = Rule(
    NAME,
    _judge,
    every_ns=4 * SECOND,
    forget_ns=FORGET_NS,
    settle_ns=MINUTE,
    woken_by=("processes", "gauges", "requests"),
)


STEADY_MINUTES = 10
MIN_A_MINUTE = 20
SPANS_SILENT_NS = 2 * MINUTE
SPANS_LOOK_BACK_NS = (STEADY_MINUTES + 6) * MINUTE


def _judge_spans(moment: Moment) -> Iterator[Judgement]:
    """A steady flow of spans stops. Spans have no heartbeat, so the traffic itself may be what stopped."""
    lately = moment.ask(alerts.span_minutes, moment.last(SPANS_LOOK_BACK_NS))
    told = {alert.labels["replica"] for alert in moment.firing if alert.name in (hang.NAME, NAME)}
    for replica, minutes in grouped(lately, lambda minute: minute.replica).items():
        labels, last_ns = {"source": "spans", "replica": replica}, minutes[-1].t_ns
        silent_ns = moment.now_ns - (last_ns + MINUTE)
        before = [each.requests for each in minutes[:-1] if each.t_ns >= last_ns - STEADY_MINUTES * MINUTE]
        steady = len(before) == STEADY_MINUTES and min(before) >= MIN_A_MINUTE
        if silent_ns < SPANS_SILENT_NS:
            yield Recovery(labels, "Its spans come again.")
        elif steady and silent_ns <= moment.watched_ns - MINUTE and replica not in told:
            yield Trouble(
                labels,
                f"No spans have come{f' from {replica}' if replica else ''} for {lasting(silent_ns)}, "
                f"after at least {min(before):,} requests in each of {STEADY_MINUTES} minutes.",
                TimeRange(last_ns, last_ns + MINUTE),
                "ticket",
                Selection(replica=replica),
                description="Either its traffic or its exporter has stopped.",
                cause="source_silent",
                culprit=f"spans {replica}".strip(),
                advice="Check that it gets traffic, and that its OTLP exporter can reach the collector.",
                page="health",
            )


SPANS_RULE = Rule(NAME, _judge_spans, every_ns=30 * SECOND, forget_ns=FORGET_NS, settle_ns=MINUTE, subject="spans")


BEHIND_NS, CAUGHT_UP_NS = MINUTE, 20 * SECOND


def _judge_lag(moment: Moment) -> Iterator[Judgement]:
    """Records arrive, but late, so every other alert does too. Silent while a backlog drains soon after a start."""
    # The join is left out, since one old row makes it look far behind for a second. When it is, agents are refused.
    live = [each for each in moment.ask(agents, GIVEN_UP_AFTER_NS) if is_heard(each) and not each.stopping]
    heard = [Progress("agent", each.until_ns, each.name, each.host, each.silent_s) for each in live]
    late = behind(heard, TimeRange(), moment.now_ns, CAUGHT_UP_NS if moment.open else BEHIND_NS)
    if not late:
        yield Recovery({}, "Every source that is heard has caught up.")
    elif moment.open or moment.watched_ns >= BEHIND_NS:
        yield Trouble(
            {},
            f"Laggard's records are stored late: {who_is_behind(late)}.",
            TimeRange(late[0]["stored_until_ns"], moment.now_ns),
            "ticket",
            description="This says nothing of the engine. Reports lack its latest requests, and alerts come late.",
            cause="ingest_behind",
            advice="Give the collector more CPU, or a host of its own. `laggard doctor` shows each agent's backlog.",
            page="health",
        )


BEHIND_RULE = Rule("IngestBehind", _judge_lag, every_ns=10 * SECOND, forget_ns=HOUR, settle_ns=MINUTE)
