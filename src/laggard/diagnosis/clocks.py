"""Moves what other hosts saw of an engine's ranks onto the clock of its scheduler.

Each step bounds how far a rank's clock is ahead: see `records.hosts`.
Lag is told from lengths of time, which no offset changes.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from laggard.records.engines import rank_of
from laggard.records.groups import grouped
from laggard.records.hosts import Ahead, clock_ahead, spread_replicas
from laggard.records.rows import RankStep, Records, Step

StepKey = tuple[str, int]


class _Run(NamedTuple):
    """Steps in a row that one offset fits. The next run begins when a clock has drifted, or was set."""

    rows: list[RankStep]
    ahead: Ahead


class _Offsets(NamedTuple):
    from_ns: list[int]  # On the rank's clock.
    ahead_ns: list[int]

    def at(self, t_ns: int) -> int:
        return self.ahead_ns[max(0, bisect_right(self.from_ns, t_ns) - 1)]


def on_one_clock(records: Records) -> Records:
    """`records` are one replica's. Its ranks' own rows keep their times, since those join by step number."""
    if not spread_replicas(records.processes):
        return records
    by_rank = _offsets(records)
    names = {row.process for row in records.pauses} | {row.process for row in records.host}
    by_process = {name: by_rank.get(rank_of(name)) for name in names}
    by_gpu = {row.gpu: by_rank.get(row.rank) for row in records.ranks if row.gpu}
    return replace(
        records,
        pauses=_moved(records.pauses, "process", by_process, "start_ns", "end_ns"),
        host=_moved(records.host, "process", by_process, "t_ns"),
        gpus=_moved([row for row in records.gpus if row.uuid in by_gpu] or records.gpus, "uuid", by_gpu, "t_ns"),
    )


def _offsets(records: Records) -> dict[int | None, _Offsets]:
    """Only of the ranks that are not on the scheduler's clock."""
    # A scheduler without a name counts from 1 again when it restarts.
    uses = Counter(map(_key, records.steps))
    steps = {_key(step): step for step in records.steps if uses[_key(step)] == 1}
    joined = [row for row in records.ranks if _key(row) in steps]
    joined.sort(key=lambda row: steps[_key(row)].start_ns)
    runs = {rank: _runs(rows, steps) for rank, rows in grouped(joined, lambda row: row.rank).items()}
    # Under async scheduling ranks begin long after their step does, but together.
    in_step = (run for own in runs.values() for run in own if run.ahead.may_be_zero)
    began = {_key(row): row.start_ns for run in in_step for row in run.rows}
    found: dict[int | None, _Offsets] = {}
    for rank, own in runs.items():
        if not all(run.ahead.may_be_zero for run in own):
            own.sort(key=lambda run: run.rows[0].start_ns)
            found[rank] = _Offsets([run.rows[0].start_ns for run in own], [_ahead_ns(run, began) for run in own])
    return found


def _key(row: Step | RankStep) -> StepKey:
    return row.scheduler, row.step


def _runs(rows: list[RankStep], steps: Mapping[StepKey, Step]) -> list[_Run]:
    runs: list[_Run] = []
    for row in rows:
        step = steps[_key(row)]
        if not (ahead := clock_ahead(row.start_ns, step.start_ns, step.end_ns)):
            continue
        if runs and ahead.least_ns <= (last := runs[-1]).ahead.most_ns and ahead.most_ns >= last.ahead.least_ns:
            last.rows.append(row)
            both = Ahead(max(ahead.least_ns, last.ahead.least_ns), min(ahead.most_ns, last.ahead.most_ns))
            runs[-1] = _Run(last.rows, both)
        else:
            runs.append(_Run([row], ahead))
    return runs


def _ahead_ns(run: _Run, began: Mapping[StepKey, int]) -> int:
    if run.ahead.may_be_zero:
        return 0
    least_ns, most_ns = run.ahead
    after_peers = sorted(row.start_ns - began[_key(row)] for row in run.rows if _key(row) in began)
    return min(max(after_peers[len(after_peers) // 2], least_ns), most_ns) if after_peers else most_ns


def _moved(rows: list[Any], owner: str, offsets: Mapping[str, _Offsets | None], *times: str) -> list[Any]:
    def moved(row: Any) -> Any:
        if not (own := offsets.get(getattr(row, owner))):
            return row
        ahead_ns = own.at(getattr(row, times[0]))
        return replace(row, **{name: getattr(row, name) - ahead_ns for name in times})

    return sorted(map(moved, rows), key=lambda row: getattr(row, times[0])) if any(offsets.values()) else rows
