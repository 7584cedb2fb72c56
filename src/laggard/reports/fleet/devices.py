"""A device is a rank with its GPU, or either of them alone. Its figures have one value for each bucket of time."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.records.groups import grouped
from laggard.store.queries.fleet import Readings

LAG, CLOCK_BELOW = "lag_percent", "clock_below_percent"
READINGS = ("step_ms", "sm_clock_mhz", "temperature_c", "power_w", "memory_gib")


@dataclass(eq=False)
class Device:
    name: str
    peers: tuple[str, str]  # Its replica, or else its host and kind of GPU.
    replica: str | None = None
    rank: int | None = None
    gpu: str | None = None
    gpu_name: str | None = None
    has_peers: bool = False  # Other ranks that should do the same work: see `records.ranks`.
    lag_basis: str | None = None  # `measured`, or `sampled` from one collective a step.
    lost_ms: float = 0
    events: list[str] = field(default_factory=list)
    figures: dict[str, Array] = field(default_factory=dict)


def spread_out(readings: Readings, buckets: int, *skipped: str) -> dict[str, Array]:
    """NaN where a bucket has no value. A figure that has none at all is left out."""
    figures = {}
    for name in readings.values.keys() - skipped:
        figures[name] = np.full(buckets, np.nan)
        figures[name][readings.buckets] = floats(readings.values[name])
    return {name: values for name, values in figures.items() if not np.isnan(values).all()}


def rank_devices(steps: list[Readings], lags: list[Readings], buckets: int) -> list[Device]:
    several, lag_of = len({each.key[0] for each in steps}) > 1, {each.key: each for each in lags}
    devices = []
    for readings in steps:
        replica, rank = readings.key
        _, gpu = max(zip(readings.buckets, readings.values["gpu"], strict=True))
        name = f"{replica} rank {rank}" if several else f"rank {rank}"
        device = Device(name, (replica, ""), replica, rank, gpu or None)
        device.figures = spread_out(readings, buckets, "gpu")
        if lagged := lag_of.get(readings.key):
            sums = spread_out(lagged, buckets, "measured")
            device.figures[LAG] = 100 * sums["lag"] / sums["step"]
            device.lag_basis = "measured" if all(lagged.values["measured"]) else "sampled"
        devices.append(device)
    return devices


def with_gpus(ranks: list[Device], gpus: list[Readings], buckets: int) -> list[Device]:
    devices, users = list(ranks), grouped(ranks, lambda device: device.gpu)
    about = [(*each.key, *each.values["about"][0]) for each in gpus]
    places = Counter((host, index) for _, host, _, index in about)
    several = len({host for host, _ in places}) > 1
    for readings, (uuid, host, model, index) in zip(gpus, about, strict=True):
        if uuid not in users:
            name = uuid
            if index is not None and places[host, index] == 1:
                name = f"{host} GPU {index}" if several else f"GPU {index}"
            users[uuid] = [Device(name.strip(), (host, model), gpu=uuid)]
            devices += users[uuid]
        for device in users[uuid]:
            device.gpu_name = model or None
            device.figures |= spread_out(readings, buckets, "about")
    for peers in grouped(devices, lambda device: device.peers).values():
        _compare_clocks([device for device in peers if "mean_clock_mhz" in device.figures])
    return devices


def _compare_clocks(peers: list[Device]) -> None:
    """Against the upper median of those that were busy, so that of two GPUs the faster is the peer."""
    if len(peers) < 2:
        return
    clocks = np.array([device.figures["mean_clock_mhz"] for device in peers])
    busy = np.sum(clocks > 0, axis=0)
    usual = np.take_along_axis(np.sort(np.where(clocks > 0, clocks, np.nan), axis=0), (busy // 2)[None], axis=0)[0]
    for device, below in zip(peers, 100 * (1 - clocks / np.where(busy > 1, usual, np.nan)), strict=True):
        if not np.isnan(below).all():
            device.figures[CLOCK_BELOW] = below


def throttle_masks(device: Device) -> Array | None:
    """None if its reasons could not be read."""
    read, counted = (device.figures.get(name) for name in ("read_mask", "counted_mask"))
    if counted is None or (read is None and not np.nansum(counted)):
        return None
    masks: Array = np.nan_to_num(counted).astype(np.int64)
    return masks if read is None else masks | np.nan_to_num(read).astype(np.int64)


def worst_spell(values: Array | None) -> float | None:
    """The highest mean of three buckets in a row that have values: one bucket alone may hold a single step."""
    if values is None:
        return None
    known = values[~np.isnan(values)]
    width = min(3, known.size)
    return round(float(np.convolve(known, np.ones(width) / width, "valid").max()), 1)
