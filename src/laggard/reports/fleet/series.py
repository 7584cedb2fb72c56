"""A fleet's figures over time, in a size that does not grow with it."""

from collections.abc import Collection

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.records.answers.fleet import Band, FleetSeries, HeatMap, Panel, Values
from laggard.records.throttle import REASONS, throttle_reasons
from laggard.reports.fleet.devices import CLOCK_BELOW, LAG, READINGS, Device, spread_out, throttle_masks
from laggard.store.queries.fleet import Readings

MAX_MAP_ROWS = 12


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
