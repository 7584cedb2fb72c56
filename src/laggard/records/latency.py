"""What each latency figure of a request means."""

import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from laggard.records.rows import UNTIMED, Request, Trace
from laggard.records.sketch import sketch

TOKENLESS_PHASES = ("preprocess", "inference", "postprocess")  # In place of prefill and decode.
PHASES = ("retry", "frontend", "queue", "prefill", "handover", "decode", *TOKENLESS_PHASES, "network")
MAIN_LATENCIES = ("ttft", "itl", "tpot", "max_gap", "e2e")
METRICS = (*MAIN_LATENCIES, *PHASES, "collective")
PER_REQUEST = tuple(metric for metric in METRICS if metric != "itl")  # ITL pools the gaps of all requests.
TITLES = {
    "ttft": "First token (TTFT)",
    "itl": "Gaps (ITL)",
    "tpot": "Per token (TPOT)",
    "max_gap": "Longest gap",
    "e2e": "End to end",
    **{phase: phase for phase in PHASES},
    "collective": "of which collectives",
}
SHORT_TITLES = {"ttft": "TTFT", "itl": "ITL", "tpot": "TPOT", "max_gap": "longest gap", "e2e": "end to end"}
_UNMEASURED: dict[str, float | None] = dict.fromkeys(PER_REQUEST)


def percentile_title(metric: str, percentile: str) -> str:
    """Such as `end-to-end P99`."""
    return f"{SHORT_TITLES[metric].replace(' ', '-')} {percentile.upper()}"


class Span(NamedTuple):
    phase: str  # One of PHASES, or `unmeasured` where a mark is missing.
    start_ns: int
    end_ns: int


def handed_over_ns(request: Request) -> int | None:
    if request.submitted_ns is not None:
        return request.submitted_ns
    return request.queued_ns if request.arrival_ns is None else request.arrival_ns


def last_attempt_ns(request: Request) -> int:
    return min(max(request.attempt_ns or 0, request.start_ns), request.end_ns)


def first_output_ns(request: Request) -> int | None:
    """Where its TTFT ends."""
    first = request.first_chunk_ns
    if first is None and request.output_tokens != 0 and request.observer == "server":
        first = request.first_token_ns
    return first if first is not None and request.start_ns <= first <= request.end_ns else None


def spans(request: Request) -> list[Span]:
    """Cuts a request's time, start to end, at its marks. The front end has a span before and after the engine."""
    return list(map(Span._make, _cut(request)))


def _cut(request: Request) -> list[tuple[str, int, int]]:
    """Plain tuples and no helpers in the loop: the collector does this for every row that it stores."""
    phase, since, end_ns = "frontend", last_attempt_ns(request), request.end_ns
    cut = [("retry", request.start_ns, since)] if since > request.start_ns else []
    for next_phase, mark in (*_marks(request), ("", end_ns)):
        if mark is None:
            phase = "unmeasured"
            continue
        # The engine may step on after a stop string or a cancel; that is not the caller's time.
        until = since if mark < since else end_ns if mark > end_ns else mark
        cut.append((phase, since, until))
        phase, since = next_phase, until
    return cut


def _marks(request: Request) -> list[tuple[str, int | None]]:
    """Each phase after the first that the request reached, with the moment at which it began."""
    if request.prefill_start_ns is not None:
        return _marks_of_legs(request)
    tokenless = request.inputs_ready_ns is not None or request.outputs_ready_ns is not None
    middle = [request.inputs_ready_ns, request.outputs_ready_ns] if tokenless else [request.first_token_ns]
    steps = [request.first_scheduled_ns, *middle, request.last_token_ns]
    if (known := [t for t in steps if t is not None]) != sorted(known):
        steps = [None] * len(steps)  # Marks out of order measure nothing.
    names = (*(TOKENLESS_PHASES if tokenless else ("prefill", "decode")), "frontend")
    marks = [("queue", handed_over_ns(request)), *zip(names, steps, strict=True), ("network", request.frontend_done_ns)]
    if tokenless:
        return marks[:-1] if request.frontend_done_ns is None else marks
    return marks[: _stages_reached(request) - 1]


