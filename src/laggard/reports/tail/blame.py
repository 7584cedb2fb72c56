"""Who is to blame for a cause's part of one latency."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from laggard.records.answers.report import Blame, CostlyCulprit, CostlyCulprits, CulpritKind, NamedCulprit
from laggard.records.rows import Verdict
from laggard.records.verdicts import Charge, Culprit, culprit_kind, culprit_name

MIN_SHARE_TO_NAME = 0.1  # Of a cause. With less, a culprit is only one of a crowd.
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


class Part(NamedTuple):
    """What one charge added to one latency, over all the requests that its verdict stands for."""

    verdict: Verdict
    charge: Charge
    ms: float


class _Blamed(NamedTuple):
    kind: CulpritKind
    name: str
    tenant: str | None = None  # Two tenants may use one id.


def blame_of(cause: str, parts: list[Part], total_ms: float, several_replicas: bool) -> Blame:
    """Each culprit's `share` is of `total_ms`, as the cause's own share is."""
    parts = [part for part in parts if part.charge["cause"] == cause]
    cause_ms = sum(part.ms for part in parts)
    by_culprit: dict[_Blamed, float] = defaultdict(float)
    for part in parts:
        for culprit, ms in _shared_out(part):
            if key := culprit_kind(culprit):
                name = _name(culprit, key, part.verdict, several_replicas)
                by_culprit[_Blamed(_KINDS[key], name, culprit.get("tenant"))] += ms
    least_ms = MIN_SHARE_TO_NAME * cause_ms
    by_tenant = _by_tenant(by_culprit)
    if by_tenant and max(by_tenant.values()) > 2 * max(by_culprit.values()):
        # Many requests of one tenant share the blame. A verdict names only a few, so each sum is a lower bound.
        by_culprit, least_ms = by_tenant, MIN_SHARE_TO_NAME * sum(by_culprit.values())
    largest = sorted(by_culprit, key=lambda each: (-by_culprit[each], each.name))[:MAX_NAMED]
    culprits: list[NamedCulprit] = [
        {"name": each.name, "kind": each.kind, "tenant": each.tenant, "share": round(by_culprit[each] / total_ms, 4)}
        for each in largest
        if by_culprit[each] >= least_ms > 0
    ]
    inferred_ms = sum(part.ms for part in parts if part.charge.get("basis") == "inferred")
    has_basis = any("basis" in part.charge for part in parts)
    return {
        "culprit": culprits[0]["name"] if culprits else None,
        "culprit_tenant": culprits[0]["tenant"] if culprits else None,
        "culprits": culprits,
        "basis": ("inferred" if inferred_ms > cause_ms / 2 else "measured") if has_basis else None,
    }


def top_culprits(parts: Iterable[Part], several_replicas: bool) -> CostlyCulprits:
    """By kind, those that cost most over all causes."""
    totals: dict[CulpritKind, dict[str, dict[str, float]]] = {kind: {} for kind in _KINDS.values()}
    for part in parts:
        for culprit, ms in _shared_out(part):
            for key, kind in _KINDS.items():
                if culprit.get(key) not in (None, ""):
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
    is_ambiguous = several_replicas and verdict.replica and key in ("rank", "process")
    return f"{name} of {verdict.replica}" if is_ambiguous else name


def _by_tenant(by_culprit: dict[_Blamed, float]) -> dict[_Blamed, float]:
    by_tenant: defaultdict[_Blamed, float] = defaultdict(float)
    for each, ms in by_culprit.items():
        if each.tenant:
            by_tenant[_Blamed("tenants", f"tenant {each.tenant}", each.tenant)] += ms
    return by_tenant


def _largest(by_name: dict[str, dict[str, float]]) -> list[CostlyCulprit]:
    ms = {name: sum(by_cause.values()) for name, by_cause in by_name.items()}
    return [
        {"name": name, "ms": round(ms[name], 3), "cause": max(sorted(by_name[name]), key=by_name[name].__getitem__)}
        for name in sorted(ms, key=lambda name: (-ms[name], name))[:MAX_LISTED]
    ]
