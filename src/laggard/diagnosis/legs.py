"""Makes a call's verdict of those on its two legs, each of which was judged by its own engine's steps."""

from collections.abc import Iterator
from dataclasses import replace

from laggard.diagnosis.causes import CAUSES
from laggard.diagnosis.model.shares import MAX_CULPRITS
from laggard.diagnosis.verdict import verdict_on
from laggard.records.groups import grouped
from laggard.records.latency import first_output_ns, last_attempt_ns
from laggard.records.legs import prefill_time_ns
from laggard.records.rows import BLOCKS, REMOTE_KV, Request, Verdict
from laggard.records.verdicts import UNEXPLAINED, Charge, Culprit, charges_of, set_charges

ROUNDING_MS = 0.001
[_RETRY], [_ROUTING] = ([each.name for each in CAUSES if each.acts_on == part] for part in ("retry", "routing"))
[_TRANSFER] = (each.name for each in CAUSES if each.own_wait == REMOTE_KV)


def of_both_legs(call: Request, prefill: Verdict | None, decode: Verdict | None) -> Verdict:
    """`decode` is the verdict on `records.legs.decode_leg(call)`. A leg without a verdict is all unexplained."""
    from_ns, until_ns = prefill_time_ns(call)
    prefill_ms = (until_ns - from_ns) / 1e6
    own_ms, on_prefill = _first_part(prefill, prefill_ms) if prefill else (0.0, [])
    on_prefill = [part for charge in on_prefill for part in _by_arrival_of_decode_leg(call, charge)]
    first = [*_on_the_way_in(call, from_ns), *on_prefill]
    # All that came before the decode leg came before the first token.
    ttft_parts = {cause: sum(each["ms"] for each in own) for cause, own in _by_cause(first).items()}
    first_ms = (until_ns - call.start_ns if decode else call.end_ns - call.start_ns) / 1e6
    if (left_ms := round(first_ms - own_ms - sum(ttft_parts.values()), 3)) > 0:
        lost_ms = max(0.0, round(prefill_ms - own_ms - sum(each["ms"] for each in on_prefill), 3))
        first.append({"cause": UNEXPLAINED, "ms": left_ms, "prefill_ms": min(left_ms, lost_ms)})
        ttft_parts[UNEXPLAINED] = left_ms
    gap_parts = dict(zip(decode.causes, decode.cause_gap_ms, strict=True)) if decode else {}
    for cause, part_ms in zip(decode.causes, decode.cause_ttft_ms, strict=True) if decode else ():
        ttft_parts[cause] = ttft_parts.get(cause, 0) + part_ms
    charges = list(map(_added_up, _by_cause([*first, *(charges_of(decode) if decode else ())]).values()))
    charges.sort(key=lambda charge: -charge["ms"])
    names = list(dict.fromkeys([*(charge["cause"] for charge in charges), *ttft_parts]))
    legs = [each for each in (prefill, decode) if each]
    verdict = verdict_on(
        call,
        own_ms=round(own_ms + (decode.own_ms if decode else 0), 3),
        causes=names,
        cause_ms=[charge["ms"] for charge in charges] + [0.0] * (len(names) - len(charges)),
        cause_ttft_ms=[0.0 if first_output_ns(call) is None else round(ttft_parts.get(name, 0.0), 3) for name in names],
        cause_gap_ms=[gap_parts.get(name, 0.0) for name in names],
        from_steps=bool(legs) and all(each.from_steps for each in legs),
        failed_causes=sorted({name for each in legs for name in each.failed_causes}),
        prefill_replica=call.prefill_replica,
        prefill_ms=max(0.0, prefill_ms - sum(each["ms"] for each in on_prefill if each["cause"] == _ROUTING)),
        prefill_own_ms=own_ms if prefill else None,
    )
    verdict.leg = "" if decode else "prefill"
    for leg in legs[-1:]:
        verdict = replace(
            verdict, concurrency=leg.concurrency, gpu_memory_bytes=leg.gpu_memory_bytes, engine=leg.engine
        )
    return set_charges(verdict, charges)


