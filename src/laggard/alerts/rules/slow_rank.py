"""Fires when one rank, or its throttled GPU, keeps delaying requests. A short or small slowdown does not count."""

from collections.abc import Iterator

from laggard.alerts.judgements import Judgement, Lingering, Moment, Recovery, Rule, Trouble, percent
from laggard.diagnosis.causes import gpu_throttling, rank_straggler
from laggard.records.engines import EngineSettings
from laggard.records.evidence import described_range
from laggard.records.groups import grouped
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import MINUTE, SECOND
from laggard.runtime.units import duration, lasting, several
from laggard.store import read
from laggard.store.queries.alerts import RankLoss, Work, work

BUCKET_NS = 5 * SECOND
LOOK_BACK_NS = 2 * MINUTE
LASTS_NS = 10 * SECOND
CALM_NS = 40 * SECOND
MATERIAL = 0.15  # Of the requests' own work and the loss together.
MIN_REQUESTS = 3


def _judge(moment: Moment) -> Iterator[Judgement]:
    def work_by_replica(only_latest: bool) -> dict[str, list[Work]]:
        buckets = moment.ask(work, moment.last(LOOK_BACK_NS), BUCKET_NS, gpu_throttling.CAUSE.name, only_latest)
        return grouped(buckets, lambda bucket: bucket.replica)

    if not moment.open:  # A slowdown includes its replica's last bucket, and those are much cheaper to read.
        latest = [own[-1] for own in work_by_replica(only_latest=True).values()]
        if all(_share([each], loss.rank) < MATERIAL for each in latest for loss in each.losses):
            return
    by_replica = work_by_replica(only_latest=False)
    for incident in moment.open:
        replica, rank = incident.labels["replica"], int(incident.labels["rank"])
        lately = [bucket for bucket in by_replica.get(replica, ()) if bucket.t_ns >= moment.now_ns - CALM_NS]
        if any(_share([bucket], rank) >= MATERIAL for bucket in lately[-2:]) or _share(lately, rank) >= MATERIAL / 3:
            yield Lingering(incident.labels)
        elif lately:
            yield Recovery(incident.labels, f"It now costs requests {percent(_share(lately, rank))}.")
    for replica, own in by_replica.items():
        for rank in sorted({loss.rank for loss in own[-1].losses}):
            slowdown = _slowdown(own, rank)
            if slowdown and _is_lasting(_losses(slowdown, rank)):
                yield _trouble(moment, replica, rank, slowdown)


def _losses(buckets: list[Work], rank: int) -> list[RankLoss]:
    return [loss for bucket in buckets for loss in bucket.losses if loss.rank == rank]


def _share(buckets: list[Work], rank: int) -> float:
    """Queueing is left out of the whole, or a rank that overloads its replica would seem harmless."""
    lost_ms = sum(loss.lost_ms for loss in _losses(buckets, rank))
    return lost_ms / (lost_ms + sum(bucket.own_ms for bucket in buckets)) if lost_ms else 0


def _slowdown(buckets: list[Work], rank: int) -> list[Work]:
    """The latest buckets, as far back as each has a material loss."""
    calm = [n for n, bucket in enumerate(buckets) if _share([bucket], rank) < MATERIAL]
    return buckets[max(calm, default=-1) + 1 :]


def _is_lasting(losses: list[RankLoss]) -> bool:
    """A short slowdown delays requests that end long after it, but none that starts after it."""
    apart_ns = max(loss.last_start_ns for loss in losses) - min(loss.first_end_ns for loss in losses)
    proven_ns = max(apart_ns, *(loss.most_ms * 1e6 for loss in losses))
    return proven_ns >= LASTS_NS and sum(loss.requests for loss in losses) >= MIN_REQUESTS


def _trouble(moment: Moment, replica: str, rank: int, slowdown: list[Work]) -> Trouble:
    losses, time = _losses(slowdown, rank), TimeRange(slowdown[0].t_ns, slowdown[-1].t_ns + BUCKET_NS)
    lost_ms, requests = sum(loss.lost_ms for loss in losses), sum(loss.requests for loss in losses)
    throttled = 2 * sum(loss.throttled_ms for loss in losses) > lost_ms
    cause = (gpu_throttling if throttled else rank_straggler).CAUSE
    share = percent(_share(slowdown, rank))
    gpu = max(loss.gpu for loss in losses)
    culprit = f"rank {rank} ({gpu})" if gpu else f"rank {rank}"
    processes = moment.ask(read.latest, "processes", described_range(time), Selection(replica=replica))
    return Trouble(
        {"replica": replica, "rank": str(rank)},
        f"Replica {replica} waits for {culprit}: it cost {several(requests, 'request')} "
        f"{duration(lost_ms / requests)} each in {lasting(time.end_ns - time.start_ns)}.",
        time,
        selection=Selection(replica=replica),
        metric="e2e",
        description=f"{share} of the time in which requests were served went to {cause.title}.",
        cause=cause.name,
        culprit=culprit,
        advice=EngineSettings.of(processes).fill(cause.advice),
        page="ranks",
    )


RULE = Rule("SlowRank", _judge, every_ns=3 * SECOND, forget_ns=15 * MINUTE, woken_by=("verdicts",))
