"""Connects the alert rules to the webhooks, and shares how alerts stand with the other collectors of a store."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import msgspec

from laggard.alerts.alerter import Alerter
from laggard.alerts.webhooks.delivery import Webhooks
from laggard.alerts.webhooks.post import signing_key
from laggard.records.answers.alerts import Alerts, alerts_from_json
from laggard.records.objectives import Objective
from laggard.runtime.background import Background
from laggard.runtime.config.receivers import parse_receiver
from laggard.runtime.config.settings import Settings
from laggard.store import notes
from laggard.store.database import Database, StoreError

Snapshot = Callable[[], Alerts]
SHARE_EVERY_S = 15  # Or when they change.
GONE_AFTER_S = 60
_NOTE = "alerts"
_TWO_EVALUATE = (
    "%s evaluates too, which doubles alerts and verdicts; keep one --evaluate. `up` and `run` always evaluate, "
    "so beside other collectors use `laggard agent`"
)

log = logging.getLogger(__name__)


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
