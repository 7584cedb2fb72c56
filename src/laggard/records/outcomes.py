"""When so many requests did not finish that the times of the others say nothing of a run."""

from collections.abc import Mapping

from laggard.records.rows import Request

MATERIAL_SHARE = 0.01  # Of all requests. So many could be the whole tail above P99.
_UNFINISHED = {"cancelled": "cancelled", "failed": "failed", "running": "still running"}


def unfinished(outcomes: Mapping[str, int]) -> int:
    return sum(outcomes.get(outcome, 0) for outcome in _UNFINISHED)


def mostly_unfinished(outcomes: Mapping[str, int]) -> bool:
    """Whether at least half of the requests were cancelled, failed or are still running."""
    return unfinished(outcomes) >= max(outcomes.get("completed", 0), 1)


def unfinished_clause(outcomes: Mapping[str, int]) -> str:
    """Like `93 of 100 requests did not finish (92 cancelled, 1 failed)`."""
    count = unfinished(outcomes)
    parts = [f"{outcomes[outcome]:,} {words}" for outcome, words in _UNFINISHED.items() if outcomes.get(outcome)]
    return f"{count:,} of {count + outcomes['completed']:,} requests did not finish ({', '.join(parts)})"


def not_ended(running: list[Request], ended: list[Request]) -> list[Request]:
    """The last snapshot of each running request that is not among those that ended since."""
    last_end_ns = {request.id: request.end_ns for request in ended} if running else {}
    latest = {(request.id, request.start_ns): request for request in running}
    return [request for request in latest.values() if last_end_ns.get(request.id, -1) < request.end_ns]
