"""Reads recording folders. Their lines may be in any order, so they are sorted on disk first."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from laggard.files.recording import layout
from laggard.files.recording.folder import Folder, Progress
from laggard.files.recording.ids import Ids, open_ids
from laggard.files.recording.index import Index
from laggard.files.recording.steps import StepSorter, add_totals, lacks_totals
from laggard.records.hosts import spread_replicas
from laggard.records.rows import TABLES, Records
from laggard.records.summary import TimeRange
from laggard.runtime.temporary import temporary_database

REQUESTS_AT_ONCE = 200


@contextmanager
def open_recordings(paths: Sequence[Path], progress: Progress) -> Iterator[Index]:
    """Every line is checked before any row is given. Several folders describe one run: a row in two counts once."""
    with temporary_database() as database:
        index = Index(database)
        with temporary_database() as scratch:
            steps = StepSorter(scratch)
            lacking = [_add_folder(Folder(path, progress), index, steps) for path in paths]
            progress("putting the steps in order")
            index.add("steps", steps.in_order())
            if any(lacking):
                progress("adding up the steps of each request")
                add_totals(index, scratch, on_several_hosts=bool(spread_replicas(index.latest_processes())))
        yield index


def read_recordings(paths: Sequence[Path]) -> Records:
    """All at once, for recordings that are known to be short. Context is in it, but for the requests."""
    with open_recordings(paths, lambda _: None) as index:
        return Records(
            **{name: index.rows(name, TimeRange(), context=name not in ("requests", "running")) for name in TABLES}
        )


def _add_folder(folder: Folder, index: Index, steps: StepSorter) -> bool:
    """Returns whether some of its requests lack what steps add up to."""
    with open_ids() as ids:
        last_end_ns, lacking = _add_requests(folder, index, ids)
        steps.add(folder.steps(ids.engine_id))
    for name in layout.PLAIN_TABLES:
        index.add(name, folder.rows(name))
    if last_end_ns and (engine := folder.described_engine(last_end_ns)):
        index.add("processes", [(engine, False)])
    return lacking and not folder.is_export


def _add_requests(folder: Folder, index: Index, ids: Ids) -> tuple[int, bool]:
    """Returns when the last one ended, and whether any lacks its totals."""
    lines, last_end_ns, lacking = folder.requests(), 0, False
    while some := list(islice(lines, REQUESTS_AT_ONCE)):
        rows = [(request, is_context) for (request, _), is_context in some]
        index.add("running", (row for row in rows if row[0].outcome == "running"))
        index.add("requests", (row for row in rows if row[0].outcome != "running"))
        index.add("traces", ((trace, is_context) for (_, trace), is_context in some if trace))
        for request in (request for request, is_context in rows if not is_context):
            ids.add(request)
            if request.outcome != "running":
                last_end_ns, lacking = max(last_end_ns, request.end_ns), lacking or lacks_totals(request)
    return last_end_ns, lacking
