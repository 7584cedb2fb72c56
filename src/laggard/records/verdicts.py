"""A verdict's charges: each cause with its culprits, as `explain` gives them and as a row's columns hold them."""

from collections.abc import Iterable
from itertools import zip_longest
from operator import attrgetter
from typing import Any, Literal, TypedDict, cast

from laggard.records.rows import MAX_LABEL_CHARS, Verdict

UNEXPLAINED = "unexplained"
OWN = "own"  # In place of a cause's name: a request's own work.
OWN_WORK = "own work"  # The same, as reports say it.
# The causes that act on ranks, for the store, which cannot import the diagnosis. A test compares the two.
STRAGGLER_CAUSES = ("rank_straggler", "gpu_throttling")
NOTICED_SHARE = 0.02  # Of a request's time. A smaller loss makes no straggler.
NO_VERDICT = "no verdict"  # In place of a cause's name: the time of requests that have not been judged.
ENOUGH_JUDGED = 0.5  # Of the slow requests. With verdicts on less, no cause is named.
NEARLY_ALL_JUDGED = 0.95  # With verdicts on less, an answer says so first.
DIVIDED = {  # The latencies that a verdict divides: its field for the total, and that for each cause's part.
    "e2e": ("latency_ms", "cause_ms"),
    "ttft": ("ttft_ms", "cause_ttft_ms"),
    "max_gap": ("max_gap_ms", "cause_gap_ms"),
}
CULPRIT_KINDS = ("request", "process", "replica", "rank", "gpu")  # A culprit goes by the first of these that it has.
Basis = Literal["measured", "inferred"]


class Culprit(TypedDict, total=False):
    request: str
    tenant: str | None
    prompt_tokens: int | None
    rank: int
    gpu: str | None
    process: str
    replica: str
    leg: Literal["prefill"]  # It is on the call's prefill replica.
    ms: float


class _Named(TypedDict):
    cause: str
    ms: float


class Behind(_Named, total=False):
    """What led to a cause. `ms` is how much of the cause it accounts for."""

    basis: Basis  # Where it is not that of the cause.
    culprits: list[Culprit]


class Charge(_Named, total=False):
    basis: Basis
    ttft_ms: float  # For a cause that delays the first token and not the last.
    gap_ms: float  # For a cause that stretches the longest gap and costs nothing end to end.
    prefill_ms: float  # Of a call with legs: the part that lay on its prefill leg.
    subject: str  # What it was about, such as the adapter that it waited for.
    culprits: list[Culprit]
    behind: Behind


def in_ms(ns: float) -> float:
    """To the microsecond."""
    return round(ns / 1e3) / 1e3


def culprit_kind(culprit: Culprit) -> str:
    for kind in CULPRIT_KINDS:
        if culprit.get(kind) is not None:
            return kind
    return ""


def culprit_name(culprit: Culprit) -> str:
    kind = culprit_kind(culprit)
    return f"rank {culprit['rank']}" if kind == "rank" else str(culprit.get(kind, ""))


def is_on_prefill_leg(charge: Charge) -> bool:
    """Whether most of its time lay there."""
    return charge.get("prefill_ms", 0) > charge["ms"] / 2


def replica_of(verdict: Verdict, blamed: Charge | Culprit) -> str:
    """Where a cause acted, or a culprit is."""
    on_prefill = is_on_prefill_leg(cast(Charge, blamed)) if "cause" in blamed else "leg" in blamed
    return verdict.prefill_replica if on_prefill else verdict.replica


def set_charges(verdict: Verdict, charges: list[Charge]) -> Verdict:
    """Fills a verdict whose first `causes` are those of these charges."""
    verdict.cause_basis, keys = [charge.get("basis", "") for charge in charges], set().union(*charges)
    if "subject" in keys:
        verdict.cause_subject = _unless_empty(charge.get("subject", "") for charge in charges)
    if "ttft_ms" in keys:
        verdict.cause_only_ttft = ["ttft_ms" in charge for charge in charges]
    if "prefill_ms" in keys:
        verdict.cause_prefill_ms = _unless_empty(charge.get("prefill_ms", 0.0) for charge in charges)
    if "behind" in keys:
        behind = [charge.get("behind", Behind(cause="", ms=0.0)) for charge in charges]
        verdict.behind, verdict.behind_ms = [each["cause"] for each in behind], [each["ms"] for each in behind]
        verdict.behind_basis = [each.get("basis", "") for each in behind]
    blamed: list[Culprit] = []
    for charge in charges:
        _add_culprits(verdict, charge["cause"], False, culprits := charge.get("culprits", []))
        blamed += culprits
        if "behind" in charge:
            _add_culprits(verdict, charge["cause"], True, culprits := charge["behind"].get("culprits", []))
            blamed += culprits
    if True in (in_prefill := ["leg" in culprit for culprit in blamed]):
        verdict.culprit_in_prefill = in_prefill
    return verdict


