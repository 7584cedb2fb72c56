"""Which rank or GPU holds the others up, and what it was doing then."""

from collections.abc import Collection

import numpy as np

from laggard.records.answers.timelines import DeviceAtWorst, Fleet, FleetStraggler, NoFleet
from laggard.records.evidence import described_range
from laggard.records.groups import grouped
from laggard.records.hosts import spread_replicas
from laggard.records.rows import Process
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.throttle import throttle_reasons
from laggard.records.verdicts import STRAGGLER_CAUSES
from laggard.reports.buckets import ANY_SIZE_S, bucket_size_s
from laggard.reports.fleet.devices import (
    CLOCK_BELOW,
    LAG,
    Device,
    describe_series,
    rank_devices,
    throttle_masks,
    with_gpus,
    worst_spell,
)
from laggard.reports.tail.causes import stragglers_of
from laggard.store import read
from laggard.store.database import Database
from laggard.store.queries import fleet, hosts, slow

BUCKETS = 90
MIN_RANK_ROWS, MAX_RANK_ROWS, MAX_GPU_ROWS = 125_000, 500_000, 2_000_000
STEPS_A_BUCKET = 150  # Of each process: its mean is then known well enough to draw.
MAX_LINES, WORST_LINES, MAX_LISTED = 6, 3, 4096


def describe_fleet(
    database: Database, time: TimeRange, selection: Selection, lines: Collection[str]
) -> Fleet | NoFleet:
    """Of the selection, the model and the replica choose devices. `lines` names those to draw beside the band."""
    processes = read.latest(database, "processes", time._replace(start_ns=described_range(time).start_ns))
    replicas = [selection.replica] if selection.replica else []
    if selection.model and not (replicas := _serving(database, time, selection, processes)):
        return NoFleet(devices=[])
    uuids = sorted({process.gpu for process in processes if process.replica in replicas} - {""})
    ranks, gauges = read.extent(database, "ranks", time), read.extent(database, "gauges", time)
    gpus = fleet.gpu_extent(database, time, uuids)
    if not (extents := [each for each in (ranks, gpus, gauges) if each.rows]):
        return NoFleet(devices=[])
    # GPU readings cannot be skipped by time. Of too many, the worst replicas' are read, or else the latest.
    gpu_share = min(1, MAX_GPU_ROWS / gpus.rows) if gpus.rows else 1
    most_gpus = round(fleet.count_gpus(database, time, uuids) * gpu_share) if gpu_share < 1 else 0
    span = TimeRange(min(each.first_ns for each in extents), max(each.last_ns for each in extents) + 1)
    if cut_short := gpu_share < 1 and not ranks.rows:
        span = span._replace(start_ns=span.end_ns - round((span.end_ns - span.start_ns) * gpu_share))
    rank_rows = min(MAX_RANK_ROWS, max(len(processes) * BUCKETS * STEPS_A_BUCKET, MIN_RANK_ROWS))
    spread = [replica for replica in spread_replicas(processes) if replica in replicas or not replicas]
    skews = hosts.skews(database, spread, TimeRange(ranks.first_ns, ranks.last_ns + 1)) if ranks.rows else []
    scope = fleet.Scope(_grid(span), span, replicas, min(1, rank_rows / ranks.rows) if ranks.rows else 1, skews)
    buckets, events = scope.grid.buckets, fleet.gpu_events(database, time)

    devices = _ranks(database, scope) if ranks.rows else []
    stragglers = _stragglers(database, time, selection, devices)
    _sort_worst_first(devices, events)
    uuids = sorted({*uuids, *(device.gpu for device in devices if device.gpu)}) if replicas else []
    if gpu_share < 1 and ranks.rows:
        uuids = _of_worst_replicas(devices, lines, most_gpus) or uuids
    readings = fleet.gpus(database, scope, uuids) if gpus.rows and (uuids or not replicas) else []
    devices = with_gpus(devices, readings, buckets)
    _sort_worst_first(devices, events)

    drawn = [device for device in devices if device.name in lines][:MAX_LINES] or devices[:WORST_LINES]
    queues = fleet.queues(database, scope, "gauges") or fleet.queues(database, scope, "steps")
    unread = {device.gpu for device in devices if device.gpu} - set(uuids) if gpu_share < 1 and uuids else set()
    return {
        "start_ns": scope.grid.start_ns,
        "bucket_s": scope.grid.bucket_ns / 1e9,
        "buckets": buckets,
        "share_of_steps": scope.share,
        "cut_short": cut_short,
        "unread_gpus": len(unread),
        "stragglers": stragglers,
        **describe_series(devices, drawn, queues, buckets),
        "devices": [_listed(device, device.gpu in unread) for device in devices[:MAX_LISTED]],
        "device_count": len(devices),
    }


