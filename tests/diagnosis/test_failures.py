"""A cause whose code raises costs only its own part of a verdict."""

import pytest

from laggard.diagnosis import diagnose, story
from laggard.diagnosis.causes import BY_NAME, CAUSES
from laggard.records.summary import TimeRange
from laggard.records.verdicts import charges_of
from laggard.reports.of_files import summary
from laggard.reports.report import build_report
from tests.diagnosis.test_causes import CASES

pytestmark = pytest.mark.usefixtures("causes_may_fail")
HOOKS = ("holds", "waits", "in_batch", "cost_terms", "infers", "finds", "stops", "delays")


def broken(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize("hook", HOOKS)
def test_the_other_causes_stand_and_the_failure_is_counted(monkeypatch, hook):
    records = CASES["slow_client" if hook == "delays" else "gc_pause"][0]()
    before = list(diagnose(records))
    found = {name for verdict in before for name in verdict.causes}
    cause = next(each for each in CAUSES if each.name not in found)
    monkeypatch.setitem(vars(cause), hook, [broken] if hook == "cost_terms" else broken)
    records.verdicts = list(diagnose(records))
    assert [charges_of(verdict) for verdict in records.verdicts] == [charges_of(verdict) for verdict in before]
    failed = [verdict for verdict in records.verdicts if verdict.failed_causes == [cause.name]]
    assert story.explain(failed[0])["story"].startswith(f"This verdict is incomplete: the code for {cause.name} failed")
    notes = build_report(summary.summarize(records, TimeRange()))["not_visible"]
    assert any(f"{cause.name} failed on {len(failed):,} request" in line for line in notes)


def test_a_failure_on_one_request_spares_the_others(monkeypatch):
    def finds(_scene):
        return lambda stretch: broken() if stretch.request.id == "r3" else []

    monkeypatch.setitem(vars(BY_NAME["cpu_fallback"]), "finds", finds)
    assert [verdict.id for verdict in diagnose(CASES["gc_pause"][0]()) if verdict.failed_causes] == ["r3"]


def test_a_cause_keeps_its_time_when_the_search_behind_it_fails(monkeypatch):
    records = CASES["queueing"][0]()
    before = list(diagnose(records))
    monkeypatch.setitem(vars(BY_NAME["queueing"]), "behind", broken)
    after = list(diagnose(records))
    assert [verdict.cause_ms for verdict in after] == [verdict.cause_ms for verdict in before]
    assert {name for verdict in after for name in verdict.failed_causes} == {"queueing"}


def test_a_failure_of_the_shared_code_leaves_verdicts_that_say_so(monkeypatch):
    monkeypatch.setattr("laggard.diagnosis.Ledger", broken)
    records = CASES["gc_pause"][0]()
    verdicts = list(diagnose(records))
    assert len(verdicts) == len(records.requests)
    assert {(*verdict.causes, *verdict.failed_causes) for verdict in verdicts} == {("unexplained", "diagnosis")}
