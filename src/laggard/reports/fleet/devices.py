"""A device is a rank with its GPU, or either of them alone. Its figures have one value for each bucket of time.

What is drawn of them does not grow with the fleet.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.records.answers.timelines import Band, FleetSeries, HeatMap, Panel, Values
from laggard.records.groups import grouped
from laggard.records.throttle import REASONS, throttle_reasons
from laggard.store.queries.fleet import Readings

LAG, CLOCK_BELOW = "lag_percent", "clock_below_percent"
READINGS = ("step_ms", "sm_clock_mhz", "temperature_c", "power_w", "memory_gib")
MAX_MAP_ROWS = 12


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


def describe_series(devices: list[Device], drawn: list[Device], queues: list[Readings], buckets: int) -> FleetSeries:
    """`devices` come worst first. Those `drawn` get lines."""
    panels = {name: panel for name in READINGS if (panel := _device_panel(devices, name, drawn))}
    return {
        "maps": [found for figure in (LAG, CLOCK_BELOW) if (found := _heat_map(devices, figure, drawn))],
        "panels": panels | _queue_panels(queues, buckets, drawn),
        "throttled": _throttled(devices),
    }


def _plain(values: Array) -> Values:
    return [None if value != value else value for value in values.round(2).tolist()]


def _heat_map(devices: list[Device], figure: str, drawn: list[Device]) -> HeatMap | None:
    """The worst rows, and one for the highest of the others. Clocks stand in only where lag is not measured."""
    having = [each for each in devices if figure in each.figures and (figure == LAG or LAG not in each.figures)]
    if not having:
        return None
    shown = set(list(dict.fromkeys([each for each in drawn if each in having] + having))[:MAX_MAP_ROWS])
    rest = [each.figures[figure] for each in having if each not in shown]
    return {
        "figure": figure,
        "rows": [{"name": each.name, "cells": _plain(each.figures[figure])} for each in having if each in shown],
        "rest": {"count": len(rest), "cells": _plain(np.fmax.reduce(rest))} if rest else None,
    }


def _panel(series: dict[str, Array], drawn: Collection[str]) -> Panel:
    """Lines for those drawn, and if there are others, the lowest, the median and the highest of all."""
    band: Band | None = None
    if series.keys() - drawn:
        ordered = np.sort(list(series.values()), axis=0)
        last = np.maximum(np.sum(~np.isnan(ordered), axis=0) - 1, 0)
        low, median, high = np.take_along_axis(ordered, np.array([np.zeros_like(last), last // 2, last]), axis=0)
        band = {"count": len(series), "low": _plain(low), "median": _plain(median), "high": _plain(high)}
    return {"lines": {name: _plain(series[name]) for name in drawn if name in series}, "band": band}


def _device_panel(devices: list[Device], figure: str, drawn: list[Device]) -> Panel | None:
    series = {device.name: device.figures[figure] for device in devices if figure in device.figures}
    return _panel(series, [device.name for device in drawn]) if series else None


def _queue_panels(found: list[Readings], buckets: int, drawn: list[Device]) -> dict[str, Panel]:
    """A replica's line goes by the name of its first device that has one."""
    names = {device.replica: device.name for device in reversed(drawn)} if len(found) > 1 else {}
    figures = {names.get(each.key[0], each.key[0]): spread_out(each, buckets) for each in found}
    by_panel = {
        panel: {name: own[panel] for name, own in figures.items() if panel in own}
        for panel in ("waiting", "kv_percent")
    }
    return {panel: _panel(series, list(names.values())) for panel, series in by_panel.items() if series}


def _throttled(devices: list[Device]) -> dict[str, list[int]]:
    by_gpu = {device.gpu: masks for device in devices if (masks := throttle_masks(device)) is not None}
    if not by_gpu:
        return {}
    masks = np.array(list(by_gpu.values()))
    seen = throttle_reasons(int(np.bitwise_or.reduce(masks, axis=None)))
    return {name: np.sum(masks & bit > 0, axis=0).tolist() for bit, name in REASONS.items() if name in seen}
