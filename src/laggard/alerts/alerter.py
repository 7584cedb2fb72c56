"""Runs the alert rules on a thread, hands their alerts to the webhooks, and shares them with other collectors."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import msgspec

from laggard.alerts.incidents import Incidents, StateFile
from laggard.alerts.judgements import Answer, Args, Query
from laggard.alerts.rules import rules_for
from laggard.alerts.watch import Watch
from laggard.alerts.webhooks.outbox import Webhooks
from laggard.alerts.webhooks.post import signing_key
from laggard.alerts.why import AlertMaker
from laggard.records.alerts import Alert, AlertLists, Alerts, alerts_from_json
from laggard.records.objectives import Objective
from laggard.runtime.background import Background, Repeating
from laggard.runtime.config.receivers import parse_receiver
from laggard.runtime.config.settings import Settings
from laggard.store import notes
from laggard.store.database import Database, StoreError

EVERY_S = 1.0
STOOD_STILL_S = 10
RULE_TIMEOUT_S = 10
REPORT_TIMEOUT_S = 4
SHARE_EVERY_S = 15  # Or when they change.
GONE_AFTER_S = 60
_NOTE = "alerts"
_TWO_EVALUATE = (
    "%s evaluates too, which doubles alerts; keep one --evaluate. `up` and `run` always evaluate, "
    "so beside other collectors use `laggard agent`"
)
Snapshot = Callable[[], Alerts]

log = logging.getLogger(__name__)


class Asker:
    """Asks on a thread of its own, because a store that never answers must become an alert too."""

    def __init__(self, database: Database, timeout_s: float) -> None:
        self._database, self._timeout_s = database, timeout_s
        self._thread = ThreadPoolExecutor(1, "alerts-store")
        self._last: Future[Any] | None = None

    def ask(self, query: Query[Args, Answer], *args: Args.args, **kwargs: Args.kwargs) -> Answer:
        if self._last is None or self._last.done():
            self._last = answer = self._thread.submit(query, self._database, *args, **kwargs)
            if wait([answer], self._timeout_s).done:
                return answer.result()
        raise StoreError(f"{self._database.place} gave no answer in {self._timeout_s:g} s; check that it is up")

    def close(self) -> None:
        self._thread.shutdown()


class Alerter(Repeating):
    def __init__(
        self,
        database: Database,
        objectives: Sequence[Objective],
        folder: Path,
        dashboard_url: str,
        send: Callable[[Alert], None],
    ) -> None:
        super().__init__("alerter", "a pass over the alert rules failed", EVERY_S)
        self._objectives = [objective.text for objective in objectives]
        # Reports have their own thread, so that a slow one holds up no rule.
        self._rules, self._reports = Asker(database, RULE_TIMEOUT_S), Asker(database, REPORT_TIMEOUT_S)
        self._incidents = Incidents(StateFile(folder), send)
        self._maker = AlertMaker(self._rules.ask, self._reports.ask, dashboard_url, objectives)
        self._watch = Watch(rules_for(objectives), self._rules.ask, self._incidents, self._maker, database.write_mark)
        self._ticked_ns = time.time_ns()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._rules.close()
        self._reports.close()
        self._maker.advisor.close()

    def snapshot(self) -> AlertLists:
        return {
            "objectives": self._objectives,
            "firing": [incident.alert for incident in reversed(self._incidents.open)],
            "recent": [incident.alert for incident in reversed(self._incidents.resolved)],
        }

    def _work(self, last: bool) -> float:
        before_ns, self._ticked_ns = self._ticked_ns, time.time_ns()
        if abs(self._ticked_ns - before_ns) > STOOD_STILL_S * 1e9:
            self._watch.interrupted()
        self._watch.tick(self._ticked_ns, last)
        return EVERY_S


@contextmanager
def alerting(database: Database, objectives: list[Objective], settings: Settings) -> Iterator[Snapshot]:
    receivers, folder = list(map(parse_receiver, settings.webhook)), settings.data_dir / "alerts"
    key = signing_key(settings.webhook_secret, settings.data_dir) if receivers else b""
    with (
        Webhooks(receivers, folder, key) as webhooks,
        Alerter(database, objectives, folder, settings.public_dashboard_url, webhooks.send) as alerter,
    ):
        name = f"{socket.gethostname()}, pid {os.getpid()}"

        def snapshot() -> Alerts:
            return {**alerter.snapshot(), "deliveries": webhooks.deliveries(), "evaluator": name}

        with _Sharing(database, snapshot) if settings.clickhouse else nullcontext():
            yield snapshot


def shared_alerts(database: Database) -> Alerts:
    """As the evaluating collector last said. `evaluator` is null when none has for a minute."""
    note = notes.latest(database, _NOTE)
    if note is None:
        return {"objectives": [], "firing": [], "recent": [], "deliveries": [], "evaluator": None}
    text, age_s = note
    said = alerts_from_json(msgspec.json.decode(text))
    return {**said, "evaluator": None} if age_s > GONE_AFTER_S else said


class _Sharing(Background):
    def __init__(self, database: Database, snapshot: Snapshot) -> None:
        super().__init__("alert-sharer")
        self._database, self._snapshot = database, snapshot

    def _run(self) -> None:
        told: Alerts | None = None
        told_at = 0.0
        while True:
            now = self._snapshot()
            try:
                if now != told or time.monotonic() - told_at >= SHARE_EVERY_S:
                    if told and (other := shared_alerts(self._database)["evaluator"]) not in (None, told["evaluator"]):
                        log.warning(_TWO_EVALUATE, other)
                    notes.put(self._database, _NOTE, msgspec.json.encode(now).decode())
                    told, told_at = now, time.monotonic()
            except StoreError:
                told = None  # The rules report a store that fails.
            if self._stop.wait(1):
                return
