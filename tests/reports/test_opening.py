"""A report's first lines say what is missed, why and who, and what to set."""

import re
from dataclasses import replace

import msgspec
import pytest

from laggard.cli.demo.player import RECORDING
from laggard.cli.incident import render_incident
from laggard.cli.report import render_report
from laggard.diagnosis import diagnose
from laggard.records.alerts import Alert
from laggard.records.lives import Served, Work
from laggard.records.rows import Gauge, Process, Records
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.reports import stored
from laggard.reports.headline import headline
from laggard.reports.load import load_points
from laggard.reports.of_files.summary import summarize
from laggard.reports.report import build_report
from laggard.reports.wording import OVERLOAD, missed_objectives
from laggard.runtime.config.objectives import parse_objective
from laggard.store.queries import engines
from tests.diagnosis.test_causes import burst, pause, run
from tests.reports.test_culprits import judged, report_of
from tests.support.collecting import send
from tests.support.engine_model import Job, ns
from tests.support.manual import blocks
from tests.support.rows import MS, NOW, request


def diagnosed(records):
    records.verdicts = list(diagnose(records))
    return records


def headline_of(records):
    return build_report(summarize(diagnosed(records), TimeRange()))["headline"]


def steady(seconds=6, per_s=60):
    """Two thirds of it are of the tenant `big`."""
    return [Job(f"j{n}", n * 1000 / per_s, 50, 40, "big" if n % 3 else "small") for n in range(seconds * per_s)]


def test_plain_overload_blames_no_tenant():
    headline = headline_of(run({"slots": 8, "rate": 1e-9, "jobs": steady()}))
    assert (headline["metric"], headline["cause"], headline["culprits"]) == ("ttft", "queueing", [])
    assert headline["why"].endswith(f"to queueing: {OVERLOAD}.")


def test_a_tenant_is_not_blamed_because_the_others_requests_used_to_be_larger():
    calm = [Job(f"c{n}", n * 100, 50 if n % 3 else 600, 40, "big" if n % 3 else "small") for n in range(300)]
    crowd = [replace(job, at=job.at + 31_000) for job in steady()]
    headline = headline_of(run({"slots": 8, "rate": 1e-9, "jobs": calm + crowd}))
    assert (headline["cause"], headline["culprits"]) == ("queueing", [])


def test_the_largest_tenant_is_named_when_it_does_burst():
    jobs = steady(10, 12) + [Job(f"burst{n}", 4000 + n, 50, 40, "big") for n in range(80)]
    headline = headline_of(run({"slots": 8, "rate": 1e-9, "jobs": jobs}))
    assert [each["name"] for each in headline["culprits"]] == ["tenant big"]
    assert "of requests then, usually" in headline["why"]


def test_a_queue_on_an_engine_that_a_fault_slows_is_not_called_overload():
    stops = [(at, 150) for at in range(0, 12_000, 400)]
    pauses = [each for at, length in stops for each in pause("gc", at=at, length=length)]
    headline = headline_of(run({"slots": 8, "rate": 1e-9, "jobs": steady(8, 20), "stops": stops}, pauses=pauses))
    assert "a garbage collection" in headline["why"]
    assert OVERLOAD not in headline["why"]


def test_a_long_prompt_is_named_by_its_tenant_and_size_with_its_id_last():
    headline = headline_of(run({"jobs": [Job("cmpl-long", 4000, 21_010, 4, "rag")]}))
    assert "tenant rag, a 21,010-token prompt (cmpl-long)" in headline["why"]
    assert "--max-num-batched-tokens (now 2048)" in headline["fix"]


def test_one_long_request_does_not_hide_what_many_others_lost():
    hit = [judged(f"hit{n}", "sampling_cost", [{"request": "asker"}], after=150) for n in range(10)]
    long, verdict = judged("long", "batch_size", [], after=5000)
    verdict = replace(verdict, own_ms=5100, cause_ms=[0], cause_gap_ms=[0])
    headline = msgspec.json.decode(msgspec.json.encode(report_of(*hit, (long, verdict))))["headline"]
    assert headline["cause"] == "sampling_cost"
    assert headline["why"].startswith("10 requests lost 60% of their time to another request's sampling options")


def test_unexplained_time_asks_for_the_evidence_that_is_missing():
    records = run({"stops": [(5000, 3000)], "rate": 5, "seconds": 8})
    headline = headline_of(records)
    assert "is unexplained" in headline["why"]
    assert headline["fix"].startswith("Samples of the engine's processes")
    assert "GPU" not in render_report(build_report(summarize(records, TimeRange())))


