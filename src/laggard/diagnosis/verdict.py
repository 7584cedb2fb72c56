"""Turns one request's accounts into its verdict."""

from collections import defaultdict
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from laggard.diagnosis.account import Account, Accountant, CauseTotal
from laggard.diagnosis.cause import Claim, Loss
from laggard.diagnosis.failures import WHOLE_DIAGNOSIS
from laggard.diagnosis.findings import Findings
from laggard.diagnosis.front_end import FrontEnd
from laggard.diagnosis.model.ledger import Ledger
from laggard.diagnosis.model.shares import MAX_CULPRITS
from laggard.records.latency import measure
from laggard.records.rows import Request, Verdict
from laggard.records.verdicts import UNEXPLAINED, Basis, Charge, Culprit, culprit_name, set_charges

VERSION = 5  # Raise it when the same evidence would get another verdict.
MIN_SHARE = 0.001  # Of the latency. Less than this is left unexplained.
MIN_SHARE_TO_BLAME = 0.02
_COPIED = ("outcome", "replica", "model", "route", "tenant", "prompt_tokens", "output_tokens", "request_bytes", "leg")


def judge(request: Request, ledger: Ledger | None, front_end: FrontEnd, findings: Findings) -> Verdict:
    accountant, ms = Accountant(request, ledger, front_end, findings.traffic), measure(request)
    whole, latency_ns = findings.add_to(accountant.whole(), accountant), request.end_ns - request.start_ns
    ttft = gap = None
    if ms["ttft"] is not None:
        ttft = findings.add_to(accountant.until_first_chunk(ms["ttft"] * 1e6), accountant)
    if request.max_gap_end_ns and request.max_gap_ns:
        gap = findings.add_to(accountant.gap(request.max_gap_end_ns, request.max_gap_ns), accountant)
    latency_ms = latency_ns / 1e6
    charges = [
        _charge(entry, accountant, blame=entry.ns >= MIN_SHARE_TO_BLAME * latency_ns)
        for entry in whole.entries.values()
        if entry.ns >= MIN_SHARE * latency_ns
    ]
    before_first_token = ttft.entries if ttft else {}
    in_gap = {name: entry for name, entry in gap.entries.items() if entry.cause.shows_in == "max_gap"} if gap else {}
    for name, entry in (in_gap | before_first_token).items():
        if entry.cause.shows_in != "e2e":
            at_the_end_ns = whole.entries[name].ns if name in whole.entries else 0
            charge = _charge(entry, accountant, blame=False)
            if name in before_first_token:
                charge["ttft_ms"] = charge["ms"]
            charge["ms"] = round(at_the_end_ns / 1e6, 3)
            charges = [*(each for each in charges if each["cause"] != name), charge]
    caused_ms = sum(charge["ms"] for charge in charges)
    own_ms = max(0.0, round(min(whole.own_ns / 1e6, latency_ms - caused_ms), 3))
    if (unexplained_ms := round(latency_ms - own_ms - caused_ms, 3)) > 0:
        charges.append({"cause": UNEXPLAINED, "ms": unexplained_ms})
    charges.sort(key=lambda charge: -charge["ms"])

    # A cause may stretch a gap or the TTFT and cost nothing end to end.
    names = [charge["cause"] for charge in charges]
    ttft_parts, gap_parts = _parts(ttft, ms["ttft"]), _parts(gap, ms["max_gap"])
    only_in_parts = sorted({*ttft_parts, *gap_parts}.difference(names))
    names += only_in_parts
    verdict = verdict_on(
        request,
        ms,
        own_ms=own_ms,
        causes=names,
        cause_ms=[charge["ms"] for charge in charges] + [0.0] * len(only_in_parts),
        cause_ttft_ms=[ttft_parts.get(name, 0.0) for name in names],
        cause_gap_ms=[gap_parts.get(name, 0.0) for name in names],
        from_steps=accountant.has_steps,
        concurrency=round(whole.present / whole.engine_ns, 1) if whole.engine_ns > 0 else None,
        gpu_memory_bytes=front_end.evidence.gpu_memory(request.gpus, accountant.entered),
        engine=request.engine or front_end.evidence.engine,
        failed_causes=sorted(front_end.evidence.failures.names | accountant.failures.names),
    )
    return set_charges(verdict, charges)


