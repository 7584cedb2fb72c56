"""A collector's duties, run a pass at a time."""

from laggard.collector.ingest import Intake
from laggard.collector.joining.joiner import Joiner
from laggard.collector.judging.evaluator import Evaluator
from laggard.records.rows import Records
from laggard.records.summary import TimeRange
from laggard.runtime.codec import Batch
from laggard.runtime.config.flow_rules import FlowRules
from laggard.store import read


def send(database, *requests, imported=False, **tables):
    batch = Batch("test", 0, Records(list(requests), **tables), imported)
    [stored] = Intake(database).take_batches([batch.in_columns()])
    return stored


def send_spans(database, *spans):
    Intake(database).take_spans(list(spans), 0)


def join_all(database, joiner=None):
    """As a collector that has just started, unless a `joiner` is given."""
    joiner = joiner or Joiner(database, FlowRules())
    while not joiner.settle(everything=True):
        pass


def judge_all(database, evaluator=None):
    evaluator = evaluator or Evaluator(database)
    while not evaluator.evaluate(everything=True):
        pass


def rows(database, table="requests"):
    return read.page(database, table, TimeRange())[0]
