"""Restarts, and changes of flags, version and labels."""

import json

import pytest

from laggard.alerts.judgements import Trouble
from laggard.alerts.why import AlertMaker
from laggard.collector.api.routes import QUESTIONS, Call
from laggard.files.recording.write import write_recording
from laggard.records.rows import TABLES, Process, Records
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import SECOND
from laggard.reports import stored
from laggard.reports.changes import around_last, changes_in
from laggard.reports.of_files.engines import LifeTally
from tests.support.collecting import send
from tests.support.recordings import write_lines
from tests.support.rows import NOW, request

T0 = NOW - 7200 * SECOND
SEQS = "--max-num-seqs"


def at(seconds):
    return T0 + seconds * SECOND


def engine(since, until, replica="a", seqs=8, pid=1, names=("api", "engine"), **facts):
    """A row every 10 s from each process. In a container, every start has the same pids."""
    facts = {"started_ns": at(since - 20), "version": "1", "model": "m", **facts}
    return [
        Process(at(t), name, replica, pid=pid + n, settings={SEQS: str(seqs)} if name == "engine" else {}, **facts)
        for t in range(since, until, 10)
        for n, name in enumerate(names)
    ]


def changes(*engines, selection=Selection()):  # noqa: B008
    tally = LifeTally()
    tally.add(sorted((row for rows in engines for row in rows), key=lambda row: row.t_ns))
    return changes_in(tally.lives(), TimeRange(), selection)


def told(*engines):
    return [change["sentence"] for change in changes(*engines)]


def test_a_restart_is_one_change_with_all_that_differs():
    before, after = engine(0, 300, labels={"tag": "x"}), engine(400, 700, seqs=32, version="2", labels={"tag": "y"})
    [change] = changes(before, after)
    assert change["sentence"] == f"Replica a restarted: version 1 → 2, {SEQS} 8 → 32 and label.tag x → y"
    assert change["t_ns"] == at(400)


def test_each_restart_of_a_crash_loop_is_told():
    assert told(*(engine(n * 100, n * 100 + 50) for n in range(3))) == ["Replica a restarted"] * 2


def test_what_only_looks_like_a_change_is_none():
    late_setting = engine(0, 100)
    late_setting[1].settings = {}
    assert told(late_setting) == []
    assert told(engine(0, 100, names=("api", "engine", "engine"))) == [], "data-parallel engines"
    assert told(engine(0, 100), engine(100, 200, started_ns=at(10))) == [], "a corrected clock"
    assert told(engine(0, 500), engine(30, 500, "b", seqs=64)) == [], "two pools of one deployment"
    assert told(engine(0, 500), engine(0, 100, names=["proxy"]), engine(200, 500, names=["proxy"])) == []


def test_a_cache_that_is_sized_a_little_differently_is_no_difference():
    before, after = engine(0, 100), engine(200, 300)
    for rows, blocks in ((before, "8123"), (after, "8120")):
        for row in rows:
            row.settings = {"--num-gpu-blocks-override": blocks}
    assert told(before, after) == ["Replica a restarted"]


def test_labels_can_change_without_a_restart():
    rows = engine(0, 100, labels={"tag": "x"}), engine(100, 200, labels={"tag": "y"}, started_ns=at(-20))
    assert told(*rows) == ["Replica a changed: label.tag x → y"]


def test_a_rollout_of_new_pods_is_one_change_and_lies_on_neither_side():
    old = [engine(0, 1000 + 200 * n, f"old-{n}", labels={"pod": f"old-{n}"}) for n in range(3)]
    new = [engine(950 + 200 * n, 3000, f"new-{n}", seqs=32, labels={"pod": f"new-{n}"}) for n in range(3)]
    [change] = changes(*old, *new)
    assert change["sentence"] == f"3 replicas started in place of others: {SEQS} 8 → 32"
    sides = around_last([change], Selection())
    assert (sides["before"]["end_ns"], sides["after"]) == (str(at(950)), {"start_ns": str(at(1350))})
    assert changes(*old, *new, selection=Selection(model="other")) == []


def test_engines_that_start_at_the_same_instant_are_told_alike_in_any_order():
    old, new = engine(0, 1000, "old"), [engine(950, 3000, name, seqs=seqs) for name, seqs in (("a", 16), ("b", 32))]
    assert told(old, *new) == told(old, *reversed(new))


def test_a_canary_is_held_against_the_others():
    assert told(engine(0, 900), engine(600, 900, "b", version="2")) == [
        "Replica b started, unlike the others: version 1 → 2"
    ]


@pytest.fixture(scope="module")
def restarted(database):
    """The queue is gone after a restart with more slots, half an hour after the engine stopped."""
    waits_ms = [(at(n), 900 + n) for n in range(100)] + [(at(2000 + n), 5 + n / 100) for n in range(100)]
    requests = [request(f"r{t_ns}", t_ns, ms, replica="a")[0] for t_ns, ms in waits_ms]
    records = Records(requests, processes=engine(0, 120) + engine(1990, 2120, seqs=32))
    send(database, *requests, processes=records.processes)
    return records


def test_the_store_finds_the_change_whenever_the_engine_went_down(database, restarted):
    assert stored.changes(database, TimeRange(at(1980), at(2000))) == changes(restarted.processes)
    assert stored.changes(database, TimeRange(at(2000))) == []


def test_an_alert_soon_after_a_change_says_so(database, restarted):
    def ask(query, *arguments):
        return query(database, *arguments)

    def alert(seconds, replica):
        trouble = Trouble({"replica": replica}, "It hangs.", TimeRange(at(seconds), at(seconds + 20)))
        return AlertMaker(ask, ask, "http://dash").make("EngineHung", trouble, at(seconds + 20))

    soon = alert(2150, "a")
    assert soon.change.startswith(f"This came 3 min after a change. Replica a restarted: {SEQS} 8 → 32, ")
    assert soon.change in soon.description
    assert alert(1980, "a").change.startswith("A change lies within the time of this trouble"), "it hung before that"
    assert alert(2150, "b").change == alert(5000, "a").change == ""


def test_compare_takes_the_last_change_as_its_sides(database, restarted, cli, tmp_path):
    def rows(table, time):
        return [row for row in getattr(restarted, table) if time.holds(getattr(row, TABLES[table].time))]

    write_recording(tmp_path / "run", rows, TimeRange())
    done = cli("compare", "--last-change", tmp_path / "run")
    assert done.out.startswith("Better")
    assert f"What differs\n  {SEQS} 8 → 32\n" in done.out

    last = QUESTIONS["last_change"](Call(database, {}))
    query = {f"{side}.{name}": value for side in ("before", "after") for name, value in last[side].items()}
    found = QUESTIONS["compare"](Call(database, query))
    assert (found["verdict"], found["differences"]) == ("better", [{"name": SEQS, "before": "8", "after": "32"}])
    assert "no recorded engine restarted" in cli("compare", "--last-change", f"{tmp_path / 'run'},replica=b").err


def test_between_recordings_without_processes_the_change_lies_at_the_start_of_the_second(restarted, cli, tmp_path):
    halves = {8: restarted.requests[:100], 32: restarted.requests[100:]}
    for seqs, requests in halves.items():
        meta = {"format": 1, "replica": "a", "flags": [SEQS, str(seqs)]}
        (write_lines(tmp_path / str(seqs), [Records(requests)]) / "meta.json").write_text(json.dumps(meta))
    [change] = cli("report", tmp_path / "8", tmp_path / "32", "--json").json()["changes"]
    assert (change["t_ns"], change["differences"][0]["after"]) == (halves[32][0].start_ns, "32")
