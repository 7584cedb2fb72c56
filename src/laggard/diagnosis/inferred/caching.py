"""Which requests read a prompt that those like them find in the prefix cache."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.evidence import Evidence, Samples
from laggard.diagnosis.inferred.own_work import MIN_REQUESTS
from laggard.diagnosis.model.history import EngineHistory, HitStreak
from laggard.records.rows import Request
from laggard.records.times import HOUR
from laggard.records.verdicts import Culprit

USUALLY_CACHED = 0.5
STREAK = 20  # So many hits in a row are no chance, even if misses have since become the rule.
REMEMBERED_NS = HOUR  # After that, the misses are how it is now.
LONG_HIT = 0.9  # The quantile of cached tokens past which none are expected: a long prompt may share only its head.

Name = tuple[str | None, str | None, int | None]  # As a culprit has it, since a client may reuse an id.


class CacheHits:
    def __init__(self, evidence: Evidence, gauges: Samples | None, history: EngineHistory) -> None:
        self._evidence, self._gauges, self._streaks = evidence, gauges, history.cached

    def misses(self) -> dict[Name, dict[int, float]]:
        found: dict[Name, dict[int, float]] = {}
        requests = self._evidence.requests
        all_shares = requests.floats(_own_share).copy()
        if self._gauges is not None:
            unsaid = np.isnan(all_shares)
            all_shares[unsaid] = floats(
                _scraped_share(each, self._gauges, self._evidence) for each in requests.take(unsaid)
            )
        if not self._streaks and not (all_shares > 0).any():
            return found
        for kind, places in requests.places_by(_kind).items():
            shares = all_shares[known := places[~np.isnan(all_shares[places])]]
            if shares.any() or kind in self._streaks:
                prompts, start_ns = requests.ints("prompt_tokens")[known], requests.ints("start_ns")[known]
                usual, most_tokens = self._usual(kind, start_ns, shares, shares * prompts)
                usual = np.minimum(usual, most_tokens / prompts)
                for index in np.flatnonzero(shares < usual / 2).tolist():
                    request, share = requests[int(known[index])], float(shares[index])
                    spared = (float(usual[index]) - share) / (1 - share)
                    found.setdefault(name_of(request), {})[request.start_ns] = spared
        return found

    def _usual(self, kind: tuple[str, ...], start_ns: Array, shares: Array, tokens: Array) -> tuple[Array, Array]:
        """For each request, the cached share to expect, or 0, and the most cached tokens to expect."""
        streaks = [self._streaks.pop(kind)] if kind in self._streaks else []
        if shares.size >= STREAK:
            least = sliding_window_view(shares, STREAK).min(axis=1)
            hit = np.flatnonzero(least >= USUALLY_CACHED)
            most = np.sort(sliding_window_view(tokens, STREAK)[hit])[:, int(LONG_HIT * (STREAK - 1))]
            streaks += map(HitStreak, start_ns[hit + STREAK - 1].tolist(), least[hit].tolist(), most.tolist())
        streaks.sort()
        if streaks:
            self._streaks[kind] = streaks[-1]
        if shares.size >= MIN_REQUESTS and (median := np.median(shares)) >= USUALLY_CACHED:
            return np.full(shares.size, median), np.full(shares.size, np.quantile(tokens, LONG_HIT, method="lower"))
        until_ns, usual, most = (np.array(column) for column in zip((0, 0.0, 0.0), *streaks, strict=True))
        latest = np.searchsorted(until_ns, start_ns, "right") - 1
        return np.where(start_ns - until_ns[latest] < REMEMBERED_NS, usual[latest], 0), most[latest]


def _own_share(request: Request) -> float | None:
    if request.cached_tokens is None or not request.prompt_tokens:
        return None
    return min(1.0, request.cached_tokens / request.prompt_tokens)


def _scraped_share(request: Request, gauges: Samples, evidence: Evidence) -> float | None:
    """That of all prompts looked up between the two scrapes around it."""
    after = int(np.searchsorted(gauges.times, (request.first_token_ns or 0) - evidence.origin_ns))
    if not request.prompt_tokens or not 0 < after < gauges.times.size:
        return None
    hits, queries = (gauges.rises(name)[after - 1] for name in ("prefix_hits_total", "prefix_queries_total"))
    # Only if most of what was looked up then was this prompt.
    return min(1.0, float(hits / queries)) if 0.9 <= queries / request.prompt_tokens < 2 else None


def name_of(request: Request) -> Name:
    return request.id, request.tenant or None, request.prompt_tokens


def culprit_as_name(culprit: Culprit) -> Name:
    return culprit.get("request"), culprit.get("tenant"), culprit.get("prompt_tokens")


def _kind(request: Request) -> tuple[str, ...]:
    return request.replica, request.model, request.route, request.tenant
