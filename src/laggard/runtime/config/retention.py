"""Which tables' days can be set, and the order in which they must expire."""

import itertools
from collections.abc import Mapping

from laggard.errors import LaggardError, suggestion
from laggard.records import rows

DETAIL = (*rows.DETAIL, "inbox")
REQUEST_ROWS = ("requests", "verdicts", "flows", "processes", "agents")
ROLLUPS = ("rollup_minute", "rollup_hour")
EVENTS = ("gpu_events", "drops")
KEPT = (*DETAIL, *REQUEST_ROWS, *ROLLUPS, *EVENTS)
# Each of these tables is kept as long as the one that it maps to.
FOLLOWS = {
    "verdict_sample": "verdicts",
    "seen": "requests",
    "spans": "inbox",
    "learned": "steps",
    "legs": "steps",
    "leg_verdicts": "steps",
    "digests": "rollup_hour",
}
MAX_DAYS = 3650


def parse_retention(value: object, where: str) -> dict[str, int]:
    if not isinstance(value, dict):
        raise LaggardError(f"{where} is not a table of days; write retention.requests = 30")
    for table, days in value.items():
        if table not in KEPT:
            raise LaggardError(f"{where}: unknown table {table!r}; {suggestion(table, KEPT)}")
        if type(days) is not int or not 1 <= days <= MAX_DAYS:
            raise LaggardError(f"{where}: {table} is {days!r}; give whole days from 1 to {MAX_DAYS}")
    check_order(value, where)
    return value


def check_order(days: Mapping[str, int], where: str) -> None:
    """Rollups answer for the rows that have expired, so they must be there for at least as long."""
    for finer, coarser in (*itertools.product((*DETAIL, *REQUEST_ROWS), ROLLUPS), ROLLUPS):
        if days.get(finer, 0) > days.get(coarser, MAX_DAYS):
            raise LaggardError(
                f"{where}: {finer} ({days[finer]} days) would outlive {coarser} ({days[coarser]}); "
                f"lower it, or raise retention.{coarser} to {days[finer]}"
            )
