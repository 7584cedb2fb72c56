"""What the alert rules ask: about requests, ranks and GPUs, about silent sources, and about hangs.

The times of engines and scrapes are on their agent's clock.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from laggard.records.endings import ENGINE_EXITED, WORST_FIRST
from laggard.records.objectives import Objective
from laggard.records.rows import PROXY, TABLES, Gauge, GpuEvent, Request
from laggard.records.selection import Selection
from laggard.records.sketch import quantiles_ns
from laggard.records.summary import TimeRange
from laggard.records.times import DAY, HOUR, MINUTE, SECOND
from laggard.store import estimators, read
from laggard.store.conditions import condition, stretches, within
from laggard.store.database import Database
from laggard.store.queries import hosts, seen
from laggard.store.queries.alerts_engines import HAS_MEMBERS, LiveProcess, Paused, live_processes, partly_quiet, pauses
from laggard.store.queries.fragments import BLAMES_A_RANK, bucket_of, straggler_losses
from laggard.store.queries.rollups import PERIOD_NS
from laggard.store.read import Rows, current
from laggard.store.rolling import unrolled
from laggard.store.schema.tables import SCHEMA

MAX_STRETCHES = 4
SLOWEST = 20


class SlowRequest(NamedTuple):
    id: str
    end_ns: int
    live: bool  # Neither imported nor played back.


class RankLoss(NamedTuple):
    """What one rank cost the requests that ended in one stretch of time."""

    rank: int
    gpu: str
    requests: int
    lost_ms: float
    throttled_ms: float  # Of that, while its GPU's clock was down.
    most_ms: float  # By a single request.
    first_end_ns: int
    last_start_ns: int


class Work(NamedTuple):
    """A replica's requests that ended in one stretch of time."""

    t_ns: int
    replica: str
    own_ms: float
    losses: list[RankLoss]


class Tail(NamedTuple):
    t_ns: int
    model: str
    metric: str
    requests: int
    p90_ms: float
    p99_ms: float


def ping(database: Database) -> None:
    database.rows("SELECT 1")


def played_back(time: TimeRange) -> Rows:
    """A process is described every 10 s, and a recording is played faster than it happened."""
    return Rows("processes", f"recording != '' AND t_ns >= {time.start_ns - MINUTE:d}")


def newly_stored(database: Database, objective: Objective, since_ns: int, late_ns: int) -> list[TimeRange]:
    """When the objective's live requests ended that were stored after `since_ns`, and over `late_ns` late."""
    unsettled_s = database.now_s() - database.settled_s() + 1
    table, (chosen, parameters) = "flows" if objective.of_flows else "requests", condition(objective.selection)
    sql = (
        f"SELECT DISTINCT {bucket_of('end_ns', 10 * SECOND)} FROM {table}_rows "
        f"WHERE stored >= {since_ns // SECOND - unsettled_s:d} AND end_ns >= {since_ns - DAY:d} AND {chosen} "
        f"AND toInt64(stored) - intDiv(end_ns, {SECOND}) >= {late_ns // SECOND:d} AND NOT imported AND NOT deleted"
    )
    ends_ns = [t_ns for (t_ns,) in database.rows(sql, **parameters)]
    return [TimeRange(*each) for each in stretches(ends_ns, 10 * SECOND, most=MAX_STRETCHES)]


def slowest(database: Database, time: TimeRange, selection: Selection, metric: str) -> list[SlowRequest]:
    live = f"NOT imported AND sources != ['client'] AND replica NOT IN ({played_back(time).sql('replica')})"
    rows = read.chosen("requests", time, selection).query(
        database, f"id, end_ns, toBool({live})", _slowest_first(metric)
    )
    return [SlowRequest(*row) for row in rows]


