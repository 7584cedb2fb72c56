"""The cost model predicts batches that it has not seen, and prices the work that a cause declares."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from laggard.diagnosis import EngineHistory, diagnose
from laggard.diagnosis.causes import CAUSES, batch_size
from laggard.diagnosis.evidence import Evidence
from laggard.diagnosis.model.cost import Batches, _member_features
from laggard.diagnosis.model.ledger import Ledger
from laggard.diagnosis.model.options import Option
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.batches import Work, expand
from tests.support.engine_model import Engine

GRAPH_SIZE, GRAPH_MISS_MS = 12, 15
GRAPH_MISS = replace(
    batch_size.CAUSE, name="graph_miss", in_batch=None, cost_terms=[lambda batches: batches.size > GRAPH_SIZE]
)


class WithGraphs(Engine):
    def _execute(self, number, t, works):
        return super()._execute(number, t, works) + (GRAPH_MISS_MS if len(works) > GRAPH_SIZE else 0)


def costs_of(records, causes=CAUSES):
    timeline = Timeline(Evidence("", records, records.requests), records.steps)
    return Ledger(timeline, EngineHistory(), causes).cost


def batches_of(batches):
    size = np.array([len(batch) for batch in batches])
    members = np.array([work for batch in batches for work in batch], dtype=float).reshape(-1, 3)
    amounts, _ = _member_features(*np.nan_to_num(members).T, np.zeros(len(members)))
    sums = (np.bincount(np.repeat(np.arange(size.size), size), amount, size.size) for amount in amounts)
    return Batches(size, size < 0, *sums, np.full(size.size, np.inf), np.zeros((size.size, len(Option))))


def decodes(count):
    return [Work(0, 1, 200)] * count


def test_it_predicts_batches_larger_than_any_that_it_saw():
    engine = Engine(slots=16)
    model = costs_of(engine.run()).model
    unseen = [decodes(48), [*decodes(24), Work(250, 0, 0), Work(250, 0, 0), Work(250, 0, 0)]]
    true_ms = [engine._execute(0, 0, batch) for batch in unseen]
    assert model.predict(batches_of(unseen)) / 1e6 == pytest.approx(true_ms, rel=0.05)


def test_an_empty_batch_costs_nothing():
    assert costs_of(Engine(seconds=2).run()).model.predict(batches_of([[]])).tolist() == [0]


def test_a_recorded_batch_is_predicted_as_the_verdicts_expect_it():
    records = WithGraphs(seconds=4).run()
    costs = costs_of(records, (*CAUSES, GRAPH_MISS))
    batches = batches_of([batch.values() for _, batch in expand(records.steps)])
    woke = Timeline(Evidence("", records, records.requests), records.steps).woke
    assert costs.model.predict(batches._replace(woke=woke)) == pytest.approx(costs.expected)


def test_a_declared_term_is_priced():
    model = costs_of(WithGraphs().run(), (*CAUSES, GRAPH_MISS)).model
    [cliff_ns] = np.diff(model.predict(batches_of([decodes(GRAPH_SIZE), decodes(GRAPH_SIZE + 1)])))
    assert cliff_ns / 1e6 == pytest.approx(GRAPH_MISS_MS, rel=0.05)


@pytest.mark.parametrize(("engine", "ms_a_step"), [(WithGraphs, GRAPH_MISS_MS), (Engine, 0)])
def test_each_member_loses_a_terms_cost_to_its_cause(monkeypatch, engine, ms_a_step):
    monkeypatch.setattr("laggard.diagnosis.CAUSES", (*CAUSES, GRAPH_MISS))
    records, lost_ms = engine().run(), Counter()
    for verdict in diagnose(records):
        lost_ms.update(dict(zip(verdict.causes, verdict.cause_ms, strict=True)))
    members = sum(len(batch) for _, batch in expand(records.steps) if len(batch) > GRAPH_SIZE)
    assert lost_ms["graph_miss"] / members == pytest.approx(ms_a_step, abs=0.5)
