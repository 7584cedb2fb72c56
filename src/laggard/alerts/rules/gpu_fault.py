"""A GPU was lost, or had an Xid or an uncorrected ECC error. Silent for Xids that are an application's fault."""

from collections.abc import Iterator

from laggard.alerts.judgements import Judgement, Moment, Recovery, Rule, Trouble
from laggard.records.groups import grouped
from laggard.records.rows import GpuEvent
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR, MINUTE, SECOND
from laggard.runtime.units import lasting
from laggard.store.queries.alerts import gpu_faults, gpus_read

CALM_NS = 10 * MINUTE
APPLICATION_XIDS = {13, 31, 43, 45, 68, 109}  # NVIDIA's device plugin keeps a GPU in service after these.
_WORDS = {"lost": "was lost", "ecc_uncorrected": "had an uncorrected ECC error", "xid": "had Xid {code}"}


def _judge(moment: Moment) -> Iterator[Judgement]:
    faults = grouped(filter(_is_grave, moment.ask(gpu_faults, moment.last(CALM_NS))), lambda event: event.uuid)
    yield from map(_trouble, faults.values())
    calm = [incident for incident in moment.open if incident.labels["gpu"] not in faults]
    answering = moment.ask(gpus_read, moment.last(MINUTE)) if calm else set()
    for incident in calm:
        if incident.labels["gpu"] in answering:
            yield Recovery(incident.labels, f"The GPU answers, and has had no such error for {lasting(CALM_NS)}.")


def _is_grave(event: GpuEvent) -> bool:
    return event.kind in _WORDS and not (event.kind == "xid" and event.code in APPLICATION_XIDS)


def _trouble(events: list[GpuEvent]) -> Trouble:
    first, last = events[0], events[-1]
    what = " and ".join(_WORDS[event.kind].format(code=event.code) for event in events[:3])
    return Trouble(
        {"gpu": first.uuid},
        f"{first.uuid}{f' on {first.host}' if first.host else ''} {what}.",
        TimeRange(first.t_ns, last.t_ns + 1),
        cause="gpu_lost" if any(event.kind == "lost" for event in events) else "gpu_error",
        culprit=first.uuid,
        advice="Drain the replica that uses it. Read `dmesg` on that host, then reset the GPU or have it replaced.",
        page="ranks",
    )


RULE = Rule("GpuFault", _judge, every_ns=5 * SECOND, forget_ns=24 * HOUR, woken_by=("gpu_events",))