def test_a_worker_and_its_rank_are_one_culprit():
    slow = judged("x", "rank_straggler", [{"rank": 0}], after=900)
    stopped = judged("y", "host_stall", [{"process": "worker0", "rank": 0}], after=900)
    culprits = report_of(slow, stopped)["tail"]["culprits"]
    assert (culprits["processes"], [(each["name"], each["ms"]) for each in culprits["ranks"]]) == (
        [],
        [("rank 0", 1800)],
    )


def test_the_demo_opens_with_its_missed_objective_and_fits_a_screen(cli):
    out = cli("report", RECORDING, "--slo", "itl p99 < 5s", "--slo", "ttft p99 < 500ms").out
    [quoted] = [block.text for block in blocks("text") if block.text.startswith("Missed:")]
    words = [re.sub(r"[\d.]+%", "", text.partition(" (now ")[0]).split() for text in (quoted, out)]
    assert words[0] == words[1], "the manual quotes it"
    lines = out.splitlines()
    assert [line.split()[0] for line in lines[: lines.index("")] if line[0] != " "] == ["Missed:", "Why:", "Fix:"]
    assert len(lines) <= 36
    assert not any("Steps by rank" in line for line in lines)


def test_load_counts_overlapping_steps_once_and_reads_scrapes_where_there_are_none():
    records = run({"seconds": 3, "rate": 5, "slots": 16})
    load = build_report(summarize(records, TimeRange()))["load"]
    lasted_ns = records.steps[-1].end_ns - records.steps[0].start_ns
    assert load["busy"] == pytest.approx(sum(s.end_ns - s.start_ns for s in records.steps) / lasted_ns, abs=1e-3)
    assert (load["slots"], load["running_peak"]) == (16, max(step.running for step in records.steps))
    doubled = replace(records, steps=[step for step in records.steps for _ in range(2)])
    assert build_report(summarize(doubled, TimeRange()))["load"]["busy"] == load["busy"]

    gauges = [Gauge(NOW + n * MS, running=n, kv_usage=n / 10) for n in (0, 0, 2, 4)]
    scraped = build_report(summarize(Records([request()[0]], gauges=gauges), TimeRange()))["load"]
    assert (scraped["busy"], scraped["running"], scraped["kv_usage_peak"], scraped["slots"]) == (0.5, 3, 0.4, None)


@pytest.mark.parametrize("source", ["named steps", "steps", "scrapes"])
def test_slots_that_changed_in_the_range_are_not_given_as_one_limit(source):
    records = run({"seconds": 3, "rate": 5, "slots": 16})
    [old] = records.processes
    records.processes.append(replace(old, t_ns=ns(2000), started_ns=ns(1500), pid=8, settings={"--max-num-seqs": "2"}))
    if source == "scrapes":
        records.steps, records.gauges = [], [Gauge(ns(ms), old.replica, running=1) for ms in range(100, 3000, 100)]
    for step in records.steps if source == "named steps" else ():
        step.scheduler = "new" if step.start_ns > ns(1600) else "old" if step.end_ns < ns(1500) else "between"
    assert build_report(summarize(records, TimeRange()))["load"]["slots"] is None
    assert build_report(summarize(records, TimeRange(ns(1700))))["load"]["slots"] == 2


def test_each_bucket_has_the_slots_of_its_own_time():
    old = Process(0, "engine", "a", pid=1, engine="vllm", started_ns=0, settings={"--max-num-seqs": "16"})
    new = replace(old, pid=2, started_ns=15, settings={"--max-num-seqs": "4"})
    served = {t_ns: Served(1, replicas={"a"}, first_ns=t_ns, last_ns=t_ns + 9) for t_ns in (0, 10, 20)}
    work = [{t_ns: Work("a", t_ns, t_ns + 9) for t_ns in served}]
    assert [point["slots"] for point in load_points(served, work, [new, old], 10)] == [16, None, 4]


@pytest.fixture(scope="module")
def with_a_burst(database):
    records = diagnosed(run({"slots": 16, "seconds": 8, "jobs": burst(60)}))
    tables = {name: getattr(records, name) for name in ("verdicts", "steps", "processes")}
    send(database, *records.requests, **tables)
    return records


