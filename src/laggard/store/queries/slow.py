"""Finds slow requests, and what surrounded one of them."""

from laggard.records.batches import FULL_EVERY_NS
from laggard.records.rows import Request, Step
from laggard.records.selection import Selection
from laggard.records.shapes import shape_of
from laggard.records.slots import LATER_NS
from laggard.records.summary import TimeRange
from laggard.records.verdicts import DIVIDED
from laggard.store import read
from laggard.store.database import Database
from laggard.store.queries.verdict_samples import STORED_DEPTH, Weighted
from laggard.store.selection import condition

ENOUGH_SAMPLED, MOST_SAMPLED = 100, 2000
TYPICAL_WITHIN_NS = 1800 * 10**9
TYPICAL_SAMPLE = 1001
HEARTBEAT_NS = 30 * 10**9
MAX_NEIGHBOURS = 10_000
_OF_NEIGHBOURS = (
    *("id", "start_ns", "end_ns", "outcome", "tenant", "engine_ids", "prompt_tokens", "output_tokens"),
    *("first_scheduled_ns", "first_token_ns", "first_chunk_ns"),
)
_STEPS = f"{read.within('steps')} AND replica = {{replica:String}}"


def most_delayed(
    database: Database, time: TimeRange, selection: Selection, outcome: str, metric: str, cause: str, limit: int
) -> list[Request]:
    """By what `cause` added to `metric`."""
    ms = f"{DIVIDED[metric][1]}[indexOf(causes, {{cause:String}})]"
    chosen, parameters = read.chosen("verdicts", time, selection)
    chosen += f" AND outcome = {{outcome:String}} AND {ms} > 0"
    parameters |= {"outcome": outcome, "cause": cause}
    order = f"ORDER BY {ms} DESC, end_ns LIMIT {limit:d}"
    # Finding the times first keeps the ids and the wide rows of the whole range from being read.
    ends = [end_ns for (end_ns,) in database.rows(f"SELECT end_ns FROM verdicts WHERE {chosen} {order}", **parameters)]
    at_ends = "WHERE end_ns IN {ends:Array(Int64)}"
    keys = database.rows(f"SELECT end_ns, id FROM verdicts {at_ends} AND {chosen} {order}", ends=ends, **parameters)
    rows = {(row.end_ns, row.id): row for row in read.select(database, "requests", at_ends, ends=ends)}
    return [rows[key] for key in map(tuple, keys) if key in rows]


def running(database: Database, time: TimeRange, selection: Selection, limit: int) -> list[Request]:
    """What was open at each agent's last heartbeat, oldest first."""
    chosen, parameters = condition(selection, "running")
    heartbeats = f"SELECT max(t_ns) FROM agents WHERE {read.within('agents')} GROUP BY agent"
    clauses = f"WHERE end_ns IN ({heartbeats}) AND {chosen} ORDER BY start_ns LIMIT {limit:d}"
    return read.select(database, "running", clauses, **parameters, **time._asdict())