def held_by_pauses(
    database: Database, time: TimeRange, selection: Selection, metric: str, failed: bool
) -> list[Paused]:
    """The pauses that took most of the time of the slowest requests, or of the last that failed."""
    rows = read.chosen("requests", time, selection).only("outcome = 'failed'" if failed else "1")
    order = f"ORDER BY end_ns DESC LIMIT {SLOWEST}" if failed else _slowest_first(metric)
    if not (worst := rows.query(database, f"replica, start_ns, end_ns, ifNull({_badness_ms(metric)}, 0)", order)):
        return []
    whole = time._replace(start_ns=min(start_ns for _, start_ns, *_ in worst))
    known = pauses(database, whole, {replica for replica, *_ in worst})
    held, balance = [], 0
    for replica, start_ns, end_ns, bad_ms in worst:
        own = (pause for pause in known if pause.replica == replica)
        overlaps_ns = {pause: min(end_ns, pause.time.end_ns) - max(start_ns, pause.time.start_ns) for pause in own}
        holding = [pause for pause, overlap_ns in overlaps_ns.items() if 2 * overlap_ns >= bad_ms * 1e6]
        held += holding
        # A few that were very slow outweigh those that only fill up the list.
        balance += (1 if failed else bad_ms) * (1 if holding else -1)
    return held if balance > 0 else []


def _badness_ms(metric: str) -> str:
    return f"ifNull({metric}_ms, if(outcome = 'completed', 0, e2e_ms))"


def _slowest_first(metric: str) -> str:
    return f"ORDER BY {_badness_ms(metric)} DESC LIMIT {SLOWEST}"


def work(database: Database, time: TimeRange, bucket_ns: int, throttled: str, only_latest: bool) -> list[Work]:
    """In time order. `throttled` names the cause that stands for a throttled GPU.

    With `only_latest`, it goes back just far enough to have each replica's last bucket.
    """
    bucket = bucket_of("end_ns", bucket_ns)
    judged = current("verdicts", time).only("from_steps")
    if only_latest:
        with_copies = judged.in_table(SCHEMA["verdicts"].storage)
        if not (lasts_ns := with_copies.column(database, f"max({bucket})", "GROUP BY replica")):
            return []
        judged = judged.only(f"end_ns >= {min(lasts_ns):d}")
    columns = f"{bucket}, replica, sum(own_ms), max({BLAMES_A_RANK})"
    totals = judged.query(database, columns, "GROUP BY 1, 2 ORDER BY 1")
    found = {(t_ns, replica): Work(t_ns, replica, own_ms, []) for t_ns, replica, own_ms, _ in totals}
    if not any(blames_a_rank for *_, blames_a_rank in totals):
        return list(found.values())
    sql = f"""
        SELECT {bucket}, replica, rank, max(gpu), uniqExact(id), sum(lost_ms),
            sumIf(lost_ms, has([cause, behind], {{throttled:String}})), max(lost_ms), min(end_ns),
            max(end_ns - toInt64(latency_ms * 1e6))
        FROM {straggler_losses(judged.where)} GROUP BY 1, 2, 3"""
    for t_ns, replica, *loss in database.rows(sql, throttled=throttled):
        if (t_ns, replica) in found:  # Or it was stored between the two questions.
            found[t_ns, replica].losses.append(RankLoss(*loss))
    return list(found.values())


def tails(database: Database, time: TimeRange, bucket_ns: int) -> list[Tail]:
    """Of completed requests, from the rollups. Buckets are whole minutes."""
    table = unrolled(database, time).current("rollup_minute" if bucket_ns % HOUR else "rollup_hour")
    sql = (
        f"SELECT {bucket_of(PERIOD_NS, bucket_ns)}, model, metric, sum(samples), sumMap(bins) FROM {table} "
        f"WHERE {PERIOD_NS} >= {time.start_ns:d} AND {PERIOD_NS} < {time.end_ns:d} "
        "AND outcome = 'completed' AND metric IN ('ttft', 'e2e') GROUP BY 1, 2, 3 ORDER BY 1"
    )
    found = []
    for t_ns, model, metric, requests, bins in database.rows(sql):
        p90_ns, p99_ns = quantiles_ns(dict(zip(*bins, strict=True)), (0.9, 0.99))
        found.append(Tail(t_ns, model, metric, requests, p90_ns / 1e6, p99_ns / 1e6))
    return found


