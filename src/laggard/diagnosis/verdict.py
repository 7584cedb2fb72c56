"""Turns requests' accounts into their verdicts."""

from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from laggard.diagnosis.account import Account, CauseTotal
from laggard.diagnosis.accountant import Accountant
from laggard.diagnosis.cause import Claim, Loss
from laggard.diagnosis.failures import WHOLE_DIAGNOSIS
from laggard.diagnosis.findings import Findings
from laggard.diagnosis.model.shares import MAX_CULPRITS, BlameBy, Delay
from laggard.records.latency import first_output_ns
from laggard.records.rows import Request, Verdict
from laggard.records.verdicts import UNEXPLAINED, Basis, Charge, Culprit, culprit_name, in_ms, set_charges

VERSION = 5  # Raise it when the same evidence would get another verdict.
MIN_SHARE = 0.001  # Of the latency. Less than this is left unexplained.
MIN_SHARE_TO_BLAME = 0.02
_CAUSE, _MS = itemgetter("cause"), itemgetter("ms")


def judge(accountant: Accountant, findings: Findings) -> Iterator[Verdict]:
    requests, evidence, accounts = accountant.requests, accountant.traffic.evidence, accountant.accounts()
    findings.add_to(accounts, accountant)
    wholes, parts = accounts[: len(requests)], {(each.request, each.metric): each for each in accounts[len(requests) :]}
    _blame_others(wholes, accountant)
    memory = evidence.gpu_memory(requests, accountant.entered).tolist()
    for place, (request, whole) in enumerate(zip(requests, wholes, strict=True)):
        verdict = _divided(request, whole, parts.get((place, "ttft")), parts.get((place, "gap")), accountant)
        verdict.from_steps, verdict.engine = bool(accountant.ledger), request.engine or evidence.engine
        verdict.concurrency = round(whole.present / whole.engine_ns, 1) if whole.engine_ns > 0 else None
        verdict.gpu_memory_bytes = int(memory[place]) or None
        if evidence.failures.names or place in accountant.failures:
            verdict.failed_causes = sorted(evidence.failures.names | accountant.failures_on(place).names)
        yield verdict


def _is_large(entry: CauseTotal, whole: Account) -> bool:
    return entry.ns >= MIN_SHARE_TO_BLAME * (whole.end - whole.start)


def _blame_others(wholes: list[Account], accountant: Accountant) -> None:
    if not accountant.ledger:
        return
    asked: defaultdict[BlameBy, list[tuple[CauseTotal, Delay]]] = defaultdict(list)
    for whole, place in zip(wholes, accountant.traffic.evidence.places_of(accountant.requests).tolist(), strict=True):
        for entry in whole.entries.values():
            if entry.cause.blames and entry.stretches and _is_large(entry, whole):
                asked[entry.cause.blames].append((entry, Delay(entry.ns, entry.stretches, place)))
    for by, pairs in asked.items():
        found = accountant.ledger.shares.blame(by, [delay for _, delay in pairs])
        for (entry, _), culprits in zip(pairs, found, strict=True):
            entry.blamed = culprits


def _divided(
    request: Request, whole: Account, ttft: Account | None, gap: Account | None, accountant: Accountant
) -> Verdict:
    verdict, least_ns = verdict_on(request), MIN_SHARE * (whole.end - whole.start)
    charges = [
        _charge(entry, request, whole, accountant, blame=_is_large(entry, whole))
        for entry in whole.entries.values()
        if entry.ns >= least_ns
    ]
    before_first_token = ttft.entries if ttft else {}
    in_gap = {name: entry for name, entry in gap.entries.items() if entry.cause.shows_in == "max_gap"} if gap else {}
    for name, entry in (in_gap | before_first_token).items():
        if entry.cause.shows_in != "e2e":
            charge = _charge(entry, request, whole, accountant, blame=False)
            if name in before_first_token:
                charge["ttft_ms"] = charge["ms"]
            charge["ms"] = in_ms(whole.entries[name].ns if name in whole.entries else 0)
            charges = [*(each for each in charges if each["cause"] != name), charge]
    uncaused_ns = whole.end - whole.start - 1e6 * sum(map(_MS, charges))
    verdict.own_ms = max(0.0, in_ms(min(whole.own_ns, uncaused_ns)))
    if (unexplained_ms := in_ms(uncaused_ns - 1e6 * verdict.own_ms)) > 0:
        charges.append({"cause": UNEXPLAINED, "ms": unexplained_ms})
    charges.sort(key=_MS, reverse=True)

    # A cause may stretch a gap or the TTFT and cost nothing end to end.
    names, ttft_parts, gap_parts = list(map(_CAUSE, charges)), _parts(ttft), _parts(gap)
    only_in_parts = sorted({*ttft_parts, *gap_parts}.difference(names))
    verdict.causes = names = names + only_in_parts
    verdict.cause_ms = [*map(_MS, charges), *[0.0] * len(only_in_parts)]
    verdict.cause_ttft_ms = [ttft_parts.get(name, 0.0) for name in names]
    verdict.cause_gap_ms = [gap_parts.get(name, 0.0) for name in names]
    return set_charges(verdict, charges)


