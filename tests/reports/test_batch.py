from dataclasses import replace

import pytest

from laggard.collector.api.routes import QUESTIONS, Call
from laggard.diagnosis import diagnose
from laggard.errors import LaggardError
from laggard.records.batches import expand
from laggard.records.rows import Records, Request
from laggard.reports import batch, slow
from laggard.runtime.codec import Batch
from laggard.store.database import Database
from laggard.store.schema.migrate import migrate
from laggard.store.write import write_batch
from tests.support.engine_model import Engine, Job, ns
from tests.support.rows import request

DAY_NS = 86_400 * 10**9


@pytest.fixture(scope="module")
def records():
    """A long prompt stalls the victim's stream."""
    jobs = [Job("victim", 1900, 50, 60), Job("hog", 2100, 16_000, 2, "dune")]
    records = Engine(seconds=4, budget=20_000, jobs=jobs).run()
    records.verdicts = list(diagnose(records))
    return records


@pytest.fixture(scope="module")
def ask(records, tmp_path_factory):
    database = Database.embedded(tmp_path_factory.mktemp("store"))
    migrate(database)
    stepless = [request(f"bare{n}", ns(0) - DAY_NS + n * 10**7, replica="bare", gaps=(10, 30)) for n in range(9)]
    more = Records([row for row, _ in stepless], traces=[stepless[0][1]])
    more.requests.append(Request("broke", ns(-900), ns(-800), "failed", replica="bare"))
    more.running.append(replace(named(records, "victim"), end_ns=ns(2000), outcome="running"))
    for number, rows in enumerate((records, more)):
        write_batch(database, Batch("test", number, rows))
    yield lambda route, **query: QUESTIONS[route](
        Call(database, {k: str(v) for k, v in {"start_ns": 0, **query}.items()})
    )
    database.close()


def named(records, name):
    return next(each for each in records.requests if each.id == name)


def test_the_batch_is_everyone_in_the_steps_that_it_lived_through_with_the_culprit_first(ask, records):
    victim = named(records, "victim")
    lived = [each for step, each in expand(records.steps) if victim.start_ns < step.end_ns <= victim.end_ns]
    around = ask("batch", id="victim")["request"]["batch"]
    own, culprit, *_ = around["members"]
    assert around["from_steps"]
    assert {name for each in lived for name in each} <= {member["id"] for member in around["members"]}
    assert all(named(records, member["id"]).start_ns < victim.end_ns for member in around["members"])
    assert (own["id"], culprit["id"], culprit["end_ns"]) == ("victim", "hog", named(records, "hog").end_ns)
    assert [member["id"] for member in around["members"] if member["culprit"]] == ["hog"]
    assert culprit["ms"]["prefill"] == pytest.approx(victim.max_gap_ns / 1e6, rel=0.01)
    assert [kind for _, _, kind in culprit["pieces"]] == ["waiting", "prefill", "decode"]


def test_a_long_request_shows_its_worst_part_and_a_large_batch_its_first_rows(ask, monkeypatch):
    monkeypatch.setattr(slow, "MAX_STEPS", 45)
    monkeypatch.setattr(batch, "MAX_DRAWN", 2)
    monkeypatch.setattr(batch, "MAX_LISTED", 3)
    found = ask("batch", id="victim")["request"]
    around = found["batch"]
    assert around["whole"] is False
    assert around["members"][1]["id"] == "hog"
    assert found["gaps"]["source"] == "sketch"
    assert [member["pieces"] is None for member in around["members"]] == [False, False, True]
    assert around["others"] > 3


def test_without_steps_it_is_those_that_overlapped_and_says_so(ask):
    around = ask("batch", id="bare0")["request"]["batch"]
    assert not around["from_steps"]
    assert {member["id"] for member in around["members"]} == {f"bare{n}" for n in range(7)}


