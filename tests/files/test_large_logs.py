import json
import random
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.diagnosis import blocks
from laggard.diagnosis.columns import Columns, in_time_order
from laggard.files import load
from laggard.files.file import File, Options
from laggard.files.logs import request_log
from laggard.records.latency import first_output_ns, measure
from laggard.records.legs import has_legs
from laggard.records.rows import INSTANTS, UNTIMED, Request
from laggard.reports import sample
from laggard.reports.of_files import columns
from laggard.reports.of_files.columns import Column, Scratch
from laggard.reports.of_files.tallies import _have_phases, requests_over_time
from laggard.runtime.measuring import measure_all
from laggard.sources.spans import Kind
from tests.support.spans import export, span, vllm_span

NUMBERS = st.floats(0, 1e12) | st.sampled_from([0.0, -0.0, 1.5, float("nan")])


@given(st.lists(st.lists(NUMBERS, max_size=30), max_size=4), st.floats(0, 1), st.sampled_from([1, 50]))
def test_percentiles_over_pieces_are_numpys(pieces, level, times):
    pieces.append([7.0])
    with Scratch() as scratch, patch.object(columns, "MIN_PIECE", 10):
        column = Column(scratch)
        pieces = [np.outer(piece, np.arange(times) % 7 + 1).ravel() for piece in pieces]
        for piece in pieces:
            column.add(piece)
        expected = np.nanquantile(np.concatenate(pieces), [0, level, 1])
        assert column.quantiles([0, level, 1]) == pytest.approx(expected, rel=1e-9, abs=1e-3)


@given(
    st.dictionaries(st.sampled_from([*INSTANTS[2:], "max_gap_ns", "collective_ns"]), st.integers(0, 120), max_size=2),
    st.fixed_dictionaries(
        {
            "first_chunk_ns": st.none() | st.integers(0, 120),
            "output_tokens": st.none() | st.integers(0, 3),
            "observer": st.sampled_from(["client", "server"]),
        },
        optional={"engine_ids": st.just(["a", "b"]), "finish_reason": st.just(UNTIMED), "http_status": st.just(200)},
    ),
)
def test_many_requests_are_measured_as_each_alone_is(marks, others):
    request = Request("r", 10, 100, **(others | marks))
    both = Columns.of([Request("other", 0, 5), request])
    found = measure_all(both, _have_phases(both))
    assert {name: ms[1] for name, ms in found.items() if ms[1] >= 0} == {
        name: ms for name, ms in measure(request).items() if ms is not None
    }


def test_a_timeline_is_exact_over_pieces():
    pieces = [np.array([[0, 1e9], [10, 7], [1, np.nan]]), np.array([[5e8], [30], [np.nan]])]
    with Scratch() as scratch:
        points = requests_over_time(pieces, scratch)["points"]
    assert [(each["requests"], each["e2e_p50_ms"], each["ttft_p99_ms"]) for each in points] == [
        (2, 20, 1),
        (1, 7, None),
    ]


def test_a_sample_keeps_the_slowest_and_stands_for_all():
    rng = np.random.default_rng(0)
    e2e, ttft = rng.lognormal(5, 1, 50_000), rng.lognormal(2, 1, 50_000)
    weights = sample.reweighted([e2e, ttft], np.ones(e2e.size), 100)
    assert weights.sum() == e2e.size
    assert np.count_nonzero(weights) < 1500
    assert (weights[np.argsort(e2e)[-100:]] == 1).all()
    assert (weights[np.argsort(ttft)[-100:]] == 1).all()
    assert np.average(e2e, weights=weights) == pytest.approx(e2e.mean(), rel=0.02)
    again = sample.reweighted([e2e[weights > 0]], weights[weights > 0], 30)
    assert again.sum() == e2e.size
    assert np.average(e2e[weights > 0], weights=again) == pytest.approx(e2e.mean(), rel=0.05)


@pytest.fixture
def log(tmp_path):
    rng, lines = random.Random(0), ["request_id,run,start_time,latency_ms,ttft_ms,prompt_tokens,output_tokens"]
    for n in range(600):
        ttft = rng.lognormvariate(4, 1)
        lines.append(f"r{n},{'ab'[n % 2]},{1770000000 + n},{ttft + 500:.3f},{ttft:.3f},{rng.choice((20, 900))},50")
    (path := tmp_path / "log.csv").write_text("\n".join(lines))
    return path


@pytest.fixture
def small_blocks(monkeypatch):
    def shrink():
        monkeypatch.setattr(load, "BLOCK_ROWS", 250)
        monkeypatch.setattr(load, "MAX_JOINED_ROWS", 250)
        monkeypatch.setattr(columns, "IN_MEMORY_BYTES", 1000)
        monkeypatch.setattr(sample, "ALL_UP_TO", 50)
        monkeypatch.setattr(sample, "SLOWEST_KEPT", 20)

    return shrink


def test_a_log_read_in_blocks_gives_the_same_figures(cli, log, small_blocks):
    def figures(report):
        return [report[key] for key in ("requests", "first_ns", "last_ns", "latency_ms", "shapes")]

    whole = cli("report", log, "--json").json()
    small_blocks()
    split = cli("report", log, "--json").json()
    assert whole["tail"]["sampled"] is False
    assert split["tail"]["sampled"] is True
    assert list(map(figures, [split, *split["runs"]])) == list(map(figures, [whole, *whole["runs"]]))
    assert [each["id"] for each in split["slowest"]] == [each["id"] for each in whole["slowest"]]