def _add_culprits(verdict: Verdict, cause: str, is_behind: bool, culprits: list[Culprit]) -> None:
    for culprit in culprits:
        request = culprit.get("request")  # Nearly all are one.
        verdict.culprit_cause.append(cause)
        verdict.culprit_is_behind.append(is_behind)
        verdict.culprit_kind.append("request" if request else culprit_kind(culprit))
        verdict.culprit_name.append(request or culprit_name(culprit)[:MAX_LABEL_CHARS])
        verdict.culprit_tenant.append(culprit.get("tenant") or "")
        verdict.culprit_prompt_tokens.append(culprit.get("prompt_tokens"))
        verdict.culprit_rank.append(culprit.get("rank"))
        verdict.culprit_gpu.append(culprit.get("gpu") or "")
        verdict.culprit_ms.append(culprit.get("ms", 0.0))


def _unless_empty(values: Iterable[Any]) -> list[Any]:
    listed = list(values)
    return listed if any(listed) else []


def charges_of(verdict: Verdict) -> list[Charge]:
    """The inverse of `set_charges`. A cause that merely happened to cost nothing end to end has no charge."""
    blamed: dict[tuple[str, bool], list[Culprit]] = {}
    in_prefill, prefill_ms = iter(verdict.culprit_in_prefill), iter(verdict.cause_prefill_ms)
    for cause, is_behind, *facts in zip(*culprit_columns(verdict), strict=True):
        blamed.setdefault((cause, is_behind), []).append(culprit := _culprit(*facts))
        if next(in_prefill, False):
            culprit["leg"] = "prefill"
    charges: list[Charge] = []
    for cause, ms, ttft_ms, gap_ms, basis, subject, only_ttft, behind, behind_ms, behind_basis in zip_longest(
        verdict.causes, verdict.cause_ms, verdict.cause_ttft_ms, verdict.cause_gap_ms, *optional_cause_columns(verdict)
    ):
        charge: Charge = {"cause": cause, "ms": ms}
        if basis:
            charge["basis"] = basis
        if basis or (cause, False) in blamed:
            charge["culprits"] = blamed.get((cause, False), [])
        if part_ms := next(prefill_ms, 0):
            charge["prefill_ms"] = part_ms
        if subject:
            charge["subject"] = subject
        if only_ttft:
            charge["ttft_ms"] = ttft_ms
        if gap_ms and not ms:
            charge["gap_ms"] = gap_ms
        if behind:
            charge["behind"] = {"cause": behind, "ms": behind_ms or 0.0, "culprits": blamed.get((cause, True), [])}
            if behind_basis:
                charge["behind"]["basis"] = behind_basis
        if ms or basis:
            charges.append(charge)
    return charges


OPTIONAL_CAUSE_FIELDS = ("cause_basis", "cause_subject", "cause_only_ttft", "behind", "behind_ms", "behind_basis")
CULPRIT_FIELDS = (
    *("culprit_cause", "culprit_is_behind", "culprit_kind", "culprit_name", "culprit_tenant"),
    *("culprit_prompt_tokens", "culprit_rank", "culprit_gpu", "culprit_ms"),
)
optional_cause_columns, culprit_columns = attrgetter(*OPTIONAL_CAUSE_FIELDS), attrgetter(*CULPRIT_FIELDS)


def _culprit(kind: str, name: str, tenant: str, tokens: int | None, rank: int | None, gpu: str, ms: float) -> Culprit:
    culprit: Culprit = {}
    if kind == "request":
        culprit = {"request": name, "tenant": tenant or None, "prompt_tokens": tokens}
    elif kind == "process":
        culprit["process"] = name
    elif kind == "replica":
        culprit["replica"] = name
    if rank is not None:
        culprit["rank"] = rank
    if gpu or kind == "rank":
        culprit["gpu"] = gpu or None
    culprit["ms"] = ms
    return culprit
