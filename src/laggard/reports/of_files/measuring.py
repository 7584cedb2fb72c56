"""`measure` for many requests at once. A test holds the two to the same results."""

from operator import attrgetter, itemgetter

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.records.latency import PER_REQUEST, measure
from laggard.records.rows import INSTANTS, UNTIMED, Request

_SEEN_BY_A_CLIENT = ("start_ns", "end_ns", "first_chunk_ns", "max_gap_end_ns")
_OF_AN_ENGINE = (*(name for name in INSTANTS if name not in _SEEN_BY_A_CLIENT), "collective_ns")
_of_an_engine, _NOTHING = attrgetter(*_OF_AN_ENGINE), (None,) * len(_OF_AN_ENGINE)
_in_order = itemgetter(*PER_REQUEST)


def measure_all(completed: list[Request]) -> Array:
    """`measure` for many at once: a row of milliseconds for each name in PER_REQUEST. NaN is unmeasured."""
    table = np.full((len(PER_REQUEST), len(completed)), np.nan)
    rows = dict(zip(PER_REQUEST, table, strict=True))
    e2e = floats(each.end_ns - each.start_ns for each in completed)
    ttft = floats(None if each.first_chunk_ns is None else each.first_chunk_ns - each.start_ns for each in completed)
    ttft[(ttft < 0) | (ttft > e2e)] = np.nan
    later_tokens = floats(each.output_tokens for each in completed) - 1
    rows["e2e"][:], rows["ttft"][:] = e2e / 1e6, ttft / 1e6
    rows["tpot"][:] = (e2e - ttft) / np.where(later_tokens > 0, later_tokens, np.nan) / 1e6
    rows["max_gap"][:] = floats(each.max_gap_ns for each in completed) / 1e6
    # That is all there is to a row of a client's log, of which there may be millions.
    for place, each in enumerate(completed):
        if _of_an_engine(each) != _NOTHING or each.engine_ids or each.finish_reason == UNTIMED:
            table[:, place] = _in_order(measure(each))
    return table
