"""Moves what other hosts saw of an engine's ranks onto the clock of its scheduler.

Each step bounds how far a rank's clock is ahead: see `records.hosts`.
Lag is told from lengths of time, which no offset changes.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array, places_in
from laggard.diagnosis.columns import Columns, Tables
from laggard.records.engines import rank_of
from laggard.records.hosts import Ahead, clock_ahead, spread_replicas
from laggard.runtime.measuring import NULL


class _Run(NamedTuple):
    """Steps in a row that one offset fits. The next run begins when a clock has drifted, or was set."""

    rows: list[int]  # Places among the ranks' rows.
    ahead: Ahead


class _Offsets(NamedTuple):
    from_ns: list[int]  # On the rank's clock.
    ahead_ns: list[int]

    def at(self, t_ns: int) -> int:
        return self.ahead_ns[max(0, bisect_right(self.from_ns, t_ns) - 1)]


def on_one_clock(tables: Tables) -> Tables:
    """`tables` are one replica's. Its ranks' own rows keep their times, since those join by step number."""
    if not spread_replicas(tables.processes) or not (by_rank := _offsets(tables)):
        return tables
    names = {*tables.pauses.objects("process"), *tables.host.objects("process")}
    by_process = {name: by_rank.get(rank_of(name)) for name in names}
    ranks = dict(zip(tables.ranks.objects("gpu"), tables.ranks.ints("rank").tolist(), strict=True))
    by_gpu = {gpu: by_rank.get(rank) for gpu, rank in ranks.items() if gpu}
    gpus = tables.gpus.take(np.isin(tables.gpus.keys("uuid"), list(map(hash, by_gpu))))
    return replace(
        tables,
        pauses=_moved(tables.pauses, "process", by_process, "start_ns", "end_ns"),
        host=_moved(tables.host, "process", by_process, "t_ns"),
        gpus=_moved(gpus or tables.gpus, "uuid", by_gpu, "t_ns"),
    )


def _offsets(tables: Tables) -> dict[int | None, _Offsets]:
    """By rank. Ranks that are on the scheduler's clock are left out."""
    steps, ranks = tables.steps, tables.ranks
    # A scheduler without a name counts from 1 again when it restarts.
    keys, places, uses = np.unique(_step_keys(steps), return_index=True, return_counts=True)
    step = np.append(places[uses == 1], -1)[places_in(keys[uses == 1], _step_keys(ranks))]
    joined, start_ns = np.flatnonzero(step >= 0), ranks.ints("start_ns")
    joined = joined[np.argsort(steps.ints("start_ns")[step[joined]], kind="stable")]
    runs = {}
    for rank, own in ranks.take(joined).places_by("rank").items():
        rows = joined[own]
        times = (start_ns[rows], steps.ints("start_ns")[step[rows]], steps.ints("end_ns")[step[rows]])
        runs[rank] = _runs(zip(rows.tolist(), map(clock_ahead, *(each.tolist() for each in times)), strict=True))
    # Under async scheduling ranks begin long after their step does, but together.
    began = np.full(len(steps), NULL)
    for run in (run for own in runs.values() for run in own if run.ahead.may_be_zero):
        began[step[run.rows]] = start_ns[run.rows]
    found: dict[int | None, _Offsets] = {}
    for rank, of_rank in runs.items():
        if not all(run.ahead.may_be_zero for run in of_rank):
            of_rank.sort(key=lambda run: start_ns[run.rows[0]])
            ahead_ns = [_ahead_ns(run.ahead, start_ns[run.rows], began[step[run.rows]]) for run in of_rank]
            found[rank] = _Offsets([int(start_ns[run.rows[0]]) for run in of_rank], ahead_ns)
    return found


def _step_keys(rows: Columns[Any]) -> Array:
    return np.asarray(rows.keys("scheduler") ^ rows.ints("step"))


def _runs(bounds: Iterator[tuple[int, Ahead | None]]) -> list[_Run]:
    runs: list[_Run] = []
    for row, ahead in bounds:
        if not ahead:
            continue
        if runs and ahead.least_ns <= (last := runs[-1]).ahead.most_ns and ahead.most_ns >= last.ahead.least_ns:
            last.rows.append(row)
            if ahead.least_ns > last.ahead.least_ns or ahead.most_ns < last.ahead.most_ns:
                both = Ahead(max(ahead.least_ns, last.ahead.least_ns), min(ahead.most_ns, last.ahead.most_ns))
                runs[-1] = _Run(last.rows, both)
        else:
            runs.append(_Run([row], ahead))
    return runs


def _ahead_ns(ahead: Ahead, start_ns: Array, peers_began_ns: Array) -> int:
    if ahead.may_be_zero:
        return 0
    after_peers = np.sort((start_ns - peers_began_ns)[peers_began_ns != NULL])
    if not after_peers.size:
        return ahead.most_ns
    return min(max(int(after_peers[after_peers.size // 2]), ahead.least_ns), ahead.most_ns)


def _moved(rows: Columns[Any], owner: str, offsets: Mapping[str, _Offsets | None], *times: str) -> Columns[Any]:
    def moved(row: Any) -> Any:
        if not (own := offsets.get(getattr(row, owner))):
            return row
        ahead_ns = own.at(getattr(row, times[0]))
        return replace(row, **{name: getattr(row, name) - ahead_ns for name in times})

    return Columns.of(sorted(map(moved, rows), key=attrgetter(times[0]))) if any(offsets.values()) else rows
