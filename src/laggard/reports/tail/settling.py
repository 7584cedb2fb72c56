"""Makes one report's pieces of advice agree with each other, with the rows, and with the replay."""

from collections.abc import Callable, Iterable, Sequence

from laggard.diagnosis.causes import kv_full, preemption
from laggard.diagnosis.remedies import IF_ROOM, LAST_RESORT, any_of
from laggard.records.answers.blame import Advice, Offered
from laggard.records.answers.replays import Fix
from laggard.runtime.units import capital

CACHE_FULL = 0.9
OF_THE_CACHE = (kv_full.CAUSE.name, preemption.CAUSE.name)


def heed_cache(advice: Advice, has_room: bool | None) -> None:
    """More slots need room in the KV cache. Where the rows say whether there is some, the reader need not look."""
    if has_room:
        _offer(advice, [{**each, "words": each["words"].removesuffix(IF_ROOM)} for each in advice.get("remedies", ())])
    elif has_room is not None:
        _keep(advice, lambda each: each["raises"] != "slots")


def has_room(kv_usage_peak: float | None) -> bool | None:
    return None if kv_usage_peak is None else kv_usage_peak < CACHE_FULL


def put_number(advice: Advice, fix: Fix) -> None:
    """Puts the replay's advice first. It has tried the flags, so only the remedies that set none remain."""
    others = [
        each
        for each in advice.get("remedies", ())
        if not (each["raises"] or each["lowers"] or (each["words"] == LAST_RESORT and "--replicas" in fix["whatif"]))
    ]
    otherwise = f" Otherwise {any_of([each['words'] for each in others])}" if others else ""
    advice["advice"], advice["remedies"] = fix["sentence"] + otherwise, others


def go_one_way(in_order: Iterable[Advice], fix: Fix | None) -> None:
    """Drops the remedies that would lower a setting which earlier advice raises, or the reverse."""
    raised, lowered = (set(fix["raises"]), set(fix["lowers"])) if fix else (set(), set())
    for advice in in_order:
        _keep(advice, lambda each: each["raises"] not in lowered and each["lowers"] not in raised)
        raised.update(filter(None, (each["raises"] for each in advice.get("remedies", ()))))
        lowered.update(filter(None, (each["lowers"] for each in advice.get("remedies", ()))))


def _keep(advice: Advice, wanted: Callable[[Offered], bool]) -> None:
    _offer(advice, list(filter(wanted, advice.get("remedies", ()))))


def _offer(advice: Advice, remedies: Sequence[Offered]) -> None:
    """The sentences before and after the remedies stay."""
    if list(remedies) != advice.get("remedies", []):
        old, new = (any_of([each["words"] for each in own]) for own in (advice["remedies"], remedies))
        advice["advice"] = advice["advice"].replace(capital(old), capital(new)).replace(old, new)
        advice["remedies"] = list(remedies)
