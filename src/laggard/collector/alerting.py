"""Connects the alert rules to the webhooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from laggard.alerts.alerter import Alerter
from laggard.alerts.webhook_post import signing_key
from laggard.alerts.webhooks import Webhooks
from laggard.receivers import parse_receiver
from laggard.records.objectives import Objective
from laggard.settings import Settings
from laggard.store.database import Database

Snapshot = Callable[[], dict[str, Any]]


@contextmanager
def alerting(database: Database, objectives: list[Objective], settings: Settings) -> Iterator[Snapshot]:
    receivers, folder = list(map(parse_receiver, settings.webhook)), settings.data_dir / "alerts"
    key = signing_key(settings.webhook_secret, settings.data_dir) if receivers else b""
    with (
        Webhooks(receivers, folder, key) as webhooks,
        Alerter(database, objectives, folder, settings.public_dashboard_url, webhooks.send) as alerter,
    ):
        yield lambda: {**alerter.snapshot(), "deliveries": webhooks.deliveries()}
