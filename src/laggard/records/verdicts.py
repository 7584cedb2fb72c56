"""The nested part of a verdict, as JSON."""

from typing import Literal, TypedDict

UNEXPLAINED = "unexplained"
OWN = "own"  # In place of a cause's name: a request's own work.
OWN_WORK = "own work"  # The same, as reports say it.
# Those that act on ranks, for the store, which cannot import the diagnosis. A test compares the two.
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
Basis = Literal["measured", "inferred"]


class Culprit(TypedDict, total=False):
    request: str
    tenant: str | None
    prompt_tokens: int | None
    rank: int
    gpu: str | None
    process: str
    replica: str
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
    culprits: list[Culprit]
    behind: Behind


def culprit_name(culprit: Culprit) -> str:
    if "request" in culprit:
        return culprit["request"]
    if "process" in culprit:
        return culprit["process"]
    if "rank" in culprit:
        return f"rank {culprit['rank']}"
    return culprit.get("gpu") or culprit.get("replica", "")
