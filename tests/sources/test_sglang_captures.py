"""What real SGLang 1.0.1 sent. `tests/engine/test_sglang.py` makes these files."""

import gzip
import json
from pathlib import Path

from laggard.records.rows import Gauge, Request
from laggard.sources.scrape.page import read_page
from tests.support.sglang_spans import assert_alike, read_exports

CAPTURES = Path(__file__).with_name("captures")
METRICS = gzip.decompress((CAPTURES / "sglang.metrics.gz").read_bytes()).decode()


def test_its_spans_say_what_the_recorder_saw():
    recorded = [Request(**row) for row in json.loads((CAPTURES / "sglang.requests.json").read_text())]
    assert_alike(read_exports(gzip.decompress((CAPTURES / "sglang.otlp.gz").read_bytes())), recorded)


def test_its_page_has_every_gauge():
    assert read_page(METRICS, 1).gauge == Gauge(1, "", 0, 0, 0.01, 1, 205, 2470, engine="sglang")


def test_its_counters_are_zero_until_they_appear():
    lines = (line for line in METRICS.splitlines() if "retracted_requests" not in line and "cached_tokens" not in line)
    gauge = read_page("\n".join(lines), 1).gauge
    assert (gauge.preemptions_total, gauge.prefix_hits_total) == (0, 0)
