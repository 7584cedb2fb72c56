"""`records.latency.measure` and `records.shapes.shape_of` for many requests at once, in the store or in files.

Those two say what each figure means. A test holds this to the same results.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from laggard.records.latency import TOKENLESS_PHASES
from laggard.records.rows import UNTIMED
from laggard.records.shapes import BY_PAYLOAD, OUTPUT_EDGES, PAYLOAD_EDGES, PROMPT_EDGES, UNKNOWN

Array = NDArray[Any]
NULL = np.iinfo(np.int64).min  # In place of None among whole numbers.


class Requests(Protocol):
    """Gives the column of a field of Request."""

    def ints(self, name: str, /) -> Array: ...

    def counts(self, name: str, /) -> Array:
        """The length of each row's list."""

    def equal(self, name: str, text: str, /) -> Array: ...


def measure_all(rows: Requests, with_phases: bool = True) -> dict[str, Array]:
    """Milliseconds by the names in PER_REQUEST. NaN is unmeasured, and a phase that none has may be left out."""
    start, end, tokens = rows.ints("start_ns"), rows.ints("end_ns"), rows.ints("output_tokens")
    ns: dict[str, Array] = {}
    if with_phases:
        ns = _phases(rows)
        ns["decode"] = np.where((tokens == 0) & (ns["decode"] == 0), np.nan, ns["decode"])
        ns["collective"] = np.where(_has(rows, "collective_ns"), rows.ints("collective_ns"), np.nan)
    first = rows.ints("first_chunk_ns")
    if (unseen := (first == NULL) & (tokens != 0)).any():
        first = np.where(unseen & rows.equal("observer", "server"), rows.ints("first_token_ns"), first)
    has_first = (start <= first) & (first <= end)
    has_pace = has_first & (tokens > 1) & (rows.counts("engine_ids") <= 1)
    ns["ttft"] = np.where(has_first, first - start, np.nan)
    ns["tpot"] = np.where(has_pace, (end - first) / np.maximum(tokens - 1, 1), np.nan)
    ns["max_gap"] = np.where(_has(rows, "max_gap_ns"), rows.ints("max_gap_ns"), np.nan)
    ns["e2e"] = end - start
    ms = {name: values / 1e6 for name, values in ns.items()}
    untimed = np.flatnonzero(rows.equal("finish_reason", UNTIMED))
    for name in ms.keys() - {"ttft"}:
        ms[name][untimed] = np.nan
    return ms


def _has(rows: Requests, name: str) -> Array:
    return np.asarray(rows.ints(name) != NULL)


def _phases(rows: Requests) -> defaultdict[str, Array]:
    """Nanoseconds in each, or NaN."""
    start, end = rows.ints("start_ns"), rows.ints("end_ns")
    since = np.minimum(np.maximum(rows.ints("attempt_ns"), start), end)
    ns: defaultdict[str, Array] = defaultdict(lambda: np.full(len(start), np.nan))
    ns["retry"] = np.where(since > start, since - start, np.nan)
    lacks_first, lacks_last = np.zeros((2, len(start)), bool)  # Of the front end's two parts.
    for chosen, marks, reached in _kinds(rows):
        phase, has_begun = "frontend", chosen
        lacks_first |= chosen & (reached > 0) & (marks[0][1] == NULL)
        for place, (next_phase, mark) in enumerate([*marks, ("", end)]):
            at = np.where(place < reached, mark, end)
            ends = chosen & (place <= reached) & (at != NULL)
            until, is_measured = np.clip(at, since, end), ends & has_begun
            ns[phase] = np.where(is_measured, np.fmax(ns[phase], 0) + (until - since), ns[phase])
            lacks_last = np.where(ends & ~(is_measured & (phase == "network")), ~is_measured, lacks_last)
            phase, has_begun, since = next_phase, ends, np.where(ends, until, since)
    is_seen = (ns["frontend"] > 0) | (rows.ints("submitted_ns") > 0)
    ns["frontend"] = np.where(is_seen & ~lacks_first & ~lacks_last, ns["frontend"], np.nan)
    return ns


def _kinds(rows: Requests) -> Iterator[tuple[Array, list[tuple[str, Array]], Array]]:
    """For each kind of request: which rows are of it, when each phase began, and how many phases each row reached."""
    get, has = rows.ints, partial(_has, rows)
    with_legs, is_done = has("prefill_start_ns"), has("frontend_done_ns")
    tokenless = ~with_legs & (has("inputs_ready_ns") | has("outputs_ready_ns"))
    completed = rows.equal("outcome", "completed")
    if (with_tokens := ~with_legs & ~tokenless).any():
        answered = (get("output_tokens") > 0) | has("first_chunk_ns")
        refused = ~has("submitted_ns") & rows.equal("observer", "server") & has("http_status")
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
            ("decode", np.where(first > 0, first, NULL)),
            ("frontend", get("last_token_ns")),
            ("network", get("frontend_done_ns")),
        ]
        cases = [is_done, completed, *(marks[place][1] != NULL for place in (3, 2, 1))]
        yield with_legs, marks, np.select(cases, [6, 5, 4, 3, 2], 1)


def _marks(rows: Requests, phases: tuple[str, ...], *between: str) -> list[tuple[str, Array]]:
    steps = np.array([rows.ints(name) for name in ("first_scheduled_ns", *between, "last_token_ns")])
    in_order = ((steps == NULL) | (steps == np.maximum.accumulate(steps))).all(axis=0)
    handed = ("submitted_ns", "arrival_ns", "queued_ns")
    return [
        ("queue", np.select([_has(rows, name) for name in handed], list(map(rows.ints, handed)), NULL)),
        *zip((*phases, "frontend"), np.where(in_order, steps, NULL), strict=True),
        ("network", rows.ints("frontend_done_ns")),
    ]


def shapes_of(rows: Requests) -> tuple[Array, Array]:
    """Their prompts' buckets, and their outputs'."""

    def bucket(name: str, edges: tuple[int, ...]) -> Array:
        return np.array([UNKNOWN, *edges])[np.searchsorted(edges, rows.ints(name), "right")]

    by_payload = ~_has(rows, "prompt_tokens") & ~_has(rows, "output_tokens") & _has(rows, "request_bytes")
    return (
        np.where(by_payload, bucket("request_bytes", PAYLOAD_EDGES), bucket("prompt_tokens", PROMPT_EDGES)),
        np.where(by_payload, BY_PAYLOAD, bucket("output_tokens", OUTPUT_EDGES)),
    )
