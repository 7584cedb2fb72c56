"""What to do about a cause, in the terms of the engine that it hit, with its flags as they stand."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from laggard.diagnosis.causes import BY_NAME
from laggard.diagnosis.remedies import Either, Facts, any_of
from laggard.records.answers.blame import Advice, Offered, Underlying
from laggard.records.engines import EngineSettings
from laggard.records.rows import Process, Verdict
from laggard.records.verdicts import Charge, Culprit, replica_of
from laggard.runtime.units import capital

_NO_ADVICE = "See what was not visible. It took longer than its work explains, and no evidence says why."
Charged = tuple[Verdict, float, Charge]  # With how many requests it stands for.


def advice_for(
    name: str, processes: Sequence[Process], charges: list[Charged], behind: Underlying | None = None
) -> Advice:
    if name not in BY_NAME:
        return {"advice": _NO_ADVICE}
    # In a mixed fleet, the advice is for the engine that most of these requests ran on.
    places = Counter((replica_of(verdict, charge), verdict.engine) for verdict, _, charge in charges)
    replica, engine = max(places, key=places.__getitem__, default=("", ""))
    charges = [each for each in charges if each[0].engine == engine]
    settings = EngineSettings.of([process for process in processes if process.replica == replica], engine)
    has_tokens = not charges or any(_has_tokens(verdict) for verdict, _, _ in charges)
    cause, subject = BY_NAME[name], _subject(charges)
    facts = Facts(settings, _longest_prompt(charge.get("culprits", ()) for _, _, charge in charges))
    advice, remedies = _fitted(cause.words(subject, settings.name, has_tokens).advice, facts)
    if behind:
        first = BY_NAME[behind["cause"]]
        otherwise = advice[0].lower() + advice[1:]
        inferred = " (inferred)" if behind["basis"] == "inferred" else ""
        led = (charge["behind"].get("culprits", ()) for _, _, charge in charges if "behind" in charge)
        mend, _ = _fitted(first.words("", settings.name, has_tokens).advice, Facts(settings, _longest_prompt(led)))
        advice = f"First mend what was behind it, {first.title}{inferred}. {mend} Failing that, {otherwise}"
    about = cause.clause_about(subject)
    return {"advice": advice + (f" Note: {about}." if about else ""), "remedies": remedies}


def _fitted(advice: str, facts: Facts) -> tuple[str, list[Offered]]:
    if not isinstance(advice, Either):
        return facts.settings.fill(advice), []
    remedies: list[Offered] = [
        {"words": facts.settings.fill(each.words), "raises": each.raises, "lowers": each.lowers}
        for each in advice.remedies
        if each.fits(facts)
    ]
    return capital(any_of([each["words"] for each in remedies])), remedies


def _longest_prompt(culprits: Iterable[Iterable[Culprit]]) -> int | None:
    return max(filter(None, (each.get("prompt_tokens") for own in culprits for each in own)), default=None)


def _has_tokens(verdict: Verdict) -> bool:
    return verdict.ttft_ms is not None if verdict.output_tokens is None else verdict.output_tokens > 0


def _subject(charges: list[Charged]) -> str:
    """The one that has most of the time, if any."""
    by_subject: defaultdict[str, float] = defaultdict(float)
    for _, weight, charge in charges:
        ms = charge["ms"] + charge.get("ttft_ms", 0) + charge.get("gap_ms", 0)
        by_subject[charge.get("subject", "")] += weight * ms
    return next((subject for subject, ms in by_subject.items() if ms > sum(by_subject.values()) / 2), "")
