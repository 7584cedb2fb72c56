"""Watches the store on a thread of its own, and sends alerts."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from laggard.alerts.facts import Asker, stored_facts
from laggard.alerts.incidents import Incidents
from laggard.alerts.rules import rules_for
from laggard.alerts.state import StateFile
from laggard.alerts.watch import Watch
from laggard.records.alerts import Alert
from laggard.records.answers.alerts import AlertLists
from laggard.records.objectives import Objective
from laggard.runtime.background import Background
from laggard.store.database import Database

EVERY_S = 1.0
STOOD_STILL_S = 10
RULE_TIMEOUT_S = 10
REPORT_TIMEOUT_S = 4

log = logging.getLogger(__name__)


class Alerter(Background):
    def __init__(
        self,
        database: Database,
        objectives: Sequence[Objective],
        folder: Path,
        dashboard_url: str,
        send: Callable[[Alert], None],
    ) -> None:
        self._objectives = [objective.text for objective in objectives]
        self._askers = Asker(database, RULE_TIMEOUT_S), Asker(database, REPORT_TIMEOUT_S)
        self._incidents = Incidents(StateFile(folder), send)
        self._watch = Watch(rules_for(objectives), stored_facts(*self._askers), self._incidents, dashboard_url)
        super().__init__("alerter")

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        for asker in self._askers:
            asker.close()

    def snapshot(self) -> AlertLists:
        return {
            "objectives": self._objectives,
            "firing": [incident.alert for incident in reversed(self._incidents.open)],
            "recent": [incident.alert for incident in reversed(self._incidents.resolved)],
        }

    def _run(self) -> None:
        last_ns, last = time.time_ns(), False
        while not last:
            last, now_ns = self._stop.is_set(), time.time_ns()
            if abs(now_ns - last_ns) > STOOD_STILL_S * 1e9:
                self._watch.interrupted()
            last_ns = now_ns
            try:
                self._watch.tick(now_ns, last)
            except Exception:
                log.exception("a pass over the alert rules failed")
            self._stop.wait(EVERY_S)
