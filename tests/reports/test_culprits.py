"""A culprit, its share and the P99 without its cause are of one latency."""

import pytest

from laggard.cli.report import render_report
from laggard.records.latency import measure
from laggard.records.rows import Records, Verdict
from laggard.records.summary import TimeRange
from laggard.records.verdicts import set_charges
from laggard.reports.of_files.summary import summarize
from laggard.reports.page import Findings, render_page
from laggard.reports.report import build_report
from tests.support.rows import MS, NOW, request


def judged(name, cause, culprits, before_first_token=0, after=0, replica="a"):
    """A request of 100 ms that lost these milliseconds, to each culprit alike."""
    row, _ = request(name, NOW, before_first_token, 20, (76 + after,), replica=replica)
    ms, lost_ms = measure(row), before_first_token + after
    blamed = [culprit | {"ms": lost_ms / len(culprits)} for culprit in culprits]
    parts = [cause], [lost_ms], [before_first_token], [after]
    verdict = Verdict(name, row.end_ns, 1, ms["e2e"], 100, *parts, ttft_ms=ms["ttft"], replica=replica)
    return row, set_charges(verdict, [{"cause": cause, "ms": lost_ms, "basis": "measured", "culprits": blamed}])


def report_of(*slow):
    calm = [judged(f"calm{n}", "queueing", [], before_first_token=n / MS) for n in range(200 - len(slow))]
    requests, verdicts = map(list, zip(*calm, *slow, strict=True))
    return build_report(summarize(Records(requests, verdicts), TimeRange()))


def test_two_ranks_are_both_named_each_with_its_share():
    report = report_of(
        judged("x", "rank_straggler", [{"rank": 0}], after=1100),
        judged("y", "rank_straggler", [{"rank": 1}], after=700),
    )
    assert "lost 90% of that time to a slow rank: rank 0 for 55%, rank 1 for 35%." in report["summary"]
    assert [line.split()[2:5] for line in render_report(report, True).splitlines() if "of which   " in line] == [
        ["rank", "0", "55%"],
        ["rank", "1", "35%"],
    ]


def test_the_culprit_of_another_latency_is_not_given_this_ones_share():
    streams = [judged(f"stream{n}", "gc_pause", [{"process": "engine"}], after=1000) for n in range(2)]
    starts = [judged(f"start{n}", "gc_pause", [{"process": "api"}], before_first_token=900) for n in range(5)]
    report = report_of(*streams, *starts)
    [cause] = report["causes"]
    assert report["headline"]["metric"] == "ttft"
    assert report["headline"]["why"].endswith("a garbage collection: process api.")
    assert cause["culprit"] == "engine"
    assert [each["name"] for each in cause["culprits_by_latency"]["ttft"]] == ["api"]


def test_the_same_rank_of_two_replicas_is_two_culprits():
    report = report_of(*(judged(name, "rank_straggler", [{"rank": 1}], after=900, replica=name) for name in "ab"))
    assert ": rank 1 of a for 45%, rank 1 of b for 45%." in report["summary"]
    assert [each["name"] for each in report["tail"]["culprits"]["ranks"]] == ["rank 1 of a", "rank 1 of b"]


def test_on_the_recording_of_two_stragglers_the_headline_and_the_gate_name_both(cli, shared):
    recording = shared / "recordings/straggler"
    report = cli("report", recording, "--json").json()
    assert "a slow rank: rank 0 for 28%, rank 1 for 23%" in report["summary"]
    cause = report["causes"][0]
    assert sum(each["share"] for each in cause["culprits"]) == pytest.approx(cause["share"], abs=0.005)
    assert cause["culprit"] == f"rank {report['stragglers'][0]['rank']}"
    gate = cli("check", recording, "--slo", "e2e p99 < 600ms").out
    assert "`rank 0` for" in gate
    assert "`rank 1` for" in gate


def test_the_fix_is_told_from_the_finding_whatever_a_culprit_is_called():
    report = report_of(*(judged(name, "prefill_stall", [{"request": "a Fix: b"}], after=1100) for name in "xy"))
    headline, [cause] = report["headline"], report["causes"]
    assert headline["cause"] == "prefill_stall"
    assert headline["fix"] == cause["advice"]
    assert report["summary"] == f"{headline['finding']} Fix: {cause['advice']}"
    page = render_page(Findings(report, [], {"points": []}, {"points": []}))
    assert "request a Fix: b.</p><p><strong>Fix: </strong>" in page
