"""Adds up what was given up, by stage and source."""

from collections import Counter
from collections.abc import Iterable

from laggard.records.rows import Drop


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
