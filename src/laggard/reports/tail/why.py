"""The one main reason why some requests were slow. The headline, alerts and the gate all choose it here."""

from collections.abc import Mapping

from laggard.diagnosis.causes import BY_NAME
from laggard.diagnosis.reach import can_delay, holds_own_work
from laggard.records.answers.blame import Advice, Why
from laggard.records.verdicts import OWN_WORK, UNEXPLAINED
from laggard.reports.tail.advice import advice_for
from laggard.reports.tail.blame import Part, Scene, blame_of
from laggard.reports.tail.settling import OF_THE_CACHE, heed_cache

MIN_SHARE = 0.25  # With less, a cause is named only if own work and the unexplained are under twice as much.
MIN_SHARE_ALONE = 0.1  # For a phase that holds none of a request's own work.
MAX_CACHE_SHARE = 0.1  # Of the main cause's time.
_OWN_ADVICE = Advice(
    advice="Their size explains it: set the objective `by shape`, raise the limit, or use a faster model or GPU."
)


def main_cause(spent_ms: Mapping[str, float], metric: str) -> str | None:
    """`spent_ms` has own work too. `metric` may be a phase, which only some causes can delay."""
    if not (total_ms := sum(spent_ms.values())):
        return None
    rest = max((OWN_WORK, UNEXPLAINED), key=lambda name: spent_ms.get(name, 0))
    possible_ms = {name: spent_ms.get(name, 0) if can_delay(name, metric) else 0 for name in BY_NAME}
    named = max(possible_ms, key=possible_ms.__getitem__)
    if holds_own_work(metric):
        return named if possible_ms[named] >= min(MIN_SHARE * total_ms, spent_ms.get(rest, 0) / 2) else rest
    return named if possible_ms[named] >= MIN_SHARE_ALONE * total_ms else None


def why_of(cause: str, spent_ms: Mapping[str, float], parts: list[Part], scene: Scene) -> Why:
    """`parts` are those of every cause."""
    total_ms = sum(spent_ms.values())
    blame = blame_of(cause, parts, total_ms, scene)
    charges = [(part.verdict, part.weight, part.charge) for part in parts if part.charge["cause"] == cause]
    advice = _OWN_ADVICE if cause == OWN_WORK else advice_for(cause, scene.processes, charges, blame["behind"])
    heed_cache(advice, _had_room(cause, spent_ms, parts))
    title = BY_NAME[cause].title if cause in BY_NAME else cause
    return {"cause": cause, "title": title, "share": round(spent_ms[cause] / total_ms, 4), **blame, **advice}


def _had_room(cause: str, spent_ms: Mapping[str, float], parts: list[Part]) -> bool | None:
    """In the KV cache. Steps tell a wait for a slot from one for the cache."""
    if not all(part.verdict.from_steps for part in parts):
        return None
    return sum(spent_ms.get(name, 0) for name in OF_THE_CACHE) <= MAX_CACHE_SHARE * spent_ms[cause]
