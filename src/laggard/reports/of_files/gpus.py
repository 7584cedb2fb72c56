"""Adds up one GPU's readings."""

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.records.answers.timelines import GpuPoint
from laggard.records.rows import GpuSample
from laggard.records.summary import GPU_READINGS, THROTTLE_COUNTERS, GpuSummary
from laggard.reports.of_files.columns import Column, Scratch, Spill

# As in the store's timeline, each bucket shows its worst reading.
_WORSE = {"sm_clock_mhz": np.fmin, "temperature_c": np.fmax, "power_w": np.fmax}


class GpuTally:
    def __init__(self, scratch: Scratch, first: GpuSample) -> None:
        self.first_ns, self.last = first.t_ns, first
        self._samples = 0
        self._readings = {name: Column(scratch) for name in GPU_READINGS}
        self._throttle_mask: int | None = None
        self._counters: dict[str, list[int]] = {name: [] for name in THROTTLE_COUNTERS}
        self._drawn = Spill[Array](scratch)

    def add(self, rows: list[GpuSample]) -> None:
        def known(name: str) -> list[int]:
            return [value for row in rows if (value := getattr(row, name)) is not None]

        self.first_ns, self._samples = min(self.first_ns, rows[0].t_ns), self._samples + len(rows)
        self.last = rows[-1] if rows[-1].t_ns >= self.last.t_ns else self.last
        columns = {name: floats(getattr(row, name) for row in rows) for name in ("t_ns", *GPU_READINGS)}
        for name, column in self._readings.items():
            column.add(columns[name])
        self._drawn.add(np.array([columns[name] for name in ("t_ns", *_WORSE)]))
        for mask in set(known("throttle_mask")):
            self._throttle_mask = mask | (self._throttle_mask or 0)
        for name, kept in self._counters.items():
            # These say as much of its rise as all of them do.
            totals = kept + known(f"{name}_ns_total")
            kept[:] = totals if len(totals) < 4 else [totals[0], min(totals), max(totals), totals[-1]]

    def summary(self) -> GpuSummary:
        return GpuSummary(
            self.last.uuid,
            self.last.name,
            self.last.host,
            self.last.index,
            self._samples,
            readings={name: _spread(column) for name, column in self._readings.items()},
            throttle_mask=self._throttle_mask,
            throttled_ns={name: _rise(totals) for name, totals in self._counters.items()},
        )

    def points(self, bucket_ns: int) -> list[GpuPoint]:
        origin_ns = self.first_ns - self.first_ns % bucket_ns
        worst = np.full((len(_WORSE), (self.last.t_ns - origin_ns) // bucket_ns + 1), np.nan)
        for times, *readings in self._drawn:
            buckets = np.clip((times - origin_ns) // bucket_ns, 0, worst.shape[1] - 1).astype(int)
            for worse, row, values in zip(_WORSE.values(), worst, readings, strict=True):
                worse.at(row, buckets, values)
        points: list[GpuPoint] = []
        for bucket in np.flatnonzero(~np.isnan(worst).all(axis=0)).tolist():
            clock, heat, power = (None if np.isnan(value) else float(value) for value in worst[:, bucket])
            t_ns, uuid = origin_ns + bucket * bucket_ns, self.last.uuid
            points.append(GpuPoint(t_ns=t_ns, uuid=uuid, sm_clock_mhz=clock, temperature_c=heat, power_w=power))
        return points


def _spread(column: Column) -> tuple[float | None, ...]:
    if not column.count:
        return None, None, None
    return tuple(int(value) if value.is_integer() else value for value in column.quantiles([0, 0.5, 1]))


def _rise(totals: list[int]) -> int | None:
    steady = len(totals) > 1 and totals[0] == min(totals) and totals[-1] == max(totals)
    return totals[-1] - totals[0] if steady else None
