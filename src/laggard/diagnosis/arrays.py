"""Small numeric tools. Times are nanoseconds since the first request, as floats."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Array = NDArray[Any]


def floats(values: Iterable[float | None]) -> Array:
    """None becomes NaN."""
    return np.array(list(values), dtype=float)


def ranges(starts: Array, counts: Array) -> Array:
    """Concatenates `arange(start, start + count)` for each start and count."""
    ends = np.cumsum(counts)
    return np.asarray(np.arange(ends[-1] if ends.size else 0) + np.repeat(starts - ends + counts, counts))


def places_in(ordered: Array, values: Array) -> Array:
    """The last place of each value, or -1 for one that is not there."""
    if not ordered.size:
        return np.full(values.size, -1)
    places = np.searchsorted(ordered, values, "right") - 1
    return np.where(ordered[places] == values, places, -1)


def last_of_each(keys: Array) -> Array:
    """The last place of each key, in the order in which the keys first appear."""
    order = np.argsort(keys)
    firsts = np.flatnonzero(begins_anew(keys[order]))
    if firsts.size == keys.size:
        return np.arange(keys.size)
    return np.asarray(np.maximum.reduceat(order, firsts)[np.argsort(np.minimum.reduceat(order, firsts))])


def begins_anew(groups: Array) -> Array:
    """Whether each value differs from the one before."""
    differs = np.ones(groups.size, dtype=bool)
    differs[1:] = groups[1:] != groups[:-1]
    return differs


def most_before(values: Array, groups: Array) -> Array:
    """For each value, the largest before it in its group, or minus infinity. `groups` are in order."""
    order = np.argsort(values)
    rank = np.empty(values.size, dtype=np.int64)
    rank[order] = np.arange(values.size)
    # Ranks, unlike floats, lose nothing by being lifted above those of all earlier groups.
    most = values[order][np.maximum.accumulate(rank + groups * values.size) - groups * values.size]
    return np.where(begins_anew(groups), -np.inf, np.roll(most, 1))


def middle(values: Array) -> Any:
    """The median along the last axis, of values without NaN. Sorting is several times quicker than `np.median`."""
    ordered, size = np.sort(values), values.shape[-1]
    return (ordered[..., (size - 1) // 2] + ordered[..., size // 2]) / 2


def widened(values: Array, width: int) -> Array:
    """Pads with columns of zeros, or cuts columns off, to get this width."""
    if (missing := width - values.shape[-1]) <= 0:
        return values[..., :width]
    return np.concatenate([values, np.zeros((*values.shape[:-1], missing))], axis=-1)


def stacked(tables: Sequence[Array]) -> Array:
    """As `np.vstack`, after padding the narrower tables with zeros."""
    width = max(table.shape[1] for table in tables)
    return np.vstack([widened(table, width) for table in tables])


def spread(values: Array) -> float:
    """A standard deviation that outliers do not move."""
    return 1.4826 * float(middle(np.abs(values - middle(values)))) if values.size else 0.0


def robust_weights(errors: Array) -> Array:
    """Cauchy weights for errors that are logarithms of ratios, so that outliers hardly pull at the next fit."""
    return np.asarray(1 / (1 + (errors / max(2 * spread(errors), 0.02)) ** 2))


def rolling_median(values: Array, width: int) -> Array:
    """Centred. A wide window is worked out at intervals, which keeps the cost linear."""
    if values.size <= width:
        return np.full(values.size, middle(values) if values.size else 0.0)
    stride = max(1, width // 8)
    medians = middle(sliding_window_view(values, width)[::stride])
    return np.asarray(np.interp(np.arange(values.size), np.arange(medians.size) * stride + width // 2, medians))


def stretches(mask: Array) -> list[tuple[int, int]]:
    """Each run of True, as a slice's bounds."""
    edges = np.flatnonzero(np.diff(mask.astype(np.int8), prepend=0, append=0)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def non_negative_least_squares(matrix: Array, target: Array) -> Array:
    """Drops the most negative feature until none is, which is close enough for a handful and needs no SciPy."""
    norms = np.sqrt(np.einsum("ij,ij->j", matrix, matrix))
    scaled = matrix / np.where(norms > 0, norms, 1)
    gram, moments = scaled.T @ scaled, scaled.T @ target
    active, prices = np.flatnonzero(norms > 0), np.zeros(norms.size)
    while active.size:
        solved = np.linalg.lstsq(gram[np.ix_(active, active)], moments[active], rcond=1e-10)[0]
        if solved.min() >= 0:
            prices[active] = solved / norms[active]
            break
        active = np.delete(active, solved.argmin())
    return prices


class Curve:
    """Time lost so far, as it grows. It answers how much was lost between any two moments."""

    def __init__(self, times: Array, lost: Array) -> None:
        self.times, self._lost = times, lost

    @classmethod
    def of_intervals(cls, starts: Array, ends: Array) -> "Curve":
        """Overlapping intervals count once."""
        order = np.argsort(starts)
        starts, ends = starts[order], np.maximum.accumulate(ends[order])
        starts[1:] = np.maximum(starts[1:], ends[:-1])
        lost = np.cumsum(ends - starts)
        return cls(np.column_stack([starts, ends]).ravel(), np.column_stack([lost - (ends - starts), lost]).ravel())

    @classmethod
    def of_losses(cls, times: Array, losses: Array) -> "Curve":
        """`losses[i]` fell between `times[i]` and `times[i + 1]`."""
        return cls(times, np.concatenate([[0], np.cumsum(losses)]))

    def between(self, start: Any, end: Any) -> Any:
        if not self.times.size:
            return np.zeros_like(start, dtype=float)
        return np.interp(end, self.times, self._lost) - np.interp(start, self.times, self._lost)


class Concurrency:
    """How many intervals are open, over time."""

    def __init__(self, starts: Array, ends: Array) -> None:
        times = np.concatenate([starts, ends])
        order = np.argsort(times, kind="stable")
        self._times, self._ends = times[order], np.sort(ends)
        self._counts = np.cumsum(np.where(order < starts.size, 1, -1))
        self.most = int(self._counts.max(initial=0))
        self.area = Curve.of_losses(self._times, self._counts[:-1] * np.diff(self._times))
        self._above: dict[float, Curve] = {}

    def at(self, times: Array) -> Array:
        after = np.searchsorted(self._times, times, "right")
        return np.asarray(np.where(after > 0, self._counts[after - 1], 0) if self.most else after)

    def changes(self) -> Array:
        return self._times

    def time_at_least(self, count: float, start: float, end: float) -> float:
        if count not in self._above:
            self._above[count] = Curve.of_losses(self._times, (self._counts[:-1] >= count) * np.diff(self._times))
        return float(self._above[count].between(start, end))

    def fell_between(self, start: float, end: float) -> bool:
        return bool(np.searchsorted(self._ends, end, "right") > np.searchsorted(self._ends, start))
