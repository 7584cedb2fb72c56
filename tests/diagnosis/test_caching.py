"""A tenant's prompts stop hitting the prefix cache for good, and stall everyone else's."""

from dataclasses import replace

from laggard.diagnosis import EngineHistory, diagnose
from laggard.diagnosis.inferred import caching
from laggard.records.rows import Records
from laggard.records.summary import TimeRange
from laggard.records.verdicts import charges_of
from laggard.reports.of_files import summary
from laggard.reports.report import build_report
from tests.support.engine_model import Engine, Job, ns

PROMPT, CACHED, BREAKS_MS = 8000, 7900, 3000


def traffic(hits=30):
    early = [Job(f"hit{n}", n * 90, PROMPT, 3, "fjord", computed=CACHED) for n in range(hits)]
    late = [Job(f"miss{n}", BREAKS_MS + n * 700, PROMPT, 3, "fjord") for n in range(50)]
    records = Engine(seconds=40, rate=10, jobs=early + late).run()
    for request in records.requests:
        request.cached_tokens = CACHED if request.id.startswith("hit") else 0
    return records


def missed(verdicts):
    return {v.id for v in verdicts for charge in charges_of(v) if charge["cause"] == "prefix_cache_miss"}


def test_misses_stay_misses_once_they_are_the_rule():
    assert missed(diagnose(traffic())) == {f"miss{n}" for n in range(50)}


def test_a_few_hits_do_not_make_a_rule():
    assert missed(diagnose(traffic(hits=caching.STREAK - 1))) == set()


def test_the_hits_are_remembered_from_pass_to_pass_but_not_for_ever(monkeypatch):
    records, history = traffic(), EngineHistory()
    later = replace(records, requests=[each for each in records.requests if each.start_ns >= ns(BREAKS_MS)])
    assert missed(diagnose(later)) == set()
    list(diagnose(records, records.requests[:1], history))
    assert len(missed(diagnose(later, later.requests, history))) == 50
    monkeypatch.setattr(caching, "REMEMBERED_NS", 10**9)
    assert missed(diagnose(later, later.requests, history)) == {"miss0"}


def stall(records: Records):
    report = build_report(summary.summarize(replace(records, verdicts=list(diagnose(records))), TimeRange()))
    return next(cause for cause in report["causes"] if cause["cause"] == "prefill_stall")


def test_the_advice_for_the_stall_leads_with_the_cache_only_if_it_was_behind_it():
    broken, never_cached = stall(traffic()), stall(traffic(hits=0))
    assert broken["advice"].startswith("First mend what was behind it, a miss in the prefix cache (inferred).")
    assert "behind" not in never_cached["advice"]
    assert broken["culprit_tenant"] == never_cached["culprit_tenant"] == "fjord"


def test_a_long_prompt_that_shares_only_the_usual_head_missed_nothing():
    short = [Job(f"short{n}", n * 90, 500, 3, "fjord", computed=400) for n in range(30)]
    long = [Job(f"long{n}", BREAKS_MS + n * 2500, PROMPT, 3, "fjord", computed=400) for n in range(4)]
    records = Engine(seconds=14, rate=10, jobs=short + long).run()
    for request in records.requests:
        request.cached_tokens = 400 * (request.tenant == "fjord")
    assert missed(diagnose(records)) == set()
    assert "behind" not in stall(records)["advice"]


def test_a_miss_is_not_laid_on_another_tenant_who_uses_the_same_id():
    hits = [Job(f"hit{n}", n * 90, PROMPT, 3, "fjord", computed=CACHED) for n in range(30)]
    late = [Job(f"late{n}", BREAKS_MS + n * 2500, PROMPT, 3, "gale" if n else "fjord") for n in range(4)]
    records = Engine(seconds=14, rate=10, jobs=hits + late).run()
    for request in records.requests:
        request.cached_tokens = CACHED * request.id.startswith("hit")
        if request.id.startswith("late"):
            request.engine_ids, request.id = request.engine_ids or [request.id], "reused"
    charges = [charge for verdict in diagnose(records) for charge in charges_of(verdict)]
    behind = [charge["behind"] for charge in charges if charge["cause"] == "prefill_stall" and "behind" in charge]
    assert {(each["culprits"][0]["tenant"], each["basis"]) for each in behind} == {("fjord", "inferred")}
    named = {(each["name"], each["tenant"]) for each in stall(records)["culprits"]}
    assert named == {("reused", "fjord"), ("reused", "gale")}
