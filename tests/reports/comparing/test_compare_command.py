import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.cli.sides import parse_side
from laggard.errors import LaggardError
from laggard.records.summary import TimeRange
from laggard.reports.timings.gather import TimingsBuilder
from laggard.reports.timings.table import Limits
from tests.support.rows import request

HOUR = 3600 * 10**9
NOW = 1000 * HOUR


def write_log(path, *parts, latency="latency_ms"):
    """Each part is a replica's name and its usual latency: 600 requests, one a second."""
    random, lines = np.random.default_rng(0), [f"start_time,{latency},replica,tenant"]
    for replica, ms in parts:
        for each in ms * random.lognormal(0, 0.1, 600):
            lines.append(f"{1_772_323_200 + len(lines)},{each:.3f},{replica},secret-tenant")
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def fast(tmp_path):
    return write_log(tmp_path / "fast.csv", ("a", 100))


@pytest.fixture
def slow(tmp_path):
    return write_log(tmp_path / "slow,1.csv", ("a", 200))


def test_the_verdict_sets_the_exit_status_and_the_figures_are_the_reports(cli, fast, slow):
    worse, better = cli("compare", fast, slow, "--json"), cli("compare", slow, fast)
    assert (worse.code, worse.json()["verdict"], better.code) == (1, "worse", 0)
    assert better.out.startswith("Better: end-to-end P99 fell from")
    reported = cli("report", fast, "--json").json()["latency_ms"]["e2e"]
    assert [row["before_ms"] for row in worse.json()["metrics"]] == [reported[p] for p in ("p50", "p90", "p95", "p99")]


@pytest.mark.parametrize(
    "sides", [("replica=a", "replica=b"), ("..2026-03-01T00:10:00Z", "2026-03-01T00:10:01Z..2026-03-01T01:00:00Z")]
)
def test_one_file_is_split_by_a_filter_or_by_time(cli, tmp_path, sides):
    log = write_log(tmp_path / "both.csv", ("a", 100), ("b", 200))
    found = cli("compare", *(f"{log},{side}" for side in sides), "--json").json()
    assert (found["verdict"], found["after"]["requests"]) == ("worse", 600)


def test_a_column_flag_may_name_the_file_of_one_side(cli, tmp_path, fast):
    odd = write_log(tmp_path / "odd.csv", ("a", 200), latency="zzz")
    assert cli("compare", fast, odd, "--column", "odd.csv:e2e=zzz:ms").code == 1


def test_a_pinned_baseline_outlives_its_source_holds_no_text_and_stays_put(cli, fast, slow):
    direct = cli("compare", fast, slow, "--json").json()
    pinned = cli("compare", "--pin", "v1", fast, "--json").json()
    fast.unlink()
    assert cli("compare", "@v1", slow, "--json").json() == direct
    with gzip.open(pinned["path"]) as file:
        assert b"secret" not in file.read()
    again = cli("compare", "--pin", "v1", slow)
    assert again.code == 2
    assert "pinned already" in again.err


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda packed: packed.update(version=2), "another version"),
        (lambda packed: packed.update(format="other"), "not a baseline"),
        (lambda packed: packed["columns"]["e2e"].pop(), "damaged"),
        (lambda packed: packed["columns"].pop("ttft"), "damaged"),
        (lambda packed: packed.update(gap_rows=[600], gap_ms=[1], gap_times=[1]), "damaged"),
        (lambda packed: packed.update(outcomes={}), "damaged"),
        (lambda packed: packed.update(causes={"\x1b[2J": [1, 1]}), "damaged"),
    ],
)
def test_a_damaged_baseline_is_refused_in_one_line(cli, tmp_path, fast, damage, said):
    path = tmp_path / "main.baseline"
    cli("compare", "--pin", path, fast)
    packed = json.loads(gzip.decompress(path.read_bytes()))
    damage(packed)
    path.write_bytes(gzip.compress(json.dumps(packed).encode()))
    result = cli("compare", path, fast)
    assert result.code == 2
    assert said in result.err
    assert result.err.count("\n") == 1


@pytest.mark.parametrize(
    ("sides", "said"),
    [
        (["FILE"], "give two sides"),
        (["FILE", "FILE,replica=z"], "AFTER has no requests"),
        (["FILE", "replicas=a"], "no file and no filter"),
        (["FILE", "1h..2h"], "earlier time first"),
        (["FILE", "2026-13-01..1h"], "is not a time"),
        (["FILE", "FILE,"], "comma too many"),
        (["FILE", "../none.csv"], "no such file"),
        (["@none", "FILE"], "no such baseline"),
        (["@../up", "FILE"], "cannot name a baseline"),
        (["@v1,replica=a", "FILE"], "cannot be narrowed"),
        (["-", "-"], "only once"),
    ],
)
def test_a_bad_side_is_refused_with_the_fix(cli, fast, sides, said):
    result = cli("compare", *(side.replace("FILE", str(fast)) for side in sides))
    assert result.code == 2
    assert result.out == ""
    assert said in result.err


def test_terms_combine():
    side = parse_side("http://127.0.0.1:9,label.version=2,2h..1h,replica=a", NOW)
    assert (side.sources, side.time) == (["http://127.0.0.1:9"], TimeRange(NOW - 2 * HOUR, NOW - HOUR))
    assert side.selection.pairs() == {"replica": "a", "label.version": "2"}
    assert parse_side("1h", NOW).time == parse_side("1h..", NOW).time == TimeRange(NOW - HOUR)


@given(st.lists(st.sampled_from([*",.=@/-\0", "..", "1h", "now", "2026-03-01", "T03:00Z", "run", "shape", "label."])))
def test_any_side_is_read_or_refused(pieces):
    try:
        side = parse_side("".join(pieces), NOW)
    except LaggardError:
        return
    assert side.sources or side.time or side.run or side.selection.pairs()


def test_a_large_side_becomes_an_even_sample_in_time_order():
    builder = TimingsBuilder(Limits(requests=400, gaps=200))
    rows = [request(f"r{n}", NOW + n * 10**9, queue=n, gaps=(n, n)) for n in range(1, 2001)]
    for first in (1500, 0, 1000, 500):
        builder.add(*map(list, zip(*rows[first : first + 500], strict=True)))
    timings = builder.timings()
    assert timings.sample_note() == "an even sample of 400 of 2,000 requests"
    assert (np.diff(timings.column("start_ms")) > 0).all()
    assert np.median(timings.column("max_gap")) == pytest.approx(1000, rel=0.15)
    assert timings.gaps.ms.size == 200
    assert (timings.gaps.ms == timings.column("max_gap")[timings.gaps.row]).all()


def test_the_public_h100_run_is_worse_at_twice_the_rate(cli, shared):
    low, high = (shared / f"public/vllm-bench/dstack-h100x8-405b-{rate}qps.json.gz" for rate in (16, 32))
    assert [cli("compare", *pair, "--json").json()["verdict"] for pair in ((low, high), (high, low))] == [
        "worse",
        "better",
    ]


def test_the_injected_cause_is_the_one_that_grew(cli, shared):
    found = cli("compare", shared / "recordings/healthy", shared / "recordings/long_prefill", "--json").json()
    assert (found["verdict"], found["causes"][0]["cause"], found["causes"][0]["change"]) == (
        "worse",
        "prefill_stall",
        "grew",
    )
