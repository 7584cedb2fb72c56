"""`records.latency.measure` and `records.shapes.shape_of` for a whole Arrow table of requests at once.

Those two say what each figure means. A test holds this to the same results.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from laggard.records.latency import PER_REQUEST, TOKENLESS_PHASES
from laggard.records.rows import UNTIMED
from laggard.records.shapes import BY_PAYLOAD, OUTPUT_EDGES, PAYLOAD_EDGES, PROMPT_EDGES, UNKNOWN

Array = NDArray[Any]
_NONE = -(2**62)  # Stands for null, and is below every time and count.


def measured(requests: Any) -> dict[str, Any]:
    """The columns `ttft_ms` and so on, `prompt_bucket` and `output_bucket`."""
    rows = _Requests(requests)
    start, end, tokens = rows.get("start_ns"), rows.get("end_ns"), rows.get("output_tokens")
    ns = _phases(rows)
    ns["decode"] = np.where((tokens == 0) & (ns["decode"] == 0), np.nan, ns["decode"])
    first = rows.get("first_chunk_ns")
    by_server = (first == _NONE) & (tokens != 0) & rows.equals("observer", "server")
    first = np.where(by_server, rows.get("first_token_ns"), first)
    has_first = (start <= first) & (first <= end)
    has_pace = has_first & (tokens > 1) & (pc.list_value_length(requests["engine_ids"]).to_numpy() <= 1)
    ns["ttft"] = np.where(has_first, first - start, np.nan)
    ns["tpot"] = np.where(has_pace, (end - first) / np.maximum(tokens - 1, 1), np.nan)
    ns["e2e"] = end - start
    for name in ("max_gap", "collective"):
        ns[name] = np.where(rows.has(f"{name}_ns"), rows.get(f"{name}_ns"), np.nan)
    untimed = rows.equals("finish_reason", UNTIMED)
    columns = {
        f"{name}_ms": pa.array(ns[name] / 1e6, mask=np.isnan(ns[name]) | (untimed & (name != "ttft")))
        for name in PER_REQUEST
    }
    return columns | dict(zip(("prompt_bucket", "output_bucket"), map(pa.array, _shapes(rows)), strict=True))


class _Requests:
    def __init__(self, table: Any) -> None:
        self._table = table
        self.get: Callable[[str], Array] = cache(lambda name: table[name].fill_null(_NONE).to_numpy())

    def has(self, name: str) -> Array:
        return np.asarray(self.get(name) != _NONE)

    def equals(self, name: str, text: str) -> Array:
        return np.asarray(pc.equal(self._table[name], text))


def _phases(rows: _Requests) -> defaultdict[str, Array]:
    """Nanoseconds in each, or NaN."""
    start, end = rows.get("start_ns"), rows.get("end_ns")
    since = np.minimum(np.maximum(rows.get("attempt_ns"), start), end)
    ns: defaultdict[str, Array] = defaultdict(lambda: np.full(len(start), np.nan))
    ns["retry"] = np.where(since > start, since - start, np.nan)
    lacks_first, lacks_last = np.zeros((2, len(start)), bool)  # Of the front end's two parts.
    for chosen, marks, reached in _kinds(rows):
        phase, has_begun = "frontend", chosen
        lacks_first |= chosen & (reached > 0) & (marks[0][1] == _NONE)
        for place, (next_phase, mark) in enumerate([*marks, ("", end)]):
            at = np.where(place < reached, mark, end)
            ends = chosen & (place <= reached) & (at != _NONE)
            until, is_measured = np.clip(at, since, end), ends & has_begun
            ns[phase] = np.where(is_measured, np.fmax(ns[phase], 0) + (until - since), ns[phase])
            lacks_last = np.where(ends & ~(is_measured & (phase == "network")), ~is_measured, lacks_last)
            phase, has_begun, since = next_phase, ends, np.where(ends, until, since)
    is_seen = (ns["frontend"] > 0) | (rows.get("submitted_ns") > 0)
    ns["frontend"] = np.where(is_seen & ~lacks_first & ~lacks_last, ns["frontend"], np.nan)
    return ns


def _kinds(rows: _Requests) -> Iterator[tuple[Array, list[tuple[str, Array]], Array]]:
    """For each kind of request: which rows are of it, when each phase began, and how many phases each row reached."""
    get, has = rows.get, rows.has
    with_legs, is_done = has("prefill_start_ns"), has("frontend_done_ns")
    tokenless = ~with_legs & (has("inputs_ready_ns") | has("outputs_ready_ns"))
    completed = rows.equals("outcome", "completed")
    if (with_tokens := ~with_legs & ~tokenless).any():
        answered = (get("output_tokens") > 0) | has("first_chunk_ns")
        refused = ~has("submitted_ns") & rows.equals("observer", "server") & has("http_status")
        cases = [is_done, completed, has("first_token_ns"), answered, has("first_scheduled_ns"), has("queued_ns")]
        reached = np.select([*cases, refused], [5, 4, 3, 4, 2, 1, 0], 4)
        yield with_tokens, _marks(rows, ("prefill", "decode"), "first_token_ns"), reached
    if tokenless.any():
        yield tokenless, _marks(rows, TOKENLESS_PHASES, "inputs_ready_ns", "outputs_ready_ns"), 5 + is_done
    if with_legs.any():
        token, chunk = get("first_token_ns"), get("first_chunk_ns")
        first = np.where((token > 0) & (chunk > 0), np.minimum(token, chunk), np.maximum(token, chunk))
        marks = [
            ("queue", get("prefill_submitted_ns")),
            ("prefill", get("prefill_scheduled_ns")),
            ("handover", get("prefill_token_ns")),
            ("decode", np.where(first > 0, first, _NONE)),
            ("frontend", get("last_token_ns")),
            ("network", get("frontend_done_ns")),
        ]
        cases = [is_done, completed, *(marks[place][1] != _NONE for place in (3, 2, 1))]
        yield with_legs, marks, np.select(cases, [6, 5, 4, 3, 2], 1)


def _marks(rows: _Requests, phases: tuple[str, ...], *between: str) -> list[tuple[str, Array]]:
    steps = np.array([rows.get(name) for name in ("first_scheduled_ns", *between, "last_token_ns")])
    in_order = ((steps == _NONE) | (steps == np.maximum.accumulate(steps))).all(axis=0)
    handed = ("submitted_ns", "arrival_ns", "queued_ns")
    return [
        ("queue", np.select(list(map(rows.has, handed)), list(map(rows.get, handed)), _NONE)),
        *zip((*phases, "frontend"), np.where(in_order, steps, _NONE), strict=True),
        ("network", rows.get("frontend_done_ns")),
    ]


def _shapes(rows: _Requests) -> tuple[Array, Array]:
    def bucket(name: str, edges: tuple[int, ...]) -> Array:
        return np.array([UNKNOWN, *edges])[np.searchsorted(edges, rows.get(name), "right")]

    by_payload = ~rows.has("prompt_tokens") & ~rows.has("output_tokens") & rows.has("request_bytes")
    return (
        np.where(by_payload, bucket("request_bytes", PAYLOAD_EDGES), bucket("prompt_tokens", PROMPT_EDGES)),
        np.where(by_payload, BY_PAYLOAD, bucket("output_tokens", OUTPUT_EDGES)),
    )
