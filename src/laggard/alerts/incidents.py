"""The open incidents. Each is told once as it fires, and once as it resolves."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from laggard.records.alerts import Alert, Ending, subject_of
from laggard.runtime.folders import write_whole
from laggard.runtime.units import lasting

FILE_NAME = "incidents.json"
VERSION = 1
MAX_BYTES = 32 << 20
MAX_RESOLVED = 200
MAX_UNSENT = 1000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Incident:
    rule: str  # Its key.
    alert: Alert


@dataclass
class State:
    version: int
    open: list[Incident] = field(default_factory=list)
    resolved: list[Incident] = field(default_factory=list)  # The latest last.
    unsent: list[Alert] = field(default_factory=list)
    watched_ns: int | None = None  # The rules have seen all that was stored before this.


class StateFile:
    """What must outlive a restart. It is a file, because the store may be what is broken."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._complained = False

    def load(self) -> State:
        """One that cannot be read is set aside: that must not keep new alerts from firing."""
        try:
            with self._path.open("rb") as file:
                state = msgspec.json.decode(file.read(MAX_BYTES), type=State)
            if state.version != VERSION:
                raise ValueError(f"it is of version {state.version}, not {VERSION}")
        except FileNotFoundError:
            return State(VERSION)
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            aside = self._path.with_suffix(".unread")
            with suppress(OSError):
                self._path.replace(aside)
            log.warning(
                "cannot read %s (%s); resolve by hand any incident that was open: see %s", self._path, error, aside
            )
            return State(VERSION)
        return state

    def save(self, state: State) -> None:
        """A full disk costs only the memory across a restart."""
        try:
            write_whole(self._path, msgspec.json.encode(state))
            self._complained = False
        except OSError as error:
            if not self._complained:
                log.warning("cannot write %s (%s), so a restart would repeat open alerts", self._path, error.strerror)
            self._complained = True


class Incidents:
    def __init__(self, file: StateFile, send: Callable[[Alert], None]) -> None:
        self._file, self._send, self._state = file, send, file.load()
        self._complained = False

    @property
    def open(self) -> list[Incident]:
        return list(self._state.open)

    @property
    def resolved(self) -> list[Incident]:
        return list(self._state.resolved)

    @property
    def watched_ns(self) -> int | None:
        return self._state.watched_ns

    def note_watched(self, now_ns: int) -> None:
        self._state.watched_ns = now_ns
        self._file.save(self._state)

    def fire(self, rule: str, alert: Alert) -> None:
        self._state.open.append(Incident(rule, alert))
        self._tell(alert)

    def resolve(
        self, incident: Incident, now_ns: int, ending: Ending, words: str, recovered_ns: int | None = None
    ) -> None:
        """The summary then says how it stands now. The description says why it resolved, and what it had been."""
        fired = incident.alert
        ends_ns = max(now_ns, fired.starts_ns)
        subject = subject_of(fired.name, fired.labels)
        began_ns = min(fired.starts_ns, fired.seen_from_ns or fired.starts_ns)
        lasted = lasting(max(recovered_ns or ends_ns, fired.seen_until_ns or began_ns) - began_ns)
        alert = replace(
            fired,
            ends_ns=ends_ns,
            ending=ending,
            summary=f"{subject} {'lasted' if recovered_ns else 'was closed after'} {lasted}. {words}",
            description=f"{'Recovered.' if recovered_ns else words} When it fired: {fired.summary}",
        )
        self._state.open.remove(incident)
        self._state.resolved = [*self._state.resolved, replace(incident, alert=alert)][-MAX_RESOLVED:]
        self._tell(alert)

    def send_unsent(self) -> None:
        state = self._state
        if not state.unsent:
            return
        try:
            while state.unsent:
                self._send(state.unsent[0])
                del state.unsent[0]
        except Exception as error:
            if not self._complained:
                log.warning("alerts must wait: %s", error)
            self._complained = True
        else:
            self._complained = False
            self._file.save(state)

    def _tell(self, alert: Alert) -> None:
        # Written down first: after a crash the very same alert is sent again, which `send` knows for a repeat.
        self._state.unsent.append(alert)
        if len(self._state.unsent) > MAX_UNSENT:
            log.warning("gave up on sending: %r", self._state.unsent.pop(0).summary)
        self._file.save(self._state)
        self.send_unsent()
