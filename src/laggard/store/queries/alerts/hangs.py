"""What the hang rule asks: whether work waits on a replica, and when anything last advanced."""

from dataclasses import dataclass, field

from laggard.records.rows import TABLES, Gauge, Request
from laggard.records.summary import TimeRange
from laggard.store import estimators, read
from laggard.store.database import Database
from laggard.store.queries import hosts
from laggard.store.queries.alerts.requests import PLAYED_BACK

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

    def moved(self, ns: int) -> "Stopped":
        return Stopped(self.process, self.from_ns + ns, self.until_ns + ns)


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

    def last_ns(table: str, chosen: str) -> dict[str, int]:
        column = TABLES[table].time
        sql = f"SELECT replica, max({column}) FROM {table} WHERE {read.within(table)} AND {chosen} GROUP BY replica"
        return dict(database.rows(sql, **time._asdict()))

    sql = (
        f"SELECT replica, min(t_ns), max(t_ns) FROM gauges WHERE {read.within('gauges')} AND NOT imported "
        "AND kv_usage IS NOT NULL AND (running > 0 OR waiting > 0) GROUP BY replica, kv_usage"
    )
    frozen = database.rows(sql, **time._asdict())
    quiet = {replica for replica, from_ns, until_ns in frozen if until_ns - from_ns >= quiet_ns}
    waiting = last_ns("running", "NOT imported")
    for table, advanced in (("steps", _HAS_MEMBERS), ("requests", "outcome = 'completed'")):
        advanced_ns = last_ns(table, advanced) if waiting else {}
        waiting = {name: t_ns for name, t_ns in waiting.items() if t_ns - advanced_ns.get(name, 0) >= quiet_ns}
    quiet |= {*waiting, *last_ns("host", "state = 'T' AND NOT imported")}
    played = database.rows(f"SELECT DISTINCT replica FROM {PLAYED_BACK}", **time._asdict()) if quiet else []
    return sorted(quiet - {replica for (replica,) in played})


def replica_state(database: Database, time: TimeRange, replica: str) -> ReplicaState:
    parameters = {**time._asdict(), "replica": replica}
    switched_off = f"SELECT t_ns FROM agents WHERE {read.within('agents')} AND NOT recording_on"
    sql = (
        f"SELECT DISTINCT end_ns FROM running WHERE {_of('running')} AND {_WAITS} AND end_ns NOT IN ({switched_off}) "
        f"ORDER BY end_ns DESC LIMIT {MAX_SECONDS}"
    )
    waiting_ns = sorted(t_ns for (t_ns,) in database.rows(sql, **parameters))
    clauses = f"WHERE {_of('running')} AND {_WAITS} AND end_ns = {{last:Int64}} ORDER BY start_ns"
    waiting = read.select(database, "running", clauses, last=waiting_ns[-1], **parameters) if waiting_ns else []
    clauses = f"WHERE {_of('gauges')} ORDER BY t_ns DESC LIMIT 1 BY intDiv(t_ns, 1000000000) LIMIT {MAX_SECONDS}"
    gauges = read.select(database, "gauges", clauses, **parameters)[::-1]
    proxied = any("proxy" in request.sources for request in waiting)
    history, stopped = _history(database, parameters, proxied), _stopped(database, parameters)
    if stopped and history.stepped_ns:
        skews = hosts.skews(database, [replica], time._replace(end_ns=history.stepped_ns))
        ahead_ns = {f"worker{each.rank}": each.usual_ns for each in skews}
        stopped = [each.moved(-ahead_ns.get(each.process, 0)) for each in stopped]
    return ReplicaState(history, waiting, waiting_ns, gauges, stopped)


def _of(table: str) -> str:
    return f"{read.within(table)} AND replica = {{replica:String}}"


def _history(database: Database, parameters: dict[str, object], proxied: bool) -> ReplicaHistory:
    # Joined with the engine's spans, a proxy's call takes the replica that those name.
    renamed = f" OR ({read.within('requests')} AND hasAll(sources, ['proxy', 'spans']))" if proxied else ""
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
            FROM requests WHERE {_of("requests")}{renamed}
        ) AS of_requests, (
            SELECT maxOrNullIf(end_ns, {_HAS_MEMBERS}) AS stepped, argMaxOrNull(step, end_ns) AS last_step,
                {estimators.exact(0.9, "toNullable((end_ns - start_ns) / 1e6)")} AS step_ms
            FROM steps WHERE {_of("steps")}
        ) AS of_steps, (
            SELECT max(started_ns) AS started FROM processes WHERE {_of("processes")} AND process != 'proxy'
        ) AS of_processes"""
    return ReplicaHistory(*database.rows(sql, **parameters)[0])


def _stopped(database: Database, parameters: dict[str, object]) -> list[Stopped]:
    """The processes whose last reading says so."""
    sql = (
        f"SELECT process, greatest(min(t_ns), maxIf(t_ns, state != 'T')), max(t_ns) FROM host WHERE {_of('host')} "
        "GROUP BY process, pid HAVING argMax(state, t_ns) = 'T' ORDER BY process"
    )
    return [Stopped(*row) for row in database.rows(sql, **parameters)]