def test_only_blocks_that_differ_or_hold_the_slowest_are_diagnosed(cli, tmp_path, small_blocks, monkeypatch):
    # Block 5 goes far beyond the slowest so far. Block 6 barely does, and so its verdict waits for the end.
    outliers = {1: 5001, 2: 5002, 3: 5003, 4: 5004, 5: 5005, 1300: 9000, 1600: 5010}

    def latency_ms(n):
        block = n // 250
        return outliers.get(n) or (100 + n % 50) * (3 if block == 3 else 1)

    rows = "".join(f"{n // 250}-{n},{1770000000 + n * 10},{latency_ms(n)}\n" for n in range(2000))
    (log := tmp_path / "log.csv").write_text("id,start,latency_ms\n" + rows)
    diagnosed, diagnose = [], blocks.diagnose
    monkeypatch.setattr(
        blocks, "diagnose", lambda block, own, _: diagnosed.append(own[0].id[0]) or diagnose(block, own)
    )
    small_blocks()
    report = cli("report", log, "--json").json()
    assert diagnosed == ["0", "1", "3", "4", "5", "6"]
    assert [each["id"] for each in report["slowest"]] == ["5-1300", "6-1600", "0-5"]
    assert all(each["main_cause"] for each in report["slowest"])
    assert not any("no verdict" in line for line in report["not_visible"])


def test_explain_looks_through_every_block(cli, log, small_blocks):
    def ids(*flags):
        return [json.loads(line)["id"] for line in cli("explain", log, "--json", *flags).out.splitlines()]

    whole = ids("--slowest", 7)
    small_blocks()
    assert ids("--slowest", 7) == whole
    assert ids("--id", "r599") == ["r599"]


def test_two_exports_of_a_log_overlap_in_different_blocks(cli, log, small_blocks, tmp_path):
    header, *rows = log.read_text().splitlines()
    for name, own in (("early", rows[:450]), ("late", rows[50:])):
        (tmp_path / name).write_text("\n".join([header, *own]))
    small_blocks()
    report = cli("report", tmp_path / "early", tmp_path / "late", "--json").json()
    assert (report["requests"], report["skipped"]) == (600, 400)


@pytest.mark.parametrize("shares_a_trace", [True, False])
def test_an_applications_and_an_engines_spans_join_across_blocks(cli, small_blocks, tmp_path, shares_a_trace):
    def moved(made, n, trace):
        return replace(
            made, trace_id=f"{trace:032x}", start_ns=made.start_ns + n * 10**8, end_ns=made.end_ns + n * 10**8
        )

    sides = {"app": [], "engine": []}
    for n in range(1, 301):
        said = {"gen_ai.operation.name": "chat", "gen_ai.response.id": f"chatcmpl-{n:012}"}
        call = span("chat", -250, 1010, attributes=said, kind=Kind.CLIENT)
        served = vllm_span(f"chatcmpl-{n:012}", call if shares_a_trace else None)
        sides["app"].append(moved(call, n, n))
        sides["engine"].append(moved(served, n, n if shares_a_trace else n + 1000))
    for name, spans in sides.items():
        (tmp_path / name).write_text(json.dumps(export(*spans)))
    small_blocks()
    figures = cli("report", tmp_path / "app", tmp_path / "engine", "--json").json()["latency_ms"]
    assert (figures["e2e"]["count"], figures["queue"]["count"], figures["e2e"]["p50"]) == (300, 300, 1260)


def test_too_much_to_join_is_refused_with_the_limit(cli, log, small_blocks, tmp_path):
    (other := tmp_path / "bench.json").write_text(json.dumps({"ttfts": [0.1], "itls": [[0.1]], "output_lens": [2]}))
    small_blocks()
    done = cli("report", other, log)
    assert done.code == 2
    assert "joined up to 250 rows" in done.err


def test_a_logs_columns_are_those_of_its_requests(tmp_path):
    (path := tmp_path / "log.csv").write_text(
        "request_id,start_time,latency_ms,ttft_ms,output_tokens,status,model\n"
        "z,1770000000,900,50,7,200,a\nn/a,1770000001,800,,,500,b\n y ,1770000000,900,60,0,200,\n"
    )
    [batch] = request_log.READER.read(File(path, "log", Options(), lambda _: None))
    logged = in_time_order(Columns.joined(batch[2:], batch[:2]))
    requests = list(logged[:1]) + list(logged[1:])
    assert [each.id.rpartition("-")[2] for each in requests] == ["y", "z", "3"]
    for kind, names in {
        "int": ["end_ns", "first_chunk_ns", "output_tokens", "http_status", "queued_ns", first_output_ns, has_legs],
        "float": ["output_tokens", "first_chunk_ns", "max_gap_ns"],
        "key": ["id", "model", "outcome", "clock"],
        "object": ["id", "model", "output_tokens"],
        "count": ["sources", "sequences"],
    }.items():
        for name in names:
            np.testing.assert_array_equal(logged.column(kind, name), Columns.of(requests).column(kind, name), str(name))
