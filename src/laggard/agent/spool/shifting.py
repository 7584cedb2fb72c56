"""Moves rows from one clock to another."""

from dataclasses import fields, replace
from typing import Any

import msgspec

from laggard.records.rows import INSTANTS, TABLES, Records

SAME_CLOCK_NS = 250_000_000  # Two readings of one clock differ by less.
# An agent's `host_ns` is left out, since it is there to show the difference.
_INSTANTS = {*INSTANTS, "t_ns", "started_ns", "scheduled_ns", "executed_ns", "sent_until_ns", "proxy_open_ns"}
_OF_TABLE = {
    name: [each.name for each in fields(table.row) if each.name in _INSTANTS] for name, table in TABLES.items()
}


class ClockSetting(msgspec.Struct, frozen=True):
    """How an agent's clock was set. It outlives the agent, and a later setting of the host's clock."""

    boot: str  # The kernel's name for this boot of the host, if it has one.
    booted_ns: int  # When that was, by this clock.
    ahead_of_host_ns: int = 0
    is_checked: bool = False  # Against a collector's.

    def shift_to(self, other: "ClockSetting") -> int:
        if self.is_checked and other.is_checked:
            return 0
        if self.boot and self.boot == other.boot:
            shift_ns = other.booted_ns - self.booted_ns
        else:  # The host's clock is taken to have been as wrong as it is now.
            shift_ns = 0 if self.ahead_of_host_ns else other.ahead_of_host_ns
        return shift_ns if abs(shift_ns) > SAME_CLOCK_NS else 0


def shifted(records: Records, by_ns: int) -> Records:
    """The rows that it is given stay as they are."""
    if not by_ns:
        return records
    moved = Records(**{name: [_moved(row, _OF_TABLE[name], by_ns) for row in rows] for name, rows in records.tables()})
    for trace in moved.traces:
        trace.chunk_ns = [t_ns + by_ns for t_ns in trace.chunk_ns]
    return moved


def _moved(row: Any, instants: list[str], by_ns: int) -> Any:
    return replace(row, **{name: t_ns + by_ns for name in instants if (t_ns := getattr(row, name)) is not None})
