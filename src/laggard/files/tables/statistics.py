"""Tells what a name such as `p99_ttft_ms`, `Median TTFT (ms)` or `latency.e2e.p95` is a statistic of."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from laggard.files.json_values import Path
from laggard.files.tables.fields import NS_IN, REQUEST_NAMES, UNITS, FieldNames, words
from laggard.records.own_figures import MAX, MEDIAN

MEAN = 0.0  # In place of a percentile.
_WORD_BREAK = re.compile(r"(?<=[a-z\d])(?=[A-Z][a-z\d])|(?<=\d\d)(?=m?s$)")
_LEVEL = re.compile(
    r"(?<![a-z\d])(?:(?:p|pct|percentile)[_(]?(\d\d?\d?(?:[._]\d\d?(?!\d))?)\)?|(\d\d?\d?(?:\.\d+)?)(?: ?%|th)"
    r"|(median|med)|(max|maximum)|mean|avg|average)(?![a-z\d])"
)
# What a row of a table may be called, in place of a request's id.
STATISTIC = re.compile(
    r"count|mean|avg|average|std|stdev|stddev|min|max|median|(?=p|.*(%|th))p?(\d?[05]|9\d|100)([.,]\d+)? ?(%|th)?",
    re.IGNORECASE,
)
# Words that group figures, and say nothing of what was measured.
_FILLER = re.compile(
    "metrics|stats|statistics|summary|results?|values?|quantiles|percentiles?|line|overall|aggregated?|successes|in"
)
_METRICS = FieldNames(
    {
        "e2e": "lat latencies e2e_lat http_req_duration",
        "ttft": "first_token ttfts",
        "tpot": "time_per_output_token tpot_latency",
        "itl": "inter_token_latency inter_chunk_latency itl_latency time_between_tokens tbt",
    }
)
_LATENCIES = (*_METRICS.fields, "queue", "prefill", "decode")


class Statistic(NamedTuple):
    subject: str  # The name without the percentile and the unit.
    percentile: float | None  # None if it is no statistic.
    unit: str

    @property
    def metric(self) -> tuple[str, int]:
        """The latency that the subject names, or "", and the rank of that name."""
        found = REQUEST_NAMES.match(f"{self.subject}_{self.unit}")
        found = found if found and found.field in _LATENCIES else _METRICS.match(self.subject)
        return (found.field, found.rank) if found else ("", 0)


@lru_cache(maxsize=4096)
def parsed(name: str) -> Statistic:
    text, percentile = _WORD_BREAK.sub(" ", name[:200]).lower(), None
    if len(levels := list(_LEVEL.finditer(text))) == 1:
        digits, median, most = (levels[0][1] or levels[0][2] or "").replace("_", "."), levels[0][3], levels[0][4]
        percentile = float(digits) if digits else MEDIAN if median else MAX if most else MEAN
        percentile = percentile / 10 if percentile > MAX else percentile  # p999
        text = _LEVEL.sub(" ", text)
    units = {word: UNITS[word] for word in words(text) if UNITS.get(word) in NS_IN and word not in ("min", "m")}
    subject = "_".join(word for word in words(text) if word not in units and not _FILLER.fullmatch(word))
    return Statistic(subject, percentile, next(iter(units.values()), ""))


def readings(path: Path) -> list[tuple[Path, Statistic]]:
    """Each way to take the path's last keys as one name, the longest first. The keys before them tell the run."""
    keys = tuple(key for key in path if isinstance(key, int) or parsed(key) != ("", None, ""))
    tails = [(keys[:-count], keys[-count:]) for count in (3, 2, 1) if count <= len(keys)]
    named = [(run, " ".join(map(str, tail))) for run, tail in tails if not any(isinstance(key, int) for key in tail)]
    return [(tuple(key for key in run if not _is_heading(key)), parsed(name)) for run, name in named]


def _is_heading(key: str | int) -> bool:
    return isinstance(key, str) and parsed(key).subject in ("latency", "latencies", "")


def sums_up_requests(paths: Sequence[Path]) -> bool:
    """Whether a record with these keys is a run. A request may have statistics of its gaps, or a moving average."""
    found = [statistic for path in paths for run, statistic in readings(path)]
    plain = {each.subject: each.metric[0] for each in found if each.percentile is None}
    bare = {parsed(str(path[-1])) for path in paths if not any(run for run, _ in readings(path))}
    levels = {each.percentile for each in bare if not each.subject and MEDIAN <= (each.percentile or 0) < MAX}
    return "request_id" not in plain and (
        (len(levels) > 1 and "ttft" not in plain.values())
        or any(
            MEDIAN <= each.percentile < MAX or (each.percentile == MEAN and each.subject not in plain)
            for each in found
            if each.percentile is not None and each.metric[0] in ("e2e", "ttft")
        )
    )