def _on_the_way_in(call: Request, arrived_ns: int) -> Iterator[Charge]:
    """This time is seen only from outside. The prefill engine's front end may also have been slow to take the call."""
    began_ns = last_attempt_ns(call)
    if (retry_ms := round((began_ns - call.start_ns) / 1e6, 3)) > 0:
        culprits: list[Culprit] = [{"replica": call.failed_upstream, "ms": retry_ms}] if call.failed_upstream else []
        yield {"cause": _RETRY, "ms": retry_ms, "basis": "measured", "culprits": culprits}
    if (router_ms := round((arrived_ns - began_ns) / 1e6, 3)) > 0:
        yield {"cause": _ROUTING, "ms": router_ms, "basis": "inferred", "culprits": []}


def _by_arrival_of_decode_leg(call: Request, charge: Charge) -> Iterator[Charge]:
    """A prefill engine cannot tell a decode engine that has no blocks from one that does not have the call."""
    asked_ns, came_ns = call.prefill_submitted_ns, call.decode_start_ns
    if (charge["cause"], charge.get("subject")) != (_TRANSFER, BLOCKS) or asked_ns is None:
        yield charge
    elif came_ns is not None:
        late_ms = min(max(0.0, round((came_ns - asked_ns) / 1e6, 3)), charge["ms"])
        if late_ms:
            yield {"cause": _ROUTING, "ms": late_ms, "basis": "inferred", "culprits": []}
        if late_ms < charge["ms"]:
            yield _on_prefill_leg(charge, charge["ms"] - late_ms)
    elif call.prefill_scheduled_ns is not None:  # A decode engine that is not recorded took it on.
        yield charge


def _first_part(prefill: Verdict, length_ms: float) -> tuple[float, list[Charge]]:
    """Its own work and its charges, for as long as the call waited for it: to its end, or else to its token."""
    own_ms, parts = prefill.own_ms, dict(zip(prefill.causes, prefill.cause_ms, strict=True))
    if prefill.ttft_ms is not None and length_ms < prefill.latency_ms - ROUNDING_MS:
        parts = dict(zip(prefill.causes, prefill.cause_ttft_ms, strict=True))
        own_ms = max(0.0, prefill.ttft_ms - sum(parts.values()))
    fits = min(1.0, length_ms / max(own_ms + sum(parts.values()), ROUNDING_MS))
    named = (
        each for each in charges_of(prefill) if each["cause"] != UNEXPLAINED and each["ms"] and parts[each["cause"]]
    )
    return round(own_ms * fits, 3), [_on_prefill_leg(each, parts[each["cause"]] * fits) for each in named]


def _on_prefill_leg(charge: Charge, ms: float) -> Charge:
    share = ms / charge["ms"]

    def blamed(culprits: list[Culprit]) -> list[Culprit]:
        return [{**each, "leg": "prefill", "ms": round(each.get("ms", 0) * share, 3)} for each in culprits]

    moved: Charge = {**charge, "ms": round(ms, 3), "prefill_ms": round(ms, 3)}
    moved["culprits"] = blamed(charge.get("culprits", []))
    if behind := charge.get("behind"):
        moved["behind"] = {
            **behind,
            "ms": round(behind["ms"] * share, 3),
            "culprits": blamed(behind.get("culprits", [])),
        }
    return moved


def _by_cause(charges: list[Charge]) -> dict[str, list[Charge]]:
    return grouped(charges, lambda charge: charge["cause"])


def _added_up(charges: list[Charge]) -> Charge:
    """The largest gives the basis, the subject and what was behind it."""
    total = max(charges, key=lambda charge: charge["ms"]).copy()
    total["ms"] = round(sum(each["ms"] for each in charges), 3)
    total["prefill_ms"] = sum(each.get("prefill_ms", 0.0) for each in charges)
    culprits = (culprit for each in charges for culprit in each.get("culprits", ()))
    total["culprits"] = sorted(culprits, key=lambda culprit: -culprit.get("ms", 0))[:MAX_CULPRITS]
    return total