def _serving(database: Database, time: TimeRange, selection: Selection, processes: list[Process]) -> list[str]:
    """The chosen replicas that serve the chosen model. Only its requests tell of an adapter, or of a second name."""
    named = {each.replica for each in processes if each.model == selection.model}
    if found := sorted(named & {selection.replica} if selection.replica else named):
        return found
    return fleet.replicas_of(database, time, Selection(selection.model, selection.replica))


def _grid(span: TimeRange) -> fleet.Grid:
    bucket_ns = bucket_size_s(span.start_ns, span.end_ns, BUCKETS, ANY_SIZE_S) * 10**9
    first, last = span.start_ns // bucket_ns, (span.end_ns - 1) // bucket_ns
    return fleet.Grid(first * bucket_ns, bucket_ns, last - first + 1)


def _ranks(database: Database, scope: fleet.Scope) -> list[Device]:
    devices = rank_devices(fleet.steps(database, scope), fleet.lags(database, scope), scope.grid.buckets)
    # A measured lag shows that a rank has peers, which saves a query.
    with_peers = set() if all(device.lag_basis for device in devices) else fleet.with_peers(database, scope)
    for device in devices:
        device.has_peers = bool(device.lag_basis) or (device.replica, device.rank) in with_peers
    return devices


def _of_worst_replicas(devices: list[Device], lines: Collection[str], most: int) -> list[str]:
    """The GPUs of whole replicas, since a clock says little without its peers'. Those with chosen lines come first."""
    uuids: list[str] = []
    ordered = sorted(devices, key=lambda device: device.name not in lines)
    for peers in grouped(ordered, lambda device: device.replica).values():
        if uuids and len(uuids) + len(peers) > most and peers[0].name not in lines:
            break
        uuids += [device.gpu for device in peers if device.gpu]
    return uuids


def _stragglers(
    database: Database, time: TimeRange, selection: Selection, devices: list[Device]
) -> list[FleetStraggler]:
    """As in the report. Each device is told what it cost."""
    verdicts = slow.hit_by(database, time, selection, list(STRAGGLER_CAUSES))
    by_rank = {(device.replica, device.rank): device for device in devices}
    stragglers = stragglers_of(verdicts)[:MAX_LISTED]
    for each in stragglers:
        if device := by_rank.get((each["replica"], each["rank"])):
            device.lost_ms = each["lost_ms"]
    estimated = any(weight > 1 for _, weight in verdicts)
    return [{**each, "estimated": estimated} for each in stragglers]


def _sort_worst_first(devices: list[Device], events: list[tuple[str, str, int | None]]) -> None:
    """By what it cost, its GPU's errors, how far it fell behind, and its heat. Each is told its errors."""
    by_gpu = grouped(events, lambda event: event[0])
    for device in devices:
        device.events = [f"{kind} {code}" if code else kind for _, kind, code in by_gpu.get(device.gpu or "", ())]

    def badness(device: Device) -> tuple[float, ...]:
        behind = worst_spell(device.figures.get(LAG, device.figures.get(CLOCK_BELOW)))
        return device.lost_ms, len(device.events), behind or 0, _worst(device, "temperature_c") or 0

    devices.sort(key=badness, reverse=True)


def _worst(device: Device, reading: str) -> float | None:
    if (values := device.figures.get(reading)) is None:
        return None
    return round(float(np.nanmin(values) if reading == "sm_clock_mhz" else np.nanmax(values)), 2)


def _listed(device: Device, unread: bool) -> DeviceAtWorst:
    masks = throttle_masks(device)
    return {
        "name": device.name,
        "replica": device.replica,
        "rank": device.rank,
        "gpu": device.gpu,
        "gpu_name": device.gpu_name,
        "has_peers": device.has_peers,
        "lag_basis": device.lag_basis,
        "events": device.events,
        "lag_percent": worst_spell(device.figures.get(LAG)),
        "clock_below_percent": worst_spell(device.figures.get(CLOCK_BELOW)),
        "step_ms": _worst(device, "step_ms"),
        "sm_clock_mhz": _worst(device, "sm_clock_mhz"),
        "temperature_c": _worst(device, "temperature_c"),
        "power_w": _worst(device, "power_w"),
        "memory_gib": _worst(device, "memory_gib"),
        "throttle_reasons": None if masks is None else throttle_reasons(int(np.bitwise_or.reduce(masks))),
        "unread": unread,
    }
