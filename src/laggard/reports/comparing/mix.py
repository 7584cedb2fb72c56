"""Weights two sides to one mix of shapes.

The shapes are cut in two where the sides differ most, and each part again, until no part tells the sides apart.
So a shift within one of a report's buckets is seen, and a small sample is not cut into crumbs.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.reports.timings.table import LATENCIES, SIZES, Timings

CUT_Z = 2.5  # A difference between the sides, in standard errors, at which a part is cut.
SURE_Z = 3.75  # Many cuts are tried, so only this much shows that the mixes differ.
SAME_SIZE = 1.02  # Sizes within this factor and one token are the same, as with and without a start token.
WIDE = 1.5  # The largest size of a part over its smallest.
MIN_PART = 2  # Requests of each side.
MAX_PARTS = 500
_MAX_CUTS_TRIED = 256
_UNKNOWN = -10.0


class Mix(NamedTuple):
    weights: tuple[Array, Array]  # For each row of each side.
    known: bool
    z: float = 0.0  # How far apart the mixes were.
    left_out: tuple[float, float] = (0.0, 0.0)  # The share of each side whose shapes the other lacks.

    @property
    def reweighted(self) -> bool:
        return self.z >= CUT_Z

    @property
    def little_common(self) -> bool:
        return min(self.left_out) > 0.5 or max(self.left_out) > 0.9

    def as_measured(self) -> "Mix":
        return Mix((np.ones(self.weights[0].size), np.ones(self.weights[1].size)), self.known)


class _Cut(NamedTuple):
    z: float
    column: int
    at: float


def equal_mix(before: Timings, after: Timings, by: Sequence[str] = SIZES) -> Mix:
    sides = before, after
    rows = [np.flatnonzero(np.any([side.column(name) >= 0 for name in LATENCIES], axis=0)) for side in sides]
    sizes = [np.column_stack([side.column(name)[own] for name in by]) for side, own in zip(sides, rows, strict=True)]
    known = np.all([2 * np.sum(each >= 0, axis=0) > len(each) for each in sizes], axis=0)
    plain = Mix((np.ones(len(before)), np.ones(len(after))), bool(known.any()))
    first, second = (np.nan_to_num(each[:, known], nan=_UNKNOWN) for each in sizes)
    if not plain.known or (z := _best_cut(first, second).z) < CUT_Z:
        return plain
    weights = np.zeros(len(before)), np.zeros(len(after))
    for one, other in _parts(first, second):
        # Each side takes the other's share of the part. A part that is rare on either side then counts little.
        shares = one.size / len(first), other.size / len(second)
        weights[0][rows[0][one]], weights[1][rows[1][other]] = shares[1] / sum(shares), shares[0] / sum(shares)
    left_out = [float(np.mean(each[own] == 0)) for each, own in zip(weights, rows, strict=True)]
    return Mix(weights, True, z, (left_out[0], left_out[1]))


def _parts(first: Array, second: Array) -> Iterator[tuple[Array, Array]]:
    """The rows of each side in each part."""
    # Sizes beyond all of the other side's would be matched with smaller ones, and they make the tail.
    reached = np.minimum(first.max(axis=0), second.max(axis=0)) * SAME_SIZE + 1
    parts = [(np.flatnonzero((first <= reached).all(axis=1)), np.flatnonzero((second <= reached).all(axis=1)))]
    for one, other in parts:
        if not (one.size and other.size):
            continue
        cut = _next_cut(first[one], second[other]) if len(parts) < 2 * MAX_PARTS else None
        if cut is None:
            yield one, other
        else:
            low, other_low = first[one, cut.column] <= cut.at, second[other, cut.column] <= cut.at
            parts += [(one[low], other[other_low]), (one[~low], other[~other_low])]


def _next_cut(first: Array, second: Array) -> _Cut | None:
    """A wide part is halved anyway: small shifts, each within chance, add up over many parts."""
    if (cut := _best_cut(first, second)).z >= CUT_Z:
        return cut
    both = np.maximum(np.concatenate([first, second]), 1)
    widths, fewer = both.max(axis=0) / both.min(axis=0), min(first, second, key=len)
    for column in np.argsort(-widths)[: np.count_nonzero(widths > WIDE)]:
        at = np.median(fewer[:, column]) * SAME_SIZE + 1
        if all(MIN_PART <= np.count_nonzero(each[:, column] <= at) <= len(each) - MIN_PART for each in (first, second)):
            return _Cut(0.0, int(column), float(at))
    return None


def _best_cut(first: Array, second: Array) -> _Cut:
    cuts = []
    for column in range(first.shape[1]):
        one, other = np.sort(first[:, column]), np.sort(second[:, column])
        cuts += [_Cut(z, column, at) for z, at in (_smaller(one, other), _smaller(other, one))]
    return max(cuts)


def _smaller(one: Array, other: Array) -> tuple[float, float]:
    """Where `one` most surely has more small sizes than `other`: how surely, and a cut just above them."""
    sizes = np.unique(one)
    sizes = sizes[:: -(1 + sizes.size // _MAX_CUTS_TRIED)][::-1]
    cuts = sizes * SAME_SIZE + 1
    ours, theirs = np.searchsorted(one, sizes, "right"), np.searchsorted(other, cuts, "right")
    pooled = (ours + theirs) / (one.size + other.size)
    error = np.sqrt(pooled * (1 - pooled) * (1 / one.size + 1 / other.size))
    # Half a request less, or one stray request would seem sure beside a much larger side.
    z = ((ours - 0.5) / one.size - (theirs + 0.5) / other.size) / np.maximum(error, 1e-12)
    best = int(z.argmax())
    return float(z[best]), float(cuts[best])
