"""A kernel was compiled during a step. Silent for compiling at start-up, when nobody waits."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from laggard.diagnosis.arrays import stretches
from laggard.diagnosis.cause import Cause, Claim, Loss, timed_pauses
from laggard.diagnosis.model.shares import request_culprit
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.colours import WARMING_UP, Look
from laggard.records.rows import Request
from laggard.records.verdicts import Culprit

NEW_FOR_STEPS = 3  # Some kernels are first needed to decode.
NEW_SIZE = 2  # Times the longest prompt so far.
MIN_SIZES = 10  # Fewer prompts do not show which sizes are usual.


@dataclass(frozen=True, eq=False)
class _Compile(Claim):
    needed_by: Request | None = None


def _options(request: Request) -> set[str]:
    options = set(request.sampling)
    if (request.n or 1) > 1:
        options.add("n")
    if request.adapter:
        options.add("adapter")
    return options


def _first_to_need_it(timeline: Timeline, tick: int) -> Request | None:
    """The one newcomer with an option, or else a size, that no request had before."""
    runs = timeline.runs
    began = np.full(len(runs.owners), np.inf)
    np.minimum.at(began, runs.owner, np.where((runs.prefill > 0) | (runs.first > 0), runs.first, -np.inf))
    new = runs.owners.take((began <= tick) & (began > tick - NEW_FOR_STEPS))
    start_ns = int(timeline.steps.ints("start_ns")[max(0, tick + 1 - NEW_FOR_STEPS)])
    earlier = [
        each
        for each, first in zip(runs.owners, began.tolist(), strict=True)
        if first <= tick - NEW_FOR_STEPS or (each.last_token_ns or start_ns) < start_ns
    ]
    if not earlier:
        return None
    seen, sizes = set().union(*map(_options, earlier)), [each.prompt_tokens for each in earlier if each.prompt_tokens]
    found = [each for each in new if _options(each) - seen]
    if not found and len(sizes) >= MIN_SIZES:
        found = [each for each in new if (each.prompt_tokens or 0) >= NEW_SIZE * max(sizes)]
    return found[0] if len(found) == 1 else None


def _holds(timeline: Timeline) -> Iterator[Claim]:
    for claim in timed_pauses(timeline, timeline.evidence.pauses("compile")):
        rest = claim.ns.copy()
        for first, stop in stretches(claim.ns > 0):
            if request := _first_to_need_it(timeline, first + int(claim.ns[first:stop].argmax())):
                ns = np.zeros(rest.size)
                ns[first:stop], rest[first:stop] = claim.ns[first:stop], 0
                yield _Compile(ns, claim.culprit, exact=True, needed_by=request)
        yield Claim(rest, claim.culprit, exact=True)


def _culprits(loss: Loss) -> list[Culprit]:
    """The request that needed the longest compile, and then the processes."""
    claim, _ = max(loss.sources, key=lambda pair: pair[1])
    if not isinstance(claim, _Compile) or not claim.needed_by:
        return loss.culprits
    ns = sum(ns for each, ns in loss.sources if isinstance(each, _Compile) and each.needed_by is claim.needed_by)
    return [request_culprit(claim.needed_by, ns), *loss.culprits]


CAUSE = Cause(
    name="jit_compile",
    look=Look(WARMING_UP, 1),
    title="a kernel being compiled",
    story="It stood still for {time} while a kernel was compiled for {who}",
    advice="Warm each replica up with real shapes and sampling options, and keep {compile_cache} across restarts.",
    holds=_holds,
    culprits=_culprits,
)
