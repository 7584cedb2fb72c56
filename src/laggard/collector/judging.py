"""Runs the diagnosis on evidence as the store wrote it. A judge's process loads this, and nothing of the store."""

from dataclasses import dataclass, field

from laggard.codec import from_lines, to_lines
from laggard.diagnosis import Experience, diagnose
from laggard.records.rows import TABLES, Records, Request


@dataclass
class Docket:
    """Rows are JSON lines, by table."""

    due: list[tuple[int, str]]  # The end and id of each request to judge. They are among the evidence.
    evidence: dict[str, bytes]
    experience: Experience
    others: dict[str, bytes] = field(default_factory=dict)
    most_others: int = 0


def judge(docket: Docket) -> tuple[bytes, Experience]:
    """The verdicts, and what is now known of the steps' costs. It empties the docket, to hold each row once."""
    records = Records()
    while docket.evidence:
        table, lines = docket.evidence.popitem()
        setattr(records, table, from_lines(TABLES[table].row, lines))
    due = _chosen(docket.due, records.requests)
    # A finished row replaces a running one.
    others = {(row.replica, row.id): row for lines in docket.others.values() for row in from_lines(Request, lines)}
    # A part of a peer's load would make it look idle.
    records.requests += others.values() if len(others) < docket.most_others else ()
    return to_lines(list(diagnose(records, due, docket.experience))), docket.experience


def unexplained(due: list[tuple[int, str]], requests: bytes) -> bytes:
    """Nothing is left on the requests to trip over."""
    kept = ("id", "start_ns", "end_ns", "outcome", "replica", "model", "route", "tenant")
    bare = (
        Request(**{name: getattr(row, name) for name in kept}) for row in _chosen(due, from_lines(Request, requests))
    )
    return to_lines([verdict for request in bare for verdict in diagnose(Records(), [request])])


def _chosen(due: list[tuple[int, str]], requests: list[Request]) -> list[Request]:
    """Raises if one is missing, or it would be due for ever."""
    by_key = {(request.end_ns, request.id): request for request in requests}
    return [by_key[key] for key in due]
