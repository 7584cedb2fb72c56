"""Finds slow requests, those that still run, and what surrounded one of them."""

from itertools import product
from typing import NamedTuple

from laggard.records.batches import FULL_EVERY_NS
from laggard.records.evidence import LATER_NS
from laggard.records.rows import Request, Step
from laggard.records.selection import Selection, stored_as
from laggard.records.shapes import shape_of
from laggard.records.summary import TimeRange
from laggard.records.verdicts import DIVIDED, STRAGGLER_CAUSES
from laggard.store import read
from laggard.store.conditions import at_ends, within
from laggard.store.database import Database
from laggard.store.queries.verdicts import STORED_DEPTH, Weighted, every_verdict, stored_sample
from laggard.store.read import Rows

ENOUGH_SAMPLED, MOST_SAMPLED = 100, 2000
TYPICAL_WITHIN_NS = 1800 * 10**9
TYPICAL_SAMPLE = 1001
HEARTBEAT_NS = 30 * 10**9
MAX_NEIGHBOURS = 10_000
_OF_NEIGHBOURS = (
    "id, start_ns, end_ns, outcome, tenant, engine_ids, prompt_tokens, output_tokens, "
    "first_scheduled_ns, first_token_ns, first_chunk_ns, decode_start_ns"
)


class Listing(NamedTuple):
    """One page of requests: by `metric`, or by what a cause, a culprit or the two together added to it."""

    outcome: str
    metric: str
    cause: str
    culprit: str  # By any name that a report gives it, such as `rank 1`, `rank 1 of pod-a` or `tenant dune`.
    limit: int
    offset: int


Listed = tuple[int, list[tuple[Request, float | None]]]  # How many in all, and the page's, with the ms that each lost.


def ranked(database: Database, time: TimeRange, selection: Selection, asked: Listing) -> Listed:
    rows, ms = read.chosen("requests", time, selection), f"{asked.metric}_ms"
    listed = rows.only(f"{ms} IS NOT NULL")
    if is_blamed := bool(asked.cause or asked.culprit):
        ms = _lost_ms(asked)
        listed = read.chosen("verdicts", time, selection).only(f"{ms} > 0", cause=asked.cause, culprit=asked.culprit)
    listed = listed.only("outcome = {outcome:String}", outcome=asked.outcome)
    # Finding the times first keeps the ids and the wide rows of the whole range from being read.
    ends = listed.sql("end_ns", f"ORDER BY {ms} DESC, end_ns LIMIT {asked.offset + asked.limit:d}")
    page = f"ORDER BY {ms} DESC, end_ns, id LIMIT {asked.limit:d} OFFSET {asked.offset:d}"
    keys = listed.only(f"end_ns IN ({ends})").query(database, f"end_ns, id, {ms}", page)
    turns = at_ends(end_ns for end_ns, _, _ in keys)
    found = {(row.end_ns, row.id): row for turn in turns for row in rows.only(turn).records(database)}
    requests = [(found[end, name], lost if is_blamed else None) for end, name, lost in keys if (end, name) in found]
    return listed.count(database), requests


def _lost_ms(asked: Listing) -> str:
    """A cause's culprits share its part of a latency as they share the whole charge."""
    parts = DIVIDED[asked.metric][1]
    if not asked.culprit:
        return f"{parts}[indexOf(causes, {{cause:String}})]"
    place = "indexOf(causes, why)"
    whole_ms = f"if(cause_only_ttft[{place}], cause_ttft_ms[{place}], cause_ms[{place}])"
    rank = f"concat('rank ', toString(ifNull(number, if(why IN {list(STRAGGLER_CAUSES)}, 0, -1))))"
    names = f"name, {rank}, concat(name, ' of ', replica), concat({rank}, ' of ', replica), device, 'tenant ' || owner"
    counts = f"NOT led AND has(['', why], {{cause:String}}) AND has([{names}], {{culprit:String}}) AND {whole_ms} > 0"
    columns = ", ".join(f"culprit_{each}" for each in ("cause", "is_behind", "name", "rank", "gpu", "tenant", "ms"))
    share = f"{parts}[{place}] * least(1, blamed / {whole_ms})"
    return f"arraySum((why, led, name, number, device, owner, blamed) -> if({counts}, {share}, 0), {columns})"


def running(database: Database, time: TimeRange, selection: Selection, asked: Listing) -> Listed:
    """What was open at each agent's last heartbeat, oldest first."""
    heartbeats = read.chosen("agents", time).sql("max(t_ns)", "GROUP BY agent")
    listed = read.chosen("running", time, selection).only(f"end_ns IN ({heartbeats})")
    page = listed.records(database, f"ORDER BY start_ns, id LIMIT {asked.limit:d} OFFSET {asked.offset:d}")
    return listed.count(database), [(request, None) for request in page]


