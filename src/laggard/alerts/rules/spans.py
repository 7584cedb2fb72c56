"""A steady flow of spans stops. Spans have no heartbeat, so the traffic itself may be what stopped."""

from collections.abc import Iterator

from laggard.alerts.judgements import Judgement, Moment, Recovery, Rule, Trouble
from laggard.alerts.rules import hang, silence
from laggard.records.groups import grouped
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR, MINUTE, SECOND
from laggard.runtime.units import lasting

STEADY_MINUTES = 10
MIN_A_MINUTE = 20
SILENT_NS = 2 * MINUTE
LOOK_BACK_NS = (STEADY_MINUTES + 6) * MINUTE


def _judge(moment: Moment) -> Iterator[Judgement]:
    by_replica = grouped(moment.facts.span_minutes(moment.last(LOOK_BACK_NS)), lambda minute: minute.replica)
    told = {alert.labels["replica"] for alert in moment.firing if alert.name in (hang.NAME, silence.NAME)}
    for replica, minutes in by_replica.items():
        labels, last_ns = {"source": "spans", "replica": replica}, minutes[-1].t_ns
        silent_ns = moment.now_ns - (last_ns + MINUTE)
        before = [each.requests for each in minutes[:-1] if each.t_ns >= last_ns - STEADY_MINUTES * MINUTE]
        steady = len(before) == STEADY_MINUTES and min(before) >= MIN_A_MINUTE
        if silent_ns < SILENT_NS:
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


RULE = Rule(silence.NAME, _judge, every_ns=30 * SECOND, forget_ns=HOUR, settle_ns=MINUTE, subject="spans")
