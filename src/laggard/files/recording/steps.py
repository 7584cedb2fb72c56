"""A recording's steps: their order, the ids by which they name requests, and what they add up to for each request."""

import dataclasses
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice
from operator import attrgetter

import msgspec

from laggard.files.recording.index import Index, identity_columns, insert_once
from laggard.records.batches import Batch, Work, compress, expand, mean_collective_ns
from laggard.records.groups import grouped
from laggard.records.hosts import MAX_SKEW_NS
from laggard.records.rows import TABLES, Request, Step
from laggard.records.summary import TimeRange
from laggard.records.times import SECOND

REMEMBERED = 8192  # A request is named again in each of its steps.
STEPS_AT_ONCE = 1000

_IDENTITY = identity_columns("steps")
_fields = attrgetter(*(field.name for field in dataclasses.fields(Step)))
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode
_decode_batch = msgspec.msgpack.Decoder(dict[str, Work] | None).decode


class Ids:
    """A recording's steps name a request by the id that its API gave, and rows of steps name it by the scheduler's.

    One stands for the other only if the request has one sequence and its id is not used again.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE ids (api TEXT PRIMARY KEY, engine TEXT) WITHOUT ROWID")
        database.execute("CREATE INDEX by_engine ON ids (engine)")
        self.engine_id = lru_cache(REMEMBERED)(partial(self._find, "SELECT engine FROM ids WHERE api = ?"))
        self.api_id = lru_cache(REMEMBERED)(partial(self._find, "SELECT api FROM ids WHERE engine = ?"))

    def add(self, request: Request) -> None:
        """Add all requests before any is looked up."""
        engine_id = request.engine_ids[0] if len(request.engine_ids) == 1 else None
        sql = "INSERT INTO ids VALUES (?, ?) ON CONFLICT (api) DO UPDATE SET engine = NULL"
        self._database.execute(sql, (request.id, engine_id))

    def _find(self, sql: str, name: str) -> str:
        """Where no single id stands for it, it keeps its name."""
        found = self._database.execute(sql, (name,)).fetchmany(2)
        return str(found[0][0]) if len(found) == 1 and found[0][0] is not None else name


class StepSorter:
    """A line lists all of a step's members. A row lists the changes, which are known only once steps are in order."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute(f"CREATE TABLE steps ({_IDENTITY}, context, step, batch, UNIQUE ({_IDENTITY}))")

    def add(self, steps: Iterable[tuple[tuple[Step, Batch | None], bool]]) -> None:
        identity = attrgetter(TABLES["steps"].time, *TABLES["steps"].key)
        self._database.executemany(
            insert_once("steps", more_columns=2),
            (
                (*identity(step), int(is_context), _encode(_fields(step)), _encode(batch))
                for (step, batch), is_context in steps
            ),
        )

    def in_order(self) -> Iterator[tuple[Step, bool]]:
        found = self._database.execute(f"SELECT step, batch FROM steps ORDER BY {_IDENTITY}")
        steps = compress((Step(*_decode(step)), _decode_batch(batch)) for step, batch in found)
        flags = self._database.execute(f"SELECT context FROM steps ORDER BY {_IDENTITY}")
        return zip(steps, (bool(is_context) for (is_context,) in flags), strict=True)


def lacks_totals(request: Request) -> bool:
    """A recorder that notes `submitted` is Laggard's own. Its null totals mean that steps were lost."""
    return request.submitted_ns is None and request.preemptions is None


def add_totals(index: Index, database: sqlite3.Connection, on_several_hosts: bool) -> None:
    """Gives the requests that lack them their time in collectives and their preemptions."""
    database.execute(
        "CREATE TABLE totals (replica TEXT, sequence TEXT, collective_ns INTEGER, preemptions INTEGER, "
        "PRIMARY KEY (replica, sequence)) WITHOUT ROWID"
    )
    # A sum with a null is null, as a total must be if one step was not measured.
    database.executemany(
        "INSERT INTO totals VALUES (?, ?, ?, ?) ON CONFLICT (replica, sequence) DO UPDATE SET "
        "collective_ns = collective_ns + excluded.collective_ns, preemptions = preemptions + excluded.preemptions",
        _partial_totals(index, MAX_SKEW_NS if on_several_hosts else SECOND),
    )
    sql = "SELECT collective_ns, preemptions FROM totals WHERE replica = ? AND sequence = ?"
    for time in index.stretches(["requests"]):
        requests = index.take("requests", time)
        for request in filter(lacks_totals, requests):
            totals = [database.execute(sql, (request.replica, name)).fetchone() for name in request.sequences]
            if all(totals):
                collective_ns, preemptions = zip(*totals, strict=True)
                request.preemptions = sum(preemptions)
                if request.collective_ns is None and None not in collective_ns:
                    request.collective_ns = max(collective_ns)
        index.add("requests", ((request, False) for request in requests))


def _partial_totals(index: Index, apart_ns: int) -> Iterator[tuple[str, str, int | None, int]]:
    """A rank's part of a step begins at most `apart_ns` outside that step."""
    steps = expand(step for block in index.blocks(["steps"], context=True) for step in block.steps)
    known_ranks: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    while some := list(islice(steps, STEPS_AT_ONCE)):
        time = TimeRange(some[0][0].start_ns, max(step.end_ns for step, _ in some)).widened(apart_ns, apart_ns)
        ranks = grouped(index.rows("ranks", time), attrgetter("replica", "scheduler", "step"))
        for (replica, scheduler, _), peers in ranks.items():
            known_ranks[replica, scheduler].update(rank.rank for rank in peers)
        collective: dict[tuple[str, str], int | None] = {}
        preemptions: Counter[tuple[str, str]] = Counter()
        for step, batch in some:
            peers = ranks.get((step.replica, step.scheduler, step.step), [])
            ns = mean_collective_ns(peers, len(known_ranks[step.replica, step.scheduler]))
            for member in batch or ():
                so_far = collective.get((step.replica, member), 0)
                collective[step.replica, member] = None if ns is None or so_far is None else so_far + ns
            for member in step.preempted:
                collective.setdefault((step.replica, member), 0)
                preemptions[step.replica, member] += 1
        for key, ns in collective.items():
            # Past 64 bits it is no measurement, and SQLite could not take it.
            yield *key, ns if ns is not None and ns < 2**53 else None, preemptions[key]
