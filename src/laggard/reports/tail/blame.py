"""Who is to blame for a cause's part of one latency."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from laggard.diagnosis.causes import BY_NAME, queueing
from laggard.diagnosis.model.shares import BlameBy
from laggard.diagnosis.story import MIN_GAP_MS
from laggard.records.answers.blame import Blame, CulpritKind, NamedCulprit, Underlying
from laggard.records.answers.report import CostlyCulprit, CostlyCulprits
from laggard.records.groups import grouped
from laggard.records.rows import Process, Verdict
from laggard.records.verdicts import UNEXPLAINED, Basis, Charge, Culprit, culprit_kind, culprit_name, replica_of
from laggard.reports.tail.crowd import Traffic, is_crowd

MIN_SHARE_TO_NAME = 0.1  # Of a cause. With less, a culprit is only one of a crowd.
MIN_SHARE_BEHIND = 1 / 3  # A verdict follows up only its largest culprits, so the true share is larger.
MIN_SHARE_ALONE = 1 / 3  # Of a crowd's cause. One request with that much is more than a part of the crowd.
SLOWED = 0.25  # Of a wait. An engine that lost so much of it to a fault is not just overloaded.
MAX_NAMED = 3
MAX_LISTED = 5
_KINDS: dict[str, CulpritKind] = {  # By the key that a culprit has for it.
    "request": "requests",
    "tenant": "tenants",
    "rank": "ranks",
    "process": "processes",
    "gpu": "gpus",
    "replica": "replicas",
}
Key = TypeVar("Key")


class Scene(NamedTuple):
    """What surrounded the slow requests."""

    processes: Sequence[Process]
    traffic: Traffic
    several_replicas: bool


class Part(NamedTuple):
    """What one charge added to one latency, over all the requests that its verdict stands for."""

    verdict: Verdict
    charge: Charge
    ms: float
    weight: float = 1


class _Blamed(NamedTuple):
    kind: CulpritKind
    name: str
    label: str
    tenant: str | None = None  # Two tenants may use one id.


def blame_of(cause: str, parts: list[Part], total_ms: float, scene: Scene) -> Blame:
    """`parts` are those of every cause. Each culprit's `share` is of `total_ms`, as the cause's own share is."""
    own = [part for part in parts if part.charge["cause"] == cause]
    by_culprit, behind, overload = _by_culprit(cause, own, scene), _behind(own, scene), False
    if is_crowd(cause) and not by_culprit and not behind and _is_a_queue(cause, own):
        slowed_by = _slowed_by(parts, sum(part.ms for part in own))
        overload = not slowed_by
        if slowed_by in BY_NAME:
            behind = _underlying(slowed_by, [part for part in parts if part.charge["cause"] == slowed_by], scene)
    culprits: list[NamedCulprit] = [
        {"name": name, "kind": kind, "tenant": tenant, "share": round(ms / total_ms, 4), "label": label}
        for (kind, name, label, tenant), ms in by_culprit
    ]
    return {
        "culprit": culprits[0]["name"] if culprits else None,
        "culprit_tenant": culprits[0]["tenant"] if culprits else None,
        "culprits": culprits,
        "basis": _basis(own),
        "behind": behind,
        "overload": overload,
    }


def _basis(parts: list[Part]) -> Basis | None:
    if not any("basis" in part.charge for part in parts):
        return None
    inferred_ms = sum(part.ms for part in parts if part.charge.get("basis") == "inferred")
    return "inferred" if inferred_ms > sum(part.ms for part in parts) / 2 else "measured"


def _by_culprit(cause: str, parts: list[Part], scene: Scene) -> list[tuple[_Blamed, float]]:
    """Those that are worth naming, the largest first."""
    by_culprit: dict[_Blamed, float] = defaultdict(float)
    prompts: dict[str | None, int] = defaultdict(int)  # By tenant, the longest.
    by_size = cause in BY_NAME and BY_NAME[cause].blames in (BlameBy.PREFILL, BlameBy.CACHE)
    for part in parts:
        for culprit, ms in _shared_out(part):
            if key := culprit_kind(culprit):
                name, tenant = _name(culprit, key, part.verdict, scene.several_replicas), culprit.get("tenant")
                by_culprit[_Blamed(_KINDS[key], name, _label(culprit, key, name, by_size), tenant)] += ms
                prompts[tenant] = max(prompts[tenant], culprit.get("prompt_tokens") or 0)
    if not by_culprit:
        return []
    cause_ms, named_ms, most_ms = sum(part.ms for part in parts), sum(by_culprit.values()), max(by_culprit.values())
    by_tenant = {
        tenant: sum(by_culprit[each] for each in own)
        for tenant, own in grouped(by_culprit, lambda each: each.tenant).items()
        if tenant
    }
    if is_crowd(cause) and most_ms < MIN_SHARE_ALONE * cause_ms:
        how = {
            tenant: said
            for tenant, _ in _largest_of(by_tenant, MIN_SHARE_TO_NAME * named_ms)
            if (said := scene.traffic.how_it_stood_out(tenant, cause, _victims(tenant, parts))) is not None
        }
    elif by_tenant and max(by_tenant.values()) > 2 * most_ms:
        how = {
            name: f"prompts of up to {prompts[name]:,} tokens" if by_size and prompts[name] else ""
            for name in by_tenant
        }
    else:
        return _largest_of(by_culprit, MIN_SHARE_TO_NAME * cause_ms)
    # Many requests of one tenant share the blame. A verdict names only a few, so each sum is a lower bound.
    tenants = {}
    for tenant, said in how.items():
        name = f"tenant {tenant}"
        tenants[_Blamed("tenants", name, f"{name} ({said})" if said else name, tenant)] = by_tenant[tenant]
    return _largest_of(tenants, MIN_SHARE_TO_NAME * named_ms)


def _victims(tenant: str, parts: list[Part]) -> list[Verdict]:
    """Those that blame it first, or else those that blame it at all."""
    blaming = [(part.verdict, [each.get("tenant") for each in part.charge.get("culprits", ())]) for part in parts]
    first = [verdict for verdict, tenants in blaming if tenants[:1] == [tenant]]
    return first or [verdict for verdict, tenants in blaming if tenant in tenants]


def _largest_of(ms: dict[Key, float], least_ms: float) -> list[tuple[Key, float]]:
    largest = sorted(ms, key=lambda each: (-ms[each], str(each)))[:MAX_NAMED]
    return [(each, ms[each]) for each in largest if ms[each] >= least_ms > 0]


def _label(culprit: Culprit, key: str, name: str, by_size: bool) -> str:
    if key == "request":
        tokens = culprit.get("prompt_tokens") if by_size else None
        what = f"{_article(tokens)} {tokens:,}-token prompt ({name})" if tokens else f"request {name}"
        return f"tenant {tenant}, {what}" if (tenant := culprit.get("tenant")) else what
    if key == "rank":
        return f"{name} on {gpu[:12]}" if (gpu := culprit.get("gpu")) else name
    return name if key == "gpu" else f"{key} {name}"


def _article(number: int) -> str:
    head = f"{number:,}".partition(",")[0]
    return "an" if head[0] == "8" or head in ("11", "18") else "a"


def _behind(parts: list[Part], scene: Scene) -> Underlying | None:
    """What the verdicts say led to the cause, if it accounts for enough of that."""
    led = []
    for verdict, charge, ms, weight in parts:
        if (behind := charge.get("behind")) and charge["ms"] and behind["cause"] in BY_NAME:
            basis = behind.get("basis") or charge.get("basis") or "measured"
            its = Charge(cause=behind["cause"], ms=behind["ms"], basis=basis, culprits=behind.get("culprits", []))
            led.append(Part(verdict, its, ms * behind["ms"] / charge["ms"], weight))
    for cause, own in grouped(led, lambda part: part.charge["cause"]).items():
        led_ms = sum(part.ms for part in own)
        if led_ms >= max(MIN_SHARE_BEHIND * sum(part.ms for part in parts), sum(part.ms for part in led) / 2):
            return _underlying(cause, own, scene)
    return None


def _underlying(cause: str, parts: list[Part], scene: Scene) -> Underlying:
    culprit = next((each.label for each, _ in _by_culprit(cause, parts, scene)), None)
    return {"cause": cause, "title": BY_NAME[cause].title, "basis": _basis(parts) or "measured", "culprit": culprit}


def _is_a_queue(cause: str, parts: list[Part]) -> bool:
    """Waiting for the running step to end is not a queue, and neither is waiting while the model is idle."""
    waited_ms, requests = sum(part.ms for part in parts), sum(part.weight for part in parts)
    idle_ms = sum(part.ms for part in parts if part.charge.get("subject", "").startswith(queueing.IDLE))
    return BY_NAME[cause].acts_on == "admission" and waited_ms >= MIN_GAP_MS * requests > 0 and idle_ms < waited_ms / 2


def _slowed_by(parts: list[Part], waited_ms: float) -> str:
    """A fault, or unexplained time, that took enough of the engine's speed to have made the queue."""
    faults_ms = {
        cause: sum(part.ms for part in own)
        for cause, own in grouped(parts, lambda part: part.charge["cause"]).items()
        if cause == UNEXPLAINED or (cause in BY_NAME and BY_NAME[cause].follows == "fault")
    }
    if (all_ms := sum(faults_ms.values())) < SLOWED * (waited_ms + all_ms):
        return ""
    largest = max(faults_ms, key=faults_ms.__getitem__)
    return largest if faults_ms[largest] >= SLOWED * (waited_ms + all_ms) else UNEXPLAINED


