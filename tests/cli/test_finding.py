"""A request is found by whatever a person has of it, and a time may be typed as on a clock."""

import json
import time
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest

from laggard.cli import explain
from laggard.collector.api.routes import QUESTIONS, Call
from laggard.diagnosis import diagnose
from laggard.errors import LaggardError
from laggard.files.recording.write import write_recording
from laggard.records.rows import TABLES, Records
from laggard.records.summary import TimeRange
from laggard.runtime.units import typed_time
from tests.support.collecting import send
from tests.support.engine_model import ns
from tests.support.rows import request

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
IDS = {"cmpl-order-17": "", "chatcmpl-order-170": "", "cmpl-8061368681ce": TRACE, "cmpl-80ffffffffff": TRACE}


@pytest.fixture(scope="module")
def folder(database, tmp_path_factory):
    rows = [request(name, ns(n * 60_000), 5 + n, replica="a", trace_id=IDS[name])[0] for n, name in enumerate(IDS)]
    records = Records(rows, list(diagnose(Records(rows))))
    send(database, *rows, verdicts=records.verdicts)
    path = tmp_path_factory.mktemp("finding") / "run"
    write_recording(
        path,
        lambda table, time: [row for row in getattr(records, table) if time.holds(getattr(row, TABLES[table].time))],
        TimeRange(),
    )
    return path


def asked(database, route, **query):
    return json.loads(msgspec.json.encode(QUESTIONS[route](Call(database, {key: str(query[key]) for key in query}))))


@pytest.fixture(params=["files", "collector"])
def explained(request, folder, database, cli, monkeypatch):
    if request.param == "files":
        return partial(cli, "explain", folder)
    client = SimpleNamespace(get=partial(asked, database), now_ns=time.time_ns)
    monkeypatch.setattr(explain, "collector_of", lambda _: client)
    return partial(cli, "explain")


@pytest.mark.parametrize(
    ("given", "ids"),
    [
        ("order-17", ["cmpl-order-17"]),
        ("order-170", ["chatcmpl-order-170"]),
        ("cmpl-80613…", ["cmpl-8061368681ce"]),
        ("cmpl-80…81ce", ["cmpl-8061368681ce"]),
        (f"00-{TRACE.upper()}-00f067aa0ba902b7-01", ["cmpl-80ffffffffff", "cmpl-8061368681ce"]),
    ],
)
def test_by_header_start_or_trace(explained, given, ids):
    assert [json.loads(line)["id"] for line in explained("--id", given, "--json").out.splitlines()] == ids


def test_an_ambiguous_start_lists_its_matches_and_a_short_one_finds_nothing(explained):
    assert "such as chatcmpl-order-170, cmpl-order-17; give more" in explained("--id", "order").err
    assert "no request has that id" in explained("--id", "cmpl-8").err


def test_explain_gives_the_time_the_replica_and_the_first_token(explained):
    title = explained("--id", "order-17").out.splitlines()[0]
    assert title == "cmpl-order-17 · began 2023-11-14 22:13:20 UTC · replica a · TTFT 27.0 ms"


def test_the_request_route_gives_a_traces_slowest_call(database, folder):
    assert asked(database, "request", id=TRACE)["id"] == "cmpl-80ffffffffff"


def test_a_time_of_day_is_on_the_files_own_day_and_its_zone_is_said(cli, folder):
    done = cli("report", folder, "--start", "7:14", "--end", "07:16", "--time-zone", "Asia/Tokyo", "--json")
    assert done.json()["requests"] == 2
    assert "taking 7:14 as 2023-11-15 07:14:00 JST (22:14:00 UTC)" in done.err


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("22:13 utc", "2023-11-14T22:13:00+00:00"),
        ("22:14Z", "2023-11-13T22:14:00+00:00"),
        ("03:57:10+09:00", "2023-11-15T03:57:10+09:00"),
    ],
)
def test_a_time_of_day_is_the_latest_up_to_now(text, meant):
    assert typed_time(text, ns(0)).isoformat() == meant


@pytest.mark.parametrize("text", ["", "3", "25:00", "1:", "yesterday", "0001-01-01"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(LaggardError, match="write it like 03:57"):
        typed_time(text, ns(0))