def hit_by(database: Database, time: TimeRange, selection: Selection, causes: list[str]) -> Weighted:
    """The completed requests' verdicts with one of these causes; of many, those in the stored sample."""
    hit = every_verdict(time, selection).only("hasAny(causes, {causes:Array(String)})", causes=causes)
    if (sampled := hit.in_table("verdict_sample").count(database)) < ENOUGH_SAMPLED:
        return [(row, 1) for row in hit.records(database, f"LIMIT {3 * ENOUGH_SAMPLED << STORED_DEPTH}")]
    sample = stored_sample(hit, halvings=(sampled // MOST_SAMPLED).bit_length())
    return [(row, sample.weight) for row in sample.records(database)]


def find(database: Database, request_id: str, end_ns: int) -> Request | None:
    """Ids have no index, so the likely times are read first, and none twice. One that ran at `end_ns` ends later."""
    places = [(table, each) for each in (TimeRange(end_ns), TimeRange(0, end_ns)) for table in ("requests", "running")]
    if end_ns < TimeRange().end_ns:
        places.insert(0, ("requests", TimeRange(end_ns, end_ns + 1)))
    for column, name, (table, each) in product(("id", "prefill_id"), stored_as("id", request_id), places):
        named = read.chosen(table, each).only(f"{column} = {{id:String}}", id=name)
        if (last_ns := named.column(database, "maxOrNull(end_ns)")[0]) is not None:
            found: Request = named.only(f"end_ns = {last_ns:d}").records(database, "LIMIT 1")[0]
            return found
    return None


def prefill_leg(database: Database, call: Request) -> Request | None:
    named = Rows("legs", f"end_ns = {call.prefill_row_ns or 0:d}").only("id = {id:String}", id=call.prefill_id)
    return next(iter(named.of_replica(call.prefill_replica).records(database)), None)


def typical(database: Database, request: Request) -> tuple[Request, int] | None:
    """The median of the others of its model, route and shape at about that time, and of how many it is the median."""
    near = TimeRange(request.end_ns, request.end_ns).widened(TYPICAL_WITHIN_NS, TYPICAL_WITHIN_NS)
    alike = read.chosen("requests", near, Selection(model=request.model, route=request.route, shape=shape_of(request)))
    is_another = f"start_ns != {request.start_ns:d} OR end_ns != {request.end_ns:d}"
    others = alike.completed().only("e2e_ms IS NOT NULL").only(is_another)
    if not (sample := others.query(database, "e2e_ms, end_ns", f"ORDER BY intHash64(end_ns) LIMIT {TYPICAL_SAMPLE}")):
        return None
    _, end_ns = sorted(sample)[(len(sample) - 1) // 2]
    return others.only(f"end_ns = {end_ns:d}").records(database, "ORDER BY id LIMIT 1")[0], len(sample)


def scheduler_of(database: Database, request: Request) -> tuple[str, int, int] | None:
    """The scheduler that served it, with the number of its steps and of their joins while the request was there."""
    life = TimeRange(request.start_ns, request.end_ns).widened(LATER_NS // 10, 0)
    rows = read.chosen("steps", life).of_replica(request.replica)
    met = rows.only(f"end_ns > {request.start_ns:d}")
    counts = met.query(database, "scheduler, count(), sum(length(join_prefill))", "GROUP BY scheduler")
    found = {name: (name, steps, joins) for name, steps, joins in counts}
    # One that was given up while it waited is in no step, yet met the steps of that time.
    if len(found) == 1 and request.outcome != "completed" and request.queued_ns:
        return next(iter(found.values()))
    joined = rows.only("hasAny(join_ids, {names:Array(String)})", names=request.sequences[:1])
    served = joined.column(database, "scheduler", "LIMIT 1") if found else []
    return found.get(served[0]) if served else None


def steps(database: Database, replica: str, scheduler: str, time: TimeRange, limit: int) -> list[Step]:
    """From a full step before the one that was running as the range began."""
    own = Rows("steps").of_replica(replica).only("scheduler = {scheduler:String}", scheduler=scheduler)
    before = TimeRange(time.start_ns, time.start_ns).widened(LATER_NS // 10 + FULL_EVERY_NS, 1)
    [full_ns] = own.only(f"{within('steps', before)} AND `full`").column(database, "max(start_ns)")
    time = time._replace(start_ns=full_ns or time.start_ns)
    return own.only(within("steps", time)).records(database, f"ORDER BY start_ns LIMIT {limit:d}")


def neighbours(database: Database, request: Request, time: TimeRange, by_model: bool) -> list[Request]:
    """Its replica's requests that overlap the range, with only the fields that a batch shows."""
    last_seen = f"ORDER BY start_ns, end_ns DESC LIMIT 1 BY id, start_ns LIMIT {MAX_NEIGHBOURS}"
    found = {}
    for table, later_ns in (("running", HEARTBEAT_NS), ("requests", LATER_NS), ("legs", LATER_NS)):
        rows = read.chosen(table, time.widened(0, later_ns)).of_replica(request.replica)
        if by_model:
            rows = rows.only("model = {model:String}", model=request.model)
        # One without a decode leg was there only as its prefill leg.
        rows = rows.only(f"start_ns < {time.end_ns:d} AND (prefill_row_ns IS NULL OR decode_start_ns IS NOT NULL)")
        for row in rows.partial_requests(database, _OF_NEIGHBOURS, last_seen):
            row.start_ns = row.decode_start_ns or row.start_ns
            found[row.id, row.start_ns] = row
    return list(found.values())


def still_running(database: Database, time: TimeRange, selection: Selection) -> list[Request]:
    """Those that an agent listed at its last heartbeat in the range, and whose end has not been stored since."""
    rows = read.chosen("running", time, selection)
    # An imported recording may list running requests and no agents.
    if last_ns := read.chosen("agents", time).column(database, "max(t_ns)", "GROUP BY agent, host"):
        rows = rows.only(f"end_ns IN {last_ns}")
    if not (listed := rows.records(database, "ORDER BY end_ns DESC LIMIT 1 BY id, start_ns")):
        return []
    since = read.chosen("requests", TimeRange(listed[-1].end_ns, listed[0].end_ns).widened(0, LATER_NS))
    ended = {
        name
        for column in ("id", "prefill_id")[: 1 + any(each.leg for each in listed)]
        for name in since.only(f"{column} IN ({rows.sql('id')})", **rows.parameters).column(database, column)
    }
    # A router may send both legs of a call at once.
    decoding = {each.leg_key for each in listed if each.leg == "decode"} - {""}
    return [
        each for each in listed if each.id not in ended and not (each.leg == "prefill" and each.leg_key in decoding)
    ]
