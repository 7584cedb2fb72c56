"""Reads a page of Prometheus text from an engine or from dcgm-exporter, and tells which it is by its content."""

import re
from collections import defaultdict
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from laggard.errors import LaggardError
from laggard.records.rows import Gauge, GpuSample
from laggard.sources.scrape import dcgm, engines

MAX_SERIES = 4000
MAX_LINE_CHARS = 4096

# The parser is slow and most of a page is histograms. Some versions write `sglang_` for `sglang:`.
_NAMES = "|".join(name.replace("_", "[_:]", 1) for name in sorted(engines.NAMES | dcgm.NAMES))
_WANTED = re.compile(rf"\n[ \t]*((?:{_NAMES})[ \t{{][^\r\n]*)")


class MetricsPage(NamedTuple):
    gauge: Gauge | None
    gpus: list[GpuSample]
    last_xids: dict[str, int]  # By the GPU's UUID; 0 for none yet.


def read_page(text: str, t_ns: int) -> MetricsPage:
    series = _series(text)
    page = MetricsPage(engines.gauge(series, t_ns), *dcgm.gpus(series, t_ns))
    if page.gauge is None and not page.gpus:
        raise LaggardError("it has no metric that Laggard knows; check the path, and that the engine's metrics are on")
    return page


def _series(text: str) -> dict[str, list[Sample]]:
    """One bad line refuses the page, since a sum without it would be wrong."""
    series: defaultdict[str, list[Sample]] = defaultdict(list)
    for count, match in enumerate(_WANTED.finditer("\n" + text), 1):
        if count > MAX_SERIES or len(match[1]) > MAX_LINE_CHARS:
            raise LaggardError(
                f"it has over {MAX_SERIES:,} series to read, or one over {MAX_LINE_CHARS:,} characters; "
                "scrape each engine or exporter itself"
            )
        try:
            [family] = text_string_to_metric_families(match[1])
        except (ValueError, LookupError, OverflowError):
            raise LaggardError("a line of it is not valid Prometheus text; check the path") from None
        series[family.name.replace(":", "_")] += family.samples
    return dict(series)