def gpu_faults(database: Database, time: TimeRange) -> list[GpuEvent]:
    """The last of each kind and code on each GPU, among those stored in that time. One may have waited in a spool."""
    lately = f"stored >= {time.start_ns // SECOND:d} AND t_ns >= {time.start_ns - DAY:d}"
    faults = Rows("gpu_events", f"{lately} AND kind != 'ecc_corrected' AND NOT imported")
    if not faults.in_table("gpu_events_rows").query(database, "1", "LIMIT 1"):
        return []
    live = faults.only(f"uuid NOT IN ({played_back(time).sql('gpu')})")
    return live.records(database, "ORDER BY t_ns DESC LIMIT 1 BY uuid, kind, code")[::-1]


def gpus_read(database: Database, time: TimeRange) -> set[str]:
    return set(read.chosen("gpus", time).column(database, "DISTINCT uuid"))


TOGETHER_NS = 5 * SECOND  # Processes that end this close to each other have one ending.


class Engine(NamedTuple):
    replica: str
    agent: str  # The one that last told of it.
    alive_ns: int  # When it was last seen to run.
    started_ns: int
    ending: str = ""  # The latest, even if it has started again since. One of `records.endings`.
    ended_ns: int = 0


class Scrape(NamedTuple):
    replica: str
    last_ns: int
    last_gap_ns: int  # Between its last two readings.
    busy: int  # Requests that it last said were open.


class Failures(NamedTuple):
    total: int
    cut_off: int  # They were open when their process exited.


class SpanMinute(NamedTuple):
    t_ns: int
    replica: str
    requests: int


def engines(database: Database, stored_since_ns: int) -> list[Engine]:
    """An engine is judged by its API server if it has one, since vLLM kills its other processes even as it stops."""
    sql = f"""
        SELECT replica, maxIf(t_ns, ended = ''), argMax(ifNull(started_ns, t_ns), t_ns),
            arraySlice(arrayReverseSort(groupArrayIf((t_ns, toString(ended)), ended != '')), 1, 64)
        FROM processes_rows
        WHERE stored >= {stored_since_ns // SECOND:d} AND t_ns >= {stored_since_ns - DAY:d}
            AND NOT imported AND recording = '' AND process != '{PROXY}'
        GROUP BY replica, process = 'api' AS is_api ORDER BY is_api DESC LIMIT 1 BY replica"""
    rows = database.rows(sql)
    # A process is stamped with the time of its agent's heartbeat.
    sql = "SELECT t_ns, agent FROM agents_rows WHERE t_ns IN {times:Array(Int64)}"
    agent_at = dict(database.rows(sql, times=[alive_ns for _, alive_ns, *_ in rows])) if rows else {}
    found = []
    for replica, alive_ns, started_ns, endings in rows:
        ended_ns = endings[0][0] if endings else 0
        last = {ending for t_ns, ending in endings if ended_ns - t_ns <= TOGETHER_NS}
        ending = next((each for each in WORST_FIRST if each in last), "")
        found.append(Engine(replica, agent_at.get(alive_ns, ""), alive_ns, started_ns, ending, ended_ns))
    return found


def scrapes(database: Database, time: TimeRange) -> list[Scrape]:
    columns = "replica, groupArraySorted(2)(-t_ns), argMax(ifNull(running, 0) + ifNull(waiting, 0), t_ns)"
    live = read.chosen("gauges", time).only("NOT imported")
    rows = live.query(database, columns, "GROUP BY replica HAVING count() > 1")
    return [Scrape(replica, -last, before - last, busy) for replica, (last, before), busy in rows]


def failures(database: Database, time: TimeRange, replica: str) -> Failures:
    failed = read.chosen("requests", time).of_replica(replica).only("outcome = 'failed'")
    return Failures(*failed.query(database, f"count(), countIf(finish_reason = '{ENGINE_EXITED}')")[0])


def span_minutes(database: Database, time: TimeRange) -> list[SpanMinute]:
    sources, last_ns = ["spans", "app"], seen.sources_last_ns(database)
    if all(last_ns.get(source, -1) < time.start_ns for source in sources):  # This spares reading every request.
        return []
    traced = read.chosen("requests", time).only(f"hasAny(sources, {sources}) AND NOT imported")
    rows = traced.query(database, f"{bucket_of('end_ns', MINUTE)}, replica, count()", "GROUP BY 1, 2 ORDER BY 1")
    return [SpanMinute(*row) for row in rows]