@pytest.mark.parametrize("text", ["ttft p99 < 200ms where tenant=dune", "ttft p99 < 200ms by tenant"])
def test_only_the_requests_of_the_missed_objective_count_as_hit(database, with_a_burst, text):
    report = stored.report(database, TimeRange(0, ns(60_000)), Selection(), stored.Watched([parse_objective(text)], ()))
    missed, hit = missed_objectives(report["objectives"])[0], report["hit"]
    assert (hit["requests"], hit["of"]) == (missed["slow"], missed["completed"])
    assert hit["of"] < report["requests"]
    assert "completed requests with tenant dune had" in hit["sentence"]


def test_a_firing_alert_puts_its_objective_first_though_the_whole_range_meets_it(database, with_a_burst):
    objective = parse_objective("ttft p50 < 200ms")
    alert = Alert("ObjectiveBreached", ns(5500), "", labels={"objective": objective.text}, seen_from_ns=ns(4800))

    def report(*alerts):
        return stored.report(database, TimeRange(0, ns(6500)), Selection(), stored.Watched([objective], alerts))

    assert report()["headline"]["state"] == "met"
    firing = report(alert)
    assert (firing["headline"]["state"], firing["objectives"][0]["from_ns"]) == ("missed", ns(4800))
    assert firing["headline"]["culprits"][0]["name"] == "tenant dune"
    assert firing["hit"]["tenants"][0]["name"] == "dune"
    assert firing["headline"]["also"] == ["All other figures are of the whole range."]

    closed = report(replace(alert, ends_ns=ns(6400), ending="no_data"))
    summary = render_incident(closed, "")
    assert "| 2023-11-14 22:13:25 UTC | 2023-11-14 22:13:26 UTC | Not known to have recovered |" in summary
    assert [line[4:] for line in summary.splitlines() if line.startswith("### ")][:4] == [
        "Load",
        "Objectives",
        "Alerts",
        "Who was hit",
    ]


def test_an_earlier_incident_in_the_range_is_told_apart_from_that_of_the_alert(database, with_a_burst):
    alert = Alert("ObjectiveBreached", ns(5500), "", labels={"objective": "ttft p50 < 200ms"}, seen_from_ns=ns(4800))
    watched = stored.Watched([parse_objective("ttft p50 < 200ms")], [alert])
    report = stored.report(database, TimeRange(0, ns(6500)), Selection(), watched)
    report["objectives"][0]["why"] |= {"cause": "gc_pause"}
    [also] = headline(report)["also"]
    assert re.match(r"All other figures are of the whole range, whose slowest requests lost .* to queueing", also)


def test_a_short_zoom_keeps_the_flags_present_value(database, with_a_burst, cli):
    zoom = ("--start", "2026-12-25T11:35:04Z", "--end", "2026-12-25T11:35:11Z")
    assert "--max-num-seqs (now 8)" in str(cli("report", RECORDING, *zoom, "--json").json()["causes"])
    assert "--max-num-seqs (now 16)" in stored.overview(database, TimeRange(ns(4500), ns(6500)), Selection())["summary"]


def test_the_load_over_time_adds_up_and_a_sample_of_steps_comes_near_it(database, with_a_burst, monkeypatch):
    points = stored.load(database, TimeRange(), Selection(), 1)["points"]
    assert max(points, key=lambda point: point["waiting_peak"])["t_ns"] == ns(4000)
    ended = sum(ns(2000) <= each.end_ns < ns(7000) for each in with_a_burst.requests)
    assert sum(point["requests_per_s"] for point in points[2:7]) == ended
    exact = stored.overview(database, TimeRange(), Selection())["load"]
    assert exact == build_report(summarize(with_a_burst, TimeRange()))["load"]
    monkeypatch.setattr(engines, "MAX_ROWS", len(with_a_burst.steps) // 2)
    sampled = stored.overview(database, TimeRange(), Selection())["load"]
    assert (sampled["sampled"], sampled["running"]) == (True, pytest.approx(exact["running"], rel=0.15))
    assert sampled["busy"] == pytest.approx(exact["busy"], abs=0.1)


def test_names_from_traffic_stay_text_in_the_summary():
    name = "<img src=x>|[a](http://b) @all *c* `d"
    report = report_of(*(judged(each, "prefill_stall", [{"request": name}], after=1100) for each in "xy"))
    assert "\\<img src=x>\\|\\[a\\](http\\://b) @\u200ball \\*c\\* \\`d" in render_incident(report, "")
