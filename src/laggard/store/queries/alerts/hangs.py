"""What the hang rule asks: whether work waits on a replica, and when anything last advanced."""

from dataclasses import dataclass, field

from laggard.records.rows import TABLES, Gauge, Request
from laggard.records.summary import TimeRange
from laggard.store import estimators, read
from laggard.store.conditions import within
from laggard.store.database import Database
from laggard.store.queries import hosts
from laggard.store.queries.alerts.requests import played_back

MAX_SECONDS = 900  # Of heartbeats and of gauges.
GIVEN_UP_AFTER_MS = 3000
MAX_GIVEN_UP = 10
# An engine that has finished a request no longer holds it up: its client does.
_WAITS = "(empty(engine_ids) OR last_token_ns IS NULL)"
# A scheduler can spin on empty steps. One with members lists them at least every 2 s.
_HAS_MEMBERS = "notEmpty(join_ids)"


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


@dataclass(frozen=True)
class Stopped:
    process: str
    from_ns: int
    until_ns: int


@dataclass(frozen=True)
class ReplicaState:
    """All that shows whether a replica hangs."""

    history: ReplicaHistory
    waiting: list[Request] = field(default_factory=list)  # At the last heartbeat that had any, the oldest first.
    waiting_ns: list[int] = field(default_factory=list)  # The heartbeats at which some waited, with recording on.
    gauges: list[Gauge] = field(default_factory=list)
    stopped: list[Stopped] = field(default_factory=list)


def quiet_replicas(database: Database, time: TimeRange, quiet_ns: int) -> list[str]:
    """Every replica that may hang, found cheaply."""

    def last_ns(table: str, condition: str) -> dict[str, int]:
        rows = read.chosen(table, time).only(condition)
        return dict(rows.query(database, f"replica, max({TABLES[table].time})", "GROUP BY replica"))

    busy = read.chosen("gauges", time).only("NOT imported AND kv_usage IS NOT NULL AND (running > 0 OR waiting > 0)")
    frozen = f"GROUP BY replica, kv_usage HAVING max(t_ns) - min(t_ns) >= {quiet_ns:d}"
    waiting = last_ns("running", "NOT imported")
    for table, advanced in (("steps", _HAS_MEMBERS), ("requests", "outcome = 'completed'")):
        advanced_ns = last_ns(table, advanced) if waiting else {}
        waiting = {name: t_ns for name, t_ns in waiting.items() if t_ns - advanced_ns.get(name, 0) >= quiet_ns}
    quiet = {*busy.column(database, "replica", frozen), *waiting, *last_ns("host", "state = 'T' AND NOT imported")}
    return sorted(quiet.difference(played_back(time).column(database, "DISTINCT replica"))) if quiet else []


def replica_state(database: Database, time: TimeRange, replica: str) -> ReplicaState:
    running, gauges = (read.chosen(table, time).of_replica(replica) for table in ("running", "gauges"))
    switched_off = read.chosen("agents", time).only("NOT recording_on").sql("t_ns")
    waits = running.only(f"{_WAITS} AND end_ns NOT IN ({switched_off})")
    waiting_ns = waits.column(database, "DISTINCT end_ns", f"ORDER BY end_ns DESC LIMIT {MAX_SECONDS}")[::-1]
    waiting = waits.only(f"end_ns = {waiting_ns[-1]:d}").records(database, "ORDER BY start_ns") if waiting_ns else []
    readings = gauges.records(database, f"ORDER BY t_ns DESC LIMIT 1 BY intDiv(t_ns, 1000000000) LIMIT {MAX_SECONDS}")
    history = _history(database, time, replica, proxied=any("proxy" in request.sources for request in waiting))
    stopped = _stopped(database, time, replica, history.stepped_ns)
    return ReplicaState(history, waiting, waiting_ns, readings[::-1], stopped)


def _history(database: Database, time: TimeRange, replica: str, proxied: bool) -> ReplicaHistory:
    own = {table: read.chosen(table, time).of_replica(replica).where for table in ("requests", "steps", "processes")}
    # Joined with the engine's spans, a proxy's call takes the replica that those name.
    renamed = f" OR ({within('requests', time)} AND hasAll(sources, ['proxy', 'spans']))" if proxied else ""
    done = "outcome = 'completed'"
    answer_ms = estimators.exact(0.9, f"if({done}, if(empty(gap_bins), e2e_ms, ttft_ms), NULL)")
    e2e_ms = estimators.exact(0.9, f"if({done}, e2e_ms, NULL)")
    per_token = f"if({done} AND prompt_tokens > 0, prefill_ms / prompt_tokens, NULL)"
    sql = f"""
        SELECT completed, stepped, last_step, started, given_up, step_ms, answer_ms, whole_ms, per_token FROM (
            SELECT maxOrNullIf(end_ns, {done}) AS completed,
                arraySlice(
                    arrayReverseSort(groupArrayIf(end_ns, NOT {done} AND e2e_ms >= {GIVEN_UP_AFTER_MS})),
                    1, {MAX_GIVEN_UP}
                ) AS given_up,
                {answer_ms} AS answer_ms, {e2e_ms} AS whole_ms,
                {estimators.exact_of_counted(0.5, per_token, "prompt_tokens")} AS per_token
            FROM requests WHERE {own["requests"]}{renamed}
        ) AS of_requests, (
            SELECT maxOrNullIf(end_ns, {_HAS_MEMBERS}) AS stepped, argMaxOrNull(step, end_ns) AS last_step,
                {estimators.exact(0.9, "toNullable((end_ns - start_ns) / 1e6)")} AS step_ms
            FROM steps WHERE {own["steps"]}
        ) AS of_steps, (
            SELECT max(started_ns) AS started FROM processes WHERE {own["processes"]} AND process != 'proxy'
        ) AS of_processes"""
    return ReplicaHistory(*database.rows(sql, replica=replica)[0])


def _stopped(database: Database, time: TimeRange, replica: str, stepped_ns: int | None) -> list[Stopped]:
    """The processes whose last reading says so, on the scheduler's clock."""
    columns = "process, greatest(min(t_ns), maxIf(t_ns, state != 'T')), max(t_ns)"
    clauses = "GROUP BY process, pid HAVING argMax(state, t_ns) = 'T' ORDER BY process"
    rows = read.chosen("host", time).of_replica(replica).query(database, columns, clauses)
    skews = hosts.skews(database, [replica], time._replace(end_ns=stepped_ns)) if rows and stepped_ns else []
    ahead_ns = {f"worker{each.rank}": each.usual_ns for each in skews}
    return [Stopped(process, *(t_ns - ahead_ns.get(process, 0) for t_ns in times)) for process, *times in rows]