MAX_SECONDS = 900  # Of heartbeats and of gauges.
GIVEN_UP_AFTER_MS = 3000
MAX_GIVEN_UP = 10
_COMPLETED = "outcome = 'completed'"
# An engine that has finished a request no longer holds it up: its client does.
_WAITS = "(empty(engine_ids) OR last_token_ns IS NULL)"


@dataclass(frozen=True)
class ReplicaHistory:
    """What a replica did lately. Times are on its own host's clock, and the `usual_` ones are P90s."""

    completed_ns: int | None = None
    stepped_ns: int | None = None
    last_step: int | None = None
    started_ns: int | None = None  # Its youngest process.
    given_up_ns: list[int] = field(default_factory=list)  # The last calls that ended badly after a wait.
    usual_step_ms: float | None = None
    usual_answer_ms: float | None = None  # Until the first output, or the end of a call that does not stream.
    usual_e2e_ms: float | None = None
    prefill_ms_per_token: float | None = None
    unstepped_ns: int | None = None  # The last request that completed, and was seen in no step.


@dataclass(frozen=True)
class Stopped:
    process: str
    from_ns: int
    until_ns: int
    pid: int | None = None


@dataclass(frozen=True)
class ReplicaState:
    """All that shows whether a replica hangs."""

    history: ReplicaHistory
    waiting: list[Request] = field(default_factory=list)  # At the last heartbeat that had any, the oldest first.
    waiting_ns: list[int] = field(default_factory=list)  # The heartbeats at which some waited, with recording on.
    gauges: list[Gauge] = field(default_factory=list)
    stopped: list[Stopped] = field(default_factory=list)
    pauses: list[Paused] = field(default_factory=list)
    processes: list[LiveProcess] = field(default_factory=list)

    @property
    def resumed_ns(self) -> int:
        """While an engine is paused, this lies ahead."""
        return max((pause.time.end_ns for pause in self.pauses), default=0)


def quiet_replicas(database: Database, time: TimeRange, quiet_ns: int) -> list[str]:
    """Every replica that may hang, found cheaply. Those in which an engine still steps come last."""

    def last_ns(table: str, condition: str) -> dict[str, int]:
        rows = read.with_copies(table, time).only(condition)
        return dict(rows.query(database, f"replica, max({TABLES[table].time})", "GROUP BY replica"))

    gauges = read.with_copies("gauges", time)
    busy = gauges.only("NOT imported AND kv_usage IS NOT NULL AND (running > 0 OR waiting > 0)")
    frozen = f"GROUP BY replica, kv_usage HAVING max(t_ns) - min(t_ns) >= {quiet_ns:d}"
    waiting = last_ns("running", "NOT imported")
    completed = f"{_COMPLETED} AND NOT deleted"  # A withdrawal has the default outcome, whatever the request's was.
    for table, advanced in (("steps", HAS_MEMBERS), ("requests", completed), ("legs", completed)):
        advanced_ns = last_ns(table, advanced) if waiting else {}
        waiting = {name: t_ns for name, t_ns in waiting.items() if t_ns - advanced_ns.get(name, 0) >= quiet_ns}
    quiet = {*busy.column(database, "replica", frozen), *waiting, *last_ns("host", "state = 'T' AND NOT imported")}
    # Most of these only have an idle engine, so they take turns at being first.
    partly = sorted(partly_quiet(database, time, quiet_ns), key=lambda name: hash((name, time.start_ns)))
    played = played_back(time).column(database, "DISTINCT replica") if quiet or partly else []
    return [name for name in dict.fromkeys([*sorted(quiet), *partly]) if name not in played]


