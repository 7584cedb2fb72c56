import json
from pathlib import Path

import pytest

from laggard.errors import LaggardError
from laggard.files.tables.columns import FIELDS, check_fields
from laggard.records.rows import MAX_LABEL_CHARS, RUN
from tests.support.logs import figures, read_log

T = 1_777_515_794


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_an_nginx_log_is_in_seconds_and_stamped_at_the_end(tmp_path):
    entry = {"time_local": "30/Apr/2026:04:23:14 +0200", "request_time": "1.500", "status": "200"}
    entry["request"] = "POST /v1/completions?key=secret HTTP/1.1"
    rows, file = read_log(tmp_path, lines(entry, entry | {"status": "499"}, entry | {"status": "502"}))
    assert (rows[0].end_ns, figures(rows)[0], rows[0].route) == (T * 10**9, 1500, "/v1/completions")
    assert [(row.outcome, row.http_status) for row in rows] == [("completed", 200), ("cancelled", 499), ("failed", 502)]
    assert "e2e from `request_time` (s, as in nginx)" in file.notes[0]
    assert "Took `time_local` as the end" in file.notes[1]


def test_an_envoy_log_is_in_milliseconds(tmp_path):
    entry = {"start_time": "2026-04-30T02:23:14.000Z", "duration": 250, "response_code": 200, "response_flags": "-"}
    rows, _ = read_log(tmp_path, lines(entry, entry | {"response_code": 0, "response_flags": "DC"}))
    assert (figures(rows), [row.outcome for row in rows]) == ([250, 250], ["completed", "cancelled"])


def test_a_latency_that_disagrees_with_start_and_end_is_not_used(tmp_path):
    entry = {"startTime": T + 0.1, "completionStartTime": T + 0.9, "endTime": T + 1.35, "response_time": 0.8}
    rows, file = read_log(tmp_path, lines(entry, entry))
    assert (figures(rows), figures(rows, "ttft")) == ([1250] * 2, [800] * 2)
    assert any("`response_time` does not agree" in note for note in file.notes)


def test_nested_keys_are_found_in_lines_and_in_arrays(tmp_path):
    usage = {"prompt_tokens": 9, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 8}}
    entries = [{"id": name, "ts": T, "user": {"id": "u"}, "usage": usage, "timing": {"x": 2}} for name in "ab"]
    for text in (lines(*entries), json.dumps(entries, indent=1), json.dumps({"requests": entries})):
        (row, _), _ = read_log(tmp_path, text, e2e="Timing.X:s")
        assert (row.id, row.tenant, row.prompt_tokens, row.output_tokens, row.cached_tokens) == ("a", "u", 9, 4, 8)
        assert (row.end_ns, row.observer, row.sources, row.clock) == ((T + 2) * 10**9, "client", ["client"], "epoch")


def test_an_error_first_seen_late_counts_and_its_text_is_not_kept(tmp_path):
    good = [{"latency_ms": 5}] * 1501
    rows, file = read_log(tmp_path, lines(*good, {"error": {"detail": "secret prompt"}}, *good))
    assert [at for at, row in enumerate(rows) if row.outcome == "failed"] == [1501]
    assert "secret" not in repr((rows[1501], file.notes))


@pytest.mark.parametrize(
    ("text", "clock"),
    [
        (f"start,end\n{T}.25,{T + 1}.75\n", "epoch"),
        (f"start,end\n{T}250000000,{T + 1}750000000\n", "epoch"),
        (f"start,end,latency\n{T},{T + 1},1500\n", "epoch"),
        ("request_time,response_time\n2026-04-30T02:23:14.25Z,2026-04-30T02:23:15.75Z\n", "epoch"),
        ("start_ms,end_ms\n250,1750\n", "relative"),
        ("start,end,e2e_ms\n3.25,4.75,1500\n", "relative"),
        ("timestamp,latency\n17,1.5s\n", "none"),
        ("LATENCYMS\n1500\n", "none"),
        ("ttft_s,decode_ms\n0.5,1000\n", "none"),
    ],
)
def test_a_latency_is_found_however_it_is_told(tmp_path, text, clock):
    rows, _ = read_log(tmp_path, text)
    assert (figures(rows), rows[0].clock) == ([1500], clock)


