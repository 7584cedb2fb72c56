import gzip
import json

import numpy as np
import pytest

from laggard.errors import LaggardError
from laggard.files.file import File, Options
from laggard.files.otlp_json import READER
from laggard.records.latency import measure
from laggard.runtime.config.flow_rules import FlowRules
from laggard.sources.traces import read_trace
from tests.support.spans import export, json_span, span, vllm_span

SPANS = [vllm_span("cmpl-a-0"), vllm_span("cmpl-b-0")]
METRICS = {"resourceMetrics": [{}]}


def opened(path):
    file = File(path, path.name, Options(), lambda _: None)
    assert READER.recognises(file)
    return file


def saved(tmp_path, text):
    (tmp_path / "spans").write_text(text)
    return opened(tmp_path / "spans")


def lines(*documents):
    return "\n".join(map(json.dumps, documents))


@pytest.mark.parametrize(
    "text",
    [lines(*map(export, SPANS)), json.dumps(export(*SPANS), indent=2), json.dumps([*map(export, SPANS)])],
    ids=["lines", "document", "list"],
)
def test_each_layout_gives_the_same_spans(tmp_path, text):
    assert list(READER.read(saved(tmp_path, text))) == SPANS


def test_what_is_left_out_is_counted(tmp_path):
    file = saved(tmp_path, lines(METRICS, {}, export(json_span(SPANS[0], spanId=""), *SPANS)))
    assert list(READER.read(file)) == SPANS
    assert (file.skipped.total(), list(file.first_skipped.values())) == (1, ["line 3"])
    assert file.notes == ["Left out exports of metrics: 1."]


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([METRICS], "export of metrics.*give an export of traces"),
        ([export(span("GET /", 0, 1))], "no request to a model.*--otlp-traces-endpoint"),
        ([export(json_span(SPANS[0], endTimeUnixNano="0"))], "line 1, because its start or end is missing"),
        ([export(*SPANS), {"resourceSpans": 1}], "line 2: not an OTLP trace export"),
        ([export(*SPANS), {"ttft": 1}], "line 2: not an OTLP export"),
    ],
)
def test_a_file_without_requests_says_what_to_do(tmp_path, documents, message):
    with pytest.raises(LaggardError, match=message):
        list(READER.read(saved(tmp_path, lines(*documents))))


def served(path):
    """Each request of a file of vLLM's spans, with its span."""
    return [(row, made) for made in READER.read(opened(path)) for row in read_trace([made], FlowRules()).requests]


@pytest.mark.parametrize(
    ("name", "count", "p99_ms"),
    [
        ("chunk64", 200, (34097.6, 34855.5, 33587.7)),
        ("chunk4096", 197, (8808.4, 9902.4, 8147.0)),
        ("long-outputs", 280, (38102.6, 63523.9, 36697.8)),
    ],
)
def test_published_spans_give_their_percentiles(shared, name, count, p99_ms):
    measured = [measure(row) for row, _ in served(shared / f"public/otlp/blis-codellama34b-{name}.jsonl.gz")]
    ours = [np.percentile([each[metric] for each in measured], 99) for metric in ("ttft", "e2e", "queue")]
    assert (len(measured), ours) == (count, pytest.approx(p99_ms, abs=0.06))


@pytest.mark.parametrize("name", ["cold_start", "frontend_stall", "mixed_async"])
def test_recorded_spans_give_the_recorded_requests(shared, name):
    folder = shared / "recordings" / name
    found = served(folder / "otlp.jsonl.gz")
    with gzip.open(folder / "requests.jsonl.gz") as requests:
        assert sorted(row.id for row, _ in found) == sorted(json.loads(line)["id"] for line in requests)
    own = {"ttft": "time_to_first_token", "queue": "time_in_queue", "decode": "time_in_model_decode"}
    for row, made in found:
        for metric, key in own.items():
            assert measure(row)[metric] == pytest.approx(made.attributes[f"gen_ai.latency.{key}"] * 1000, abs=1e-5)
