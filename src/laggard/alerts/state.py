"""What must outlive a restart. It is a file, because the store may be what is broken."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from laggard.records.alerts import Alert
from laggard.runtime.folders import write_whole

FILE_NAME = "incidents.json"
VERSION = 1
MAX_BYTES = 32 << 20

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
