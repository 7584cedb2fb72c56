"""What to do about a cause, with the engine's flags as they stand."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from laggard.diagnosis.causes import BY_NAME
from laggard.records.engines import DEFAULT_ENGINE, EngineSettings, engine_of
from laggard.records.rows import Process, Verdict
from laggard.records.verdicts import Charge

MIN_SHARE_BEHIND = 1 / 3  # A verdict follows up only its largest culprits, so the true share is larger.
_NO_ADVICE = "See what was not visible. It took longer than its work explains, and no evidence says why."

Charged = tuple[Verdict, float, Charge]  # With how many requests it stands for.


def advice_for(name: str, processes: Sequence[Process], charges: list[Charged]) -> str:
    if name not in BY_NAME:
        return _NO_ADVICE
    advice = BY_NAME[name].advice
    if first := BY_NAME.get(_behind(charges)):
        otherwise = advice[0].lower() + advice[1:]
        bases = {(behind["cause"], behind.get("basis")) for _, _, each in charges if (behind := each.get("behind"))}
        inferred = " (inferred)" if (first.name, "inferred") in bases else ""
        advice = f"First mend what was behind it, {first.title}{inferred}. {first.advice} Failing that, {otherwise}"
    replicas = Counter(verdict.replica for verdict, _, _ in charges)
    replica = max(replicas, key=replicas.__getitem__, default="")
    own = [process for process in processes if process.replica == replica]
    engine = engine_of([*own, *processes])
    filled = EngineSettings(EngineSettings.of(own).by_flag, engine or DEFAULT_ENGINE).fill(advice)
    # An environment variable, such as VLLM_GC_DEBUG, says by itself whose it is.
    if engine is None and "--" in filled:
        return f"{filled} The flags are {DEFAULT_ENGINE.title}'s."
    return filled


def _behind(charges: list[Charged]) -> str:
    by_cause: defaultdict[str, float] = defaultdict(float)
    for _, weight, charge in charges:
        if behind := charge.get("behind"):
            by_cause[behind["cause"]] += weight * behind["ms"]
    largest = max(by_cause, key=by_cause.__getitem__, default="")
    total_ms = sum(weight * charge["ms"] for _, weight, charge in charges)
    return largest if by_cause[largest] >= MIN_SHARE_BEHIND * total_ms else ""
