"""Who a rank's peers are, and what its lag is.

Peers should do equal work in a step: they are the ranks of one scheduler in one pipeline stage. Each data-parallel
engine has a scheduler of its own. Ranks are numbered by engine, then by stage, then within the stage, so in a pipeline
peers have the same rank // width. Where the width is not given, it is the scheduler's ranks over its stages.

A rank's lag in a step is its time outside collectives, less the median of its peers'. So slow ranks do not hide each
other, as long as they are at most half of their group.

`diagnosis.model.ranks` works it out with NumPy, and `store.queries.fragments` in SQL. A test compares them.
"""

from laggard.records.engines import EngineSettings
from laggard.records.groups import grouped


def peer_groups(numbers: list[int], settings: EngineSettings) -> list[list[int]]:
    """The places in `numbers`, which are one scheduler's ranks, of each group of peers."""
    places, stages = range(len(numbers)), settings.number("stages") or 1
    if stages == 1:
        return [list(places)] if numbers else []
    width = settings.number("stage_width") or max(1, len(numbers) // stages)
    return list(grouped(places, lambda place: numbers[place] // width).values())
