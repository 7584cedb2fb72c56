"""Far fewer of its speculative tokens were accepted than usual, so it needed more steps. Silent within the spread."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from laggard.diagnosis.arrays import Curve, spread
from laggard.diagnosis.cause import Breakdown, Cause, Finder, Found
from laggard.diagnosis.columns import Columns
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.model.history import SPELL_STEPS
from laggard.diagnosis.model.ranks import near_sum
from laggard.diagnosis.model.shares import request_culprit
from laggard.records.colours import DEVICES, Look
from laggard.records.rows import Request
from laggard.records.verdicts import OWN, Culprit

WELL_BELOW = 0.5  # Of the usual share.
MIN_SPREADS = 3
MIN_REQUESTS = 10
MIN_MISSING = 20  # Accepted tokens. Fewer are chance.


def _speculated(request: Request) -> bool:
    return bool(request.drafted_tokens and request.output_tokens) and request.accepted_tokens is not None


def _usual(requests: Columns[Request]) -> tuple[float, float]:
    """The share of drafts that is accepted, and the share below which it has fallen."""
    shares = requests.floats("accepted_tokens") / requests.floats("drafted_tokens")
    usual = shares[shares >= WELL_BELOW * np.median(shares)]
    share = float(np.median(usual))
    return share, min(WELL_BELOW * share, share - MIN_SPREADS * spread(usual))


def _finds(traffic: Traffic) -> Finder | None:
    by_model = traffic.evidence.requests.take(traffic.evidence.requests.ints(_speculated) > 0).grouped("model")
    usuals = {model: _usual(own) for model, own in by_model.items() if len(own) >= MIN_REQUESTS}

    @cache
    def low_spells(model: str) -> list[Curve]:
        """When a scheduler's steps as a whole had fallen."""
        (usual, low), found = usuals[model], []
        for timeline in traffic.timelines:
            counts = np.column_stack([timeline.steps.ints("drafted"), timeline.steps.ints("accepted")])
            drafted, accepted = near_sum(np.maximum(counts, 0) * (counts[:, 1:] >= 0), SPELL_STEPS).T
            is_low = (accepted < low * drafted) & (usual * drafted - accepted >= MIN_MISSING) & (timeline.size > 1)
            found.append(Curve.of_intervals(timeline.begin[is_low], timeline.end[is_low]))
        return found

    def find(breakdown: Breakdown) -> Iterator[Found]:
        request, parts = breakdown.request, breakdown.parts
        # Without steps, own work is estimated from tokens and holds no extra steps.
        if breakdown.metric != "e2e" or breakdown.segments or request.model not in usuals or not _speculated(request):
            return
        (usual, low), drafted, accepted = (
            usuals[request.model],
            request.drafted_tokens or 0,
            request.accepted_tokens or 0,
        )
        if (missing := usual * drafted - accepted) < MIN_MISSING:
            return
        decoded = max(accepted, (request.output_tokens or 0) - len(request.sequences))
        share = missing / (decoded + missing)  # Of its steps, those that the usual acceptance would have spared.
        (came, served), end = breakdown.waited, breakdown.end
        culprit: Culprit
        if any(
            timeline.knows(request) and spells.between(served, end) >= share * (end - served) / 2
            for timeline, spells in zip(traffic.timelines, low_spells(request.model), strict=True)
        ):
            culprit = {"replica": request.replica}
        elif accepted < low * drafted:
            culprit = request_culprit(request, 0)
        else:
            return
        # Those steps came with their share of the others' work.
        before_ns = {OWN: breakdown.own_prefill_ns} | {
            each.name: served - came for each in breakdown.causes if each.waits
        }
        for name in (OWN, *(each.name for each in breakdown.causes if each.in_batch and not each.after_eviction)):
            yield Found(share * (parts.get(name, 0) - before_ns.get(name, 0)), culprit, taken_from=name)

    return find if usuals else None


CAUSE = Cause(
    name="speculation_miss",
    look=Look(DEVICES, 4),
    title="rejected speculative tokens",
    story="It lost {time} to extra steps, as far fewer speculative tokens than usual were accepted for {who}",
    advice="Lower {draft_tokens}, or use a draft model that suits this traffic.",
    finds=_finds,
)