@pytest.mark.parametrize(
    "columns",
    [
        {"ttft_s": 0.5, "itls_ms": [100, 900]},
        {"chunk_times_s": [0.5, 0.6, 1.5]},
        {"start": T, "chunk_times": [T + 0.5, T + 0.6, T + 1.5]},
        {"start_s": 70, "chunk_times_s": [70.5, 70.6, 71.5]},
    ],
)
def test_gaps_and_chunk_times_give_a_trace(tmp_path, columns):
    (request, trace), _ = read_log(tmp_path, lines(columns))
    assert [figures([request], metric) for metric in ("ttft", "max_gap", "e2e")] == [[500], [900], [1500]]
    assert (trace.id, trace.end_ns, len(trace.chunk_ns)) == (request.id, request.end_ns, 3)


@pytest.mark.parametrize(
    "given", [("queue",), ("prefill",), ("decode",), ("queue", "decode"), ("queue", "prefill", "decode")]
)
def test_phases_come_back_as_given(tmp_path, given):
    lengths = {"queue": 100, "prefill": 200, "decode": 600}
    rows, _ = read_log(tmp_path, lines({"e2e_ms": 1000, "ttft_ms": 350} | {f"{key}_ms": lengths[key] for key in given}))
    assert [figures(rows, phase) for phase in given] == [[lengths[phase]] for phase in given]
    if len(given) == 1:
        assert [figures(rows, phase) for phase in {*lengths, "frontend"} - {*given}] == [[None]] * 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,latency,ttft\na,1.5,0.2\n", "log, line 2: the unit .*--column e2e=latency:UNIT --column ttft=ttft:UNIT"),
        ("start,end\n3.25,4.75\n", "line 2: the unit .*--column start=start:UNIT"),
        ("TIMESTAMP,ContextTokens\n2023-11-16 18:17:03.97,4808\n", "no latency .*TIMESTAMP, ContextTokens"),
        ("time,temperature,lat\n1777515794,0.7,5\n", "no latency"),
        (f"1,{T}.5,{T}.9\n", "no header, so they go by number"),
        ("latency_ms,status\n5,0\n6,1\n", "line 2: .*--column success=status"),
    ],
    ids=range(6),
)
def test_nothing_is_guessed(tmp_path, text, cause):
    with pytest.raises(LaggardError, match=cause):
        read_log(tmp_path, text)


def test_flags_settle_what_the_file_does_not(tmp_path):
    text = "When,Took (total),status,queue\n03/04/2026 10:00:01,1.5,1,7\n"
    (row,), _ = read_log(tmp_path, text, end="when:mdy", e2e_s="took (total)", error="status", queue="none")
    assert (row.end_ns, figures([row]), row.outcome) == (1_772_618_401 * 10**9, [1500], "failed")
    with pytest.raises(LaggardError, match="--column ttft=tft names no column"):
        read_log(tmp_path, "latency_ms\n5\n", ttft="tft")


def test_an_unknown_field_is_refused_with_the_nearest():
    check_fields(["ttft_ms", "e2e", "latency", "sm_clock_mhz", "power_w", "power", "time"])
    with pytest.raises(LaggardError, match="did you mean 'output_tokens'"):
        check_fields(["ouptut_tokens"])


def test_the_manual_lists_every_field():
    page = (Path(__file__).parents[2] / "docs/reference/file-formats.md").read_text()
    assert [field for field in FIELDS if f"`{field}`" not in page] == []


def test_bad_times_never_reach_a_percentile_but_a_failure_is_still_counted(tmp_path):
    bad = "".join(f"{e2e},{ttft},ok\n" for e2e, ttft in [("NaN", 1), (-5, 1), (1e12, 1), ("", 1), (5, 90), (5, -1)])
    rows, file = read_log(tmp_path, f"e2e_ms,ttft_ms,status\n5,0,ok\n{bad},-1,timeout\n")
    assert [row.outcome for row in rows] == ["completed", "completed", "failed"]
    assert (figures(rows, "ttft"), file.skipped.total()) == ([None] * 3, 5)
    assert "Values in `ttft_ms` that are not times, and were left unmeasured: 1." in file.notes


def test_runs_stay_apart_warm_up_is_left_out_and_labels_are_cut(tmp_path):
    rows, file = read_log(tmp_path, f"run,phase,e2e_ms,model\na,warmup,900,m\na,test,5,{'m' * 999}\nb,test,6,m\n")
    assert [(row.labels[RUN], len(row.model)) for row in rows] == [("a", MAX_LABEL_CHARS), ("b", 1)]
    assert [row.id for row in rows] == [f"{file.content_hash}-3", f"{file.content_hash}-4"]
    assert "Warm-up rows left out: 1." in file.notes


def test_public_arrival_traces_have_no_latency(cli, shared):
    for path in (shared / "public/arrivals").iterdir():
        result = cli("report", path)
        assert result.code == 2
        assert "no latency" in result.err
