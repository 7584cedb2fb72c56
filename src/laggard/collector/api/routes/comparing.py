"""Routes for comparisons and what-ifs."""

from laggard.collector.api.routes.parameters import Query, Question, scope
from laggard.records.answers.comparing import Comparison
from laggard.records.answers.whatif import WhatIf
from laggard.reports.comparing.verdict import compare
from laggard.reports.timings.packing import pack
from laggard.reports.timings.stored import stored_timings
from laggard.reports.timings.table import PORTABLE, QUICK, Limits, Timings
from laggard.reports.whatif.answer import needs_verdicts, what_if
from laggard.reports.whatif.asked import parse_asked
from laggard.store.database import Database
from laggard.store.queries.verdict_samples import weighted_sample


def _timings(database: Database, query: Query, limits: Limits = PORTABLE) -> Timings:
    return stored_timings(database, *scope(query), limits)


def _compare(database: Database, query: Query) -> Comparison:
    """A parameter holds for both sides, unless one has its own after `before.` or `after.`."""
    sides = [
        {**query, **{name.removeprefix(prefix): value for name, value in query.items() if name.startswith(prefix)}}
        for prefix in ("before.", "after.")
    ]
    return compare(*(_timings(database, side, QUICK) for side in sides))


def _whatif(database: Database, query: Query) -> WhatIf:
    asked = parse_asked(*(_lines(query, name) for name in ("fan_out", "hedge", "without")))
    verdicts = weighted_sample(database, *scope(query)) if needs_verdicts(asked) else []
    return what_if(_timings(database, query), verdicts, asked)


def _lines(query: Query, name: str) -> list[str]:
    return query[name].split("\n") if query.get(name) else []


QUESTIONS: dict[str, Question] = {
    "timings": lambda database, query: pack(_timings(database, query)),
    "compare": _compare,
    "whatif": _whatif,
}
