"""What the percentiles leave out: requests that did not finish, and records that were dropped."""

from collections import Counter
from collections.abc import Iterable, Mapping

from laggard.records.rows import Drop, Request

CLIENT_CLOSED = 499  # The HTTP status that nginx and others log when the client hung up.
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


def lost_requests(drops: Iterable[Drop]) -> int:
    """Without those that the store's cap took: they were stored, and the rollups still count them."""
    return sum(drop.requests or 0 for drop in drops if drop.stage != "store")


class Losses:
    def __init__(self, drops: Iterable[Drop] = ()) -> None:
        self.records: Counter[tuple[str, str]] = Counter()
        self.requests: Counter[tuple[str, str]] = Counter()
        self.add_rows(drops)

    def add(self, stage: str, source: str, records: int, requests: int = 0) -> None:
        """`requests` are among the records, though the two may be told apart."""
        self.records[stage, source] += records
        self.requests[stage, source] += requests

    def add_rows(self, drops: Iterable[Drop]) -> None:
        for drop in drops:
            self.add(drop.stage, drop.source, drop.count, drop.requests or 0)

    def rows(self, t_ns: int) -> list[Drop]:
        counts = self.records | self.requests
        return [Drop(t_ns, stage, n, source, self.requests[stage, source]) for (stage, source), n in counts.items()]
