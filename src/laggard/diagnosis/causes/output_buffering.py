"""The server held tokens back: for a stream interval, or in a parser. The engine works on, so the end is not late.

Silent for the several tokens of one speculative step, and for those that pile up behind a blocked front end.
"""

from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.cause import Breakdown, Cause, Finder, Found, Words
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.records.colours import OUTSIDE, Look
from laggard.records.rows import Request
from laggard.records.verdicts import OWN, UNEXPLAINED

INTERVAL, PARSER = "stream interval", "parser"
MIN_STEPS = 4  # In one chunk. A front end that is a little late joins fewer.
STALL = 3  # Times the usual wait for a token.
TOGETHER_NS = 5_000_000  # A front end that was blocked then serves every stream at once.


def _token_times(traffic: Traffic, request: Request, start: float, end: float) -> Array:
    """The ends of the steps that gave it a token between two times."""
    if not (timeline := traffic.timeline_of(request)):
        return np.empty(0)
    first, stop = np.searchsorted(timeline.end, (start, end), "right").tolist()
    runs = (run for name in request.sequences for run in timeline.runs.of(name) if run.decode)
    return timeline.end[sorted({tick for run in runs for tick in range(max(run.first, first), min(run.stop, stop))})]


def _finds(traffic: Traffic) -> Finder | None:
    evidence = traffic.evidence
    has_parser = any(evidence.settings.value(setting) for setting in ("tool_parser", "reasoning_parser"))
    if not has_parser and evidence.requests.ints("stream_interval").max() <= 1:
        return None
    piled_up = evidence.requests.take(evidence.requests.ints("max_gap_steps") >= MIN_STEPS)
    gaps = np.array(sorted((each.max_gap_end_ns or 0, each.max_gap_ns or 0) for each in piled_up), int).reshape(-1, 2)

    def parses(request: Request, steps: int | None) -> bool:
        is_plain = request.route.endswith("/completions") and "chat" not in request.route
        return has_parser and not is_plain and (steps or 0) >= max(MIN_STEPS, 2 * (request.stream_interval or 1))

    def met_by_others(request: Request) -> bool:
        end_ns = request.max_gap_end_ns or 0
        first, stop = np.searchsorted(gaps[:, 0], (end_ns - TOGETHER_NS, end_ns + TOGETHER_NS))
        return bool(
            np.sum(np.abs(gaps[first:stop, 1] - (request.max_gap_ns or 0)) < (request.max_gap_ns or 0) / 10) > 2
        )

    def before_first_chunk(breakdown: Breakdown) -> Iterator[Found]:
        request = breakdown.request
        if parses(request, steps := request.first_chunk_steps) and steps and request.first_token_ns:
            made = request.first_token_ns - evidence.origin_ns
            # What follows the last of those steps is the way to the client.
            times = _token_times(traffic, request, made + 1, breakdown.end)[:steps]
            yield Found((times[-1] if times.size else breakdown.end) - made, {}, subject=PARSER)

    def in_gap(breakdown: Breakdown) -> Iterator[Found]:
        request, length = breakdown.request, breakdown.end - breakdown.start
        by_parser = parses(request, request.max_gap_steps) and not met_by_others(request)
        if (interval := request.stream_interval or 1) == 1 and not by_parser:
            return
        times = _token_times(traffic, request, breakdown.start, breakdown.end)
        if times.size > 1:
            share = 1 if by_parser else min(1, (interval - 1) / (times.size - 1))
            waits = np.diff(times)
            longest = int(waits.argmax())
            # A stall among these steps would have been a gap anyway.
            stalled = waits[longest] > STALL * np.median(waits) and breakdown.parts[UNEXPLAINED] >= waits.sum() / 2
            hides = (float(times[longest]), float(times[longest + 1])) if stalled else None
            ns = (waits.sum() - waits[longest] * stalled) * share
            ns = min(ns, breakdown.parts[UNEXPLAINED] - waits[longest] * stalled)
            if by_parser:
                yield Found(ns, {}, subject=PARSER, hides=hides)
            elif share > 0.5:  # Otherwise something else joined more of them.
                yield Found(ns, {}, "measured", subject=INTERVAL, hides=hides)
        elif not times.size and (tokens := request.max_gap_tokens or 0) > 1 and not request.drafted_tokens:
            # Without steps a stream's usual gap passes for its own work.
            yield Found(length * (min(interval, tokens) - 1) / tokens, {}, "inferred", OWN, subject=INTERVAL)

    by_metric = {"ttft": before_first_chunk, "gap": in_gap}
    return lambda breakdown: by_metric[breakdown.metric](breakdown) if breakdown.metric in by_metric else ()


CAUSE = Cause(
    name="output_buffering",
    look=Look(OUTSIDE, 4),
    acts_on="delivery",
    title="output that the server held back",
    story="The server held its output back, which delayed {delays}",
    advice="Lower {stream_interval}, or choose a parser of tool calls or reasoning that streams.",
    variants={
        INTERVAL: Words(
            "The stream interval held its output back, which delayed {delays}",
            "Lower {stream_interval} if it is above 1, and the stream_interval that clients ask for.",
        ),
        PARSER: Words(
            "A parser held its output back, which delayed {delays}",
            "Choose a parser of tool calls or reasoning that streams, or prompt the model to write the tool's name "
            "before its arguments.",
        ),
    },
    finds=_finds,
    shows_in="max_gap",
)
