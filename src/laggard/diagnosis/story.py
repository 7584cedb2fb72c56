"""A verdict in words."""

from laggard.diagnosis.causes import BY_NAME
from laggard.records.answers.legs import LegTime
from laggard.records.answers.request import Explanation
from laggard.records.rows import Verdict
from laggard.records.verdicts import UNEXPLAINED, Behind, Charge, Culprit, charges_of, culprit_name
from laggard.runtime.units import duration

MIN_SHARE = 0.1  # Of the latency, to be worth a sentence.
MIN_GAP_MS = 100  # Output that is held back for this long is noticed in a stream of any length.
MAX_CAUSES = 3
ITSELF = "this request"
MOSTLY_OWN = 0.75
MOSTLY, ALL = 0.8, 0.995  # Of a cause's time, to be told of one leg.


def explain(verdict: Verdict) -> Explanation:
    charges = charges_of(verdict)
    explanation: Explanation = {
        "id": verdict.id,
        "latency_ms": verdict.latency_ms,
        "own_ms": verdict.own_ms,
        "causes": charges,
        "story": _story(verdict, charges),
        "outcome": verdict.outcome,
        "tenant": verdict.tenant or None,
        "replica": verdict.replica or None,
        "ttft_ms": verdict.ttft_ms,
        "end_ns": verdict.end_ns,
        "version": verdict.version,
    }
    if legs := _legs(verdict):
        explanation["legs"] = legs
    return explanation


def _legs(verdict: Verdict) -> list[LegTime]:
    if verdict.prefill_ms is None:
        return []
    own_ms, replica = verdict.prefill_own_ms, verdict.prefill_replica or None
    legs = [LegTime(leg="prefill", replica=replica, ms=round(verdict.prefill_ms, 3), own_ms=own_ms)]
    if not verdict.leg:
        elsewhere_ms = sum(
            ms for name, ms in zip(verdict.causes, verdict.cause_ms, strict=True) if _is_on_the_way(name)
        )
        ms = round(max(0, verdict.latency_ms - verdict.prefill_ms - elsewhere_ms), 3)
        own_ms = round(verdict.own_ms - (own_ms or 0), 3)
        legs.append(LegTime(leg="decode", replica=verdict.replica or None, ms=ms, own_ms=own_ms))
    return legs


def _is_on_the_way(cause: str) -> bool:
    return cause in BY_NAME and BY_NAME[cause].acts_on in ("retry", "routing")


def _of_legs(verdict: Verdict) -> list[str]:
    """Says which leg is missing, or else how long each took."""
    if verdict.leg == "decode":
        return ["This is only its decode leg: no prefill leg was recorded for it."]
    if verdict.leg:
        return ["This is only its prefill leg: no recorded decode engine took it on."]
    if not (legs := _legs(verdict)):
        return []
    prefill, decode = (duration(leg["ms"]) + (f" on {leg['replica']}" if leg["replica"] else "") for leg in legs)
    unjudged = ["Its prefill leg has no verdict."] if verdict.prefill_own_ms is None else []
    return [f"Its prefill leg took {prefill}, and its decode leg {decode}.", *unjudged]


def _where(charge: Charge, verdict: Verdict) -> str:
    """The start of its sentence, for a cause that either leg could have met."""
    if verdict.prefill_ms is None or verdict.leg or _is_on_the_way(charge["cause"]) or not charge["ms"]:
        return ""
    share = charge.get("prefill_ms", 0) / charge["ms"]
    leg, its_share = ("prefill", share) if share > 0.5 else ("decode", 1 - share)
    return f"{'On' if its_share > ALL else 'Mostly on'} its {leg} leg: " if its_share >= MOSTLY else "On both legs: "


def _story(verdict: Verdict, charges: list[Charge]) -> str:
    total = duration(verdict.latency_ms) + ("" if verdict.outcome == "completed" else f" ({verdict.outcome})")
    if verdict.from_steps:
        sentences = [f"{total}, of which its own work needed {duration(verdict.own_ms)}."]
    elif verdict.own_ms:
        sentences = [
            f"{total}, of which its own work needed about {duration(verdict.own_ms)}, judging by others like it."
        ]
    else:
        sentences = [f"{total}. No steps were recorded for it, so its own work is not known."]
    sentences += _of_legs(verdict)
    told = [charge for charge in charges if _is_worth_telling(charge, MIN_SHARE * verdict.latency_ms)]
    if verdict.own_ms >= MOSTLY_OWN * verdict.latency_ms > 0:
        sentences.append("It ran at about normal speed for its size.")
    named = [charge for charge in told if charge["cause"] != UNEXPLAINED][:MAX_CAUSES]
    sentences += [_where(charge, verdict) + _sentence(charge, verdict.id) for charge in named]
    for charge in charges:
        if charge["cause"] == UNEXPLAINED and charge["ms"] >= verdict.latency_ms / 100:
            sentences.append(f"{duration(charge['ms'])} is unexplained.")
    if verdict.failed_causes:
        sentences.insert(0, f"This verdict is incomplete: the code for {' and '.join(verdict.failed_causes)} failed.")
    return " ".join(sentences)


def _is_worth_telling(charge: Charge, least_ms: float) -> bool:
    return charge["ms"] >= least_ms or "ttft_ms" in charge or charge.get("gap_ms", 0) >= min(least_ms, MIN_GAP_MS)


def _sentence(charge: Charge, own_id: str) -> str:
    culprits, subject = charge.get("culprits", []), charge.get("subject", "")
    if cause := BY_NAME.get(charge["cause"]):
        template = cause.words(subject).story
    else:
        template = "{time} went to " + charge["cause"].replace("{", "").replace("}", "")
    # Saying that one request did it needs that one to have done most of it.
    shared = bool(culprits) and "request" in culprits[0] and culprits[0].get("ms", 0) < charge["ms"] / 2
    who = f"others, led by {_describe(culprits[0])}" if shared else _describe(culprits[0]) if culprits else "others"
    parts = {"its first token": charge.get("ttft_ms", 0), "a later chunk": charge.get("gap_ms", 0)}
    text = template.format(
        time=duration(charge["ms"]),
        who=ITSELF if culprits and not shared and culprits[0].get("request") == own_id else who,
        ttft=duration(charge.get("ttft_ms", 0)),
        delays=" and ".join(f"{what} by {duration(ms)}" for what, ms in parts.items() if ms) or "its output",
        subject=ITSELF if subject == own_id else subject,
    )
    if cause and (about := cause.clause_about(ITSELF if subject == own_id else subject)):
        text += f"; {about}"
    if "behind" in charge:
        text += f"; behind that was {_name_behind(charge['behind'])}"
    inferred = "inferred" in (charge.get("basis"), charge["behind"].get("basis") if "behind" in charge else None)
    return text + (" (inferred)." if inferred else ".")


def _name_behind(behind: Behind) -> str:
    cause, culprits = BY_NAME.get(behind["cause"]), behind.get("culprits")
    return (cause.title if cause else behind["cause"]) + (f" ({culprit_name(culprits[0])})" if culprits else "")


def _describe(culprit: Culprit) -> str:
    facts = []
    if culprit.get("tenant"):
        facts.append(f"tenant {culprit['tenant']}")
    if tokens := culprit.get("prompt_tokens"):
        facts.append(f"{tokens:,} prompt tokens")
    if "rank" in culprit and (gpu := culprit.get("gpu")):
        facts.append(gpu[:12])
    return culprit_name(culprit) + (f" ({', '.join(facts)})" if facts else "")