def unexplained(request: Request) -> Verdict:
    """For a request on which the diagnosis as a whole failed."""
    verdict = verdict_on(request, causes=[UNEXPLAINED], from_steps=False, failed_causes=[WHOLE_DIAGNOSIS])
    verdict.cause_ms = [verdict.latency_ms]
    verdict.cause_ttft_ms, verdict.cause_gap_ms = [verdict.ttft_ms or 0.0], [verdict.max_gap_ms or 0.0]
    return verdict


def verdict_on(request: Request, own_ms: float = 0, **found: Any) -> Verdict:
    """Makes a verdict with the fields that are copied from the request, and those in `found`."""
    start_ns, first_ns, gap_ns = request.start_ns, first_output_ns(request), request.max_gap_ns
    verdict = Verdict(request.id, request.end_ns, VERSION, (request.end_ns - start_ns) / 1e6, own_ms, **found)
    verdict.ttft_ms = None if first_ns is None else (first_ns - start_ns) / 1e6
    verdict.max_gap_ms = None if gap_ns is None else gap_ns / 1e6
    verdict.outcome, verdict.leg, verdict.tenant = request.outcome, request.leg, request.tenant
    verdict.replica, verdict.model, verdict.route = request.replica, request.model, request.route
    verdict.prompt_tokens, verdict.output_tokens = request.prompt_tokens, request.output_tokens
    verdict.request_bytes = request.request_bytes
    return verdict


def _charge(entry: CauseTotal, request: Request, whole: Account, accountant: Accountant, blame: bool) -> Charge:
    cause, ledger, inferred_ns, largest, largest_ns = entry.cause, accountant.ledger, 0.0, None, -1.0
    for source, ns in entry.sources:
        inferred_ns += ns if source.basis == "inferred" else 0
        if ns > largest_ns:
            largest, largest_ns = source, ns
    basis: Basis = "inferred" if inferred_ns > entry.ns / 2 else "measured"
    culprits = entry.blamed or [] if cause.blames and entry.stretches else _named_by_sources(entry)
    charge: Charge = {"cause": cause.name, "ms": in_ms(entry.ns), "basis": basis, "culprits": culprits}
    if largest and largest.subject:
        charge["subject"] = largest.subject
    seen = ledger, accountant.front_end, accountant.traffic
    loss = Loss(entry.ns, culprits, entry.stretches, *seen, request, entry.sources)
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
        accountant.failures_on(whole.request).add(cause.name, error)
    return charge


def _named_by_sources(entry: CauseTotal) -> list[Culprit]:
    totals: defaultdict[str, float] = defaultdict(float)
    culprits = {}
    for source, ns in entry.sources:
        if source.culprit:
            totals[name := culprit_name(source.culprit)] += ns
            culprits[name] = source.culprit
    largest = sorted(totals, key=lambda name: -totals[name])[:MAX_CULPRITS]
    return [{**culprits[name], "ms": in_ms(totals[name])} for name in largest if totals[name] >= entry.ns / 100]


def _parts(account: Account | None) -> dict[str, float]:
    """Each cause's part of a stretch of the request."""
    if account is None:
        return {}
    total_ns = account.end - account.start
    least_ns, left_ns, parts = MIN_SHARE * total_ns, total_ns - account.own_ns, {}
    for name, entry in account.entries.items():
        left_ns -= entry.ns
        if entry.ns >= least_ns and entry.ns > 0:
            parts[name] = in_ms(entry.ns)
    if left_ns >= least_ns and left_ns > 0:
        parts[UNEXPLAINED] = in_ms(left_ns)
    return parts
