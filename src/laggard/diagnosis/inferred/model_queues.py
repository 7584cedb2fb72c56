"""Models without tokens. Each has a queue of its own, and takes a request through one batch."""

from collections.abc import Sequence
from functools import cached_property

from laggard.diagnosis.arrays import Curve
from laggard.diagnosis.evidence import Evidence
from laggard.diagnosis.inferred.traffic import Traffic, median
from laggard.records.groups import grouped
from laggard.records.rows import Request

TOGETHER_NS = 1_000_000  # Each trace has its own offset from the clock that timed the batch.
MIN_BATCHES = 3  # Of the smallest size, and of larger ones, to tell what a member costs.


def _queue_name(request: Request) -> str | None:
    return (request.ensemble_step or request.model) if _run_ns(request) else None


def _run_ns(request: Request) -> int:
    start_ns, end_ns = request.first_scheduled_ns, request.outputs_ready_ns
    return end_ns - start_ns if start_ns and end_ns else 0


class ModelQueue:
    def __init__(self, name: str, requests: Sequence[Request], evidence: Evidence) -> None:
        self._name, self._requests = name, sorted(requests, key=lambda each: each.first_scheduled_ns or 0)
        self._running = Curve.of_intervals(
            evidence.times(each.first_scheduled_ns for each in self._requests),
            evidence.times(each.outputs_ready_ns for each in self._requests),
        )

    def holds(self, request: Request) -> bool:
        return _queue_name(request) == self._name

    def busy_ns(self, start: float, end: float) -> float:
        return float(self._running.between(start, end))

    def batch_of(self, request: Request) -> list[Request]:
        near = (each for each in self._batches.get(_run_ns(request), ()) if _began_together(each[0], request))
        return next(near, [request])

    def added_ns(self, size: int) -> float:
        """How much longer than the smallest batches one of this size usually runs."""
        smallest, member_ns = self._cost
        return max(0, size - smallest) * member_ns

    @cached_property
    def _batches(self) -> dict[int, list[list[Request]]]:
        """By how long they ran, which is the same for all members to the nanosecond."""
        found: dict[int, list[list[Request]]] = {}
        for request in self._requests:
            alike = found.setdefault(_run_ns(request), [])
            if alike and _began_together(alike[-1][0], request):
                alike[-1].append(request)
            else:
                alike.append([request])
        return found

    @cached_property
    def _cost(self) -> tuple[int, float]:
        """The smallest size that is common, and what each further member adds. Medians, so that no stall counts."""
        runs = [(len(batch), ns) for ns, alike in self._batches.items() for batch in alike]
        by_size = grouped(runs, lambda run: run[0])
        if not (smallest := min((size for size, own in by_size.items() if len(own) >= MIN_BATCHES), default=0)):
            return 1, 0.0
        least_ns = median([ns for _, ns in by_size[smallest]])
        added = [(ns - least_ns) / (size - smallest) for size, ns in runs if size > smallest]
        return smallest, max(0.0, median(added)) if len(added) >= MIN_BATCHES else 0.0


def _began_together(one: Request, other: Request) -> bool:
    return abs((one.first_scheduled_ns or 0) - (other.first_scheduled_ns or 0)) <= TOGETHER_NS


class ModelQueues:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic

    @cached_property
    def _queues(self) -> dict[str, ModelQueue]:
        by_name = self._traffic.requests.grouped(_queue_name)
        return {
            name: ModelQueue(name, own, self._traffic.evidence) for name, own in by_name.items() if name is not None
        }

    def of(self, request: Request) -> ModelQueue | None:
        """None for a request with tokens, whose engine has one queue for all its models and adapters."""
        name = _queue_name(request)
        return None if name is None else self._queues.get(name)
