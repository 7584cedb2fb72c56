"""Whether the rows that came through all the faults give the answers that they give when they come in order."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from laggard.agent.spool.files import time_of
from laggard.collector.ingest import Intake, unpack_and_count
from laggard.collector.joining.joiner import Joiner
from laggard.collector.judging.evaluator import Evaluator
from laggard.records.rows import TABLES
from laggard.records.summary import TimeRange
from laggard.reports.report import build_report
from laggard.runtime import codec
from laggard.runtime.config.flow_rules import FlowRules
from laggard.store import rolling
from laggard.store.database import Database
from laggard.store.queries.summary import summarize

AT_ONCE_ROWS = 20_000
_COMPARED = ("requests", "traces", "verdicts", "steps", "drops")


def feed(database: Database, bodies: Iterable[bytes]) -> None:
    """In the order of their times."""
    batches, intake = [], Intake(database)
    for body in sorted(bodies, key=lambda body: time_of(codec.unpack(body).records)):
        batches.append(unpack_and_count(body))
        if sum(len(rows) for batch in batches for rows in batch.records.values()) >= AT_ONCE_ROWS:
            intake.take_batches(batches)
            batches = []
    intake.take_batches(batches)


def catch_up(database: Database) -> None:
    """As a collector that is started again, and left in peace."""
    joiner, evaluator = Joiner(database, FlowRules()), Evaluator(database)
    while not joiner.settle(everything=True):
        pass
    while not evaluator.evaluate(everything=True):
        pass
    rolling.roll_up(database)


def answers(database: Database) -> dict[str, Any]:
    """The report's parts, and for each table a hash of its rows by second."""
    found = {f"the report's {name}": part for name, part in build_report(summarize(database, TimeRange())).items()}
    for name in _COMPARED:
        row = ", ".join(f"`{field.name}`" for field in fields(TABLES[name].row))
        sql = f"SELECT intDiv({TABLES[name].time}, 1000000000), sum(cityHash64(toString(({row})))) FROM {name}"
        found |= {f"the {name} of second {second}": own for second, own in database.rows(f"{sql} GROUP BY 1")}
    return found


def differing(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    return sorted(name for name in one | other if one.get(name) != other.get(name))
