"""A request's recorded wait goes to the cause that claims its kind, and to no other."""

from dataclasses import replace

import pytest

from laggard import diagnosis
from laggard.diagnosis.causes import CAUSES, queueing
from laggard.records.rows import KV_CACHE, Wait
from laggard.records.verdicts import charges_of
from tests.support.engine_model import Engine, Job, ns

CLAIMS_KEYS = replace(queueing.CAUSE, name="no_key", own_wait="key", waits=None, infers=None, behind=None)


def charges(kinds, monkeypatch, with_steps=True):
    """Of a request that is kept out for a second, while others are kept out by the cache."""
    monkeypatch.setattr(diagnosis, "CAUSES", (*CAUSES, CLAIMS_KEYS))
    jobs = [Job("holder", 4000, 1500, 300), Job("held", 5000, 30, 10)]
    records = Engine(rate=2, cache=2900, jobs=jobs, held_back=(5000, 6000)).run()
    for step in records.steps:
        step.stopped_by = KV_CACHE if step.waiting else ""
    pieces = (5000, 5600), (5400, 6000)
    records.waits = [Wait("held", kind, ns(start), ns(end), subject="k7") for kind in kinds for start, end in pieces]
    if not with_steps:
        records.steps = []
    [verdict] = (each for each in diagnosis.diagnose(records) if each.id == "held")
    assert verdict.own_ms + sum(verdict.cause_ms) == pytest.approx(verdict.latency_ms)
    return charges_of(verdict)


@pytest.mark.parametrize("with_steps", [True, False])
def test_the_cause_of_its_kind_gets_the_wait_once(monkeypatch, with_steps):
    first = charges(["key"], monkeypatch, with_steps)[0]
    assert (first["cause"], first["basis"], first["subject"]) == ("no_key", "measured", "k7")
    assert first["ms"] == pytest.approx(1000, abs=1)


def test_a_wait_of_an_unknown_kind_is_unexplained_and_not_blamed_on_the_cache(monkeypatch):
    assert charges([], monkeypatch)[0]["cause"] == "kv_full"
    first = charges(["from a newer recorder"], monkeypatch)[0]
    assert first["cause"] == "unexplained"
    assert first["ms"] == pytest.approx(1000, abs=20)