def hit_by(database: Database, time: TimeRange, selection: Selection, causes: list[str]) -> Weighted:
    """The completed requests' verdicts with one of these causes; of many, those in the stored sample."""
    chosen, parameters = read.chosen("verdicts", time, selection)
    chosen = f"WHERE {chosen} AND outcome = 'completed' AND hasAny(causes, {{causes:Array(String)}})"
    parameters["causes"] = causes
    [(sampled,)] = database.rows(f"SELECT count() FROM verdict_sample {chosen}", **parameters)
    if sampled < ENOUGH_SAMPLED:
        clauses = f"{chosen} LIMIT {3 * ENOUGH_SAMPLED << STORED_DEPTH}"
        return [(row, 1) for row in read.select(database, "verdicts", clauses, **parameters)]
    depth = STORED_DEPTH + (sampled // MOST_SAMPLED).bit_length()
    rows = read.select_from(database, "verdict_sample", "verdicts", f"{chosen} AND depth >= {depth}", **parameters)
    return [(row, 1 << depth) for row in rows]


def find(database: Database, request_id: str, end_ns: int | None, time: TimeRange) -> Request | None:
    """Ids have no index, so the likely times are read first, and none twice. One that ran at `end_ns` ends later."""
    ranges = [time] if end_ns is None else [TimeRange(end_ns)]
    ranges += [TimeRange(ranges[0].end_ns), TimeRange(0, ranges[0].start_ns)]
    places = [(table, each) for each in ranges for table in ("requests", "running")]
    if end_ns is not None and end_ns < TimeRange().end_ns:
        places.insert(0, ("requests", TimeRange(end_ns, end_ns + 1)))
    for table, each in places:
        named = "WHERE id = {id:String} AND"
        sql = f"SELECT maxOrNull(end_ns) FROM {table} {named} {read.within(table)}"
        if (last_ns := database.rows(sql, id=request_id, **each._asdict())[0][0]) is not None:
            found: Request = read.select(database, table, f"{named} end_ns = {last_ns:d} LIMIT 1", id=request_id)[0]
            return found
    return None


def typical(database: Database, request: Request) -> tuple[Request, int] | None:
    """The median of the others of its model, route and shape at about that time, and of how many it is the median."""
    chosen, parameters = condition(Selection(model=request.model, route=request.route, shape=shape_of(request)))
    chosen += " AND outcome = 'completed' AND e2e_ms IS NOT NULL"
    chosen += f" AND (start_ns != {request.start_ns:d} OR end_ns != {request.end_ns:d})"
    near = TimeRange(request.end_ns, request.end_ns).widened(TYPICAL_WITHIN_NS, TYPICAL_WITHIN_NS)
    sql = f"SELECT e2e_ms, end_ns FROM requests WHERE {read.within('requests')} AND {chosen} ORDER BY intHash64(end_ns)"
    if not (sample := sorted(database.rows(f"{sql} LIMIT {TYPICAL_SAMPLE}", **parameters, **near._asdict()))):
        return None
    clauses = f"WHERE end_ns = {sample[(len(sample) - 1) // 2][1]:d} AND {chosen} ORDER BY id LIMIT 1"
    return read.select(database, "requests", clauses, **parameters)[0], len(sample)


def scheduler_of(database: Database, request: Request) -> tuple[str, int, int] | None:
    """The scheduler that served it, with the number of its steps and of their joins while the request was there."""
    sql = (
        "SELECT scheduler, count(), sum(length(join_prefill)) FROM steps "
        f"WHERE {_STEPS} AND end_ns > {request.start_ns:d} GROUP BY scheduler"
    )
    life = TimeRange(request.start_ns, request.end_ns).widened(LATER_NS // 10, 0)
    parameters = {"replica": request.replica, **life._asdict()}
    found = {name: (name, steps, joins) for name, steps, joins in database.rows(sql, **parameters)}
    # One that was given up while it waited is in no step, yet met the steps of that time.
    if len(found) == 1 and request.outcome != "completed" and request.queued_ns:
        return next(iter(found.values()))
    sql = f"SELECT scheduler FROM steps WHERE {_STEPS} AND hasAny(join_ids, {{names:Array(String)}}) LIMIT 1"
    served = database.rows(sql, names=request.sequences[:1], **parameters) if found else []
    return found.get(served[0][0]) if served else None


def steps(database: Database, replica: str, scheduler: str, time: TimeRange, limit: int) -> list[Step]:
    """From a full step before the one that was running as the range began."""
    own = f"{_STEPS} AND scheduler = {{scheduler:String}}"
    names = {"replica": replica, "scheduler": scheduler}
    before = TimeRange(time.start_ns, time.start_ns).widened(LATER_NS // 10 + FULL_EVERY_NS, 1)
    [(full_ns,)] = database.rows(f"SELECT max(start_ns) FROM steps WHERE {own} AND `full`", **names, **before._asdict())
    time = time._replace(start_ns=full_ns or time.start_ns)
    return read.select(database, "steps", f"WHERE {own} ORDER BY start_ns LIMIT {limit:d}", **names, **time._asdict())


def neighbours(database: Database, request: Request, time: TimeRange, by_model: bool) -> list[Request]:
    """Its replica's requests that overlap the range, with only the fields that a batch shows."""
    alike = "replica = {replica:String} AND model = {model:String}" if by_model else "replica = {replica:String}"
    found = {}
    for table, later_ns in (("running", HEARTBEAT_NS), ("requests", LATER_NS)):
        sql = (
            f"SELECT {', '.join(_OF_NEIGHBOURS)} FROM {table} WHERE {read.within(table)} AND {alike} "
            f"AND start_ns < {time.end_ns:d} ORDER BY start_ns, end_ns DESC LIMIT 1 BY id, start_ns "
            f"LIMIT {MAX_NEIGHBOURS}"
        )
        ended = time.widened(0, later_ns)._asdict()
        for row in database.rows(sql, replica=request.replica, model=request.model, **ended):
            found[row[:2]] = Request(**dict(zip(_OF_NEIGHBOURS, row, strict=True)))
    return list(found.values())
