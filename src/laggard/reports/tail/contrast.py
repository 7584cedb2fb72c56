"""What sets the slowest requests apart from the rest. It is a correlation, and is offered as one."""

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.records.answers.report import Difference
from laggard.records.rows import Verdict
from laggard.reports.figures import quantiles

MIN_SLOW = 12  # The slowest 1% may be too few to compare, so at least this many count as slow.
MIN_Z = 3.5  # Many things are tried, so a difference must be far beyond chance.
LABELS = ("model", "route", "replica", "tenant")
AMOUNTS = {  # How to say that the slowest had more. The figures are medians.
    "concurrency": "met a busier engine: typically {slow} requests at once, where the others met {rest}",
    "prompt_tokens": "had longer prompts: typically {slow} tokens, where the others had {rest}",
    "output_tokens": "had longer outputs: typically {slow} tokens, where the others had {rest}",
    "request_bytes": "had larger payloads: typically {slow} bytes, where the others had {rest}",
    "gpu_memory_bytes": "met a fuller GPU: typically {slow} bytes of memory in use, where the others met {rest}",
}


def sets_apart(verdicts: list[Verdict], weights: Array, latency_ms: Array, in_tail: Array) -> list[Difference]:
    if len(verdicts) < 4 * MIN_SLOW:
        return []
    slow = in_tail | (latency_ms >= np.sort(latency_ms)[-MIN_SLOW])
    if slow.all():
        return []
    found = [_label(name, np.array([getattr(each, name) for each in verdicts]), weights, slow) for name in LABELS]
    found += [_amount(name, floats(getattr(each, name) for each in verdicts), weights, slow) for name in AMOUNTS]
    significant = [(z, difference) for z, difference in filter(None, found) if z >= MIN_Z]
    return [difference for _, difference in sorted(significant, key=lambda pair: -pair[0])]


def _label(name: str, values: Array, weights: Array, slow: Array) -> tuple[float, Difference] | None:
    kinds, index = np.unique(values, return_inverse=True)
    among_slow, overall = (np.bincount(index, w) / w.sum() for w in (weights * slow, weights))
    among_rest = np.bincount(index, weights * ~slow) / (weights * ~slow).sum()
    z = (among_slow - overall) / np.sqrt(np.maximum(overall * (1 - overall), 0.01) / slow.sum())
    best = int(z.argmax())
    if not kinds[best] or among_slow[best] < max(0.25, 1.5 * among_rest[best]):
        return None
    value, theirs, others = str(kinds[best]), round(float(among_slow[best]), 3), round(float(among_rest[best]), 3)
    sentence = f"Of the slowest requests, {theirs:.0%} had the {name} {value}, where {others:.0%} of the others did."
    return float(z[best]), {"field": name, "value": value, "slow": theirs, "rest": others, "sentence": sentence}


def _amount(name: str, values: Array, weights: Array, slow: Array) -> tuple[float, Difference] | None:
    """A sign test: how many of the slow lie above the median of the rest."""
    theirs, rest = slow & ~np.isnan(values), ~slow & ~np.isnan(values)
    if not theirs.any() or not rest.any():
        return None
    [high], [usual] = (quantiles(values[side], [0.5], weights[side]) for side in (theirs, rest))
    if high < usual * (1.05 if name == "gpu_memory_bytes" else 1.5):
        return None
    z = (np.sum(values[theirs] > usual) + 0.5 - theirs.sum() / 2) / np.sqrt(theirs.sum() / 4)
    sentence = f"The slowest requests {AMOUNTS[name].format(slow=f'{high:,.0f}', rest=f'{usual:,.0f}')}."
    return float(z), {
        "field": name,
        "value": None,
        "slow": round(high, 3),
        "rest": round(usual, 3),
        "sentence": sentence,
    }
