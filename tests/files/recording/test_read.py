import gzip
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.errors import LaggardError
from laggard.files.recording import read
from laggard.files.recording.read import read_recordings
from laggard.files.recording.write import write_recording
from laggard.records.rows import TABLES, Records, Request, Step, Wait
from laggard.records.summary import TimeRange
from laggard.reports.of_files.summary import summarize
from laggard.reports.report import build_report

T = 1_700_000_000_000_000_001
MS = 1_000_000
REQUEST = {"id": "a", "tenant": "café", "client_send": T, "client_done": T + 50 * MS, "output_tokens": 2}
REQUEST |= {"client_chunks": [T + 5 * MS, T + 20 * MS, T + 45 * MS], "chunk_tokens": [0, 1, 1]}
CLEAN = f"{json.dumps(REQUEST, ensure_ascii=False)}\n{json.dumps(REQUEST | {'id': 'b', 'finish_reason': 'abort'})}\n"


def folder_with(path, requests, meta='{"format": 1}', **more):
    path.mkdir(exist_ok=True)
    (path / "meta.json").write_text(meta)
    (path / "requests.jsonl").write_bytes(requests if isinstance(requests, bytes) else requests.encode())
    for table, row in more.items():
        (path / f"{table}.jsonl").write_text(json.dumps(row))
    return path


def test_client_times_alone_give_latency_and_no_phases(tmp_path, cli):
    report = cli("report", folder_with(tmp_path, CLEAN), "--json").json()
    assert (report["requests"], report["cancelled"], report["ranks"]) == (1, 1, [])
    assert {name: figures["p50"] for name, figures in report["latency_ms"].items()} == {
        "ttft": 20,
        "itl": 25,
        "tpot": 30,
        "max_gap": 25,
        "e2e": 50,
    }
    assert report["latency_ms"]["e2e"]["too_few"] == ["p50", "p90", "p95", "p99", "p99.9"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["meta.json", "requests.jsonl"]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.strip().encode(),
        gzip.compress(CLEAN.encode()),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "no final newline", "gzip by content"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    clean = read_recordings([folder_with(tmp_path / "clean", CLEAN)])
    assert read_recordings([folder_with(tmp_path / "saved", saved)]) == clean
    assert read_recordings([tmp_path / "clean", tmp_path / "saved"]) == clean


@pytest.mark.parametrize(
    ("requests", "cause"),
    [
        (CLEAN[:-20], "requests.jsonl, line 2: torn or not JSON"),
        (gzip.compress(CLEAN.encode())[:-12], "cut off or damaged"),
        (CLEAN.encode("latin-1"), "save it as UTF-8"),
        ("[1]", "line 1: not a JSON object"),
        ("[" * 100_000, "line 1: nested too deeply"),
        ('{"id": "a"}', "none of `client_send`"),
        (json.dumps(REQUEST | {"client_send": T // 10**6}), "not whole epoch nanoseconds"),
        (json.dumps(REQUEST | {"arrival": float(T)}), "`arrival` is .* not whole epoch nanoseconds"),
        (json.dumps(REQUEST | {"client_done": T - 1}), "ends before it starts"),
        (json.dumps(REQUEST | {"client_chunks": [T + 2, T + 1, T]}), "run backwards"),
        (json.dumps(REQUEST | {"prompt_tokens": -4}), "prompt_tokens"),
    ],
    ids=range(11),
)
def test_a_broken_file_is_named_with_its_line_and_cause(tmp_path, requests, cause):
    with pytest.raises(LaggardError, match=cause):
        read_recordings([folder_with(tmp_path, requests)])


def test_limits_and_newer_formats_are_refused(tmp_path, monkeypatch):
    with pytest.raises(LaggardError, match="upgrade Laggard"):
        read_recordings([folder_with(tmp_path, CLEAN, meta='{"format": 2}')])
    monkeypatch.setattr(read, "MAX_LINE_CHARS", 100)
    with pytest.raises(LaggardError, match="line 1: over"):
        read_recordings([folder_with(tmp_path, CLEAN)])


def test_a_key_on_the_command_line_is_not_kept(tmp_path):
    flags = ["--api-key", "12345", "--hf-token=hf_x", "--max-num-seqs=8", "--enforce-eager", "--dtype", "auto"]
    engine, _ = read_recordings([folder_with(tmp_path, CLEAN, meta=json.dumps({"flags": flags}))]).processes
    assert engine.settings == {"--max-num-seqs": "8", "--enforce-eager": "true"}


@pytest.mark.parametrize("ready", [17 * 10**17, str(17 * 10**17), 17e17])
def test_the_engines_start_is_read_however_its_number_is_written(tmp_path, ready):
    engine, _ = read_recordings([folder_with(tmp_path, CLEAN, meta=json.dumps({"engine_ready": ready}))]).processes
    assert engine.started_ns == 17 * 10**17


STEP = {"step": 1, "start": T, "end": T + MS, "batch": [{"id": "a", "decode": 1}], "emitted": ["a"], "preempted": []}
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.sampled_from([T, T + MS, 0.5]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["id", "decode"]), inner),
)


@given(st.sampled_from([*REQUEST, *STEP, "engine_id", "outcome", "gap_bins", "first_token", "labels"]), values)
def test_any_value_in_any_field_gives_a_report_or_a_clear_error(key, value):
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder_with(Path(scratch), json.dumps(REQUEST | {key: value}), steps=STEP | {key: value})
        try:
            report = build_report(summarize(read_recordings([folder]), TimeRange()))
        except LaggardError as error:
            assert ", line 1: " in str(error)
        else:
            assert all(figures["p50"] >= 0 for figures in report["latency_ms"].values())


def test_waits_name_a_request_as_the_steps_do_and_both_come_back_whole(tmp_path):
    why = {"deferred": 1, "stopped_by": "kv_cache", "blocked": "e", "drafted": 4, "accepted": 2}
    asks = {"adapter": "lora", "n": 1, "sampling": ["logprobs"], "logprobs": 0, "stream_interval": 5}
    records = Records(
        requests=[Request("a", T, T + 50 * MS, engine_ids=["e"], **asks)],
        steps=[Step(1, T, T + MS, full=True, **why)],
        waits=[Wait("e", "adapter", T, T + MS, subject="lora")],
    )

    def rows(table, time):
        return [row for row in getattr(records, table) if time.holds(getattr(row, TABLES[table].time))]

    write_recording(tmp_path, rows, TimeRange(T, T + 60 * MS))
    step, wait = (json.loads(gzip.decompress((tmp_path / f"{n}.jsonl.gz").read_bytes())) for n in ("steps", "waits"))
    assert step["blocked"] == wait["sequence"] == "a"
    again = read_recordings([tmp_path])
    assert (again.requests, again.steps, again.waits) == (records.requests, records.steps, records.waits)


def test_one_chunk_beside_a_longest_gap_is_read(tmp_path):
    line = REQUEST | {"client_chunks": [T + 45 * MS], "chunk_tokens": [2], "max_gap_end": T + 20 * MS}
    [request] = read_recordings([folder_with(tmp_path, json.dumps(line))]).requests
    assert (request.first_chunk_tokens, request.max_gap_tokens) == (2, None)
