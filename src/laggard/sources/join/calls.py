"""Makes one request of what several sources saw. Files and the collector both come through here."""

from collections.abc import Iterable

from laggard.sources.join.match import calls
from laggard.sources.join.merge import Seen, merge

__all__ = ["Seen", "join"]


def join(seen: Iterable[Seen]) -> list[Seen]:
    return [merge(call) for call in calls(seen)]
