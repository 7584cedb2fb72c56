"""A part of some files' rows, with the means to diagnose its requests."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from laggard.diagnosis import EngineHistory, diagnose
from laggard.diagnosis.columns import Columns, Tables, in_time_order
from laggard.records.groups import grouped
from laggard.records.rows import RUN, Process, Records, Request, Verdict
from laggard.records.summary import WHOLE_WITHIN_MS


@dataclass
class ColumnRecords:
    requests: Columns[Request]
    others: Records  # The other tables. Its `requests` is empty.

    @classmethod
    def of(cls, records: Records) -> "ColumnRecords":
        return cls(Columns.of(records.requests), replace(records, requests=[]))

    @cached_property
    def tables(self) -> Tables:
        return replace(Tables.of(self.others), requests=in_time_order(self.requests))

    @cached_property
    def records(self) -> Records:
        return replace(self.others, requests=list(self.tables.requests))


@dataclass
class RecordBlock:
    """Its requests become objects only if something asks for `rows.records`."""

    rows: ColumnRecords  # Each row of the files is in one block, and a request's trace and verdict are in the same one.
    diagnose: Callable[[list[Request]], Iterable[Verdict]]  # Its evidence may lie in other blocks.
    processes: list[Process] = field(default_factory=list)  # The latest row of each so far, in the range asked for.

    @classmethod
    def alone(cls, rows: ColumnRecords) -> "RecordBlock":
        """A block that is diagnosed from its own rows only."""
        return cls(rows, lambda requests: diagnose_by_run(rows.tables, requests))

    def stored_verdicts(self, requests: list[Request]) -> tuple[list[Verdict], list[Request]]:
        """The verdicts on these requests that came with the files, and the requests that have none."""
        stored = {(verdict.end_ns, verdict.id): verdict for verdict in self.rows.others.verdicts}
        if not stored:
            return [], requests
        found, unjudged = [], []
        for request in requests:
            verdict = stored.get((request.end_ns, request.id))
            # One that was made before another view of the call moved its start no longer adds up to its latency.
            if verdict and abs(verdict.latency_ms - (request.end_ns - request.start_ns) / 1e6) < WHOLE_WITHIN_MS:
                found.append(verdict)
            else:
                unjudged.append(request)
        return found, unjudged


def run_of(request: Request) -> str | None:
    return request.labels.get(RUN)


def _undated_run(request: Request) -> str | None:
    return None if request.clock == "epoch" else run_of(request)


def diagnose_by_run(
    evidence: Records | Tables, requests: list[Request], history: EngineHistory | None = None
) -> Iterator[Verdict]:
    """Benchmark runs without dates are all placed at the same time, so each is diagnosed apart from the others."""
    tables = Tables.of(evidence)
    others = tables.requests.grouped(_undated_run)
    for run, own in grouped(requests, _undated_run).items():
        yield from diagnose(replace(tables, requests=others.get(run, Columns.of())), own, history)
