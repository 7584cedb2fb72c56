"""What holds for the results of every load tool."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laggard.errors import LaggardError
from laggard.files.file import File, Options
from laggard.files.json_values import json_values
from laggard.files.load_tools import aiperf, bench_serving, guidellm, llmperf
from laggard.files.load_tools.results import note_failure
from laggard.records.own_figures import OnlySummary
from laggard.records.rows import Request
from tests.support.load_tools import LAYOUTS, figures, guidellm_benchmark, read, saved

READERS = [aiperf.READER, guidellm.READER, llmperf.READER, bench_serving.SGLANG, bench_serving.VLLM]


def file_of(folder, text):
    (folder / "f").write_text(text)
    return File(folder / "f", "f", Options(), lambda _: None)


@pytest.mark.parametrize("style", [{}, {"indent": 2, "sort_keys": True}])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_figures(tmp_path, layout, style):
    kind, values, longest_gap = LAYOUTS[layout]
    found = read(saved(tmp_path, *values, **style))
    assert [reader.name for reader in READERS if reader.recognises(found.file)] == [kind]
    completed = [request for request in found.requests if request.outcome == "completed"]
    assert {figures(request) for request in completed} == {(100, longest_gap, 150)}
    assert {(r.observer, *r.sources, r.prompt_tokens, r.output_tokens) for r in completed} == {
        ("client", "client", 7, 3)
    }
    assert len({request.id for request in found.requests}) == len(found.requests)
    assert [(t.id, t.end_ns) for t in found.traces] == [(r.id, r.end_ns) for r in completed if longest_gap]
    assert not found.file.skipped
    assert "secret" not in repr(found.rows)


@pytest.mark.parametrize(
    "text",
    [
        '{"ttft": 0.1, "itls": [0.1], "errors": "", "completed": true}',
        '{"metadata": {"team": "a"}, "metrics": {"latency_ms": 5}}',
        '{"latency_ms": 5, "body": {"ttfts": []}, "text": "\\"ttfts\\": []"}',
        '{"benchmarks": [{"name": "sort", "real_time": 3}]}',
        '[{"ttft_s": 0.1, "end_to_end_latency_s": 1}]',
        "ttfts,itls,completed\n1,2,3\n",
    ],
)
def test_other_files_are_not_claimed(tmp_path, text):
    assert not any(reader.recognises(file_of(tmp_path, text)) for reader in READERS)


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ('{"completed": 5, "request_throughput": 1, "tokenizer_id": "m"}', "--save-detailed"),
        (",date,tokenizer_id,completed,request_throughput,p99_ttft_ms\n0,1,m,5,1,9\n", "run=N.json"),
        ('{"completed": 5, "request_throughput": 1, "median_e2e_latency_ms": 1}\n' * 2, "--output-details"),
        ('{"aiperf_version": "0.8.0"}', "profile_export.jsonl"),
        ('{"records": {}, "input_config": {}, "error_summary": []}', "--export-level records"),
        ("Metric,avg,min,max\nRequest Latency (ms),1,1,1\nRequest Count,5\n", "profile_export.jsonl"),
        ('{"metadata": {"request_start_ns": 1}, "start_perf_ns": 1, "responses": []}', "profile_export.jsonl"),
        (json.dumps({"benchmarks": [guidellm_benchmark([], request_totals={"successful": 9})]}), "--sample-requests"),
        ("Type,Run Id,Id,Name,Start Time,End Time\n", "benchmarks.json"),
        ('{"results_num_completed_requests": 5, "results_ttft_s_mean": 1}', "_individual_responses.json"),
    ],
)
def test_a_summary_says_how_to_save_the_detail(tmp_path, text, fix):
    with pytest.raises(OnlySummary, match=fix):
        read(file_of(tmp_path, text).path)


@pytest.mark.parametrize(
    ("text", "status", "reason"),
    [
        ("Bad Request", 400, "error"),
        ('Too Many Requests: {"message": "secret"}', 429, "error"),
        ("Server error '503 Service Unavailable' for url 'http://secret'", 503, "error"),
        ("OSError: secret\n\nTraceback:\n  File x\naiohttp.ClientPayloadError: secret\n", None, "ClientPayloadError"),
        ("ReadTimeout('secret')", None, "ReadTimeout"),
        ("Never received a valid chunk to calculate TTFT.", None, "no output"),
        ("Gone with the secret", None, "error"),
    ],
)
def test_a_failure_keeps_its_class_and_none_of_its_text(text, status, reason):
    note_failure(request := Request("a", 0, 1), text)
    assert (request.outcome, request.http_status, request.finish_reason) == ("failed", status, reason)


def test_documents_in_a_row_come_with_their_lines(tmp_path):
    file = file_of(tmp_path, '{\n"a": 1\n}\n\n{\n"a": Infinity\n}{"a": 3}\n')
    assert list(json_values(file)) == [(1, {"a": 1}), (5, {"a": float("inf")}), (7, {"a": 3})]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1}\n\n{"a": ', "f, line 3: cut off"),
        ('{\n\n"a": 1,\n"b": "c', "f, line 4: cut off"),
        ("[" * 100_000, "nested too deeply"),
        ("[NaN, " + "1" * 5000 + "]", "thousands of digits"),
    ],
    ids=["lines", "document", "deep", "long number"],
)
def test_broken_json_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(LaggardError, match=message):
        list(json_values(file_of(tmp_path, text)))


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ()):
        yield value, key
        yield from places(inner)


JUNK = [None, True, -1, 0, 1e300, 10**30, 5e9, float("nan"), float("inf"), "", "x" * 300, "\ud800", [], [[]], {}]


@settings(max_examples=400)
@given(st.sampled_from(sorted(LAYOUTS)), st.sampled_from(JUNK), st.data())
def test_a_wrong_value_anywhere_never_crashes_or_makes_a_bad_row(layout, junk, data):
    values = json.loads(json.dumps(LAYOUTS[layout][1]))
    holder, key = data.draw(st.sampled_from(list(places(values))))
    holder[key] = junk
    with tempfile.TemporaryDirectory() as folder, suppress(LaggardError):
        found = read(saved(Path(folder), *values))
        assert all(found.file.is_sound(row, "") for row in found.rows)
