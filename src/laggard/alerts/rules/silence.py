"""An agent, an engine's processes or a scrape is no longer heard.

Silent for an agent that stopped in good order, and for whatever ended while the collector was not watching.
"""

from collections.abc import Iterator

from laggard.alerts.judgements import Judgement, Labels, Moment, Recovery, Rule, Trouble
from laggard.alerts.rules import hang
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import DESCRIBED_EVERY, HOUR, MINUTE, PROCESS_SILENT, SECOND
from laggard.store.alerts_sources import Heard
from laggard.units import lasting, several

NAME = "SourceSilent"
PRESENT_NS = DESCRIBED_EVERY + 2 * SECOND
LOOK_BACK_NS = 10 * MINUTE
# Heartbeats are a second apart or more. Only the one that an agent sends as it stops comes early.
EARLY_NS = 950_000_000
_WHAT = {"agent": "The agent {}", "engine": "The engine of replica {}", "scrape": "The metrics page of replica {}"}
_ADVICE = {
    "agent": "Check that it runs, that its clock is right, and that the collector can be reached and keeps up.",
    "engine": "Its processes are gone. Read the engine's log, and look for an out-of-memory kill in `dmesg`.",
    "scrape": "Check that the engine is up. The health page says why the scrape fails.",
}


def _judge(moment: Moment) -> Iterator[Judgement]:
    sources = moment.facts.heard(moment.last(LOOK_BACK_NS))
    present = {each.name for each in sources if each.kind == "agent" and each.silent_ns <= PRESENT_NS}
    engines = {each.name: each for each in sources if each.kind == "engine"}
    hung = {alert.labels["replica"] for alert in moment.firing if alert.name == hang.NAME}
    for source in sources:
        if moment.incident(_labels(source)):
            if source.silent_ns < _patience_ns(source):
                yield Recovery(_labels(source), "It is heard again.")
        elif not _patience_ns(source) <= source.silent_ns <= moment.watched_ns:
            continue
        elif source.kind == "agent":
            if source.last_gap_ns >= EARLY_NS:
                yield _trouble(source, moment, source.busy, "open")
        elif source.agent not in present:
            continue  # Its agent's silence explains its own.
        elif source.kind == "engine":
            failed = moment.facts.failures(moment.last(source.silent_ns + 2 * SECOND), source.name)
            # A brief one that left nothing undone was a job, and no service.
            if failed or source.lived_ns >= LOOK_BACK_NS:
                yield _trouble(source, moment, failed, "failed")
        elif source.name not in hung and not _has_gone(engines.get(source.name)):
            yield _trouble(source, moment, source.busy, "open")


def _patience_ns(source: Heard) -> int:
    """A page may be scraped seldom."""
    return max(PROCESS_SILENT, 3 * source.last_gap_ns) if source.kind == "scrape" else PROCESS_SILENT


def _has_gone(engine: Heard | None) -> bool:
    return engine is not None and engine.silent_ns > PRESENT_NS


def _labels(source: Heard) -> Labels:
    return {"source": source.kind, "replica": source.name} | ({"host": source.host} if source.host else {})


def _trouble(source: Heard, moment: Moment, harmed: int, how: str) -> Trouble:
    """It pages only if requests were under way."""
    last_ns = moment.now_ns - source.silent_ns
    name = f"{source.name} on {source.host}" if source.host else source.name
    return Trouble(
        _labels(source),
        f"{_WHAT[source.kind].format(name)} has given no current data for {lasting(source.silent_ns)}.",
        TimeRange(last_ns, last_ns + 1),
        "page" if harmed else "ticket",
        Selection(replica=source.name),
        description=f"It left {several(harmed, 'request')} {how}. What it would report is now unknown.",
        cause="source_silent",
        culprit=f"{source.kind} {name}",
        advice=_ADVICE[source.kind],
        page="health",
    )


RULE = Rule(NAME, _judge, every_ns=4 * SECOND, forget_ns=HOUR, settle_ns=MINUTE)