def top_culprits(parts: Iterable[Part], several_replicas: bool) -> CostlyCulprits:
    """By kind, those that cost most over all causes."""
    totals: dict[CulpritKind, dict[str, dict[str, float]]] = {kind: {} for kind in _KINDS.values()}
    for part in parts:
        for culprit, ms in _shared_out(part):
            for key, kind in _KINDS.items():
                # A worker is its rank.
                if culprit.get(key) not in (None, "") and not (key == "process" and "rank" in culprit):
                    name = _name(culprit, key, part.verdict, several_replicas)
                    totals[kind].setdefault(name, defaultdict(float))[part.charge["cause"]] += ms
    return {kind: _largest(by_name) for kind, by_name in totals.items()}


def _shared_out(part: Part) -> Iterator[tuple[Culprit, float]]:
    """A charge's culprits share its part of a latency as they share the whole charge."""
    whole_ms = part.charge.get("ttft_ms", part.charge["ms"])
    if not whole_ms:
        return
    for culprit in part.charge.get("culprits", ()):
        yield culprit, part.ms * min(1, culprit.get("ms", 0) / whole_ms)


def _name(culprit: Culprit, key: str, verdict: Verdict, several_replicas: bool) -> str:
    """Every replica has a rank 0 and a process called `engine`."""
    name = culprit_name({"rank": culprit["rank"]}) if key == "rank" else str(culprit.get(key))
    replica = replica_of(verdict, culprit)
    is_ambiguous = (several_replicas or verdict.prefill_replica) and replica and key in ("rank", "process")
    return f"{name} of {replica}" if is_ambiguous else name


def _largest(by_name: dict[str, dict[str, float]]) -> list[CostlyCulprit]:
    ms = {name: sum(by_cause.values()) for name, by_cause in by_name.items()}
    return [
        {"name": name, "ms": round(ms[name], 3), "cause": max(sorted(by_name[name]), key=by_name[name].__getitem__)}
        for name in sorted(ms, key=lambda name: (-ms[name], name))[:MAX_LISTED]
    ]
