"""A part of some files' rows, with the means to diagnose its requests."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from laggard.diagnosis import EngineHistory, diagnose
from laggard.records.groups import grouped
from laggard.records.rows import RUN, Process, Records, Request, Verdict
from laggard.records.summary import WHOLE_WITHIN_MS


@dataclass
class RecordBlock:
    records: Records  # Each row of the files is in one block, and a request's trace and verdict are in the same one.
    diagnose: Callable[[list[Request]], Iterable[Verdict]]  # Its evidence may lie in other blocks.
    processes: list[Process] = field(default_factory=list)  # The latest row of each so far, in the range asked for.

    def stored_verdicts(self, requests: list[Request]) -> tuple[list[Verdict], list[Request]]:
        """The verdicts on these requests that came with the files, and the requests that have none."""
        stored = {(verdict.end_ns, verdict.id): verdict for verdict in self.records.verdicts}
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


def diagnose_by_run(
    evidence: Records, requests: list[Request], history: EngineHistory | None = None
) -> Iterator[Verdict]:
    """Runs without dates were put at the same time, but never met."""

    def undated_run(request: Request) -> str | None:
        return None if request.clock == "epoch" else request.labels.get(RUN)

    others = defaultdict(list, grouped(evidence.requests, undated_run))
    for run, own in grouped(requests, undated_run).items():
        yield from diagnose(replace(evidence, requests=others[run]), own, history)
