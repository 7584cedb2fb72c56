"""Spares a new store the ALTERs of its materialized views.

After MODIFY QUERY, ClickHouse gives a view's insert tokens another form until it restarts. A batch that is resent
across that restart, or to a replica that has restarted, would then count twice in the rollups.
"""

import re

from laggard.store.cluster import LOCAL
from laggard.store.database import Database

_CREATE = re.compile(r"\s*CREATE MATERIALIZED VIEW IF NOT EXISTS (\w+) TO \w+ AS")
_MODIFY = re.compile(r"(?s)\s*ALTER TABLE (\w+) MODIFY QUERY(.*)")


def in_place_of(database: Database, statement: str, schema: list[str]) -> list[str]:
    """What to run for one of the schema's statements. A view is made where its last query is given."""
    if not (found := _CREATE.match(statement) or _MODIFY.match(statement)):
        return [statement]
    history = [each for sql in schema if (each := _CREATE.match(sql) or _MODIFY.match(sql)) and each[1] == found[1]]
    if statement != history[-1].string:
        return []
    if len(history) == 1:
        return [statement]
    sql = (
        "SELECT as_select, formatQuerySingleLine({query:String}) FROM system.tables "
        "WHERE database = currentDatabase() AND name = {view:String}"
    )
    for has, wanted in database.rows(sql, query=found[2], view=found[1]):
        unqualified = re.sub(rf"FROM \S+\.(\w+?)(?:{LOCAL})?\b", r"FROM \1", has)
        return [statement] * (unqualified != wanted)
    return [history[0][0] + found[2]]
