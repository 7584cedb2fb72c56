"""Timings as JSON, for a baseline's file and the collector's answer. It holds numbers and the names of causes."""

from typing import Annotated, Any

import msgspec
import numpy as np

from laggard.diagnosis.arrays import floats
from laggard.errors import LaggardError
from laggard.records.rows import OUTCOMES, Outcome
from laggard.reports.timings.table import COLUMNS, IN_MEMORY, CauseTime, Timings, Values

FORMAT, VERSION = "laggard-timings", 1

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_CauseName = Annotated[str, msgspec.Meta(pattern=r"\A[a-z_]{1,40}\Z")]


class _Packed(msgspec.Struct):
    outcomes: dict[Outcome, _Count]
    columns: dict[str, Annotated[list[_Amount | None], msgspec.Meta(max_length=IN_MEMORY.requests)]]
    gap_rows: Annotated[list[_Count], msgspec.Meta(max_length=IN_MEMORY.gaps)]
    gap_ms: list[_Amount]
    gap_times: list[Annotated[int, msgspec.Meta(ge=1, le=2**53)]]
    causes: dict[_CauseName, tuple[_Amount, _Amount]] | None
    stretches: _Count
    dropped: _Count = 0


def pack(timings: Timings) -> dict[str, Any]:
    """For a baseline's file or the collector's answer: only numbers and causes' names. msgspec writes NaN as null."""
    rows, ms, times = timings.gaps
    return {
        "format": FORMAT,
        "version": VERSION,
        "outcomes": timings.outcomes,
        "columns": {name: timings.column(name).round(6).tolist() for name in COLUMNS},
        "gap_rows": rows.tolist(),
        "gap_ms": ms.round(6).tolist(),
        "gap_times": times.astype(int).tolist(),
        "causes": timings.causes,
        "stretches": timings.stretches,
        "dropped": timings.dropped,
    }


def unpack(value: Any, name: str) -> Timings:
    if not isinstance(value, dict) or value.get("format") != FORMAT:
        raise LaggardError(f"{name}: not a baseline; make one with `laggard compare --pin`")
    if value.get("version") != VERSION:
        raise LaggardError(f"{name}: written by another version of Laggard; use that version, or pin it again")
    try:
        return _checked(msgspec.convert(value, _Packed))
    except (msgspec.ValidationError, ValueError, KeyError):
        raise LaggardError(f"{name}: its timings are damaged; copy it again, or pin it again") from None


def _checked(packed: _Packed) -> Timings:
    table = np.column_stack([floats(packed.columns[name]) for name in COLUMNS])
    gaps = Values(np.array(packed.gap_rows, dtype=int), floats(packed.gap_ms), floats(packed.gap_times))
    causes = None if packed.causes is None else {name: CauseTime(*ms) for name, ms in packed.causes.items()}
    outcomes = {str(outcome): count for outcome, count in packed.outcomes.items()}
    timings = Timings(table, gaps, outcomes, causes, packed.stretches, packed.dropped)
    if (
        len({part.size for part in gaps}) > 1
        or gaps.row.max(initial=-1) >= len(timings)
        or timings.total < len(timings)
        or not np.isin(timings.column("outcome"), range(len(OUTCOMES))).all()
    ):
        raise ValueError
    return timings
