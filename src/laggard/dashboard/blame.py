"""Causes and culprits, each with a link to its evidence."""

from laggard.dashboard import state
from laggard.dashboard.tables import Cell, Value, share_cell
from laggard.records.answers.tail import CostlyCulprit, CulpritKind, NamedCulprit, Tail, TailCause, with_basis
from laggard.records.verdicts import OWN, OWN_WORK
from laggard.runtime.units import duration

MAX_CULPRITS = 5
_LABELS: dict[CulpritKind, str] = {
    "requests": "request {}",
    "tenants": "tenant {}",
    "ranks": "{}",  # Its name is already "rank 1".
    "gpus": "GPU {}",
    "processes": "process {}",
    "replicas": "replica {}",
}


def cause_href(cause: str, metric: str = "e2e") -> str:
    return state.href("slow", {"cause": cause, "metric": None if metric == "e2e" else metric})


def _href(kind: CulpritKind, name: str, cause: str) -> str:
    """A process has no page of its own: its evidence is in the requests that it held up."""
    return {
        "requests": state.href("slow", {"id": name}),
        "tenants": state.href("slow", {"tenant": name}),
        "ranks": state.href("ranks"),
        "gpus": state.href("ranks"),
        "replicas": state.href("slow", {"replica": name}),
    }.get(kind, cause_href(cause))


def culprit_href(culprit: NamedCulprit, cause: str) -> str:
    tenant = culprit["tenant"] if culprit["kind"] == "tenants" else None
    return _href(culprit["kind"], tenant or culprit["name"], cause)


def main_culprits(cause: TailCause) -> list[NamedCulprit]:
    """The cause's own, and those of any other latency whose tail is mostly its doing."""
    others = [
        each for metric, own in cause["culprits_by_latency"].items() if cause["shares"][metric] >= 0.5 for each in own
    ]
    return list({each["name"]: each for each in cause["culprits"] + others}.values())


def cause_rows(causes: list[TailCause], tail: Tail, metric: str) -> list[dict[str, Value]]:
    def row(cause: TailCause) -> dict[str, Value]:
        name, without_ms = cause["cause"], cause["p99_without_ms"].get(metric)
        return {
            "Cause": Cell(with_basis(name, cause["basis"]), cause_href(name, metric), name),
            "Share": share_cell(cause["shares"][metric]),
            "P99 without": None if without_ms is None else Cell(f"≈ {duration(without_ms)}", value=without_ms),
        }

    causes = sorted(causes, key=lambda cause: -cause["shares"][metric])
    own = {
        "Cause": Cell(OWN_WORK, cause=OWN),
        "Share": share_cell(tail["own_shares"][metric]),
    }
    return [*(row(cause) for cause in causes if cause["shares"][metric] >= 0.005), {**own, "P99 without": None}]


def culprit_rows(tail: Tail, metric: str) -> list[dict[str, Value]]:
    def row(kind: CulpritKind, culprit: CostlyCulprit) -> dict[str, Value]:
        name, cause = culprit["name"], culprit["cause"]
        label = _LABELS[kind].format(name)
        return {
            "Culprit": Cell(label, _href(kind, name, cause), cause),
            "Cost": Cell(duration(culprit["ms"]), cause_href(cause, metric), value=culprit["ms"]),
        }

    by_kind = tail["culprits_by_latency"].get(metric, {})
    found = sorted(((kind, each) for kind, named in by_kind.items() for each in named), key=lambda pair: -pair[1]["ms"])
    return [row(kind, each) for kind, each in found[:MAX_CULPRITS]]


def _culprits_cell(cause: TailCause) -> Cell | None:
    if not (culprits := cause["culprits"]):
        return None
    href = culprit_href(culprits[0], cause["cause"]) if len(culprits) == 1 else cause_href(cause["cause"])
    return Cell(", ".join(each["name"] for each in culprits), href)


def advice_rows(causes: list[TailCause]) -> list[dict[str, Value]]:
    return [
        {
            "Cause": Cell(cause["cause"], cause_href(cause["cause"]), cause["cause"]),
            "Culprit": _culprits_cell(cause),
            "Advice": Cell(cause["advice"], prose=True),
        }
        for cause in causes
    ]