def test_gaps_come_from_the_trace_or_else_the_steps_or_else_the_sketch(ask, records):
    traced, stepped, sketched = (ask("batch", id=name)["request"]["gaps"] for name in ("bare0", "victim", "bare1"))
    assert (traced["source"], traced["gap_ms"]) == ("trace", [10, 30])
    assert (stepped["source"], len(stepped["gap_ms"])) == ("steps", 59)
    assert max(stepped["gap_ms"]) == pytest.approx(named(records, "victim").max_gap_ns / 1e6)
    assert (sketched["source"], sketched["gap_ms"]) == ("sketch", pytest.approx([10, 30], rel=0.01))


def test_thinning_many_gaps_keeps_the_longest():
    row, trace = request(gaps=[1] * 7001 + [500] + [1] * 3000)
    gaps = slow.gaps_in_time(row, trace.chunk_ns, "trace")
    assert len(gaps["gap_ms"]) <= slow.MAX_GAPS
    assert max(gaps["gap_ms"]) == 500


def test_stretches_cover_each_request_once_and_keep_its_verdicts_parts(records):
    for verdict in records.verdicts:
        stretches = slow.stretches(named(records, verdict.id), verdict)
        edges = [edge for span in sorted(span for each in stretches for span in each["spans"]) for edge in span]
        assert [0, *edges[1::2]] == pytest.approx([*edges[::2], verdict.latency_ms], abs=0.01)
        assert all(sum(each["parts"].values()) == pytest.approx(each["ms"], abs=0.01) for each in stretches)
        for cause, ms in zip(verdict.causes, verdict.cause_ms, strict=True):
            drawn_ms = sum(each["parts"].get(cause, 0) for each in stretches)
            assert drawn_ms == pytest.approx(ms, abs=0.01 * verdict.latency_ms)


def test_the_typical_request_is_the_median_of_the_others_of_its_shape(ask, records):
    alike = [each for each in records.requests if each.prompt_tokens < 128 and each.output_tokens >= 32]
    others = sorted((each for each in alike if each.id != "victim"), key=lambda each: each.end_ns - each.start_ns)
    typical = ask("batch", id="victim")["request"]["typical"]
    assert (typical["id"], typical["median_of"]) == (others[(len(others) - 1) // 2].id, len(others))
    assert ask("batch", id="hog")["request"]["typical"] is None


def test_a_link_finds_its_request_outside_the_range_and_after_it_has_ended(ask):
    assert ask("batch", id="victim", end_ns=ns(2000))["request"]["outcome"] == "completed"
    assert ask("batch", id="bare0", start_ns=ns(0))["request"]["id"] == "bare0"
    assert ask("batch", id="broke", end_ns=2**63 - 1)["request"]["outcome"] == "failed"
    assert ask("batch", id="' OR 1 --")["request"] is None


def test_the_list_is_filtered_and_a_cause_orders_it_by_what_that_cost(ask, records):
    def ids(**query):
        return [each["id"] for each in ask("slow", **query)["requests"]]

    lost = {each.id: dict(zip(each.causes, each.cause_ms, strict=True)).get("queueing") for each in records.verdicts}
    listed = ask("slow", cause="queueing", limit=5)["requests"]
    assert [each["cause_ms"] for each in listed] == sorted(filter(None, lost.values()), reverse=True)[:5]
    assert ask("slow", cause="queueing", limit=1)["total"] == len(list(filter(None, lost.values())))
    assert [each for first in (0, 3) for each in ids(limit=3, offset=first)] == ids(limit=6)
    stalled = ids(cause="prefill_stall", culprit="hog")
    assert "victim" in stalled
    assert ids(cause="prefill_stall", culprit="tenant dune") == stalled
    assert ids(culprit="rank 0") == ids(cause="gc_pause", culprit="hog") == []
    assert ids(tenant="dune") == ids(shape="8192x0") == ["hog"]
    assert (ids(outcome="failed"), ids(cause="gc_pause")) == (["broke"], [])
    with pytest.raises(LaggardError, match="give one of"):
        ids(cause="weather")
