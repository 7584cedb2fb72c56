"""Labels in the form of `lab.run`'s, from the injector and the healthy twin alone."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass, field

from lab.sim.plan import EPOCH_NS, Plan, Result, Run, monotonic_ns

EMPTY_STEPS_PER_S = 20  # More rows than this, with nobody in them, are a flood.


@dataclass(frozen=True)
class Window:
    cause: str
    start: float
    end: float
    culprit: dict = field(default_factory=dict)
    only: Collection[str] | None = None  # The calls that it can harm. These are scored even if they were injected.
    metric: str = ""


def labels(plan: Plan, run: Run, twin: Run | None, windows: list[Window]) -> dict:
    seconds = max(result.done for result in run.results.values()) - min(call.at for call in plan.calls)
    return {
        "windows": [
            {"cause": w.cause, "expect": [w.cause], "start": _epoch_ns(w.start), "end": _epoch_ns(w.end)}
            | {"culprit": w.culprit, "exact": False}
            | ({"metric": w.metric} if w.metric else {})
            for w in windows
        ],
        "requests": {name: _label(plan, result, twin, windows) for name, result in run.results.items()},
        # A pipeline takes empty steps while a batch goes through its later stages.
        "most_steps": len(run.cache_use) * plan.stages + round(EMPTY_STEPS_PER_S * seconds),
        "cache_use": (cache_use := statistics.median(run.cache_use)),
        "evicted": len(run.evicted),
        "setup": f"{plan.layout}, cache {cache_use:.0%}",
    }


def _label(plan: Plan, result: Result, twin: Run | None, windows: list[Window]) -> dict:
    call, metric = result.call, ""
    label = {"role": "injected" if call.injected else "background", "e2e_ms": result.latency_ms("")}
    label |= {"send": _epoch_ns(call.at), "windows": [], "injected_ms": {}}
    for index, window in enumerate(windows):
        overlap_s = min(window.end, result.done) - max(window.start, call.at)
        if overlap_s > 0 and (window.only is None or call.id in window.only):
            label["windows"].append(index)
            label["injected_ms"][window.cause] = label["injected_ms"].get(window.cause, 0) + overlap_s * 1e3
            metric = metric or window.metric
            if call.injected and window.only is not None:
                label["victim"] = True
    unharmed = twin and twin.results.get(call.id)
    if unharmed and not metric:
        alone_ms = 1e3 * plan.hardware.weights_s * (len(unharmed.chunks) + call.prompt / plan.hardware.ridge_tokens)
        label["usual_loss_ms"] = unharmed.latency_ms(metric) - alone_ms
    return label | {"excess_ms": result.latency_ms(metric) - unharmed.latency_ms(metric) if unharmed else None}


def _epoch_ns(seconds: float) -> int:
    return EPOCH_NS + monotonic_ns(seconds)
