"""All that alerts ask of the store. Tests answer from a simulation instead."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from laggard.diagnosis.causes import gpu_throttling
from laggard.records.answers.tail import TailAnalysis
from laggard.records.objectives import Count, Objective
from laggard.records.rows import GpuEvent
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import MINUTE
from laggard.reports.tail.causes import describe_tail
from laggard.store.database import Database, StoreError
from laggard.store.queries.alerts import hangs, sources
from laggard.store.queries.alerts import requests as alerts
from laggard.store.queries.objectives import counting as objectives
from laggard.store.queries.progress import Agent, Progress, agents, of_sources
from laggard.store.queries.summary import summarize_tail

GIVEN_UP_AFTER_NS = 10 * MINUTE  # A source that is silent for so long holds up no recovery.

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Facts:
    counts: Callable[[Objective, TimeRange, int], list[Count]]
    newly_stored: Callable[[Objective, int, int], list[TimeRange]]
    progress: Callable[[int, str], list[Progress]]
    work: Callable[[TimeRange, int], list[alerts.Work]]
    tails: Callable[[TimeRange, int], list[alerts.Tail]]
    gpu_faults: Callable[[TimeRange], list[GpuEvent]]
    gpus_read: Callable[[TimeRange], set[str]]
    quiet_replicas: Callable[[TimeRange, int], list[str]]
    replica_state: Callable[[TimeRange, str], hangs.ReplicaState]
    agents: Callable[[int], list[Agent]]
    engines: Callable[[int], list[sources.Engine]]
    scrapes: Callable[[TimeRange], list[sources.Scrape]]
    failures: Callable[[TimeRange, str], sources.Failures]
    span_minutes: Callable[[TimeRange], list[sources.SpanMinute]]
    slowest: Callable[[TimeRange, Selection, str], list[alerts.SlowRequest]]
    report: Callable[[TimeRange, Selection], TailAnalysis]


class Asker:
    """Asks on a thread of its own, because a store that never answers must become an alert too."""

    def __init__(self, database: Database, timeout_s: float) -> None:
        self._database, self._timeout_s = database, timeout_s
        self._thread = ThreadPoolExecutor(1, "alerts-store")
        self._last: Future[Any] | None = None

    def ask(self, question: Callable[..., Answer], *arguments: object) -> Answer:
        if self._last is None or self._last.done():
            self._last = answer = self._thread.submit(question, self._database, *arguments)
            if wait([answer], self._timeout_s).done:
                return answer.result()
        raise StoreError(f"{self._database.place} gave no answer in {self._timeout_s:g} s; check that it is up")

    def close(self) -> None:
        self._thread.shutdown()


def _tail(database: Database, time: TimeRange, selection: Selection) -> TailAnalysis:
    """Only a report's `causes` and `tail`. A whole one takes too long on a busy host, which is when alerts fire."""
    return describe_tail(summarize_tail(database, time, selection))


def stored_facts(rules: Asker, reports: Asker) -> Facts:
    """Reports have their own thread, so that a slow one holds up no rule."""
    work = partial(alerts.work, throttled=gpu_throttling.CAUSE.name)
    return Facts(
        counts=partial(rules.ask, objectives.counts),
        newly_stored=partial(rules.ask, alerts.newly_stored),
        progress=partial(rules.ask, partial(of_sources, heard_within_ns=GIVEN_UP_AFTER_NS)),
        work=partial(rules.ask, work),
        tails=partial(rules.ask, alerts.tails),
        gpu_faults=partial(rules.ask, alerts.gpu_faults),
        gpus_read=partial(rules.ask, alerts.gpus_read),
        quiet_replicas=partial(rules.ask, hangs.quiet_replicas),
        replica_state=partial(rules.ask, hangs.replica_state),
        agents=partial(rules.ask, agents),
        engines=partial(rules.ask, sources.engines),
        scrapes=partial(rules.ask, sources.scrapes),
        failures=partial(rules.ask, sources.failures),
        span_minutes=partial(rules.ask, sources.span_minutes),
        slowest=partial(rules.ask, alerts.slowest),
        report=partial(reports.ask, _tail),
    )
