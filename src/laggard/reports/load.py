"""How much was asked of the engines, and how full they were."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from laggard.records.answers.engines import Load, LoadPoint
from laggard.records.engines import EngineSettings
from laggard.records.groups import grouped
from laggard.records.lives import Served, Work
from laggard.records.rows import Process
from laggard.records.summary import TimeRange
from laggard.runtime.units import capital, number

Number = TypeVar("Number", int, float)


def describe_load(served: Served, work: Sequence[Work], processes: Sequence[Process]) -> Load | None:
    """From the first request's start to the last one's end. None where requests have no times."""
    if not served.requests:
        return None
    own = [each for each in work if each.replica in served.replicas] or work
    alive = [(each, each.last_ns - each.first_ns) for each in own]
    slots = _SlotLimits(processes).common((each.replica, TimeRange(each.first_ns, each.last_ns)) for each in own)
    return _load(served, served.last_ns - served.first_ns, alive, slots)


def load_points(
    served: dict[int, Served], work: Sequence[dict[int, Work]], processes: Sequence[Process], bucket_ns: int
) -> list[LoadPoint]:
    """Only the buckets in which something was seen. An engine counts from its first step to its last."""
    if not served:
        return []
    replicas = set[str]().union(*(each.replicas for each in served.values()))
    work = [own for own in work if any(each.replica in replicas for each in own.values())] or work
    lives = [TimeRange(own[min(own)].first_ns, own[max(own)].last_ns) for own in work]
    whole = TimeRange(served[min(served)].first_ns, served[max(served)].last_ns)
    limits, names = _SlotLimits(processes), [own[min(own)].replica for own in work]
    points: list[LoadPoint] = []
    for t_ns in sorted(set(served).union(*work)):
        bucket = TimeRange(t_ns, t_ns + bucket_ns)
        parts = [_within(bucket, life) for life in lives]
        alive = [(own.get(t_ns, Work("", 0, 0)), _length_ns(part)) for own, part in zip(work, parts, strict=True)]
        # A sliver of a bucket at either end would give a wild rate.
        length_ns = max(_length_ns(_within(bucket, whole)), bucket_ns // 2)
        slots = limits.common((name, part) for name, part in zip(names, parts, strict=True) if _length_ns(part))
        points.append({"t_ns": t_ns, **_load(served.get(t_ns, Served()), length_ns, alive, slots)})
    return points


def _within(bucket: TimeRange, time: TimeRange) -> TimeRange:
    return TimeRange(max(time.start_ns, bucket.start_ns), min(time.end_ns, bucket.end_ns))


def _length_ns(time: TimeRange) -> int:
    return max(0, time.end_ns - time.start_ns)


class _SlotLimits:
    """Each holds from its process's start until the next. A restart may keep a scheduler's name, and a scrape's."""

    def __init__(self, processes: Sequence[Process]) -> None:
        stated = [
            (each.replica, each.started_ns or 0, limit)
            for each in sorted(processes, key=lambda each: (each.started_ns or 0, each.t_ns))
            if (limit := EngineSettings.of([each]).number("slots"))
        ]
        self._by_replica = grouped(stated, lambda each: each[0])

    def common(self, stretches: Iterable[tuple[str, TimeRange]]) -> int | None:
        """The one limit that these replicas had throughout these times, if there is one."""
        limits = set[int | None]()
        for replica, time in stretches:
            own = self._by_replica.get(replica, [])
            limits.add(next((limit for _, from_ns, limit in reversed(own) if from_ns <= time.start_ns), None))
            limits.update(limit for _, from_ns, limit in own if time.start_ns < from_ns < time.end_ns)
        return limits.pop() if len(limits) == 1 else None


def _load(served: Served, length_ns: int, alive: list[tuple[Work, int]], slots: int | None) -> Load:
    def rate(count: int | None) -> float | None:
        return None if count is None or length_ns <= 0 else round(count * 1e9 / length_ns, 4)

    work = [each for each, _ in alive]
    load: Load = {
        "requests_per_s": rate(served.requests),
        "prompt_tokens_per_s": rate(served.prompt_tokens),
        "output_tokens_per_s": rate(served.output_tokens),
        "busy": _mean((min(each.busy_ns, ns), ns) for each, ns in alive),
        "running": _mean(each.running for each in work),
        "running_peak": _peak(each.running_peak for each in work),
        "slots": slots,
        "waiting_peak": _peak(each.waiting_peak for each in work),
        "kv_usage": _mean(each.kv_usage for each in work),
        "kv_usage_peak": _peak(each.kv_usage_peak for each in work),
        "sampled": served.sampled or any(each.sampled for each in work),
        "sentence": "",
    }
    return {**load, "sentence": _sentence(load)}


def _mean(sums: Iterable[tuple[float, float]]) -> float | None:
    total, weight = map(sum, zip((0, 0), *sums, strict=True))
    return round(total / weight, 4) if weight else None


def _peak(values: Iterable[Number | None]) -> Number | None:
    return max((value for value in values if value is not None), default=None)


def _sentence(load: Load) -> str:
    tokens = {"prompt": load["prompt_tokens_per_s"], "output": load["output_tokens_per_s"]}
    rates = [f"{number(per_s)} requests/s"] if (per_s := load["requests_per_s"]) is not None else []
    if known := [f"{number(per_s)} {kind}" for kind, per_s in tokens.items() if per_s is not None]:
        rates.append(f"{' and '.join(known)} tokens/s")
    use = [f"busy {load['busy']:.0%} of the time"] if load["busy"] is not None else []
    if load["running"] is not None:
        of = f"of {load['slots']:,} slots" if load["slots"] else "running"
        waiting = f", {load['waiting_peak']:,} waiting" if load["waiting_peak"] else ""
        use.append(f"{load['running']:,.1f} {of} (peak {load['running_peak']:,}{waiting})")
    if load["kv_usage"] is not None:
        use.append(f"KV cache {load['kv_usage']:.0%} (peak {load['kv_usage_peak']:.0%})")
    said = ", ".join(rates), ", ".join(use), "this is from a sample" if load["sampled"] else ""
    return " ".join(f"{capital(text)}." for text in said if text)