def _marks_of_legs(request: Request) -> list[tuple[str, int | None]]:
    """The user gets nothing from the prefill leg, so `handover` lasts from its token until the decode leg's first."""
    marks = [
        ("queue", request.prefill_submitted_ns),
        ("prefill", request.prefill_scheduled_ns),
        ("handover", request.prefill_token_ns),
        ("decode", min(filter(None, (request.first_token_ns, request.first_chunk_ns)), default=None)),
        ("frontend", request.last_token_ns),
        ("network", request.frontend_done_ns),
    ]
    if request.frontend_done_ns is not None:
        return marks
    if request.outcome == "completed":
        return marks[:-1]
    return marks[: max((n + 1 for n, (_, t_ns) in enumerate(marks[:4]) if t_ns is not None), default=1)]


def _stages_reached(request: Request) -> int:
    """Counts from 1: frontend, queue, prefill, decode, frontend again and network.

    A request that was cut short spent the rest of its time in the stage where it stood.
    """
    if request.frontend_done_ns is not None:
        return 6
    if request.outcome == "completed":
        return 5
    if request.first_token_ns is not None:
        return 4
    if request.output_tokens or request.first_chunk_ns is not None:
        return 5
    if request.first_scheduled_ns is not None:
        return 3
    if request.queued_ns is not None:
        return 2
    refused = request.submitted_ns is None and request.observer == "server" and request.http_status is not None
    return 1 if refused else 5


def measure(request: Request) -> dict[str, float | None]:
    """Milliseconds for each name in PER_REQUEST. The phases add up to `e2e` unless a mark is missing."""
    ns: dict[str, float | None] = _UNMEASURED.copy()
    cut = _cut(request)
    for phase, start, end in cut:
        if phase != "unmeasured":
            ns[phase] = (ns[phase] or 0) + (end - start)
    # Half of the front end's time is not a measurement of it.
    served = [phase for phase, _, _ in cut if phase not in ("retry", "network")]
    if "unmeasured" in (served[0], served[-1]) or not (ns["frontend"] or request.submitted_ns):
        ns["frontend"] = None
    ns["e2e"] = request.end_ns - request.start_ns
    if request.output_tokens == 0:
        ns["decode"] = ns["decode"] or None
    if (first := first_output_ns(request)) is not None:
        ns["ttft"] = first - request.start_ns
        # The tokens of several sequences come side by side, so their sum says nothing of the pace.
        if request.output_tokens is not None and request.output_tokens > 1 and len(request.engine_ids) <= 1:
            ns["tpot"] = (request.end_ns - first) / (request.output_tokens - 1)
    ns["max_gap"], ns["collective"] = request.max_gap_ns, request.collective_ns
    if request.finish_reason == UNTIMED:
        ns = dict.fromkeys(PER_REQUEST) | {"ttft": ns["ttft"]}
    for name, value in ns.items():
        if value is not None:
            ns[name] = value / 1e6
    return ns


def chunk_times(traces: Iterable[Trace]) -> dict[tuple[int, str], list[int]]:
    """By a request's end and id. A join empties a trace that would contradict its row, and that one is left out."""
    return {(trace.end_ns, trace.id): trace.chunk_ns for trace in traces if trace.chunk_ns}


def gaps_ns(chunk_ns: Sequence[int]) -> list[int]:
    return list(map(operator.sub, chunk_ns[1:], chunk_ns))


def note_chunks(request: Request, chunk_ns: Sequence[int]) -> None:
    """Puts on the row what outlives the trace: the first chunk, the longest gap and a sketch of all gaps."""
    if not chunk_ns:
        return
    request.first_chunk_ns = chunk_ns[0]
    if gaps := gaps_ns(chunk_ns):
        bins = sketch(gaps)
        request.max_gap_ns = max(gaps)
        request.max_gap_end_ns = chunk_ns[gaps.index(request.max_gap_ns) + 1]
        request.gap_bins, request.gap_counts = list(bins), list(bins.values())