def unexplained(request: Request) -> Verdict:
    """For a request on which the diagnosis as a whole failed."""
    ms = measure(request)
    return verdict_on(
        request,
        ms,
        own_ms=0,
        causes=[UNEXPLAINED],
        cause_ms=[(request.end_ns - request.start_ns) / 1e6],
        cause_ttft_ms=[ms["ttft"] or 0.0],
        cause_gap_ms=[ms["max_gap"] or 0.0],
        from_steps=False,
        failed_causes=[WHOLE_DIAGNOSIS],
    )


def verdict_on(request: Request, ms: Mapping[str, float | None], **found: Any) -> Verdict:
    found |= {name: getattr(request, name) for name in _COPIED}
    latency_ms = (request.end_ns - request.start_ns) / 1e6
    return Verdict(
        request.id, request.end_ns, VERSION, latency_ms, ttft_ms=ms["ttft"], max_gap_ms=ms["max_gap"], **found
    )


def _charge(entry: CauseTotal, accountant: Accountant, blame: bool) -> Charge:
    cause, ledger = entry.cause, accountant.ledger
    inferred_ns = sum(ns for source, ns in entry.sources if source.basis == "inferred")
    basis: Basis = "inferred" if inferred_ns > entry.ns / 2 else "measured"
    charge: Charge = {"cause": cause.name, "ms": round(float(entry.ns) / 1e6, 3), "basis": basis}
    if cause.blames and ledger and entry.stretches:
        culprits = ledger.shares.blame(cause.blames, entry.stretches, entry.ns, accountant.request) if blame else []
    else:
        culprits = _named_by_sources(entry)
    charge["culprits"] = culprits
    largest, _ = max(entry.sources, key=itemgetter(1), default=(None, 0))
    if largest and largest.subject:
        charge["subject"] = largest.subject
    seen = ledger, accountant.front_end, accountant.traffic
    loss = Loss(entry.ns, culprits, entry.stretches, *seen, accountant.request, entry.sources)
    try:
        if cause.culprits and blame:
            charge["culprits"] = cause.culprits(loss)[:MAX_CULPRITS]
        if cause.subject and (subject := cause.subject(loss)):
            charge["subject"] = subject
        if isinstance(largest, Claim) and largest.behind:
            charge["behind"] = {"cause": largest.behind, "ms": charge["ms"], "culprits": culprits[:1]}
        elif cause.behind and (behind := cause.behind(loss)):
            charge["behind"] = behind
    except Exception as error:
        accountant.failures.add(cause.name, error)
    return charge


def _named_by_sources(entry: CauseTotal) -> list[Culprit]:
    totals: defaultdict[str, float] = defaultdict(float)
    culprits = {}
    for source, ns in entry.sources:
        if source.culprit:
            totals[name := culprit_name(source.culprit)] += ns
            culprits[name] = source.culprit
    largest = sorted(totals, key=lambda name: -totals[name])[:MAX_CULPRITS]
    return [
        {**culprits[name], "ms": round(float(totals[name]) / 1e6, 3)}
        for name in largest
        if totals[name] >= entry.ns / 100
    ]


def _parts(account: Account | None, total_ms: float | None) -> dict[str, float]:
    """Each cause's part of a stretch of the request."""
    if account is None or total_ms is None:
        return {}
    least_ms = MIN_SHARE * total_ms
    parts = {name: entry.ns / 1e6 for name, entry in account.entries.items()}
    parts[UNEXPLAINED] = max(0.0, total_ms - account.own_ns / 1e6 - sum(parts.values()))
    return {name: round(ms, 3) for name, ms in parts.items() if ms >= least_ms and ms > 0}
