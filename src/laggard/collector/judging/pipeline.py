"""Takes one worker through its jobs. The next is read while the judge works, unless it needs what that job learns."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from laggard.collector.judging.agenda import Run, Turn, in_jobs
from laggard.collector.judging.worker import Worker


class Done(NamedTuple):
    """One job. An error is kept, since one replica's trouble must not hold up the others."""

    runs: list[Run]
    lasting: list[bool]  # See `Worker.begin`.
    error: Exception | None = None


class _Begun(NamedTuple):
    runs: list[Run]
    store: Callable[[], list[bool]]

    def finish(self) -> Done:
        try:
            return Done(self.runs, self.store())
        except Exception as error:
            return Done(self.runs, [], error)


def work_through(
    worker: Worker, runs: list[Run], most_urgent: Turn, may_begin: Callable[[Run], bool]
) -> Iterator[Done]:
    """`may_begin` is asked with each job's first run, and a no ends the work."""
    begun: list[_Begun] = []
    for job in in_jobs(runs):
        replicas = {run.replica for run in job}
        # A job that has begun can't give way, so a less urgent one waits to see whether there is still time.
        overlaps = worker.in_a_process and job[0].turn == most_urgent
        while len(begun) > int(overlaps) or any(run.replica in replicas for each in begun for run in each.runs):
            yield begun.pop(0).finish()
        if not may_begin(job[0]):
            break
        try:
            begun.append(_Begun(job, worker.begin([run.slots for run in job], job[0].turn.is_tail)))
        except Exception as error:
            yield Done(job, [], error)
    yield from (each.finish() for each in begun)
