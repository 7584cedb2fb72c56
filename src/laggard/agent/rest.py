"""An agent whose engines are idle sends its rows less often, since each batch costs a sync and an insert per table."""

from laggard.records.rows import Records
from laggard.records.times import PROCESS_SILENT, SECOND

# These count heartbeats, which are a second apart.
REST_AFTER = PROCESS_SILENT // SECOND + 5  # By then the alert on a source that fell silent has its evidence.
SEND_EVERY = 5  # Well within the 10 s after which a source counts as behind.
SEND_HOST_EVERY = 60  # Only a verdict reads these samples, and its request ends the rest.
_ROUTINE = ("agents", "processes", "host", "gpus", "gauges", "pauses")


class Rest:
    """Every row is still sent. Whatever a report or an alert could be waiting for goes at once, with all before it."""

    def __init__(self) -> None:
        self._calm = 0  # Heartbeats since the last news.
        self._unseen: list[str] = []

    def interrupt(self) -> None:
        self._calm = 0

    def note(self, records: Records) -> None:
        """Call it at each heartbeat, with all that is unsent."""
        unseen, self._unseen = self._unseen, records.agents[-1].not_visible
        self._calm = 0 if unseen != self._unseen or _has_news(records) else self._calm + 1

    @property
    def has_begun(self) -> bool:
        return self._calm > REST_AFTER

    def holds_all(self, heartbeat: int) -> bool:
        return self.has_begun and heartbeat % SEND_EVERY != 0

    def holds_host(self, heartbeat: int) -> bool:
        return self.has_begun and heartbeat % SEND_HOST_EVERY != 0


def _has_news(records: Records) -> bool:
    return (
        any(rows for name, rows in records.tables() if name not in _ROUTINE)
        or any(sample.state == "T" for sample in records.host)
        or any(sample.utilization_percent for sample in records.gpus)
        or any(gauge.running or gauge.waiting for gauge in records.gauges)
    )