def replica_state(database: Database, time: TimeRange, replica: str) -> ReplicaState:
    running, gauges = (read.chosen(table, time).of_replica(replica) for table in ("running", "gauges"))
    switched_off = read.chosen("agents", time).only("NOT recording_on").sql("t_ns")
    waits = running.only(f"{_WAITS} AND end_ns NOT IN ({switched_off})")
    waiting_ns = waits.column(database, "DISTINCT end_ns", f"ORDER BY end_ns DESC LIMIT {MAX_SECONDS}")[::-1]
    waiting = waits.only(f"end_ns = {waiting_ns[-1]:d}").records(database, "ORDER BY start_ns") if waiting_ns else []
    readings = gauges.records(database, f"ORDER BY t_ns DESC LIMIT 1 BY intDiv(t_ns, 1000000000) LIMIT {MAX_SECONDS}")
    history = _history(database, time, replica, proxied=any("proxy" in request.sources for request in waiting))
    stopped = _stopped(database, time, replica, history.stepped_ns)
    paused, processes = pauses(database, time, [replica]), live_processes(database, time, replica)
    return ReplicaState(history, waiting, waiting_ns, readings[::-1], stopped, paused, processes)


def _history(database: Database, time: TimeRange, replica: str, proxied: bool) -> ReplicaHistory:
    own = {table: read.chosen(table, time).of_replica(replica).where for table in ("requests", "steps", "processes")}
    # Joined with the engine's spans, a proxy's call takes the replica that those name.
    renamed = f" OR ({within('requests', time)} AND hasAll(sources, ['proxy', 'spans']))" if proxied else ""
    done, unseen = _COMPLETED, "submitted_ns IS NOT NULL AND first_scheduled_ns IS NULL"
    answer_ms = estimators.exact(0.9, f"if({done}, if(empty(gap_bins), e2e_ms, ttft_ms), NULL)")
    e2e_ms = estimators.exact(0.9, f"if({done}, e2e_ms, NULL)")
    per_token = f"if({done} AND prompt_tokens > 0, prefill_ms / prompt_tokens, NULL)"
    facts = "end_ns, outcome, submitted_ns, first_scheduled_ns, gap_bins, prompt_tokens, e2e_ms, ttft_ms, prefill_ms"
    sql = f"""
        SELECT completed, stepped, last_step, started, given_up, step_ms, answer_ms, whole_ms, per_token, unstepped
        FROM (
            SELECT maxOrNullIf(end_ns, {done}) AS completed,
                maxOrNullIf(end_ns, {done} AND {unseen}) AS unstepped,
                arraySlice(
                    arrayReverseSort(groupArrayIf(end_ns, NOT {done} AND e2e_ms >= {GIVEN_UP_AFTER_MS})),
                    1, {MAX_GIVEN_UP}
                ) AS given_up,
                {answer_ms} AS answer_ms, {e2e_ms} AS whole_ms,
                {estimators.exact_of_counted(0.5, per_token, "prompt_tokens")} AS per_token
            FROM (SELECT {facts} FROM requests WHERE {own["requests"]}{renamed}
                UNION ALL SELECT {facts} FROM legs WHERE {own["requests"]})
        ) AS of_requests, (
            SELECT maxOrNullIf(end_ns, {HAS_MEMBERS}) AS stepped, argMaxOrNull(step, end_ns) AS last_step,
                {estimators.exact(0.9, "toNullable((end_ns - start_ns) / 1e6)")} AS step_ms
            FROM steps WHERE {own["steps"]}
        ) AS of_steps, (
            SELECT max(started_ns) AS started FROM processes WHERE {own["processes"]} AND process != 'proxy'
        ) AS of_processes"""
    return ReplicaHistory(*database.rows(sql, replica=replica)[0])


def _stopped(database: Database, time: TimeRange, replica: str, stepped_ns: int | None) -> list[Stopped]:
    """The processes whose last reading says so, on the scheduler's clock."""
    columns = "process, pid, greatest(min(t_ns), maxIf(t_ns, state != 'T')), max(t_ns)"
    clauses = "GROUP BY process, pid HAVING argMax(state, t_ns) = 'T' ORDER BY process"
    rows = read.chosen("host", time).of_replica(replica).query(database, columns, clauses)
    skews = hosts.skews(database, [replica], time._replace(end_ns=stepped_ns)) if rows and stepped_ns else []
    ahead_ns = {f"worker{each.rank}": each.usual_ns for each in skews}
    return [
        Stopped(process, from_ns - ahead_ns.get(process, 0), until_ns - ahead_ns.get(process, 0), pid)
        for process, pid, from_ns, until_ns in rows
    ]
